"""Measured or calculated doses as the targets of training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from epidverify.core.criteria import Record
from epidverify.core.errors import InputError
from epidverify.core.plan import Plan
from epidverify.formats.discovery import discover
from epidverify.formats.doses.beam_doses import dose_files
from epidverify.formats.doses.phantom import StatedSetup
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.learn.examples import Example
from epidverify.match.dose_content import Recipient
from epidverify.match.dose_table import read_dose_table, rows_by_file
from epidverify.match.doses import Method, PairedDose, pair_doses


@dataclass(frozen=True)
class TargetOptions:
    """The user's word, for files that are silent. `gy_per_unit` is for arrays without a dose calibration.

    `plans_in` is searched for a dose's plan that does not lie beside it: give the images' paths.
    """

    ssd_mm: float | None = None
    depth_mm: float | None = None
    gy_per_unit: float | None = None
    table: Path | None = None
    plans_in: Sequence[Path] = ()
    read: ReadOptions = NO_OPTIONS


class TargetRow(Record):
    """A pair, or with a `reason` a file or an image that stayed unpaired.

    `likeness` is 1 where the target equals the prediction, and `margin` is its lead over the next beam.
    """

    file: str | None = None
    image: str | None = None
    reason: str | None = None
    sha256: str | None = None
    kind: str | None = None
    is_array: bool = False
    simulated: bool = False
    beam_number: int | None = None
    method: Method | None = None
    likeness: float | None = None
    margin: float | None = None
    stated_by_user: tuple[str, ...] = ()


def with_targets(
    examples: Sequence[Example], paths: Sequence[Path], options: TargetOptions | None = None
) -> tuple[list[Example], list[TargetRow]]:
    """The examples that found a target, with it in the prediction's place, and the pairing.

    An example without one is left out, since its prediction would undo the model's independence. The
    repeats of a beam share its target. `Example.plan` must be the plan's UID.
    """
    options = options or TargetOptions()
    table = read_dose_table(options.table) if options.table else []
    inventory = discover(paths, options.read)
    other_plans = discover(options.plans_in, options.read).plan_files if inventory.doses or table else {}
    stated = StatedSetup(options.ssd_mm, options.depth_mm, options.gy_per_unit, "--target")
    files, unusable = dose_files(inventory, stated, other_plans)
    if not files and not unusable:
        raise InputError(
            f"{', '.join(map(str, paths))}: there is no array file or dose: give PTW mcc, MapCHECK or "
            "IBA opg files, RT Doses, or Monaco or XiO planes"
        )
    plans = {plan.uid: plan for plan in (*inventory.plans, *other_plans)}
    recipients = {_recipient(example, plans.get(example.plan)): example for example in examples}
    pairing = pair_doses(files, list(recipients), rows_by_file(table, files, unusable))

    paired, rows = [], []
    for recipient, example in recipients.items():
        if found := pairing.paired.get(recipient):
            paired.append(replace(example, target=found.dose.readings.shifted(*example.offset_mm)))
            rows.append(_row(example, found))
    used = {row.file for row in rows}
    refused = [(refusal.file.source.name, refusal.reason) for refusal in pairing.refusals]
    refused += [(file.name, file.reason) for file in unusable]
    rows += [
        TargetRow(file=name, reason=reason) for name, reason in dict(refused).items() if name not in used
    ]
    rows += [
        TargetRow(image=example.name, beam_number=example.beam.number, reason="no target was paired with it")
        for recipient, example in recipients.items()
        if recipient not in pairing.paired
    ]
    return paired, rows


def _recipient(example: Example, plan: Plan | None) -> Recipient:
    return Recipient(
        title=f"beam {example.beam.number} of {example.name}",
        plan_uid=example.plan,
        plan_names=(example.plan, plan.label, plan.source.name) if plan else (example.plan,),
        patient_id=plan.patient.id if plan else example.acquisition.patient.id,
        beam=example.beam,
        images=(example.name,),
        predict=partial(example.in_gantry_frame, example.target.dose),
    )


def _row(example: Example, found: PairedDose) -> TargetRow:
    setup, factor = found.dose.setup, found.dose.gy_per_unit
    stated = [f"SSD {setup.ssd_mm:g} mm, depth {setup.depth_mm:g} mm"] if setup.from_user else []
    return TargetRow(
        file=found.file.source.name,
        image=example.name,
        sha256=found.file.source.sha256,
        kind=found.file.kind,
        is_array=found.file.is_array,
        simulated=found.file.simulated,
        beam_number=example.beam.number,
        method=found.method,
        likeness=found.likeness,
        margin=found.margin,
        stated_by_user=(*stated, *([f"{factor:g} Gy for each unit"] if factor else [])),
    )
