"""The planning system's doses, for `verify --reference`: which is each beam's, or why it has none."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from epidverify.core.errors import InputError, MachineError
from epidverify.core.grid import Box
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.formats.discovery import Inventory, discover
from epidverify.formats.dose_files import UnusableDose, dose_files
from epidverify.formats.options import ReadOptions
from epidverify.formats.phantom import StatedSetup
from epidverify.match.dose_content import Recipient
from epidverify.match.dose_table import read_dose_table, rows_by_file
from epidverify.match.doses import DosePairing, PairedDose, of_one_patient, pair_doses
from epidverify.predict.choice import model_for
from epidverify.predict.dose import field_grid, predict_dose
from epidverify.verify.bench import Bench
from epidverify.verify.result import PlanResult, UnusedFile

_SPACING_MM = 2.0
# Far enough beyond the field to see the other beams of a sum.
_REACH_MM = 140.0
_MOST_CAUSES = 2
_ARRAY = "it is an array's measurement, too coarse for a verdict: compare it with `gamma`"
_OTHER_PATIENT = "it is of another patient"


@dataclass(frozen=True)
class ReferenceOptions:
    """`ssd_mm` and `depth_mm` are the user's word for files that state none. `table` names their beams."""

    paths: Sequence[Path]
    ssd_mm: float | None = None
    depth_mm: float | None = None
    table: Path | None = None


class ReferenceDoses:
    """A patient's doses are read when the first of their beams is judged."""

    def __init__(self, options: ReferenceOptions, inputs: Inventory, read: ReadOptions, bench: Bench) -> None:
        rows = read_dose_table(options.table) if options.table else []
        stated = StatedSetup(options.ssd_mm, options.depth_mm)
        files, self._unusable = dose_files(discover(options.paths, read), stated, inputs.plan_files)
        self._unusable += [UnusableDose(file.source.name, _ARRAY) for file in files if file.is_array]
        self._files = [file for file in files if not file.is_array]
        if not self._files and not self._unusable:
            raise InputError(
                f"{', '.join(map(str, options.paths))}: there is no dose to compare with: give RT Doses with "
                "their plan, or Monaco or XiO planes"
            )
        self._table, self._bench = rows_by_file(rows, self._files, self._unusable), bench
        self._recipients = {beam: self._recipient(plan, beam) for plan in inputs.plans for beam in plan.beams}
        self._pairings: dict[str, DosePairing] = {}

    def for_beam(self, beam: Beam, quality: BeamQuality) -> PairedDose:
        """Raises an EpidVerifyError with the cause where there is none. The prediction never stands in."""
        if self._bench.model_used(quality).dose_is_nominal:
            raise MachineError(
                f"the machine's Gy at {quality} are nominal, and their error could hide a wrong output from "
                "the reference: commission it with --reference-dose, or with beam data that has one"
            )
        recipient = self._recipients[beam]
        pairing = self._pairing(recipient.patient_id)
        if found := pairing.paired.get(recipient):
            return found
        causes = [f"{r.file.source.name}: {r.reason}" for r in pairing.refusals if recipient in r.meant_for]
        causes = causes or [
            f"{file.file}: {file.reason}" for file in self._unused(recipient.patient_id, True)
        ]
        more = [f"{len(causes) - _MOST_CAUSES} more files were not used"] * (len(causes) > _MOST_CAUSES)
        listed = "; ".join([*causes[:_MOST_CAUSES], *more]) or "export its dose too"
        raise InputError(f"no reference dose was found for this beam: {listed}")

    def recorded(self, result: PlanResult, plan: Plan) -> PlanResult:
        """The result with what the user stated, and with the doses that served no beam."""
        stated = (
            f"SSD {used.ssd_mm:.0f} mm and depth {used.depth_mm:.0f} mm for reference doses that state none"
            for used in (beam.reference for beam in result.beams)
            if used and used.setup_from_user
        )
        listed = {file.file for file in result.unused_files}
        unused = (file for file in self._unused(plan.patient.id, False) if file.file not in listed)
        return result.model_copy(
            update={
                "compared_with": "reference",
                "stated_by_user": (*result.stated_by_user, *dict.fromkeys(stated)),
                "unused_files": (*result.unused_files, *unused),
            }
        )

    def _unused(self, patient_id: str, only_unplaced: bool) -> Iterator[UnusedFile]:
        """Another patient's file is left to that patient's result, if there is one."""
        pairing = self._pairing(patient_id)
        used = {found.file for found in pairing.paired.values()}
        refused = {r.file: r for r in pairing.refusals if not (only_unplaced and r.meant_for)}
        for file in (file for file in refused if file not in used):
            yield UnusedFile(file=file.source.name, reason=refused[file].reason)
        patients = {recipient.patient_id for recipient in self._recipients.values()}
        others = [
            UnusableDose(file.source.name, _OTHER_PATIENT, file.patient_id)
            for file in self._files
            if not of_one_patient(file.patient_id, patient_id)
        ]
        for each in (*self._unusable, *others):
            if of_one_patient(each.patient_id, patient_id):
                yield UnusedFile(file=each.name, reason=each.reason)
            elif not any(of_one_patient(each.patient_id, other) for other in patients):
                yield UnusedFile(file=each.name, reason=_OTHER_PATIENT)

    def _pairing(self, patient_id: str) -> DosePairing:
        if patient_id not in self._pairings:
            files = [file for file in self._files if of_one_patient(file.patient_id, patient_id)]
            others = {file.source.name for file in self._files} - {file.source.name for file in files}
            table = {name: rows for name, rows in self._table.items() if name not in others}
            self._pairings[patient_id] = pair_doses(files, list(self._recipients.values()), table)
        return self._pairings[patient_id]

    def _recipient(self, plan: Plan, beam: Beam) -> Recipient:
        names, predict = (plan.uid, plan.label, plan.source.name), partial(self._predicted, beam)
        title = f"beam {beam.number} of {plan.label or plan.uid}"
        return Recipient(title, plan.uid, names, plan.patient.id, beam, (), predict)

    def _predicted(self, beam: Beam) -> Dose:
        model = model_for(self._bench.machine, self._bench.quality_of(beam), beam)
        grid, _ = field_grid(beam, _SPACING_MM).extended_to(Box(0, 0, 0, 0).grown(_REACH_MM))
        return predict_dose(beam, model, grid)
