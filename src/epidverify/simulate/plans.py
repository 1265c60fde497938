"""Clinical-looking plans for a virtual linac. They treat nobody: no dose in a patient is ever computed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from epidverify.core.arrays import Floats, Mask
from epidverify.core.complexity import plan_complexity
from epidverify.core.errors import InputError
from epidverify.core.plan import Beam, LeafLayer, Patient, Plan
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats.plans.write import derived_uid
from epidverify.simulate import sequencing
from epidverify.simulate.anatomy import SITES, Anatomy, smooth_noise
from epidverify.simulate.linac import VirtualLinac
from epidverify.simulate.sequencing import X_MM, Sequenced

TECHNIQUES = ("step-and-shoot", "sliding-window", "arc")
_FRACTION_MU = 290.0  # of open beam, for 2 Gy deep in a patient
_ARC_POINTS = 178


def plan_of(beams: Sequence[Beam], label: str) -> Plan:
    """Number the beams from 1 and make a plan of them, whose UID and patient follow from its content."""
    beams = [replace(beam, number=number) for number, beam in enumerate(beams, 1)]
    content = [
        (beam.machine_name, str(beam.quality), np.round(values, 3).tobytes())
        for beam in beams
        for values in (
            *(beam.cumulative_mu, beam.gantry_deg, beam.collimator_deg, beam.jaws_x_mm, beam.jaws_y_mm),
            *(bank for layer in beam.layers for bank in (layer.bank1_mm, layer.bank2_mm)),
        )
        if values is not None
    ]
    uid = derived_uid("plan", label, content)
    patient = Patient(f"SIM-{uid[-8:]}", "Simulated^Patient")
    return Plan(SourceFile(label), uid, label[:16], patient, derived_uid("study", uid), tuple(beams))


def template_plan(linac: VirtualLinac) -> Plan:
    """A 100 mm field in each of the linac's qualities: what a clinic would export to describe its linac."""
    return plan_of([linac.open_field(100, quality=quality) for quality in linac.qualities], "template")


def _backing(layer: LeafLayer, in_use: Mask, boundaries_mm: Floats) -> LeafLayer:
    """A second layer, half a leaf aside. Each pair opens as far as the two pairs that it lies behind."""
    low_mm, high_mm = (
        np.pad(np.where(in_use, bank_mm, shut), ((0, 0), (1, 1)), constant_values=shut)
        for bank_mm, shut in ((layer.bank1_mm, np.inf), (layer.bank2_mm, -np.inf))
    )
    banks_mm = np.minimum(low_mm[:, :-1], low_mm[:, 1:]), np.maximum(high_mm[:, :-1], high_mm[:, 1:])
    parked_mm = layer.boundaries_mm[-1]
    return LeafLayer("x", boundaries_mm, *(np.where(np.isinf(mm), parked_mm, mm) for mm in banks_mm))


def _beam(
    linac: VirtualLinac, quality: BeamQuality, leaves: Sequenced, gantry_deg: Floats, collimator_deg: float
) -> Beam:
    """Set the jaws and park the unused leaves, each as that make of linac does."""
    boundaries_mm, in_use = np.array(linac.collimator.boundaries_mm), leaves.in_use
    points, pairs = in_use.shape
    first, stop = in_use.argmax(axis=1), pairs - in_use[:, ::-1].argmax(axis=1)
    jaws_y_mm = np.column_stack([boundaries_mm[first], boundaries_mm[stop]])
    has_x_jaws, has_y_jaws = (mm is not None for mm in linac.collimator.jaw_distances_mm)
    gap_mm = 3.0 if has_y_jaws and not has_x_jaws else 0.5
    shortfall_mm = np.maximum(gap_mm - (leaves.bank2_mm - leaves.bank1_mm), 0)
    banks_mm = np.stack([leaves.bank1_mm - shortfall_mm / 2, leaves.bank2_mm + shortfall_mm / 2])
    if has_x_jaws:
        x1_mm, x2_mm = np.floor(banks_mm[0][in_use].min() - 5), np.ceil(banks_mm[1][in_use].max() + 5)
        jaws_x_mm = np.tile([x1_mm, x2_mm], (points, 1))
        jaws_y_mm = np.tile([jaws_y_mm.min(), jaws_y_mm.max()], (points, 1))
        banks_mm[:, ~in_use] = x1_mm - 8
    elif not has_y_jaws:
        jaws_x_mm = jaws_y_mm = np.tile(boundaries_mm[[0, -1]], (points, 1))
        banks_mm[:, ~in_use] = boundaries_mm[0]
    else:
        # The Y jaws follow each segment, and one more pair stays open behind each of them.
        jaws_x_mm = None
        banks_mm[:, ~in_use] = np.array([[-gap_mm / 2], [gap_mm / 2]])
        for guard, edge in ((np.maximum(first - 1, 0), first), (np.minimum(stop, pairs - 1), stop - 1)):
            banks_mm[:, range(points), guard] = banks_mm[:, range(points), edge]
    first_layer = LeafLayer("x", boundaries_mm, *banks_mm.round(1))
    others = (_backing(first_layer, in_use, mm) for mm in linac.collimator.layers_mm[1:])
    return Beam(
        number=1,
        name=f"G{gantry_deg[0] % 360:03.0f}",
        machine_name=linac.machine_name,
        quality=quality,
        cumulative_mu=leaves.cumulative_mu * round(leaves.cumulative_mu[-1], 1) / leaves.cumulative_mu[-1],
        gantry_deg=np.broadcast_to(gantry_deg, points),
        collimator_deg=np.full(points, collimator_deg),
        jaws_x_mm=jaws_x_mm,
        jaws_y_mm=jaws_y_mm,
        layers=(first_layer, *others),
    )


