"""What changed in a fraction, from its images through the patient. docs/transit.md gives the rules.

Everything works on the logarithm of measured over expected dose, in which a change of output is a constant,
and tissue adds in proportion to its thickness.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from pydantic import Field
from scipy import ndimage

from epidverify.compare.transmission import smoothed, transmission_of
from epidverify.core.arrays import Floats, Mask
from epidverify.core.criteria import Record
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam
from epidverify.diagnose.records import Finding, FindingKind, place_text
from epidverify.patient.geometry import BeamView

SPACING_MM = 2.0
# The field is where the bare panel would get this share of its maximum.
_FIELD_SHARE = 0.3
# Anatomy is read at this resolution. What is finer is put down to the leaves, or to nothing.
_ANATOMY_MM = 4.0
# A beam that passes is explained only from this RMS difference on. Everyday set-up stays below it.
_NOTED = 0.03
# A named cause leaves no more than this share of the squared difference.
_LEFT_SHARE = 0.3
# The couch alone lets this much through, and a limb less.
UNATTENUATED = 0.85
# A part of the field that misses the patient, and is clear of the skin by more than a set-up error.
_BESIDE_PATIENT, _CLEAR_OF_SKIN_MM, _BESIDE_MM2 = 0.93, 6.0, 150.0
# One place or beam counts as unchanged if it has under this share of another's change, and under this much.
_UNCHANGED_SHARE, _UNCHANGED = 0.3, 0.025
# An everyday set-up is off by less than this, and leaves the beams' levels closer to each other than this.
_EVERYDAY_MM, _BEAMS_DIFFER = 7.0, 0.07
# No loss of weight, gas or bolus is thicker, and no set-up is further off.
_MOST_TISSUE_MM, _MOST_SHIFT_MM = 80.0, 30.0
# An arc this long enters the patient from every side, so about half of any tissue lies before the isocentre.
_ALL_ROUND_DEG = 300.0
_AXIS_MM = 10.0
# To be fitted, a shift of the usual size must gain this share of the pattern, and more than the noise.
_USUAL_SHIFT_MM, _DAMPING, _NOISE, _STEPS = 10.0, 0.05, 0.003, 3
# A difference goes both ways if its lesser sign has this share of its square.
_BOTH_WAYS_SHARE = 0.15
# Two beams less than 35° apart do not see along themselves. From 12° off an axis, directions get mixed.
_SEEN_SHARE, _ASLANT = 0.09, 0.2
_DIRECTIONS = (
    ("to the right", "to the left"),
    ("anterior", "posterior"),
    ("inferior", "superior"),
)
_SIDES = (("right", "left"), ("anterior", "posterior"), ("inferior", "superior"))


class Change(Finding):
    """`values` has each size by a name with its unit, as `output_percent`, `tissue_mm` or `left_mm`."""

    values: dict[str, float] = Field(default_factory=dict)


class IsocentreDose(Record):
    """The change of dose at the isocentre. An image cannot tell on which side of it the tissue changed."""

    percent: float
    low_percent: float
    high_percent: float


@dataclass(frozen=True, eq=False)
class TransitImages:
    """One beam's planes on one grid of SPACING_MM.

    `delivered` is the linac's own account of its dose over the plan's, with `delivered_text` to say it.
    1 mm of water takes the share `per_mm` of the dose behind the patient, and `dose_per_mm` of that inside.
    `shifted` gives the logarithm of the change for a patient who has moved along DICOM's x, y and z, where
    a CT tells that. `wider_gy` predicts the bare panel with each leaf gap 1 mm wider. If what is expected
    `is_in_doubt`, no difference from it is put down to the patient or the output.
    """

    beam: Beam
    grid: Grid
    bare_gy: Floats
    expected_gy: Floats
    measured_gy: Floats
    known: Mask
    per_mm: Floats | float
    dose_per_mm: float
    wider_gy: Callable[[], Floats]
    is_held: bool
    is_other_field: bool = False
    mu_is_known: bool = False
    has_bolus: bool = False
    is_baseline: bool = True
    is_in_doubt: bool = False
    delivered: Floats | None = None
    delivered_text: str = ""
    shifted: Callable[[Floats], Floats] | None = None


@dataclass
class Explanation:
    changes: list[Change] = field(default_factory=list)
    isocentre: IsocentreDose | None = None


class _Difference:
    """One beam's difference, without what the linac accounts for and without a small shift of the panel."""

    def __init__(self, images: TransitImages) -> None:
        self.images, top_gy = images, images.bare_gy.max()
        self.field = images.known & (images.bare_gy > _FIELD_SHARE * top_gy)
        self.weights = self.field * (images.bare_gy / top_gy) ** 2
        self.raw = self.log(images.measured_gy, images.expected_gy)
        self.of_linac = np.zeros_like(self.raw)
        # The linac reports an error that the image does not show, so something else may be hiding it.
        self.belies_linac = False
        if images.delivered is not None:
            own = np.log(np.maximum(images.delivered, 1e-3)) * self.field
            if self.rms(own) > _UNCHANGED:
                self.belies_linac = self.rms(self.raw - own) >= self.rms(self.raw)
                self.of_linac = self.of_linac if self.belies_linac else own
        self.whole = self._without_panel_shift(self.raw - self.of_linac)
        self.smooth = self.blurred(self.whole)
        self.mean = self.average(self.whole)

    def log(self, gy: Floats, other_gy: Floats) -> Floats:
        least_gy = 1e-3 * self.images.expected_gy.max()
        return np.asarray(np.log(np.maximum(gy, least_gy) / np.maximum(other_gy, least_gy)) * self.field)

    def average(self, values: Floats | float, where: Mask | Floats | bool = True) -> float:
        weights = self.weights * where
        return float((values * weights).sum() / max(weights.sum(), 1e-12))

    def share(self, part: Mask) -> float:
        return float(self.weights[part].sum() / self.weights.sum())

    def rms(self, values: Floats) -> float:
        return math.sqrt(self.average(values**2))

    def quantile(self, values: Floats, share: float) -> float:
        order = np.argsort(values[self.field])
        weights = np.cumsum(self.weights[self.field][order])
        return float(values[self.field][order][np.searchsorted(weights, share * weights[-1])])

    def blurred(self, values: Floats) -> Floats:
        return np.asarray(smoothed(values, self.weights, _ANATOMY_MM / SPACING_MM) * self.field)

    def _without_panel_shift(self, values: Floats) -> Floats:
        """Found from the fine detail alone, which is the leaves' and not the patient's."""
        bare_gy = self.images.bare_gy
        slopes = np.array(np.gradient(bare_gy, SPACING_MM)) / np.maximum(bare_gy, 1e-9) * self.field
        root = np.sqrt(self.weights[self.field])
        fine = [(each - self.blurred(each))[self.field] * root for each in (*slopes, values)]
        shift_mm = np.linalg.lstsq(np.column_stack(fine[:-1]), fine[-1])[0].clip(-3, 3)
        return np.asarray(values - np.tensordot(shift_mm, slopes, 1))

    def transmission(self, gy: Floats) -> Floats:
        return transmission_of(self.images.bare_gy, gy, self.images.known, SPACING_MM, _ANATOMY_MM).share

    @cached_property
    def expected_transmission(self) -> Floats:
        return self.transmission(self.images.expected_gy)

    @property
    def outside_share(self) -> float:
        """How much of the squared difference lies at the field's rim and beyond, where leaves put it."""
        images = self.images
        expected_gy = images.expected_gy * np.exp(self.mean)
        if self.of_linac.any() and images.delivered is not None:
            expected_gy = expected_gy * images.delivered
        outside = ((images.measured_gy - expected_gy) ** 2)[images.known & ~self.field].sum()
        inside = ((images.expected_gy * np.exp(self.of_linac) * np.expm1(self.whole)) ** 2).sum()
        return float(outside / max(outside + inside, 1e-30))

    def shifted(self, mm: Floats) -> Floats:
        """Without a CT, the anatomy in the baseline moves. An arc keeps that only along the gantry's axis."""
        if self.images.shifted:
            return self.blurred(self.images.shifted(mm))
        beam = self.images.beam
        try:
            x_mm, y_mm, _ = BeamView.of(beam, beam.gantry_deg[0]).axes @ mm
        except InputError:
            return np.zeros_like(self.raw)
        anatomy = np.log(np.maximum(self.expected_transmission, 1e-3))
        pixels = np.array([y_mm, 0 if beam.is_arc else x_mm]) / SPACING_MM
        return np.asarray((ndimage.shift(anatomy, pixels, order=1, mode="nearest") - anatomy) * self.field)

    @cached_property
    def beside_patient(self) -> Mask | None:
        """The part of the field that misses the patient, if there is enough of it."""
        in_patient = self.field & (self.expected_transmission < _BESIDE_PATIENT)
        near = ndimage.binary_dilation(in_patient, iterations=round(_CLEAR_OF_SKIN_MM / SPACING_MM))
        beside = self.field & ~near
        return beside if beside.sum() * SPACING_MM**2 >= _BESIDE_MM2 else None


