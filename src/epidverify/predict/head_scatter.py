"""Fluence that does not come straight from the target.

A point sees the part of the flattening filter that no collimator hides, and each collimator hides it from
its own height. With a Gaussian source that view separates into one matrix for each axis.
"""

import math
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import numpy as np
from scipy import special

from epidverify.core.arrays import Floats, read_only
from epidverify.core.grid import Grid
from epidverify.core.resample import rebinning
from epidverify.machine.beam import BeamModel, JawModel
from epidverify.predict.aperture import REACH_MM, Aperture, transmitted

_PIXEL_MM = 4.0
SCATTER_GRID = Grid(_PIXEL_MM / 2 - REACH_MM, _PIXEL_MM / 2 - REACH_MM, _PIXEL_MM, _PIXEL_MM, 128, 128)
_MOST_JAW_SETTINGS = 8
_WIDE_SIGMA_MM = 220.0
# So little passes beside the MLC that its path does not matter.
_SHIELDED = 0.01
# Leaf scatter has not been measured for wider jaws than this, so its growth is not extrapolated.
_GROWTH_UNTIL_MM = 210.0


def scattered_mu(aperture: Aperture, beam_model: BeamModel, sad_mm: float) -> Floats:
    """Scatter from the head and the leaves, on SCATTER_GRID in the aperture's frame."""
    model, leaves = beam_model.head_scatter, aperture.leaves
    total = np.zeros(SCATTER_GRID.shape, np.float32)
    blocked = np.zeros_like(total)
    edges_mm = SCATTER_GRID.x_edges_mm
    leaves_mm = leaves.source_distance_mm
    span_mm = aperture.layers[0].boundaries_mm[[0, -1]] if aperture.layers else (-np.inf, np.inf)
    beside = (SCATTER_GRID.y_mm < span_mm[0]) | (SCATTER_GRID.y_mm > span_mm[1])
    beside &= leaves.beside_transmission > _SHIELDED
    for part in _parts_with_steady_jaws(aperture):
        along_mm, cross_mm = (
            tuple(np.average((jaws[:-1] + jaws[1:]) / 2, axis=0, weights=part.step_mu).round(6))
            for jaws in (part.along_jaws_mm, part.cross_jaws_mm)
        )
        past_leaves = _past_leaves(part)
        for weight, sigma_mm in (
            (model.narrow_weight, model.narrow_sigma_mm),
            (model.broad_weight, model.broad_sigma_mm),
        ):
            along = _view(along_mm, part.along_jaw, leaves_mm, model.source_distance_mm, sigma_mm, sad_mm)
            cross = _view(cross_mm, part.cross_jaw, leaves_mm, model.source_distance_mm, sigma_mm, sad_mm)
            if leaves.height_mm and beside.any():
                # A ray that passes outside the last leaf must clear its upper edge.
                top_mm = leaves_mm - leaves.height_mm / 2
                outside = _view(cross_mm, part.cross_jaw, top_mm, model.source_distance_mm, sigma_mm, sad_mm)
                cross = np.where(beside, outside, cross)
            total += weight * (cross @ past_leaves @ along.T)
        lit_x, lit_y = (np.diff(np.clip(edges_mm, *jaws)) / _PIXEL_MM for jaws in (along_mm, cross_mm))
        blocked += np.outer(lit_y, lit_x) * _stopped_mu(part, past_leaves)
    off_axis = (SCATTER_GRID.x_mm**2 + SCATTER_GRID.y_mm[:, None] ** 2) / 100**2
    total /= 1 + model.falloff * off_axis
    if aperture.layers:
        # The fall-off of transmission is as smooth as scatter, so it is taken off here, on the coarse grid.
        width_mm = np.diff(aperture.layers[0].boundaries_mm).mean()
        through = leaves.transmission + leaves.interleaf_mm / width_mm
        # With `two_layer_scatter`, what is blocked is mostly what lies behind a single layer.
        through **= len(aperture.layers) if leaves.two_layer_scatter is None else 1
        lost = 1 - 1 / (1 + leaves.transmission_falloff * off_axis)
        total -= through * lost * blocked * beam_model.off_axis.on(SCATTER_GRID)
    side_mm = _PIXEL_MM * math.sqrt(max(float(blocked.sum() / aperture.step_mu.sum()), 0))
    growth = (min(side_mm, _GROWTH_UNTIL_MM) / 150) ** (2 * leaves.scatter_growth)
    for share, sigma_mm in ((leaves.scatter, leaves.scatter_sigma_mm), (leaves.wide_scatter, _WIDE_SIGMA_MM)):
        total += share * growth * (_spread(sigma_mm) @ blocked @ _spread(sigma_mm).T)
    return total


