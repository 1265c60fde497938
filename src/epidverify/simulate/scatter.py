"""Photons that reach the isocentre's plane by another way than straight from the target.

They are scattered in the filter or in the leaves, or they leak through one pair of jaws. Their angles follow
the Klein–Nishina cross-section. All maps are on COARSE, in the frame where the leaves travel along x.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from epidverify.core.arrays import Floats
from epidverify.simulate.parts import COARSE, SAD_MM, Collimator, Head
from epidverify.simulate.rays import Moves
from epidverify.simulate.spectrum import CONE_RADIUS_MM, Spectrum, attenuation, response

_ELECTRON_MEV, _ELECTRON_RADIUS_MM = 0.511, 2.818e-12
_TUNGSTEN_ELECTRONS_PER_MM3 = 4.68e21
_JAW_HEIGHT_MM = 78.0
# The filter's brightness is sampled in these steps, out to the opening that the shielding leaves it.
_FILTER_STEP_MM, _FILTER_RADIUS_MM = 0.5, 60.0
_SEPARABLE_TERMS = 4
_JAW_SETTINGS = 6
_PADDED = (2 * COARSE.ny, 2 * COARSE.nx)


def _compton(energy_mev: Floats, angle: Floats) -> tuple[Floats, Floats]:
    """The scattered photon's energy, and the cross-section for its energy fluence in mm² for a steradian."""
    kept = 1 / (1 + energy_mev / _ELECTRON_MEV * (1 - np.cos(angle)))
    return kept * energy_mev, _ELECTRON_RADIUS_MM**2 / 2 * kept**3 * (kept + 1 / kept - np.sin(angle) ** 2)


def _from_leaves(collimator: Collimator, spectrum: Spectrum, radius_mm: Floats) -> Floats:
    """What one scattering in a leaf sends to each mm² at these radii, for each mm² of beam that it stops."""
    energy_mev, per_mm, _ = attenuation()
    below_mm, height_mm = SAD_MM - collimator.leaf_distance_mm, collimator.leaf_height_mm
    angle = np.arctan(radius_mm / below_mm)[:, None]
    after_mev, cross_section = _compton(energy_mev, angle)
    leaving_per_mm = np.exp(np.interp(np.log(after_mev), np.log(energy_mev), np.log(per_mm))) / np.cos(angle)
    depths_mm = height_mm * (np.arange(32) + 0.5)[:, None, None] / 32
    escapes = np.exp(-per_mm * depths_mm - leaving_per_mm * (height_mm - depths_mm)).mean(axis=0)
    scattered = _TUNGSTEN_ELECTRONS_PER_MM3 * height_mm * cross_section * escapes * np.cos(angle) ** 3
    return np.asarray(scattered @ (spectrum.primary[0] * response("water-50")) / below_mm**2)


