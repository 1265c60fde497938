"""What one unit of each cause does to the dose, and the ways in which the model itself may be off."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy import ndimage

from epidverify.core.arrays import Floats, Mask
from epidverify.core.openings import CLOSED_GAP_MM
from epidverify.core.plan import Beam
from epidverify.diagnose.causes import (
    COLLIMATOR,
    GAP,
    JAWS,
    OFFSET,
    OUTPUT,
    SHIFT_X,
    SHIFT_Y,
    Cause,
    Values,
    delivered,
)
from epidverify.diagnose.fit_data import SPACING_MM, FitData
from epidverify.diagnose.sag import slope
from epidverify.diagnose.visibility import judged_leaves, level_with_jaw
from epidverify.machine.beam import BeamModel
from epidverify.predict.leaf_map import (
    COMB_PITCH,
    collimator_frame_mm,
    comb,
    jaws_along_and_across,
    nearest_pair,
)

_STEP_MM = 0.4
# Small, because closed pairs stay closed over part of a larger step.
GAP_STEP_MM = 0.1
# Two effects count as one if they correlate this well.
_ALIKE = 0.98
# One sigma of each error of the model. Each is a round figure for what commissioning leaves uncertain,
# set by trial on virtual linacs and one real TrueBeam. Shares are of the dose unless they say otherwise.
_SCATTER_DOUBT = 0.02
_BACKGROUND_OF_PEAK = 0.004
_UNEVEN_AT_100_MM = 0.003
_PENUMBRA_MM2 = 0.2
_GLARE_SHARE, _GLARE_WIDTHS_MM = 0.01, (3, 10)
_JAW_WANDER_MM = 0.4
_UNEVEN_GAP_MM = 0.03
_MLC_SIDE_MM, _BESIDE_MLC_MM = 0.3, 1.0
_TRANSMISSION_FACTOR, _TRANSMISSION_FLOOR = 1.08, 0.0002
_LEAK_FACTOR, _INTERLEAF_FLOOR_MM = 1.3, 0.0005
_TONGUE_GROOVE_MM = 0.04
_SHARPER_TIP = 0.2
# On the virtual linacs, a parked pair leaks as if its gap were up to 0.4 mm from the model's.
_CLOSED_DOUBT_MM = 0.2
# Enough to open a pair that the model has wholly shut.
_OPENED_MM = 1.5
# A weighted change under this is a fifth of a percent of the dose, or less.
_FAINT = 0.002


@dataclass(frozen=True, eq=False)
class Effects:
    """Rows are weighted values at the fit's points. A row of `model_errors` is one sigma of it."""

    of_causes: dict[Cause, Floats]
    model_errors: list[Floats]


def effects(data: FitData, beam: Beam) -> Effects:
    """About a trial delivery `beam`."""
    gy = data.dose(beam)
    rows = {cause: data.weighted(image) for cause, image in rigid_effects(data, gy).items()}
    # The plan says which leaves are judged, so that a pair which a fault has shut is still among them.
    visible = [judged_leaves(data, index) for index in range(len(beam.layers))]
    steps = list(_steps(beam, visible))
    changes = data.primary_changes([(delivered(beam, step), data.model) for step in steps], beam)
    for step, change in zip(steps, changes, strict=True):
        first = next(iter(step))
        if first.kind == "leaf":
            owner = nearest_pair(beam, np.array([leaf.index for leaf in step]), *data.places_mm, first.layer)
            rows |= {leaf: change / mm * (owner == leaf.index) for leaf, mm in step.items()}
        else:
            per_mm = change / step[first]
            rows[first] = _offset_row(per_mm, rows, beam) if first == OFFSET else per_mm
    if OFFSET in rows:
        rows[GAP] = data.weighted(data.dose(delivered(beam, {GAP: GAP_STEP_MM})) - gy) / GAP_STEP_MM
    leaves = [cause for cause in rows if cause.kind == "leaf"]
    for leaf in leaves:
        if leaf.side == 0 and (opposite := replace(leaf, side=1)) in rows:
            rows[replace(leaf, kind="pair")] = rows[leaf] + rows[opposite]
    smooth = (*_smooth_errors(data, gy), _SCATTER_DOUBT * data.scatter_gy(beam), *data.smear.doubts)
    errors = [data.weighted(image) for image in smooth]
    if beam.layers:
        others = [(beam, model) for model in _other_leaves(data.model)]
        errors += data.primary_changes([*others, *_other_sides(beam, data.model)], beam)
    return Effects(
        rows,
        [
            *errors,
            *_leaks_of_closed_pairs(data, beam),
            *_wandering_jaws(data, beam, rows),
            *_uneven_gaps(beam, {leaf: rows[leaf] for leaf in leaves}),
        ],
    )