def explain(beams: Sequence[TransitImages]) -> list[Explanation]:
    """For the beams of one fraction, which share the patient's position and the linac's output."""
    found = {_Difference(images): Explanation() for images in beams}
    open_cases = []
    for each, explanation in found.items():
        if not each.field.any():
            continue
        if each.of_linac.any():
            percent = _percent(each.average(each.of_linac))
            text = f"the linac did not give the beam as planned: {each.images.delivered_text}"
            explanation.changes.append(_change(each, "delivery", percent, "%", text, output_percent=percent))
        if gross := _gross_change(each):
            explanation.changes += [] if each.of_linac.any() and gross.kind == "other_field" else [gross]
        else:
            open_cases.append(each)
    shift = _Shift(open_cases)
    for each in open_cases:
        is_wanted = each.images.is_held and not each.of_linac.any()
        change = _cause(each, open_cases, shift) if is_wanted or each.rms(each.smooth) >= _NOTED else None
        if change and (change.kind != "unexplained" or each.images.is_held):
            found[each].changes.append(change)
        is_unsure = each.images.is_in_doubt or each.belies_linac
        found[each].isocentre = None if is_unsure else _at_isocentre(each, change)
    return list(found.values())


def _change(
    each: _Difference, kind: FindingKind, value: float, unit: str, text: str, **sizes: float
) -> Change:
    held = each.images.is_held
    return Change(kind=kind, value=value, sigma=None, unit=unit, text=text, past_tolerance=held, values=sizes)


