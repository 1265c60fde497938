"""Checks of the panel on open fields, after AAPM TG-307. docs/commissioning-plan.md defines each."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from epidverify.core.arrays import Floats, Mask
from epidverify.core.criteria import Record, Verdict
from epidverify.core.grid import Box
from epidverify.core.openings import open_rectangle
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.resample import interpolate

LIMIT_PERCENT = 2.0
LIMIT_MM = 2.0
_SMALLEST_SIDE_MM = 40.0
_CENTRE_MM = 20.0
_REFERENCE_MU = 100.0
_UNIFORM_SIDE_MM, _UNIFORM_MU, _UNIFORM_SHARE, _BLOCK_MM = 80.0, 50.0, 0.8, 10.0

CheckName = Literal["linearity", "uniformity", "position", "repeatability"]


@dataclass(frozen=True, eq=False)
class PanelObservation:
    """One image of a beam.

    `measured` is in the panel's frame, before any offset is applied, and `predicted` is unshifted.
    `offset_mm` is the (x, y) by which the field was found away from its planned place, or None if it was
    not looked for. It must come from this image, and not from a curve fitted to all of them.
    """

    beam: Beam
    measured: Dose
    predicted: Dose
    offset_mm: tuple[float, float] | None


class PanelCheck(Record):
    """`value` is the worst deviation, or None if it was not measured. `detail` says where, or what lacks."""

    name: CheckName
    value: float | None
    limit: float
    unit: str
    images: int
    detail: str

    @property
    def verdict(self) -> Verdict:
        if self.value is None:
            return Verdict.NOT_EVALUATED
        return Verdict.PASS if self.value <= self.limit else Verdict.FAIL

    @property
    def status(self) -> str:
        return "not measured" if self.value is None else str(self.verdict)


@dataclass(frozen=True, eq=False)
class _OpenField:
    seen: PanelObservation
    box: Box

    @property
    def mu(self) -> float:
        return round(self.seen.beam.meterset_mu, 1)

    @property
    def gantry_deg(self) -> int:
        return round(float(self.seen.beam.gantry_deg[0])) % 360

    @property
    def sides_mm(self) -> tuple[float, float]:
        return self.box.x_max_mm - self.box.x_min_mm, self.box.y_max_mm - self.box.y_min_mm

    @property
    def setup(self) -> Hashable:
        """Equal for fields that differ in nothing but their MU."""
        beam = self.seen.beam
        collimator_deg = round(float(beam.collimator_deg[0])) % 360
        return tuple(map(round, astuple(self.box))), collimator_deg, self.gantry_deg, beam.quality

    def __str__(self) -> str:
        return "the {:.0f}×{:.0f} mm field".format(*self.sides_mm)

    def middle(self, width_mm: float, height_mm: float) -> Mask:
        """The pixels in a rectangle about the field's centre, where the field was found."""
        grid, (x_mm, y_mm) = self.seen.measured.grid, self.seen.offset_mm or (0.0, 0.0)
        point = (grid.x_mm - x_mm) + 1j * (grid.y_mm - y_mm)[:, None]
        point *= np.exp(-1j * np.radians(self.seen.beam.collimator_deg[0]))
        point -= complex(self.box.x_min_mm + self.box.x_max_mm, self.box.y_min_mm + self.box.y_max_mm) / 2
        return np.asarray((np.abs(point.real) <= width_mm / 2) & (np.abs(point.imag) <= height_mm / 2))

    def known(self, region: Mask) -> Mask:
        masked = self.seen.measured.masked
        return region if masked is None else region & ~masked

    @cached_property
    def gy_per_mu(self) -> float | None:
        """The measured dose at the field's centre, if the panel saw most of that. No prediction enters."""
        dose, centre = self.seen.measured, self.known(self.middle(_CENTRE_MM, _CENTRE_MM))
        if centre.sum() * dose.grid.dx_mm * dose.grid.dy_mm < _CENTRE_MM**2 / 2:
            return None
        return float(dose.gy[centre].mean(dtype=float)) / self.seen.beam.meterset_mu

    @property
    def is_on_panel(self) -> bool:
        box, panel = self.box, self.seen.measured.grid.box
        corners = np.add.outer([box.x_min_mm, box.x_max_mm], [1j * box.y_min_mm, 1j * box.y_max_mm])
        corners *= np.exp(1j * np.radians(self.seen.beam.collimator_deg[0]))
        inside_x = (panel.x_min_mm < corners.real) & (corners.real < panel.x_max_mm)
        return bool((inside_x & (panel.y_min_mm < corners.imag) & (corners.imag < panel.y_max_mm)).all())


def check_panel(observations: Iterable[PanelObservation]) -> tuple[PanelCheck, ...]:
    """Linearity, uniformity, position and repeatability, from whichever beams are static open rectangles."""
    rectangles = [_OpenField(seen, box) for seen in observations if (box := open_rectangle(seen.beam))]
    fields = [field for field in rectangles if min(field.sides_mm) >= _SMALLEST_SIDE_MM]
    dosed = [field for field in fields if field.gy_per_mu is not None]
    return _linearity(dosed), _uniformity(fields), _position(fields), _repeatability(dosed)