def _stopped_mu(part: Aperture, past_leaves: Floats) -> Floats:
    """The MU that leaves stop and scatter onward. A second layer stops most of the first one's scatter."""
    stopped, share = np.asarray(part.step_mu.sum() - past_leaves), part.leaves.two_layer_scatter
    if len(part.layers) < 2 or share is None:
        return stopped
    behind_one = -len(part.layers) * past_leaves
    alike = part.leaves.model_copy(update={name: () for name, _ in part.leaves if "by_pair" in name})
    for layer in part.layers:
        behind_one = behind_one + _past_leaves(replace(part, layers=(layer,), leaves=alike))
    return np.asarray(share * stopped + (1 - share) * np.maximum(behind_one, 0))


def _past_leaves(part: Aperture) -> Floats:
    strips = transmitted(part.without_jaws(), SCATTER_GRID.box, _PIXEL_MM, shared_zones=False)
    return np.asarray(rebinning(strips.y_edges_mm, SCATTER_GRID.y_edges_mm) @ strips.mu)


@lru_cache(maxsize=8)
def _spread(sigma_mm: float) -> Floats:
    apart_mm = SCATTER_GRID.x_edges_mm - SCATTER_GRID.x_mm[:, None]
    return read_only(np.diff(special.ndtr(apart_mm / sigma_mm)), np.float32)


def _parts_with_steady_jaws(aperture: Aperture) -> list[Aperture]:
    jaws_mm = np.hstack([aperture.along_jaws_mm, aperture.cross_jaws_mm])
    travel_mm = np.cumsum(np.abs(np.diff(jaws_mm, axis=0)).max(axis=1))
    setting = (travel_mm / max(5.0, travel_mm[-1] / (_MOST_JAW_SETTINGS - 0.5))).astype(int)
    firsts = [*np.unique(setting, return_index=True)[1], len(setting)]
    parts = (aperture.during(first, stop) for first, stop in pairwise(firsts))
    return [part for part in parts if part.step_mu.any()]


@lru_cache(maxsize=64)
def _view(
    jaws_mm: tuple[float, ...],
    jaw: JawModel,
    leaves_mm: float,
    source_mm: float,
    sigma_mm: float,
    sad_mm: float,
) -> Floats:
    """The share of the source that each point sees through each pixel of the leaves' plane."""

    def source_points(seen_mm: Floats, height_mm: float) -> Floats:
        """Where the line from each point, past these edges at this height, meets the source."""
        at_height_mm = seen_mm * height_mm / sad_mm
        lever = (sad_mm - source_mm) / (sad_mm - height_mm)
        return SCATTER_GRID.x_mm[:, None] + (at_height_mm - SCATTER_GRID.x_mm[:, None]) * lever

    visible = source_points(SCATTER_GRID.x_edges_mm, leaves_mm)
    # The upper edge of a jaw's face limits the view from inside the field, and the lower one from outside.
    for height_mm in (jaw.source_distance_mm, jaw.source_distance_mm + jaw.depth_mm):
        visible = np.clip(visible, *source_points(np.array(jaws_mm), height_mm).T[:, :, None])
    return read_only(np.diff(special.ndtr((visible / sigma_mm).astype(np.float32))), np.float32)
