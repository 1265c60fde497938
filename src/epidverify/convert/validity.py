"""Whether a learned converter can be trusted with an image, judged from the image alone."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from epidverify.core.image import Acquisition
from epidverify.core.planes import Dose
from epidverify.machine.machine import DISTANCE_TOLERANCE_MM
from epidverify.machine.trained import Disagreement, Span, ValidRange

_FIELD_SHARE, _SCORED_SHARE = 0.25, 0.1
_PANEL_MARGIN_MM, _FIELD_MARGIN_MM = 10.0, 15.0
_AREA_FACTOR, _PEAK_FACTOR = 2.0, 1.25
_PATCH_MM = 4.5
_WORDS = {
    "distance_mm": ("the panel's distance", "mm"),
    "panel_x_mm": ("the panel's x", "mm"),
    "panel_y_mm": ("the panel's y", "mm"),
    "field_x_mm": ("the field's edge in x", "mm"),
    "field_y_mm": ("the field's edge in y", "mm"),
    "area_cm2": ("the field's area", "cm²"),
    "peak_gy": ("the highest dose", "Gy"),
}


def _facts(analytic: Dose, acquisition: Acquisition) -> dict[str, Sequence[float]]:
    grid, peak_gy = analytic.grid, float(analytic.gy.max())
    field = analytic.gy >= _FIELD_SHARE * peak_gy
    return {
        "distance_mm": [acquisition.sid_mm],
        "panel_x_mm": [acquisition.panel_centre_mm[0]],
        "panel_y_mm": [acquisition.panel_centre_mm[1]],
        "field_x_mm": grid.x_mm[field.any(axis=0)][[0, -1]].tolist(),
        "field_y_mm": grid.y_mm[field.any(axis=1)][[0, -1]].tolist(),
        "area_cm2": [np.count_nonzero(field) * grid.dx_mm * grid.dy_mm / 100],
        "peak_gy": [peak_gy],
    }


def range_of(images: Sequence[tuple[Dose, Acquisition]], scales_exactly: bool) -> ValidRange:
    """What these analytic doses span, and a margin."""
    facts = [_facts(*image) for image in images]

    def span(key: str, margin: float = 0.0, factor: float = 1.0) -> Span:
        values = [value for each in facts for value in each[key]]
        return round(min(values) / factor - margin, 4), round(max(values) * factor + margin, 4)

    return ValidRange(
        distance_mm=span("distance_mm", DISTANCE_TOLERANCE_MM),
        panel_x_mm=span("panel_x_mm", _PANEL_MARGIN_MM),
        panel_y_mm=span("panel_y_mm", _PANEL_MARGIN_MM),
        field_x_mm=span("field_x_mm", _FIELD_MARGIN_MM),
        field_y_mm=span("field_y_mm", _FIELD_MARGIN_MM),
        area_cm2=span("area_cm2", factor=_AREA_FACTOR),
        peak_gy=None if scales_exactly else span("peak_gy", factor=_PEAK_FACTOR),
    )


def limits_in_words(valid: ValidRange) -> Iterator[tuple[str, str]]:
    for key, (what, unit) in _WORDS.items():
        if span := getattr(valid, key):
            yield what, f"{span[0]:.4g} to {span[1]:.4g} {unit}"


def outside(valid: ValidRange, analytic: Dose, acquisition: Acquisition) -> str | None:
    """The first thing about an image that is out of range, in words."""
    for key, values in _facts(analytic, acquisition).items():
        (what, unit), (lowest, highest) = _WORDS[key], getattr(valid, key) or (-np.inf, np.inf)
        for value in values:
            if not lowest <= value <= highest:
                return f"{what} is {value:.4g} {unit}, and it is valid from {lowest:.4g} to {highest:.4g}"
    return None


def disagreement(learned: Dose, analytic: Dose) -> Disagreement:
    """Both are on one grid. The worst place is looked for everywhere, as made-up dose can lie anywhere."""
    peak_gy = float(analytic.gy.max())
    known = np.ones(learned.grid.shape, bool) if learned.masked is None else ~learned.masked
    percent = np.where(known, learned.gy - analytic.gy, 0) * (100 / peak_gy)
    in_field = percent[np.maximum(learned.gy, analytic.gy) >= _SCORED_SHARE * peak_gy]
    patches = ndimage.uniform_filter(percent, round(_PATCH_MM / analytic.grid.dx_mm))
    return Disagreement(
        rms_percent=round(float(np.sqrt(np.mean(np.square(in_field, dtype=float)))), 3),
        peak_percent=round(float(np.abs(patches).max()), 3),
    )