def _percent(logarithm: float) -> float:
    return 100 * math.expm1(logarithm)


def _gross_change(each: _Difference) -> Change | None:
    images, percent = each.images, _percent(each.mean)
    if images.is_other_field:
        text = "the field does not have this beam's shape: another plan, a part of the beam, or other leaves"
        return _change(each, "other_field", percent, "%", text)
    if abs(each.mean) < -math.log(UNATTENUATED):
        return None
    now, then = each.transmission(images.measured_gy / np.exp(each.of_linac)), each.expected_transmission
    if _is_bare(each, now) and each.average(then) < UNATTENUATED:
        return _change(
            each, "no_patient", percent, "%", "no patient was in the beam: the image is the bare panel's"
        )
    if images.is_baseline and _is_bare(each, then) and each.average(now) < UNATTENUATED**2:
        text = "the baseline shows no patient in the beam, and this image may show one"
        return _change(each, "baseline_without_patient", percent, "%", text)
    return None


def _is_bare(each: _Difference, transmission: Floats) -> bool:
    low, high = (each.quantile(transmission, share) for share in (0.1, 0.9))
    return UNATTENUATED <= low <= high <= 1 / UNATTENUATED


class _Shift:
    """The one shift of the patient that best fits the pattern of all beams, whatever their levels."""

    def __init__(self, beams: Sequence[_Difference]) -> None:
        self.beams = beams

    @cached_property
    def mm(self) -> Floats:
        """Along DICOM's x, y and z. A direction that the images hardly show stays 0."""
        # The larger the pattern that is to be explained, the more a weak direction could soak up.
        misfit = sum(_DAMPING * each.rms(each.smooth - each.mean) ** 2 + _NOISE**2 for each in self.beams)
        mm, damping = np.zeros(3), misfit / _USUAL_SHIFT_MM**2
        for _ in range(_STEPS):
            normal, right = damping * np.eye(3), -damping * mm
            for each in self.beams:
                slopes = [(each.shifted(mm + step) - each.shifted(mm - step)) / 4 for step in 2 * np.eye(3)]
                maps = np.array([one - each.average(one) for one in slopes]).reshape(3, -1)
                weighted = maps * (each.weights / each.weights.sum()).ravel()
                normal += weighted @ maps.T
                right += weighted @ (each.smooth - each.shifted(mm)).ravel()
            mm = mm + np.linalg.solve(normal, right)
        return mm

    def left(self, each: _Difference) -> Floats:
        return each.smooth - each.shifted(self.mm)

    @cached_property
    def explains(self) -> bool:
        """Most of the pattern, and most of the whole difference beside the output of an ordinary day."""
        pattern = left_pattern = whole = left_whole = 0.0
        for each in self.beams:
            left = self.left(each)
            level = each.average(left)
            pattern += each.rms(each.smooth - each.mean) ** 2
            left_pattern += each.rms(left - level) ** 2
            whole += each.rms(each.smooth) ** 2
            left_whole += each.rms(left - np.clip(level, -0.01, 0.01)) ** 2
        is_possible = float(np.linalg.norm(self.mm)) <= _MOST_SHIFT_MM
        return is_possible and left_pattern < _LEFT_SHARE * pattern and left_whole < _LEFT_SHARE * whole

    @property
    def text(self) -> str:
        order = [axis for axis in np.argsort(-np.abs(self.mm)) if abs(self.mm[axis]) >= self._least_mm]
        *others, last = (f"{abs(self.mm[a]):.0f} mm {_DIRECTIONS[a][int(self.mm[a] > 0)]}" for a in order)
        return f"{', '.join(others)} and {last}" if others else last

    @property
    def is_aslant(self) -> bool:
        """Whether what the beams cannot see lies aslant, so that a shift along one axis shows along two."""
        seen = np.zeros((3, 3))
        for images in (each.images for each in self.beams):
            with suppress(InputError):
                axes = BeamView.of(images.beam, images.beam.gantry_deg[0]).axes
                rows = (axes if images.shifted else axes[1:2]) if images.beam.is_arc else axes[:2]
                seen += rows.T @ rows
        strengths, directions = np.linalg.eigh(seen)
        unseen = directions[:, strengths < _SEEN_SHARE * strengths.max()]
        return bool(np.abs(np.triu(unseen @ unseen.T, 1)).max() > _ASLANT)

    @property
    def _least_mm(self) -> float:
        largest_mm = float(np.abs(self.mm).max())
        return min(max(2.0, largest_mm / 3), largest_mm)

    @property
    def values(self) -> dict[str, float]:
        return dict(zip(("left_mm", "posterior_mm", "superior_mm"), self.mm.tolist(), strict=True))