class _Planner:
    def __init__(self, linac: VirtualLinac, quality: BeamQuality, site: str, seed: int) -> None:
        self._linac, self._quality, self._site = linac, quality, site
        self._seed = [list(SITES).index(site), seed]
        self.random = np.random.default_rng(self._seed)
        self._anatomy = Anatomy(SITES[site], self.random)
        boundaries_mm = np.array(linac.collimator.boundaries_mm)
        self._y_mm = (boundaries_mm[:-1] + boundaries_mm[1:]) / 2

    def _view(self, gantry_deg: float, collimator_deg: float) -> tuple[Floats, Floats]:
        return self._anatomy.seen_from(gantry_deg, collimator_deg, X_MM, self._y_mm[:, None])

    def fixed_beams(self, count: int, segments: int | None, modulation: float) -> list[Beam]:
        """Sliding windows if there are no segments. One seed gives the same pattern at any modulation."""
        random = np.random.default_rng([*self._seed, 1])
        angles_deg = np.arange(count) * 360 / count + random.choice([0, 10, 180])
        if self._site == "breast":  # tangents
            angles_deg = np.where(np.arange(count) % 2, 124, 300) + 8 * (np.arange(count) // 2)
        collimator_deg = float(random.choice([0, 0, 0, 5, 10, 350]))
        beams = []
        for index, gantry_deg in enumerate(np.round(angles_deg) % 360):
            random = np.random.default_rng([*self._seed, 2, index])
            target, allowed = self._view(gantry_deg, collimator_deg)
            ripple = smooth_noise(random, X_MM / 18, self._y_mm[:, None] / 18)
            fluence = target * allowed ** min(2 * modulation, 1.5) * np.exp(modulation * np.tanh(ripple))
            fluence *= _FRACTION_MU / count * random.uniform(0.8, 1.2) / fluence[target > 0].mean()
            if segments is None:
                leaves = sequencing.sliding_window(fluence, int(random.integers(80, 160)))
            else:
                shrink = min(1.0, (0.8 + 2.5 * modulation) / segments)
                leaves = sequencing.step_and_shoot(fluence, segments, shrink, random)
            beams.append(_beam(self._linac, self._quality, leaves, np.array([gantry_deg]), collimator_deg))
        return beams

    def with_complexity(self, count: int, segments: int, score: float) -> list[Beam]:
        """The step-and-shoot beams whose score comes nearest, by bisection on the fluence's modulation."""
        low, high, tried = 0.05, 1.8, []
        for _ in range(6):
            beams = self.fixed_beams(count, segments, (low + high) / 2)
            excess = (plan_complexity(beams) or 0.0) - score
            tried.append((abs(excess), beams))
            if abs(excess) < 0.01:
                break
            low, high = ((low + high) / 2, high) if excess > 0 else (low, (low + high) / 2)
        return min(tried, key=lambda attempt: attempt[0])[1]

    def arcs(self, count: int) -> list[Beam]:
        turn_deg, beams = float(self.random.choice([10, 20, 30, 45])), []
        ends_deg = (300.0, 500.0) if self._site == "breast" else (181.0, 539.0)
        for index in range(count):
            gantry_deg = np.linspace(*ends_deg, _ARC_POINTS).round(2)[:: -1 if index % 2 else 1]
            collimator_deg = 360 - turn_deg if index % 2 else turn_deg
            wanted = np.array([np.multiply(*self._view(angle, collimator_deg)) for angle in gantry_deg])
            leaves = sequencing.arc(wanted, self._y_mm, _FRACTION_MU / count, self.random)
            beam = _beam(
                self._linac, self._quality, leaves, gantry_deg - gantry_deg[0] // 360 * 360, collimator_deg
            )
            beams.append(replace(beam, name=f"Arc {index + 1}"))
        return beams


def make_plan(
    linac: VirtualLinac,
    site: str = "prostate",
    technique: str = "step-and-shoot",
    seed: int = 0,
    *,
    quality: BeamQuality | None = None,
    beams: int | None = None,
    segments: int | None = None,
    complexity: float | None = None,
) -> Plan:
    """A plan for one of SITES in one of TECHNIQUES. What is not given is drawn from the site's range.

    `segments` for each beam and the modulation complexity score aimed at apply to step and shoot.
    """
    for name, value, known in (("site", site, SITES), ("technique", technique, TECHNIQUES)):
        if value not in known:
            raise InputError(f"there is no {name} '{value}': choose from {', '.join(known)}")
    if seed < 0 or not all(1 <= count <= 50 for count in (beams, segments) if count is not None):
        raise InputError("a plan needs a seed of 0 or more, and from 1 to 50 beams and segments")
    usual, planner = SITES[site], _Planner(linac, quality or linac.qualities[0], site, seed)
    usual_beams, usual_segments = (
        int(planner.random.integers(*r, endpoint=True)) for r in (usual.beams, usual.segments)
    )
    score = planner.random.uniform(*usual.complexity)
    if technique == "arc":
        made = planner.arcs(beams or 2)
    elif technique == "sliding-window":
        made = planner.fixed_beams(beams or usual_beams, None, 1 - score)
    else:
        made = planner.with_complexity(beams or usual_beams, segments or usual_segments, complexity or score)
    return plan_of(made, f"{site}-{seed}")