class StrayRadiation:
    """One beam quality's scatter and leakage. `filter_share` is the filter's, over the primary beam."""

    def __init__(self, head: Head, collimator: Collimator, spectrum: Spectrum, filter_share: float) -> None:
        self._head, self._collimator = head, collimator
        self._filter_edges_mm = np.arange(-_FILTER_RADIUS_MM, _FILTER_RADIUS_MM + 0.1, _FILTER_STEP_MM)
        on_filter_mm = self._filter_edges_mm[1:] - _FILTER_STEP_MM / 2
        radius_mm = np.hypot(on_filter_mm, on_filter_mm[:, None])
        brightness = (radius_mm < _FILTER_RADIUS_MM) / (1 + (radius_mm / head.filter_core_mm) ** 2) ** 1.5
        # A few products of a function of x and one of y reproduce the disc, and each is seen axis by axis.
        strengths, shapes = np.linalg.eigh(filter_share * brightness / brightness.sum())
        largest = np.argsort(-np.abs(strengths))[:_SEPARABLE_TERMS]
        self._strengths = strengths[largest].astype(np.float32)
        self._cumulative = np.pad(shapes.T[largest].cumsum(axis=1), ((0, 0), (1, 0))).astype(np.float32)

        radii_mm, off_axis_mm = np.arange(0.0, 730, 5), np.hypot(COARSE.x_mm, COARSE.y_mm[:, None])
        angle = np.arctan(radii_mm / (SAD_MM - head.filter_distance_mm))[:, None]
        forward = _compton(attenuation()[0], angle)[1] @ (spectrum.primary[0] * response("water-50"))
        self._forward = np.interp(off_axis_mm, radii_mm, forward / forward[0]).astype(np.float32)
        self._in_cone = off_axis_mm < CONE_RADIUS_MM
        self._profile = np.interp(off_axis_mm, np.arange(len(spectrum.primary)), spectrum.dose_profile)
        apart_mm = COARSE.dx_mm * fft.fftfreq(_PADDED[0], 1 / _PADDED[0])
        spread = np.interp(
            np.hypot(apart_mm, apart_mm[:, None]), radii_mm, _from_leaves(collimator, spectrum, radii_mm)
        )
        self._leaf_transfer = fft.rfft2(spread.astype(np.float32) * COARSE.dx_mm**2)

    def of(self, moves: Moves, layers_mm: Sequence[Floats]) -> Floats:
        """For spells at one collimator angle. `layers_mm` has each layer's leaf boundaries."""
        collimator, jaws_mm = self._collimator, moves.jaws_mm.mean(axis=1)
        span_mm = min((np.abs(mm).max() for mm in layers_mm), default=np.inf)
        beside = np.abs(COARSE.y_mm) > span_mm
        from_filter, stopped, leaked = np.zeros((3, *COARSE.shape), np.float32)
        for alike in _by_jaw_setting(jaws_mm):
            passed, behind_one_layer = _past_leaves(moves, alike, layers_mm)
            passed[beside] = moves.mu[alike].sum() * (
                np.abs(COARSE.y_mm[beside, None]) > self._frame(span_mm)
            )
            x_mm, y_mm = np.average(jaws_mm[alike], axis=0, weights=moves.mu[alike]).reshape(2, 2)
            along = self._view(x_mm, collimator.x_jaw_distance_mm, collimator.leaf_distance_mm)
            across = self._view(y_mm, collimator.y_jaw_distance_mm, collimator.leaf_distance_mm)
            if passed[beside].any():
                # A ray that passes outside the last leaf must clear its upper edge.
                top_mm = collimator.leaf_distance_mm - collimator.leaf_height_mm / 2
                across[:, :, beside] = self._view(y_mm, collimator.y_jaw_distance_mm, top_mm)[:, :, beside]
            from_filter += np.tensordot(self._strengths, across @ passed @ along.transpose(0, 2, 1), 1)
            x, y = (np.diff(np.clip(COARSE.x_edges_mm, *mm)) / COARSE.dx_mm for mm in (x_mm, y_mm))
            stopped += np.outer(y, x) * behind_one_layer
            leaked += (np.outer(1 - y, x) + np.outer(y, 1 - x)) * passed
        from_leaves = fft.irfft2(
            fft.rfft2((stopped * self._profile).astype(np.float32), _PADDED) * self._leaf_transfer
        )
        through_jaws = collimator.jaw_transmission * leaked * self._in_cone
        return np.asarray(
            from_filter * self._forward + from_leaves[: COARSE.ny, : COARSE.nx] + through_jaws, np.float32
        )

    def _frame(self, span_mm: float) -> float:
        """How far from the axis the MLC's frame shields."""
        return span_mm + self._collimator.frame_mm

    def _view(self, jaws_mm: Floats, jaw_distance_mm: float | None, leaves_mm: float) -> Floats:
        """Along one axis: how much of each term of the filter a point sees through a pixel at the leaves.

        At [term, point, pixel]. The upper and the lower edge of each jaw both limit the view.
        """
        filter_mm, point_mm = self._head.filter_distance_mm, COARSE.x_mm[:, None]

        def on_filter(crossing_mm: Floats, distance_mm: float) -> Floats:
            """Where the line from each point through a crossing at that distance meets the filter."""
            onward = (SAD_MM - filter_mm) / (SAD_MM - distance_mm)
            return np.asarray(point_mm + (crossing_mm * distance_mm / SAD_MM - point_mm) * onward)

        seen_mm = on_filter(COARSE.x_edges_mm, leaves_mm)
        for side in (-0.5, 0.5):
            limits_mm = on_filter(jaws_mm, (jaw_distance_mm or leaves_mm) + side * _JAW_HEIGHT_MM)
            seen_mm = np.clip(seen_mm, limits_mm[:, :1], limits_mm[:, 1:])
        place = ((seen_mm - self._filter_edges_mm[0]) / _FILTER_STEP_MM).astype(np.float32)
        place = place.clip(0, len(self._filter_edges_mm) - 1.001)
        below = place.astype(np.intp)
        lower, upper = self._cumulative[:, below], self._cumulative[:, below + 1]
        return np.asarray(np.diff(lower + (upper - lower) * (place % 1)))


