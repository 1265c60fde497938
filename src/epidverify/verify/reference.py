"""The planning system's doses, for `verify --reference`: which is each beam's, or why it has none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from epidverify.core.errors import InputError, MachineError
from epidverify.core.grid import Box
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.formats.discovery import Inventory, discover
from epidverify.formats.doses.beam_doses import DoseFile, UnusableDose, dose_files
from epidverify.formats.doses.phantom import StatedSetup
from epidverify.machine.machine import Machine
from epidverify.match.belonging import same_patient
from epidverify.match.dose_content import Recipient
from epidverify.match.dose_table import DoseRow, read_dose_table, rows_by_file
from epidverify.match.doses import DosePairing, PairedDose, pair_doses
from epidverify.match.matching import unused_of
from epidverify.match.result import UnusedInput
from epidverify.predict.choice import model_for
from epidverify.predict.dose import field_grid, predict_dose
from epidverify.verify.configuration import Configuration
from epidverify.verify.measure import quality_of

# The prediction here only tells the beams' doses apart, for which less than the narrowest leaf is enough.
_SPACING_MM = 2.0
# Far enough beyond the field to see the other beams of a sum.
_REACH_MM = 140.0
_MOST_CAUSES = 2  # that one message lists
_ARRAY = "it is an array's measurement, too coarse for a verdict: compare it with `gamma`"


@dataclass(frozen=True)
class ReferenceOptions:
    """The planning system's doses, to compare with in place of the machine's own prediction.

    Parameters
    ----------
    paths
        Files, folders or archives with each beam's dose on a flat phantom.
    ssd_mm, depth_mm
        The distance from the source to the phantom, and the depth of the plane, for files that state none.
    table
        A table with the columns file, plan and beam, which says whose dose each file is.

    Examples
    --------
    >>> from pathlib import Path
    >>> reference = epidverify.ReferenceOptions([Path("doses")], ssd_mm=950, depth_mm=50)
    >>> options = epidverify.VerifyOptions(reference=reference)
    """

    paths: Sequence[Path]
    ssd_mm: float | None = None
    depth_mm: float | None = None
    table: Path | None = None


def read_reference_doses(
    options: ReferenceOptions, inputs: Inventory, config: Configuration
) -> dict[Plan, "ReferenceDoses"]:
    """For each plan, the doses that may be of its patient. Their pixels are read when a beam needs them."""
    rows = read_dose_table(options.table) if options.table else []
    stated = StatedSetup(options.ssd_mm, options.depth_mm)
    found, unusable = dose_files(discover(options.paths, config.read), stated, inputs.plan_files)
    unusable += [UnusableDose(file.source.name, _ARRAY) for file in found if file.is_array]
    files = [file for file in found if not file.is_array]
    if not files and not unusable:
        raise InputError(
            f"{', '.join(map(str, options.paths))}: there is no dose to compare with: give RT Doses with "
            "their plan, or Monaco or XiO planes"
        )
    table, patient_ids = rows_by_file(rows, files, unusable), {plan.patient.id for plan in inputs.plans}
    recipients = [_recipient(plan, beam, config) for plan in inputs.plans for beam in plan.beams]

    def of_patient(patient_id: str) -> ReferenceDoses:
        own = [file for file in files if same_patient(file.patient_id, patient_id)]
        others = {file.source.name: file.patient_id for file in files if file not in own}
        refused = [(each.name, each.patient_id, each.reason) for each in unusable]
        refused += [(name, other_id, "") for name, other_id in others.items()]
        # A file that names no patient, or one that the table names, may be given to any beam.
        is_open = bool(table) or not all(file.patient_id for file in own)
        return ReferenceDoses(
            config.machine,
            own,
            [each for each in recipients if is_open or same_patient(each.patient_id, patient_id)],
            {name: rows for name, rows in table.items() if name not in others},
            list(unused_of(patient_id, patient_ids, refused)),
        )

    by_patient = {patient_id: of_patient(patient_id) for patient_id in patient_ids}
    return {plan: by_patient[plan.patient.id] for plan in inputs.plans}


@dataclass(frozen=True, eq=False)
class ReferenceDoses:
    """One patient's dose files, and the beams that they may be of. `refused` files can serve no beam."""

    machine: Machine
    files: Sequence[DoseFile]
    recipients: Sequence[Recipient]
    table: Mapping[str, Sequence[DoseRow]]
    refused: Sequence[UnusedInput]

    def for_beam(self, beam: Beam, quality: BeamQuality) -> PairedDose:
        """Raises an EpidVerifyError with the cause where there is none. The prediction never stands in."""
        if self.machine.qualities[str(quality)].beam.dose_is_nominal:
            raise MachineError(
                f"the machine's Gy at {quality} are nominal, and their error could hide a wrong output from "
                "the reference: commission it with --reference-dose, or with beam data that has one"
            )
        recipient = next(each for each in self.recipients if each.beam is beam)
        if found := self._pairing.paired.get(recipient):
            return found
        causes = [
            f"{r.file.source.name}: {r.reason}" for r in self._pairing.refusals if recipient in r.meant_for
        ]
        causes = causes or [f"{file.name}: {file.reason}" for file in self.unused(only_unplaced=True)]
        more = [f"{len(causes) - _MOST_CAUSES} more files were not used"] * (len(causes) > _MOST_CAUSES)
        listed = "; ".join([*causes[:_MOST_CAUSES], *more]) or "export its dose too"
        raise InputError(f"no reference dose was found for this beam: {listed}")

    def unused(self, only_unplaced: bool = False) -> list[UnusedInput]:
        """The files that served no beam; with `only_unplaced`, those that were not even meant for one."""
        used = {found.file for found in self._pairing.paired.values()}
        reasons = {r.file: r.reason for r in self._pairing.refusals if not (only_unplaced and r.meant_for)}
        unpaired = (
            UnusedInput(file.source.name, reason) for file, reason in reasons.items() if file not in used
        )
        return [*unpaired, *self.refused]

    @cached_property
    def _pairing(self) -> DosePairing:
        return pair_doses(self.files, self.recipients, self.table)


def _recipient(plan: Plan, beam: Beam, config: Configuration) -> Recipient:
    names, title = (plan.uid, plan.label, plan.source.name), f"beam {beam.number} of {plan.label or plan.uid}"
    return Recipient(title, plan.uid, names, plan.patient.id, beam, (), partial(_predicted, beam, config))


def _predicted(beam: Beam, config: Configuration) -> Dose:
    model = model_for(config.machine, quality_of(beam, (), config), beam)
    grid, _ = field_grid(beam, _SPACING_MM).extended_to(Box(0, 0, 0, 0).grown(_REACH_MM))
    return predict_dose(beam, model, grid)
