"""What one unit of each cause does to the dose, and the ways in which the model itself may be off."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy import ndimage

from epidverify.compare.diagnosis.causes import (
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
from epidverify.compare.diagnosis.sag import slope
from epidverify.compare.diagnosis.scene import SPACING_MM, Scene
from epidverify.compare.diagnosis.visibility import visible_share
from epidverify.core.arrays import Floats, Mask
from epidverify.core.plan import Beam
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
_GAP_STEP_MM = 0.1
_ALIKE = 0.98
_SCATTER_DOUBT = 0.02


@dataclass(frozen=True, eq=False)
class Effects:
    """Rows are weighted values at the scene's points. A row of `model_errors` is one sigma of it."""

    of_causes: dict[Cause, Floats]
    model_errors: list[Floats]


def effects(scene: Scene, beam: Beam) -> Effects:
    """About a trial delivery `beam`."""
    gy = scene.dose(beam)
    rows = {cause: scene.weighted(image) for cause, image in rigid_effects(scene, gy).items()}
    # The plan says which leaves are judged, so that a pair which a fault has shut is still among them.
    visible = [visible_share(scene.beam, index) > 0 for index in range(len(beam.layers))]
    steps = list(_steps(beam, visible))
    changes = scene.primary_changes([(delivered(beam, step), scene.model) for step in steps], beam)
    for step, change in zip(steps, changes, strict=True):
        first = next(iter(step))
        per_mm = change / step[first]
        if first.kind == "leaf":
            owner = nearest_pair(beam, np.array([leaf.index for leaf in step]), *scene.places_mm, first.layer)
            rows |= {leaf: per_mm * (owner == leaf.index) for leaf in step}
        else:
            rows[first] = _offset_row(per_mm, rows) if first == OFFSET else per_mm
    if OFFSET in rows:
        rows[GAP] = scene.weighted(scene.dose(delivered(beam, {GAP: _GAP_STEP_MM})) - gy) / _GAP_STEP_MM
    leaves = [cause for cause in rows if cause.kind == "leaf"]
    for leaf in leaves:
        if leaf.side == 0 and (opposite := replace(leaf, side=1)) in rows:
            rows[replace(leaf, kind="pair")] = rows[leaf] + rows[opposite]
    smooth = (*_smooth_errors(scene, gy), _SCATTER_DOUBT * scene.scatter_gy(beam), *scene.smear.doubts)
    errors = [scene.weighted(image) for image in smooth]
    if beam.layers:
        others = [(beam, model) for model in _other_leaves(scene.model)]
        errors += scene.primary_changes([*others, *_other_sides(beam, scene.model)], beam)
    return Effects(
        rows,
        [
            *errors,
            *_wandering_jaws(scene, beam, rows),
            *_uneven_gaps(beam, {leaf: rows[leaf] for leaf in leaves}),
        ],
    )


def _steps(beam: Beam, visible: list[Mask]) -> Iterator[Values]:
    for jaw in JAWS:
        if (beam.jaws_x_mm if jaw.axis == "x" else beam.jaws_y_mm) is not None:
            # Inward, since a jaw that opens further often stays hidden behind the leaves.
            yield {jaw: _STEP_MM * (1 - 2 * jaw.side)}
    for index, layer in enumerate(beam.layers):
        for tooth, side in product(range(COMB_PITCH), (0, 1)):
            pairs = np.intersect1d(comb(layer.pairs, tooth), np.flatnonzero(visible[index][side]))
            if len(pairs):
                # A closed pair can only open. But one layer hides the opening of the other, so two close.
                step_mm = _STEP_MM * (2 * side - 1) * (1 if len(beam.layers) == 1 else -1)
                yield {Cause("leaf", layer.axis, side, int(pair), index): step_mm for pair in pairs}
    if any(leaves.any() for leaves in visible):
        yield {OFFSET: _STEP_MM / 8}