def _by_jaw_setting(jaws_mm: Floats) -> list[NDArray[np.intp]]:
    """The spells in a few groups with similar jaws: the most varied group is halved again and again."""
    groups = [np.arange(len(jaws_mm))]
    while len(groups) < _JAW_SETTINGS:
        ranges_mm = np.array([np.ptp(jaws_mm[group], axis=0) for group in groups])
        if ranges_mm.max() < 2 * COARSE.dx_mm:
            break
        widest, jaw = np.unravel_index(ranges_mm.argmax(), ranges_mm.shape)
        group = groups.pop(widest)
        is_low = jaws_mm[group, jaw] < jaws_mm[group, jaw].min() + ranges_mm.max() / 2
        groups += [group[is_low], group[~is_low]]
    return groups


def _past_leaves(
    moves: Moves, spells: NDArray[np.intp], layers_mm: Sequence[Floats]
) -> tuple[Floats, Floats]:
    """The MU for which no leaf covers each pixel, and the MU for which the leaves of just one layer do."""
    mu = moves.mu[spells]
    if not layers_mm:
        return np.full(COARSE.shape, mu.sum(), np.float32), np.zeros(COARSE.shape, np.float32)
    edges_mm = np.unique(np.concatenate(layers_mm))
    middle_mm = (edges_mm[:-1] + edges_mm[1:]) / 2
    firsts = np.cumsum([0, *(len(mm) - 1 for mm in layers_mm)])
    pairs = [
        first + np.searchsorted(mm, middle_mm).clip(1, len(mm) - 1) - 1
        for first, mm in zip(firsts, layers_mm, strict=False)
    ]
    rows = np.diff(np.clip(COARSE.y_edges_mm[:, None], edges_mm[:-1], edges_mm[1:]), axis=0) / COARSE.dy_mm
    # Short spells count at their middle, and long ones at several moments.
    progress = (np.arange(moments := max(1, 120 // len(mu))) + 0.5)[:, None, None] / moments

    def moving(bank_mm: Floats) -> Floats:
        start, end = bank_mm[spells, 0], bank_mm[spells, 1]
        return np.asarray((start + progress * (end - start))[:, :, pairs])

    def left_of(mm: Floats) -> Floats:
        """The MU for which an edge lies to the left of each pixel, by band of leaves."""
        place = np.clip((mm - COARSE.x_edges_mm[0]) / COARSE.dx_mm, 0, COARSE.nx)
        flat = (place.astype(int) + np.arange(len(middle_mm)) * (COARSE.nx + 2)).ravel()
        weights, size = mu[:, None] / moments, len(middle_mm) * (COARSE.nx + 2)
        steps = np.bincount(flat, (weights * (1 - place % 1)).ravel(), size)
        steps += np.bincount(flat + 1, (weights * (place % 1)).ravel(), size)
        return steps.reshape(len(middle_mm), -1).cumsum(axis=1)[:, :-2]

    def opened(low_mm: Floats, high_mm: Floats) -> Floats:
        return np.asarray(rows @ (left_of(low_mm) - left_of(np.maximum(low_mm, high_mm))), np.float32)

    low_mm, high_mm = moving(moves.bank1_mm), moving(moves.bank2_mm)
    passed = opened(low_mm.max(axis=2), high_mm.min(axis=2))
    if len(layers_mm) == 1:
        return passed, np.asarray(mu.sum() * rows.sum(axis=1)[:, None] - passed)
    each = sum(opened(low_mm[:, :, layer], high_mm[:, :, layer]) for layer in range(len(layers_mm)))
    return passed, np.asarray(each - len(layers_mm) * passed)