def _cause(each: _Difference, beams: Sequence[_Difference], shift: _Shift) -> Change:
    if each.images.is_in_doubt:
        return _unexplained(each, ", which may be the prediction's own error")
    low, high = (each.quantile(each.smooth, share) for share in (0.02, 0.98))
    if each.rms(each.whole - each.smooth) ** 2 > _LEFT_SHARE * each.rms(each.whole) ** 2:
        return _unexplained(each)
    if each.outside_share > _LEFT_SHARE:
        return _unexplained(each)
    if max(-low, high) / each.average(each.images.per_mm) > _MOST_TISSUE_MM:
        return _unexplained(each)
    # A change of tissue goes one way. Only a shift takes tissue from one place or beam to another.
    gained, lost = (sum(b.rms(np.maximum(sign * b.smooth, 0)) ** 2 for b in beams) for sign in (1, -1))
    is_both_ways = min(gained, lost) > _BOTH_WAYS_SHARE * (gained + lost)
    if shift.explains and is_both_ways:
        size_mm = float(np.linalg.norm(shift.mm))
        text = f"the patient lies {shift.text}" + ", compared with the baseline" * each.images.is_baseline
        text += "; a shift along the beam does not show, so the true direction may differ" * shift.is_aslant
        return _change(each, "patient_shift", size_mm, "mm", text, **shift.values)
    gained, lost = (each.rms(np.maximum(sign * each.smooth, 0)) ** 2 for sign in (1, -1))
    if min(gained, lost) > _BOTH_WAYS_SHARE * (gained + lost):
        return _unexplained(each)
    sign = 1 if gained > lost else -1
    if _is_tissue(each, beams, sign, shift) and not _follows_leaves(beams):
        return _tissue(each, sign, shift)
    if each.rms(each.smooth - each.mean) ** 2 > _LEFT_SHARE * each.rms(each.smooth) ** 2:
        return _unexplained(each)
    percent, tissue_mm = _percent(each.mean), -each.mean / each.average(each.images.per_mm)
    dose = f"the linac gave {abs(percent):.1f} % {'more' if percent > 0 else 'less'} dose"
    if any(_shows_output(other, each) for other in beams):
        text = f"{dose}, since the field changed as much where it misses the patient"
        return _change(each, "output", percent, "%", text, output_percent=percent)
    dose += " by its output or its leaves" * each.images.beam.is_modulated
    text = f"either {dose}, or the beam crossed {_thickness(tissue_mm)} all over the field"
    if shift.explains:
        text += f", as it would if the patient lay {shift.text}"
    return _change(each, "output_or_tissue", percent, "%", text, output_percent=percent, tissue_mm=tissue_mm)


