"""A new fit beside the one that it would replace, and what speaks against replacing it.

The earlier images are seldom at hand. So the earlier model makes images of fields like them, and both
models convert and predict those.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import clean
from epidverify.convert.correction import corrected
from epidverify.core.arrays import Floats
from epidverify.core.beams import open_field
from epidverify.core.criteria import Tolerances
from epidverify.core.errors import MachineError
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition, PanelType, PortalImage
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.core.resample import interpolate
from epidverify.core.source import SourceFile
from epidverify.machine import format_1
from epidverify.machine.beam import BeamModel
from epidverify.machine.machine import DISTANCE_TOLERANCE_MM, Calibration, Machine, QualityModel
from epidverify.machine.offset import harmonics
from epidverify.machine.panel import PanelModel
from epidverify.predict.dose import predict_dose, reference_gy_per_mu
from epidverify.predict.signal import predict_signal

MOST_MOVE_PERCENT = 2.0
_SMALLEST_SIDE_MM, _PENUMBRA_MM = 40.0, 8.0
# In a gap of this width, 2 % of dose is about 0.25 mm: half of the usual tolerance.
_SWEPT_GAP_MM = 10.0
_PIXEL_MM, _SAMPLE_MM = 1.0, 2.0
# A field's dose has moved by as much as this share of its points stays within.
_POINTS_SHARE = 0.95
# The off-axis response has a knot every 12 mm, so equal fields can end one knot apart.
_REACH_MARGIN_MM = 20.0
_CHAMBER_VALUES = (
    ("transmission_percent", "Chamber's leaf transmission", "%"),
    ("dosimetric_gap_mm", "Chamber's dosimetric leaf gap", "mm"),
)


@dataclass(frozen=True)
class Change:
    """One row of the comparison. An `adverse` one needs the user's word."""

    what: str
    stored: str
    new: str
    adverse: bool


@dataclass(frozen=True)
class Replacement:
    quality: BeamQuality
    changes: tuple[Change, ...]

    @property
    def objections(self) -> list[str]:
        return [f"{each.what}: {each.new} against {each.stored}" for each in self.changes if each.adverse]


class NotReplaced(MachineError):
    """A new fit rests on less than the stored one or moves its doses, and nobody asked to replace that."""

    def __init__(self, replacements: Sequence[Replacement]) -> None:
        self.replacements = tuple(replacements)
        qualities = " and ".join(str(each.quality) for each in replacements if each.objections)
        super().__init__(
            f"nothing was changed, as the new fit of {qualities} rests on less than the stored one, "
            "or moves its doses"
        )

    def __reduce__(self) -> tuple[type["NotReplaced"], tuple[tuple[Replacement, ...]]]:
        return NotReplaced, (self.replacements,)


def compare_fits(before: Machine, after: Machine, quality: BeamQuality) -> Replacement:
    """Compare a quality that both machines have."""
    old, new = (machine.qualities[str(quality)] for machine in (before, after))
    changes = list(_beam_data(old.beam, new.beam))
    if old.calibration and new.calibration:
        changes += _images(old.beam, old.calibration, new.beam, new.calibration)
        changes += _positions(old.calibration, new.calibration)
        changes += _doses(before, quality, old, new)
    if not old.beam.dose_is_nominal:
        old_gy, new_gy = (100 * reference_gy_per_mu(model.beam) for model in (old, new))
        moved = 100 * abs(new_gy / old_gy - 1) > MOST_MOVE_PERCENT
        changes.append(Change("Reference dose at 50 mm", f"{old_gy:.3f} Gy", f"{new_gy:.3f} Gy", moved))
    return Replacement(quality, tuple(changes))


