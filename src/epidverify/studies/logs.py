"""Faults of motion, plan and calibration: is each stopped, and put down to the right one of the three?"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from epidverify.core.beams import between_mu, is_step_and_shoot
from epidverify.core.criteria import Record
from epidverify.core.image import StoredImage
from epidverify.core.log import Origin
from epidverify.core.plan import Beam
from epidverify.formats.discovery import discover
from epidverify.simulate.faults import Fault, with_fault
from epidverify.simulate.files import LOGS, write_log
from epidverify.simulate.linac import VirtualLinac
from epidverify.simulate.plans import plan_of
from epidverify.simulate.timing import step_seconds
from epidverify.studies.errors import exposed_pairs
from epidverify.studies.linacs import CommissionedLinac, StudyBeam
from epidverify.studies.tables import markdown_table
from epidverify.verify.checks.dose import COVERAGE
from epidverify.verify.checks.log import LOG
from epidverify.verify.configuration import Configuration
from epidverify.verify.match import match_files
from epidverify.verify.plan import verify_matched_plan

FAULTLESS = "No fault"
# Each range begins at about one and a half times the fault's tolerance.
_LAG_RMS_MM, _GANTRY_DEG, _SPELL_MM, _LEAF_MM = (1.5, 3.0), (1.5, 5.0), (5.0, 8.0), (1.5, 3.0)
_REPLANNED_MM, _METERSET_PERCENT = (1.0, 3.0), (2.0, 5.0)
_MOST_LAG_POINTS = 10.0
_SIDES = ("X1", "X2")
Maker = Callable[[Beam, VirtualLinac, np.random.Generator], Fault | None]


class LogTrial(Record):
    """`objections` are the names of the checks that held the beam, apart from the panel's coverage."""

    beam: str
    log_format: str
    condition: str
    fault: Fault | None
    objections: tuple[str, ...]
    origins: tuple[Origin, ...]
    reasons: tuple[str, ...]

    @property
    def is_right(self) -> bool:
        return self.origins == (self.fault.lies_in,) if self.fault else not self.objections


def _some_leaf(
    beam: Beam, linac: VirtualLinac, random: np.random.Generator, moving: bool = False
) -> dict[str, object] | None:
    side = int(random.integers(2))
    pairs = exposed_pairs(beam, linac.panel, side, moving) if beam.layers else ()
    return {"side": _SIDES[side], "pair": int(random.choice(pairs)) + 1} if len(pairs) else None


def _signed(random: np.random.Generator, sizes: tuple[float, float]) -> float:
    return round(float(random.choice([-1, 1]) * random.uniform(*sizes)), 2)


def _lag(beam: Beam, linac: VirtualLinac, random: np.random.Generator) -> Fault | None:
    """Of one leaf or of its bank, by as many control points as put that leaf off by a chosen size."""
    if is_step_and_shoot(beam) or not (leaf := _some_leaf(beam, linac, random, moving=True)):
        return None
    fault, wanted_mm = (
        Fault.model_validate({"kind": "leaf_lag", "value": 0.5, **leaf}),
        random.uniform(*_LAG_RMS_MM),
    )
    name, seconds = f"bank{_SIDES.index(str(fault.side)) + 1}_mm", step_seconds(beam) * (beam.step_mu > 0)
    for _ in range(4):
        late, own = (
            getattr(each.layers[0], name)[:, (fault.pair or 0) - 1]
            for each in (with_fault(beam, fault), beam)
        )
        start, end = (late - own)[:-1], (late - own)[1:]
        rms_mm = np.sqrt(np.average((start**2 + start * end + end**2) / 3, weights=seconds))
        fault = fault.model_copy(update={"value": round(float((fault.value or 0) * wanted_mm / rms_mm), 3)})
        if (fault.value or 0) > _MOST_LAG_POINTS:
            return None
    return fault if random.integers(2) else fault.model_copy(update={"pair": None})


def _gantry(beam: Beam, linac: VirtualLinac, random: np.random.Generator) -> Fault | None:
    """A Dynalog does not record an arc's MU, and so cannot show this."""
    if not beam.is_arc or linac.panel.header == "c-series":
        return None
    start = round(random.uniform(5, 50))
    end = round(random.uniform(start + 10, 95))
    return Fault(kind="gantry_lag", value=_signed(random, _GANTRY_DEG), start=start, end=end)


def _spell(beam: Beam, linac: VirtualLinac, random: np.random.Generator) -> Fault | None:
    """One leaf or one bank opens too far, which its opposite cannot prevent."""
    start = round(random.uniform(0, 90))
    tenth = between_mu(beam, beam.meterset_mu * start / 100, beam.meterset_mu * (start + 10) / 100)
    if not beam.is_arc or not (leaf := _some_leaf(tenth, linac, random)):
        return None
    value_mm = round(random.uniform(*_SPELL_MM), 2) * (1 if leaf["side"] == "X2" else -1)
    where = {"kind": "leaf", **leaf} if random.integers(2) else {"kind": "bank", "side": leaf["side"]}
    return Fault.model_validate({"value": value_mm, "start": start, "end": start + 10, **where})