def _is_unchanged(change: float, other: float) -> bool:
    """Both have the sign that makes `other` positive."""
    return change < min(_UNCHANGED_SHARE * other, _UNCHANGED)


def _is_tissue(each: _Difference, beams: Sequence[_Difference], sign: int, shift: _Shift) -> bool:
    """Whether some part of the field, or some other beam, shows that the output was as before."""
    if (beside := each.beside_patient) is not None and each.share(~beside) > 0.1:
        return _is_unchanged(*(sign * each.average(each.smooth, part) for part in (beside, ~beside)))
    # An everyday error of set-up must not pass for a part that did not change.
    is_everyday = not shift.explains and np.linalg.norm(shift.mm) <= _EVERYDAY_MM
    for values in (each.smooth, shift.left(each)) if is_everyday else (each.smooth,):
        if not _is_unchanged(each.quantile(sign * values, 0.2), each.quantile(sign * values, 0.98)):
            break
    else:
        return True
    return each.images.mu_is_known and any(
        _is_unchanged(sign * other.mean, sign * each.mean) or sign * (each.mean - other.mean) > _BEAMS_DIFFER
        for other in beams
        if other is not each and other.images.mu_is_known and _can_witness(other, each)
    )


def _can_witness(witness: _Difference, each: _Difference) -> bool:
    """Whether a change of output would show alike in both. A baseline and a prediction differ in level."""
    one, other = witness.images, each.images
    is_sure = not (one.is_in_doubt or witness.belies_linac or each.belies_linac)
    return is_sure and one.beam.quality == other.beam.quality and one.is_baseline == other.is_baseline


def _shows_output(witness: _Difference, each: _Difference) -> bool:
    """Whether the part of one beam that misses the patient changed as much as the whole of another beam."""
    beside = witness.beside_patient
    if beside is None or witness.images.has_bolus or not _can_witness(witness, each):
        return False
    # Where the whole field missed the patient, something may have come into it since.
    if witness.share(~beside) < 0.1 and each.mean < 0:
        return False
    return abs(witness.average(witness.smooth, beside) - each.mean) < _UNCHANGED_SHARE * abs(each.mean)


def _follows_leaves(beams: Sequence[_Difference]) -> bool:
    """A wrong leaf gap changes narrow apertures more than wide ones, and so can look like tissue."""
    maps = [each.blurred(each.log(each.images.wider_gy(), each.images.bare_gy)) for each in beams]
    shared = sum(each.average(each.smooth * own) for each, own in zip(beams, maps, strict=True))
    size = sum(each.rms(own) ** 2 for each, own in zip(beams, maps, strict=True))
    return shared**2 > (1 - _LEFT_SHARE / 2) * size * sum(each.rms(each.smooth) ** 2 for each in beams)


def _thickness(tissue_mm: float) -> str:
    return f"{abs(tissue_mm):.0f} mm {'more' if tissue_mm > 0 else 'less'} tissue"