def _beam_data(old: BeamModel, new: BeamModel) -> Iterator[Change]:
    was, now = (beam.beam_data or format_1.beam_data_record(beam) for beam in (old, new))
    if old.from_beam_data:
        for kind in ("profiles", "depth_doses", "outputs"):
            before, after = getattr(was, kind), getattr(now, kind)
            if before:
                yield Change(f"Beam data, {kind.replace('_', ' ')}", str(before), str(after), after < before)
        if was.smallest_field_mm:
            sides_mm = was.smallest_field_mm, now.smallest_field_mm
            stored, fitted = (f"{mm:.3g} mm" if mm else "none" for mm in sides_mm)
            larger = (now.smallest_field_mm or math.inf) > was.smallest_field_mm
            yield Change("Beam data, smallest field", stored, fitted, larger)
    for name, what, unit in _CHAMBER_VALUES:
        before, after = (each.chamber and getattr(each.chamber, name) for each in (was, now))
        if before is not None:
            yield Change(
                what, f"{before:g} {unit}", "none" if after is None else f"{after:g} {unit}", after is None
            )


def _images(old_beam: BeamModel, old: Calibration, new_beam: BeamModel, new: Calibration) -> Iterator[Change]:
    def count(what: str, before: int | None, after: int) -> Change:
        # Format 1 may not state a count, but it held out one image of every aperture except the largest.
        least = old.spread.held_out_images + 1 if before is None else before
        return Change(what, f"at least {least}" if before is None else str(before), str(after), after < least)

    def both(what: str, words: Callable[[Calibration], str], adverse: bool) -> Change:
        return Change(what, words(old), words(new), adverse)

    was, now = old.record, new.record
    if now:
        yield count("Images", was.images if was else format_1.image_count(old_beam), now.images)
        yield count("Different apertures", was.apertures if was else None, now.apertures or 0)
    if was and now:
        yield count("Images with moving leaves", was.modulated_images, now.modulated_images)
    leaves, had, has = {True: "fitted", False: "typical"}, _shows_leaves(old_beam), _shows_leaves(new_beam)
    yield Change("Leaves", leaves[had], leaves[has], had and not has)
    shorter = _reach_mm(new) < _reach_mm(old) - _REACH_MARGIN_MM
    yield both("Fields reach off axis", lambda each: f"{_reach_mm(each):.0f} mm", shorter)
    fewer = len(_shared_mm(old, new)) < len(old.distances_mm)
    yield both("Panel distances", lambda each: ", ".join(f"{mm:.0f} mm" for mm in each.distances_mm), fewer)
    if old.simulated != new.simulated:
        yield both("Kind of images", lambda each: "simulated" if each.simulated else "real", new.simulated)


def _shows_leaves(beam: BeamModel) -> bool:
    return bool(beam.leaves.extra_gap_by_pair_mm)


def _reach_mm(calibration: Calibration) -> float:
    """How far from the panel's centre the corners of the fitted fields lay, at the isocentre."""
    panel = calibration.panel
    return panel.flood_correction.radii_mm[-1] * 1000 / panel.flood_distance_mm


def _shared_mm(old: Calibration, new: Calibration) -> list[float]:
    return [
        mm
        for mm in old.distances_mm
        if min(abs(mm - own) for own in new.distances_mm) <= DISTANCE_TOLERANCE_MM
    ]


def _positions(old: Calibration, new: Calibration) -> Iterator[Change]:
    terms = harmonics(np.arange(0.0, 360, 90))
    before, after = (terms @ np.transpose([each.offset.x_mm, each.offset.y_mm]) for each in (old, new))
    apart_mm = np.hypot(*(after - before).T)
    worst = int(np.argmax(apart_mm))
    shown = (f"{mm[worst, 0]:+z.1f}, {mm[worst, 1]:+z.1f} mm" for mm in (before, after))
    moved = bool(apart_mm[worst] > Tolerances().shift_mm)
    yield Change(f"Panel offset at gantry {90 * worst}°", next(shown), next(shown), moved)


