"""What the leaves and jaws together leave open, in the collimator's frame."""

from typing import NamedTuple

import numpy as np

from epidverify.core.arrays import Floats, Mask
from epidverify.core.grid import Box
from epidverify.core.plan import Beam

# Moving leaves cannot touch, so planning systems close them to 0.5 or 0.6 mm.
CLOSED_GAP_MM = 0.65
# Below this, differences in position are rounding in the plan file.
ROUNDING_MM = 0.01


class Openings(NamedTuple):
    """Strips lie between `edges_mm`, the leaf boundaries of all layers, so that layers act as one finer MLC.

    The other arrays have a row for each control point and a column for each strip.
    """

    edges_mm: Floats
    low_mm: Floats
    high_mm: Floats
    is_open: Mask


def strip_openings(beam: Beam) -> Openings:
    """For a beam that has an MLC."""
    edges_mm = np.unique(np.concatenate([layer.boundaries_mm for layer in beam.layers]).round(2))
    centres_mm = (edges_mm[:-1] + edges_mm[1:]) / 2
    shape = (len(beam.cumulative_mu), len(centres_mm))
    low_mm, high_mm = np.full(shape, -np.inf), np.full(shape, np.inf)
    for layer in beam.layers:
        pair = np.searchsorted(layer.boundaries_mm, centres_mm) - 1
        covered = (pair >= 0) & (pair < layer.pairs)
        low_mm[:, covered] = np.maximum(low_mm[:, covered], layer.bank1_mm[:, pair[covered]])
        high_mm[:, covered] = np.minimum(high_mm[:, covered], layer.bank2_mm[:, pair[covered]])
    jaws_mm = (beam.jaws_x_mm, beam.jaws_y_mm)
    along_mm, across_mm = jaws_mm if beam.layers[0].axis == "x" else jaws_mm[::-1]
    if along_mm is not None:
        low_mm, high_mm = np.maximum(low_mm, along_mm[:, :1]), np.minimum(high_mm, along_mm[:, 1:])
    is_open = np.isfinite(low_mm) & (high_mm - low_mm > CLOSED_GAP_MM)
    if across_mm is not None:
        shown_mm = np.minimum(edges_mm[1:], across_mm[:, 1:]) - np.maximum(edges_mm[:-1], across_mm[:, :1])
        is_open &= shown_mm > ROUNDING_MM
    return Openings(edges_mm, low_mm, high_mm, is_open)


def open_rectangle(beam: Beam) -> Box | None:
    """The field, if it is one rectangle and no jaw, visible leaf or angle moves."""
    tracks = (beam.gantry_deg, beam.collimator_deg, beam.jaws_x_mm, beam.jaws_y_mm)
    if any(track is not None and np.ptp(track, axis=0).max() > ROUNDING_MM for track in tracks):
        return None
    x_mm, y_mm = ((-np.inf, np.inf) if jaws is None else tuple(jaws[0]) for jaws in tracks[2:])
    if beam.layers:
        edges_mm, low_mm, high_mm, is_open = strip_openings(beam)
        strips = np.flatnonzero(is_open[0])
        if not len(strips) or (is_open != is_open[0]).any() or np.ptp(strips) >= len(strips):
            return None
        if max(np.ptp(low_mm[is_open]), np.ptp(high_mm[is_open])) > ROUNDING_MM:
            return None
        along_x = beam.layers[0].axis == "x"
        jaws_mm = y_mm if along_x else x_mm
        along_mm = (low_mm[0, strips[0]], high_mm[0, strips[0]])
        across_mm = (max(jaws_mm[0], edges_mm[strips[0]]), min(jaws_mm[1], edges_mm[strips[-1] + 1]))
        x_mm, y_mm = (along_mm, across_mm) if along_x else (across_mm, along_mm)
    return Box(*map(float, (*x_mm, *y_mm))) if np.isfinite([x_mm, y_mm]).all() else None