def _steps(beam: Beam, visible: list[Mask]) -> Iterator[Values]:
    for jaw in JAWS:
        if (beam.jaws_x_mm if jaw.axis == "x" else beam.jaws_y_mm) is not None:
            # Inward, since a jaw that opens further often stays hidden behind the leaves.
            yield {jaw: _STEP_MM * (1 - 2 * jaw.side)}
    for index, layer in enumerate(beam.layers):
        # A narrow pair can only open. But a jaw or another layer at a tip hides that, so the leaf closes.
        outward = np.where(level_with_jaw(beam, index) | (len(beam.layers) > 1), -1, 1)
        for tooth, side in product(range(COMB_PITCH), (0, 1)):
            pairs = np.intersect1d(comb(layer.pairs, tooth), np.flatnonzero(visible[index][side]))
            if len(pairs):
                steps_mm = _STEP_MM * (2 * side - 1) * outward[side]
                yield {
                    Cause("leaf", layer.axis, side, int(pair), index): float(steps_mm[pair]) for pair in pairs
                }
    if any(leaves.any() for leaves in visible):
        yield {OFFSET: _STEP_MM / 8}


def _offset_row(row: Floats, rows: dict[Cause, Floats], beam: Beam) -> Floats:
    """Leaves that are offset are a shift of the field, less that of the jaws along their travel.

    Only those jaws' edges tell the two apart. Where they are hidden, rounding must not seem to.
    """
    jaws = sum(rows[jaw] for jaw in JAWS if jaw in rows and jaw.axis == beam.layers[0].axis)
    shifts = np.column_stack([rows[SHIFT_X], rows[SHIFT_Y]])
    as_shift: Floats = shifts @ np.linalg.lstsq(shifts, row + jaws)[0]
    return as_shift - jaws if np.linalg.norm(as_shift) > _ALIKE * np.linalg.norm(row + jaws) else row


def _leaks_of_closed_pairs(data: FitData, beam: Beam) -> Iterator[Floats]:
    """What passes between two tips that nearly touch is not modelled well, and is no fault of either leaf."""
    for index, layer in enumerate(beam.layers):
        closed = layer.bank2_mm - layer.bank1_mm <= CLOSED_GAP_MM
        if not closed.any():
            continue
        half_mm = closed * _OPENED_MM / 2
        wider = replace(layer, bank1_mm=layer.bank1_mm - half_mm, bank2_mm=layer.bank2_mm + half_mm)
        layers = (*beam.layers[:index], wider, *beam.layers[index + 1 :])
        (change,) = data.primary_changes([(replace(beam, layers=layers), data.model)], beam)
        change = change * _CLOSED_DOUBT_MM / _OPENED_MM
        owner = nearest_pair(beam, np.flatnonzero(closed.any(axis=0)), *data.places_mm, index)
        yield change
        for pair in np.unique(owner[np.abs(change) > _FAINT]):
            yield change * (owner == pair)


def _wandering_jaws(data: FitData, beam: Beam, rows: dict[Cause, Floats]) -> Iterator[Floats]:
    """Jaws sag as the gantry turns, so an edge that is swept during an arc is not quite straight."""
    for jaw in JAWS:
        if jaw in rows and beam.is_arc:
            along_mm = collimator_frame_mm(beam, *data.places_mm)[jaw.axis == "x"]
            position = (along_mm - along_mm.mean()) / (np.ptp(along_mm) / 2)
            for shape in (position, position**2, position**3):
                yield _JAW_WANDER_MM * shape * rows[jaw]