def _worst(name: CheckName, found: Sequence[tuple[float, str]], images: int, needs: str) -> PanelCheck:
    limit, unit = (LIMIT_MM, "mm") if name == "position" else (LIMIT_PERCENT, "%")
    if not found:
        return PanelCheck(name=name, value=None, limit=limit, unit=unit, images=0, detail=f"needs {needs}")
    value, detail = max(found)
    return PanelCheck(name=name, value=value, limit=limit, unit=unit, images=images, detail=detail)


def _groups(fields: Iterable[_OpenField], key: Callable[[_OpenField], Hashable]) -> list[list[_OpenField]]:
    groups: dict[Hashable, list[_OpenField]] = defaultdict(list)
    for field in fields:
        groups[key(field)].append(field)
    return list(groups.values())


def _readings(fields: Iterable[_OpenField]) -> Floats:
    return np.array([field.gy_per_mu for field in fields], float)


def _percent(difference: float, reference: float) -> float:
    """An image with no dose in it is wholly wrong."""
    return float(100 * difference / reference) if reference > 0 else 100.0


def _linearity(fields: Sequence[_OpenField]) -> PanelCheck:
    found, images = [], 0
    for series in _groups(fields, lambda field: field.setup):
        by_mu = {same[0].mu: float(_readings(same).mean()) for same in _groups(series, lambda f: f.mu)}
        if len(by_mu) < 3 or max(by_mu) < 4 * min(by_mu):
            continue
        images += len(series)
        reference_mu = min(by_mu, key=lambda mu: abs(mu - _REFERENCE_MU))
        for mu, gy_per_mu in by_mu.items():
            percent = _percent(gy_per_mu - by_mu[reference_mu], by_mu[reference_mu])
            detail = f"dose for each MU is {percent:+.1f} % at {mu:g} MU against {reference_mu:g} MU"
            found.append((abs(percent), f"{detail}, in a series from {min(by_mu):g} to {max(by_mu):g} MU"))
    return _worst("linearity", found, images, "one open field at three or more MU, over a fourfold range")


def _block_ratios(field: _OpenField) -> Floats:
    """Measured over predicted dose in each block that lies mostly in the middle of the field."""
    measured, predicted = field.seen.measured, field.seen.predicted
    grid = measured.grid
    expected = interpolate(predicted.gy, predicted.grid.shifted(*field.seen.offset_mm or (0, 0)), grid)
    region = field.known(field.middle(*(_UNIFORM_SHARE * mm for mm in field.sides_mm)))
    # The primary collimator rounds off the corners of the largest fields.
    region &= expected > 0.3 * expected.max()
    column, row = ((mm // _BLOCK_MM - mm[0] // _BLOCK_MM).astype(int) for mm in (grid.x_mm, grid.y_mm))
    block = (row[:, None] * (column[-1] + 1) + column)[region]
    filled = np.bincount(block) * grid.dx_mm * grid.dy_mm >= _BLOCK_MM**2 / 2
    return np.bincount(block, measured.gy[region])[filled] / np.bincount(block, expected[region])[filled]


def _uniformity(fields: Sequence[_OpenField]) -> PanelCheck:
    """A response map fitted to one field makes that field uniform, so two sizes are needed."""
    found, sizes = [], set()
    for field in fields:
        large = min(field.sides_mm) >= _UNIFORM_SIDE_MM and field.mu >= _UNIFORM_MU
        if large and len(ratios := _block_ratios(field)) >= 16:
            median = float(np.median(ratios))
            percent = _percent(ratios[np.abs(ratios - median).argmax()] - median, median)
            found.append((abs(percent), f"a 10 mm block is {percent:+.1f} % from the rest of {field}"))
            sizes.add(tuple(map(round, field.sides_mm)))
    needs = f"open fields of two sizes, each of at least {_UNIFORM_SIDE_MM:g} mm and {_UNIFORM_MU:g} MU"
    return _worst("uniformity", found if len(sizes) > 1 else [], len(found), needs)


def _position(fields: Sequence[_OpenField]) -> PanelCheck:
    located = [(f, f.seen.offset_mm) for f in fields if f.seen.offset_mm is not None and f.is_on_panel]
    angles = ", ".join(f"{angle}°" for angle in sorted({field.gantry_deg for field, _ in located}))
    found = [
        (
            math.hypot(x, y),
            f"x {x:+.1f} mm, y {y:+.1f} mm at gantry {field.gantry_deg}°; measured at {angles}",
        )
        for field, (x, y) in located
    ]
    return _worst("position", found, len(found), "an open field with all its edges on the panel")


def _repeatability(fields: Sequence[_OpenField]) -> PanelCheck:
    found, images = [], 0
    for repeats in _groups(fields, lambda field: (field.setup, field.mu)):
        if len(repeats) > 1:
            images += len(repeats)
            readings = _readings(repeats)
            detail = f"range of {len(repeats)} deliveries of {repeats[0]} with {repeats[0].mu:g} MU"
            found.append((_percent(float(np.ptp(readings)), float(readings.mean())), detail))
    return _worst("repeatability", found, images, "one open field twice, with the same MU and angles")