def _tissue(each: _Difference, sign: int, shift: _Shift) -> Change:
    changed = each.field & (sign * each.smooth > each.quantile(sign * each.smooth, 0.98) / 2)
    tissue_mm = -each.average(each.smooth, changed) / each.average(each.images.per_mm, changed)
    text = f"the beam crossed {_thickness(tissue_mm)} {_where(each, changed)}"
    if shift.explains:
        text += f", as it would if the patient lay {shift.text}"
    change = _change(each, "tissue", tissue_mm, "mm", text, tissue_mm=tissue_mm)
    return change.model_copy(update={"place_mm": _middle_mm(each, changed)})


def _middle_mm(each: _Difference, part: Mask) -> tuple[float, float]:
    rows, columns = np.nonzero(part)
    return float(each.images.grid.x_mm[columns].mean()), float(each.images.grid.y_mm[rows].mean())


def _where(each: _Difference, part: Mask) -> str:
    """In the patient's own directions, where one side of the field is always the same side of the patient."""
    share, place_mm = part.sum() / each.field.sum(), _middle_mm(each, part)
    if share > 0.75:
        return "over most of the field"
    beam, grid, (rows, columns) = each.images.beam, each.images.grid, np.nonzero(each.field)
    off_mm = np.subtract(place_mm, _middle_mm(each, each.field))
    off = off_mm / np.maximum([grid.x_mm[columns].std(), grid.y_mm[rows].std()], SPACING_MM)
    axis = int(np.abs(off).argmax())
    if abs(off[axis]) > 0.5 and (axis == 1 or not beam.is_arc):
        with suppress(InputError):
            toward = np.sign(off[axis]) * BeamView.of(beam, beam.gantry_deg[0]).axes[axis]
            axes = (a for a in np.argsort(-np.abs(toward)) if abs(toward[a]) > 0.5)
            sides = (_SIDES[a][int(toward[a] > 0)] for a in axes)
            amount = "half" if share > 0.35 else "part"
            return f"over the {' '.join(sides)} {amount} of the field, {place_text(*place_mm)}"
    return f"over {100 * share:.0f} % of the field, {place_text(*place_mm)}"


def _unexplained(each: _Difference, remark: str = "") -> Change:
    row, column = np.unravel_index(np.abs(each.smooth * each.weights).argmax(), each.field.shape)
    place_mm = float(each.images.grid.x_mm[column]), float(each.images.grid.y_mm[row])
    percent, rms_percent = _percent(float(each.smooth[row, column])), 100 * each.rms(each.whole)
    text = f"unexplained: the dose differs by {rms_percent:.0f} % RMS, and by {percent:+.0f} % "
    text += place_text(*place_mm) + remark
    change = _change(each, "unexplained", percent, "%", text, rms_percent=rms_percent)
    return change.model_copy(update={"place_mm": place_mm})


def _at_isocentre(each: _Difference, change: Change | None) -> IsocentreDose | None:
    """None where the cause is not known well enough, or the isocentre lies outside the field."""
    grid = each.images.grid
    near = np.exp(-(grid.x_mm**2 + grid.y_mm[:, None] ** 2) / (2 * _AXIS_MM**2))
    kind = change.kind if change else "output_or_tissue"
    if kind in ("unexplained", "patient_shift") or (near * each.field).sum() < 0.1 * near.sum():
        return None
    given = each.average(np.exp(each.of_linac), near)
    seen = each.average(each.whole, near)
    shares = list(_shares_before_isocentre(each, kind))
    low, high = sorted(100 * (given * math.exp(seen * share) - 1) for share in (min(shares), max(shares)))
    return IsocentreDose(percent=(low + high) / 2, low_percent=low, high_percent=high)


def _shares_before_isocentre(each: _Difference, kind: FindingKind) -> Iterator[float]:
    """How much of the change behind the patient can have reached the isocentre."""
    if kind != "tissue":
        yield 1.0
    if kind != "output":
        images = each.images
        before = (0.25, 0.7) if np.ptp(images.beam.gantry_deg) >= _ALL_ROUND_DEG else (0.0, 1.0)
        yield from (share * images.dose_per_mm / each.average(images.per_mm) for share in before)