def _uneven_gaps(beam: Beam, leaves: dict[Cause, Floats]) -> Iterator[Floats]:
    """Gaps vary across a bank, and between leaves of different width, without any leaf being wrong."""
    if not leaves:
        return
    sides_mm = np.array(
        [beam.layers[leaf.layer].boundaries_mm[leaf.index : leaf.index + 2] for leaf in leaves]
    )
    across, width_mm = sides_mm.mean(axis=1) / 100, np.diff(sides_mm)[:, 0]
    outward = np.array([leaf.side - 0.5 for leaf in leaves])
    rows = np.array(list(leaves.values()))
    for pattern in (across, across**2, width_mm > 1.2 * width_mm.min()):
        yield (_UNEVEN_GAP_MM * outward * pattern).astype(np.float32) @ rows


def rigid_effects(data: FitData, gy: Floats) -> dict[Cause, Floats]:
    slope_y, slope_x = (slope(gy, axis, SPACING_MM) for axis in (0, 1))
    turning = np.radians(1) * (data.grid.y_mm[:, None] * slope_x - data.grid.x_mm * slope_y)
    return {OUTPUT: gy / 100, SHIFT_X: -slope_x, SHIFT_Y: -slope_y, COLLIMATOR: turning}


def _smooth_errors(data: FitData, gy: Floats) -> Iterator[Floats]:
    x, y = data.grid.x_mm / 100, data.grid.y_mm[:, None] / 100
    yield np.full_like(gy, _BACKGROUND_OF_PEAK * data.peak_gy)
    for unevenness in (x, y, x * x, x * y, y * y):
        yield _UNEVEN_AT_100_MM * unevenness * gy
    for axis in (0, 1):
        yield _PENUMBRA_MM2 * ndimage.correlate1d(
            gy, np.array([1, -2, 1]) / SPACING_MM**2, axis, mode="nearest"
        )
    for glare_mm in _GLARE_WIDTHS_MM:
        yield _GLARE_SHARE * (ndimage.gaussian_filter(gy, glare_mm / SPACING_MM, truncate=3) - gy)


def _other_sides(beam: Beam, model: BeamModel) -> Iterator[tuple[Beam, BeamModel]]:
    """Where a jaw opens as far as the MLC's side, it shows what commissioning kept hidden."""
    layer, across_mm = beam.layers[0], jaws_along_and_across(beam)[1]
    if across_mm is not None and np.abs(across_mm).max() > layer.boundaries_mm[-1] - 1:
        wider_mm = layer.boundaries_mm + np.r_[-_MLC_SIDE_MM, np.zeros(layer.pairs - 1), _MLC_SIDE_MM]
        yield replace(beam, layers=(replace(layer, boundaries_mm=wider_mm), *beam.layers[1:])), model
        leaves = model.leaves.model_copy(
            update={"beside_margin_mm": model.leaves.beside_margin_mm + _BESIDE_MLC_MM}
        )
        yield beam, model.model_copy(update={"leaves": leaves})


def _other_leaves(model: BeamModel) -> Iterator[BeamModel]:
    leaves = model.leaves
    tail_mm = leaves.tip_fraction * leaves.tip_length_mm
    for change in (
        {"transmission": _TRANSMISSION_FACTOR * leaves.transmission + _TRANSMISSION_FLOOR},
        {"interleaf_mm": _LEAK_FACTOR * leaves.interleaf_mm + _INTERLEAF_FLOOR_MM},
        {
            "transmission_factor_by_pair": tuple(
                1 + _LEAK_FACTOR * (f - 1) for f in leaves.transmission_factor_by_pair
            ),
            "interleaf_extra_by_pair_mm": tuple(
                _LEAK_FACTOR * mm for mm in leaves.interleaf_extra_by_pair_mm
            ),
        },
        {"tongue_groove_mm": leaves.tongue_groove_mm + _TONGUE_GROOVE_MM},
        # A sharper tip that lets as much through.
        {
            "tip_fraction": (1 - _SHARPER_TIP) * leaves.tip_fraction,
            "gap_mm": leaves.gap_mm + 2 * _SHARPER_TIP * tail_mm,
        },
    ):
        yield model.model_copy(update={"leaves": leaves.model_copy(update=change)})