def _other_version(beam: Beam, linac: VirtualLinac, random: np.random.Generator) -> Fault | None:
    """Optimised anew, scaled to other MU, or with one leaf edited. A Dynalog has no MU."""
    way = random.integers(3)
    if way == 0 and linac.panel.header != "c-series":
        return Fault(kind="meterset", value=_signed(random, _METERSET_PERCENT))
    if way == 1 and (fault := _miscalibrated(beam, linac, random)):
        return fault.model_copy(update={"origin": "plan"})
    return Fault(kind="replanned", value=round(random.uniform(*_REPLANNED_MM), 2)) if beam.layers else None


def _miscalibrated(beam: Beam, linac: VirtualLinac, random: np.random.Generator) -> Fault | None:
    leaf = _some_leaf(beam, linac, random)
    return (
        Fault.model_validate({"kind": "leaf", "value": _signed(random, _LEAF_MM), **leaf}) if leaf else None
    )


CONDITIONS: dict[str, Maker] = {
    "A leaf or a bank lags": _lag,
    "The gantry is out of step": _gantry,
    "A fault during a tenth of an arc": _spell,
    "Another version of the plan": _other_version,
    "A miscalibrated leaf": _miscalibrated,
}


def faulty_trials(draw: int, linac: CommissionedLinac, case: StudyBeam) -> list[LogTrial]:
    """The beam with each fault that it can have. `draw` chooses the faults and the noise."""
    trials: list[LogTrial] = []
    for number, (condition, make) in enumerate(CONDITIONS.items(), 1):
        if fault := make(case.beam, linac.linac, np.random.default_rng([case.seed, draw, number])):
            trials += _trial(linac, case, condition, fault, 1000 * case.seed + 10 * draw + number)
    return trials


def faultless_trials(draw: int, linac: CommissionedLinac, case: StudyBeam) -> list[LogTrial]:
    return list(_trial(linac, case, FAULTLESS, None, 1000 * case.seed + 10 * draw))


def _trial(
    linac: CommissionedLinac, case: StudyBeam, condition: str, fault: Fault | None, seed: int
) -> Iterator[LogTrial]:
    """As `verify` judges the image and the log's file. There is no trial of a beam that leaves no log."""
    plan, config = plan_of([case.beam], "study"), Configuration(linac.machine, finds_detectable=False)
    (delivery,) = linac.linac.deliver_plan(plan, [fault] if fault else [], seed)
    with tempfile.TemporaryDirectory() as folder:
        write_log(Path(folder), linac.linac, plan, delivery)
        if not Path(folder, LOGS).exists():
            return
        image = StoredImage(delivery.image.acquisition, lambda: delivery.image)
        inventory = replace(discover([Path(folder)]), plans=(plan,), images=(image,))
        (match,) = match_files(inventory, {image.acquisition.source.name: 1}, config).plans
        result = verify_matched_plan(match, config)
    yield LogTrial(
        beam=case.name,
        log_format=inventory.logs[0].facts.format if inventory.logs else "",
        condition=condition,
        fault=fault,
        objections=tuple(
            dict.fromkeys(c.name for c in result.checks if c.is_objection and c.name != COVERAGE.name)
        ),
        origins=result.beams[0].origins,
        reasons=result.reasons,
    )


def log_tables(trials: Sequence[LogTrial]) -> str:
    def row(name: str, own: Sequence[LogTrial]) -> list[str]:
        counts = (
            len(own),
            sum(bool(trial.objections) for trial in own),
            sum(LOG.name in trial.objections for trial in own),
            sum(trial.is_right for trial in own if trial.fault),
            sum(bool(trial.origins) and not trial.is_right for trial in own),
        )
        return [name, *map(str, counts)]

    rows = [row(name, [trial for trial in trials if trial.condition == name]) for name in CONDITIONS]
    rows.append(row("All faults", [trial for trial in trials if trial.fault]))
    rows.append(row(FAULTLESS, [trial for trial in trials if not trial.fault]))
    heads = ("Fault", "Cases", "Stopped", "The log objects", "Right origin", "Wrong origin")
    formats = Counter(trial.log_format for trial in trials)
    misses = (
        f"- {trial.beam}, {trial.fault.model_dump(exclude_none=True) if trial.fault else 'no fault'}: "
        f"{'; '.join(trial.reasons[:2]) or 'it passed'}\n"
        for trial in trials
        if not trial.is_right
    )
    logs = ", ".join(f"{name} {count}" for name, count in formats.items())
    return f"{markdown_table(heads, rows)}\nLogs: {logs}.\n\nNot right:\n\n{''.join(misses)}"