def _doses(machine: Machine, quality: BeamQuality, old: QualityModel, new: QualityModel) -> Iterator[Change]:
    if not (machine.panel and old.calibration and new.calibration):
        return
    # The first measured dose takes the place of nominal Gy in both doses alike, and so changes no verdict.
    scale = reference_gy_per_mu(old.beam) / reference_gy_per_mu(new.beam) if old.beam.dose_is_nominal else 1
    panels = old.calibration.panel, new.calibration.panel
    for beam, half_mm in _fields(machine, quality, old.beam, old.calibration):
        inside = Grid.centred(half_mm - _PENUMBRA_MM, _SAMPLE_MM)
        ratios = [
            _converted_ratio(beam, (old.beam, new.beam), panels, machine.panel, sid_mm, inside)
            for sid_mm in _shared_mm(old.calibration, new.calibration)
        ]
        predicted = predict_dose(beam, new.beam, inside).gy / predict_dose(beam, old.beam, inside).gy
        # A verdict follows the two doses' ratio, so moves in opposite directions add up.
        for what, each in (
            ("measured dose", [scale * ratio for ratio in ratios]),
            ("predicted dose", [scale * predicted]),
            ("dose ratio", [ratio / predicted for ratio in ratios]),
        ):
            if each:
                percent = max(map(_move_percent, each), key=abs)
                shown = f"{100 + percent:.1f} %"
                yield Change(f"{beam.name}, {what}", "100 %", shown, abs(percent) > MOST_MOVE_PERCENT)


def _move_percent(ratios: Floats) -> float:
    percents = sorted((100 * (ratios.ravel() - 1)).tolist(), key=abs)
    return float(percents[int(_POINTS_SHARE * len(percents))])


def _fields(
    machine: Machine, quality: BeamQuality, beam: BeamModel, calibration: Calibration
) -> Iterator[tuple[Beam, float]]:
    """Fields that the stored fit has seen the like of, each with half of its side."""
    half_mm = round(max(_reach_mm(calibration) / math.sqrt(2), _SMALLEST_SIDE_MM / 2))
    if machine.panel:
        on_panel_mm = min(machine.panel.rows, machine.panel.columns) * machine.panel.pixel_mm / 2
        half_mm = min(half_mm, int(on_panel_mm * 1000 / max(calibration.distances_mm)))

    def square(half_mm: float) -> Beam:
        field = open_field(quality, (-half_mm, half_mm), (-half_mm, half_mm))
        return replace(field, name=f"{2 * half_mm:.0f} mm square")

    yield square(half_mm), half_mm
    if machine.mlc and _shows_leaves(beam):
        half_mm = min(half_mm, 50)
        trailing_mm = np.array([[-half_mm - _SWEPT_GAP_MM], [half_mm]])
        layers = tuple(
            replace(
                layer,
                bank1_mm=layer.bank1_mm + trailing_mm,
                bank2_mm=layer.bank2_mm + trailing_mm + _SWEPT_GAP_MM,
            )
            for layer in machine.mlc.closed_layers()
        )
        yield replace(square(half_mm), name=f"{_SWEPT_GAP_MM:g} mm sweeping gap", layers=layers), half_mm


def _converted_ratio(
    beam: Beam,
    beams: tuple[BeamModel, BeamModel],
    panels: tuple[PanelModel, PanelModel],
    panel: PanelType,
    sid_mm: float,
    inside: Grid,
) -> Floats:
    """The second model's dose over the first's, from the image that the first expects of the beam.

    Each has its correction from the plan, as in a verification.
    """
    facts = Acquisition(SourceFile(beam.name), "", panel, sid_mm)
    nx, ny = (
        round(count * panel.pixel_mm * 1000 / sid_mm / _PIXEL_MM) for count in (panel.columns, panel.rows)
    )
    pixels = Grid((1 - nx) / 2 * _PIXEL_MM, (1 - ny) / 2 * _PIXEL_MM, _PIXEL_MM, _PIXEL_MM, nx, ny)
    image = clean(PortalImage(facts, predict_signal(beam, beams[0], panels[0], facts, pixels)))

    def measured_gy(beam_model: BeamModel, panel_model: PanelModel) -> Floats:
        alone = AnalyticConverter(beam_model, panel_model).dose_of(image, facts)
        views = beam_model, panel_model.seen(beam_model, beam.meterset_mu)
        predicted, panel_view = (predict_dose(beam, view, inside) for view in views)
        return corrected(
            Dose(inside, interpolate(alone.gy, alone.grid, inside)), predicted, panel_view, (0, 0)
        ).gy

    before, after = map(measured_gy, beams, panels)
    return after / before