def _offset_row(row: Floats, rows: dict[Cause, Floats]) -> Floats:
    """Only jaw edges tell the leaves' offset from a shift. Without them, rounding must not seem to."""
    shifts = np.column_stack([rows[SHIFT_X], rows[SHIFT_Y]])
    as_shift: Floats = shifts @ np.linalg.lstsq(shifts, row)[0]
    return as_shift if np.linalg.norm(as_shift) > _ALIKE * np.linalg.norm(row) else row


def _wandering_jaws(scene: Scene, beam: Beam, rows: dict[Cause, Floats]) -> Iterator[Floats]:
    """Jaws sag as the gantry turns, so an edge that is swept during an arc is not quite straight."""
    for jaw in JAWS:
        if jaw in rows and beam.is_arc:
            along_mm = collimator_frame_mm(beam, *scene.places_mm)[jaw.axis == "x"]
            position = (along_mm - along_mm.mean()) / (np.ptp(along_mm) / 2)
            for shape in (position, position**2, position**3):
                yield 0.4 * shape * rows[jaw]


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
        yield (0.03 * outward * pattern).astype(np.float32) @ rows


def rigid_effects(scene: Scene, gy: Floats) -> dict[Cause, Floats]:
    slope_y, slope_x = (slope(gy, axis, SPACING_MM) for axis in (0, 1))
    turning = np.radians(1) * (scene.grid.y_mm[:, None] * slope_x - scene.grid.x_mm * slope_y)
    return {OUTPUT: gy / 100, SHIFT_X: -slope_x, SHIFT_Y: -slope_y, COLLIMATOR: turning}


def _smooth_errors(scene: Scene, gy: Floats) -> Iterator[Floats]:
    x, y = scene.grid.x_mm / 100, scene.grid.y_mm[:, None] / 100
    yield np.full_like(gy, 0.004 * scene.peak_gy)
    for unevenness in (x, y, x * x, x * y, y * y):
        yield 0.003 * unevenness * gy
    for axis in (0, 1):
        yield 0.2 * ndimage.correlate1d(gy, np.array([1, -2, 1]) / SPACING_MM**2, axis, mode="nearest")
    for glare_mm in (3, 10):
        yield 0.01 * (ndimage.gaussian_filter(gy, glare_mm / SPACING_MM, truncate=3) - gy)


def _other_sides(beam: Beam, model: BeamModel) -> Iterator[tuple[Beam, BeamModel]]:
    """Where a jaw opens as far as the MLC's side, it shows what commissioning kept hidden."""
    layer, across_mm = beam.layers[0], jaws_along_and_across(beam)[1]
    if across_mm is not None and np.abs(across_mm).max() > layer.boundaries_mm[-1] - 1:
        wider_mm = layer.boundaries_mm + np.r_[-0.3, np.zeros(layer.pairs - 1), 0.3]
        yield replace(beam, layers=(replace(layer, boundaries_mm=wider_mm), *beam.layers[1:])), model
        leaves = model.leaves.model_copy(update={"beside_margin_mm": model.leaves.beside_margin_mm + 1})
        yield beam, model.model_copy(update={"leaves": leaves})


def _other_leaves(model: BeamModel) -> Iterator[BeamModel]:
    leaves = model.leaves
    tail_mm = leaves.tip_fraction * leaves.tip_length_mm
    for change in (
        {"transmission": 1.08 * leaves.transmission + 0.0002},
        {"interleaf_mm": 1.3 * leaves.interleaf_mm + 0.0005},
        {
            "transmission_factor_by_pair": tuple(1.3 * f - 0.3 for f in leaves.transmission_factor_by_pair),
            "interleaf_extra_by_pair_mm": tuple(1.3 * mm for mm in leaves.interleaf_extra_by_pair_mm),
        },
        {"tongue_groove_mm": leaves.tongue_groove_mm + 0.04},
        # A sharper tip that lets as much through.
        {"tip_fraction": 0.8 * leaves.tip_fraction, "gap_mm": leaves.gap_mm + 0.4 * tail_mm},
    ):
        yield model.model_copy(update={"leaves": leaves.model_copy(update=change)})
