"""The beam that leaves the treatment head: traced rays, blurred by the source, and scattered photons."""

import math
from collections.abc import Callable

import numpy as np
from scipy import ndimage, special

from epidverify.core.arrays import Floats, Mask
from epidverify.core.grid import Box, Grid
from epidverify.core.plan import Beam
from epidverify.core.quality import BeamQuality
from epidverify.simulate.detector import Incident, binned
from epidverify.simulate.parts import BINNING, COARSE, FINE, SAD_MM, Collimator, Head
from epidverify.simulate.rays import Moves, cut_strips, trace
from epidverify.simulate.spectrum import CONE_RADIUS_MM, GROUPS, Spectrum

_WIDEST_MM = 200.0
_TURN_STEP_DEG = 2.0  # a turning collimator is held still over steps of this size
_JAW_LEAKAGE = 3e-4
_CARRIAGE_MM = 2.0  # shielding beyond the outermost leaves
_LEAF_SCATTER_SIGMA_MM = 70.0


def _window(box: Box) -> tuple[Grid, tuple[slice, slice]]:
    """The part of FINE that holds the box, in whole pixels of COARSE, and where it lies."""

    def span(low_mm: float, high_mm: float) -> slice:
        low, high = ((mm - FINE.box.x_min_mm) / COARSE.dx_mm for mm in (low_mm, high_mm))
        first = min(max(math.floor(low), 0), COARSE.nx - 1)
        return slice(BINNING * first, BINNING * min(max(math.ceil(high), first + 1), COARSE.nx))

    x, y = span(box.x_min_mm, box.x_max_mm), span(box.y_min_mm, box.y_max_mm)
    x0_mm, y0_mm = float(FINE.x_mm[x.start]), float(FINE.y_mm[y.start])
    return Grid(x0_mm, y0_mm, FINE.dx_mm, FINE.dy_mm, x.stop - x.start, y.stop - y.start), (y, x)


def _turned(values: Floats, grid: Grid, to_gantry: Floats, onto: Grid) -> Floats:
    """`to_gantry` takes (x, y) on `grid` to (x, y) on `onto`, which has the same spacing."""
    back = to_gantry.T
    offset = (back @ (onto.x0_mm, onto.y0_mm) - (grid.x0_mm, grid.y0_mm)) / grid.dx_mm
    if np.array_equal(back, np.eye(2)) and onto == grid:
        return values
    matrix = back[::-1, ::-1]
    return np.asarray(ndimage.affine_transform(values, matrix, offset[::-1], onto.shape, order=1))


class TreatmentHead:
    def __init__(self, head: Head, collimator: Collimator, quality: BeamQuality, seed: int) -> None:
        self.spectrum = Spectrum.of(head, quality)
        self._head, self._collimator, self._seed = head, collimator, seed
        self._scatter_ratio = head.fff_scatter_ratio if quality.fff else 1.0

    def emit(self, beam: Beam, wobble_mm: Callable[[Floats], Floats] | None = None) -> Incident:
        """`wobble_mm` gives, for gantry angles, how far a moving detector sees the aperture displaced."""
        along_y = bool(beam.layers) and beam.layers[0].axis == "y"
        moves, gantry_deg, collimator_deg = self._spells(beam, along_y)
        boundaries_mm = [layer.boundaries_mm for layer in beam.layers]
        strips = cut_strips(boundaries_mm, self._collimator, self.spectrum, self._seed)
        primary = np.zeros((len(GROUPS), *FINE.shape), np.float32)
        primary[-1] = _JAW_LEAKAGE * beam.meterset_mu
        scatter = np.zeros(COARSE.shape, np.float32)
        span_mm = max((np.abs(b).max() for b in boundaries_mm), default=np.inf)
        beside = span_mm + _CARRIAGE_MM < np.abs(COARSE.y_mm[:, None])
        step = np.floor((collimator_deg - collimator_deg.min()) / _TURN_STEP_DEG)
        for held in (step == value for value in np.unique(step)):
            turn = math.radians(np.average(collimator_deg[held], weights=moves.mu[held]))
            to_gantry = np.array([[math.cos(turn), -math.sin(turn)], [math.sin(turn), math.cos(turn)]])
            to_gantry = to_gantry[:, ::-1] if along_y else to_gantry
            shift_mm = wobble_mm(gantry_deg[held]) @ to_gantry if wobble_mm else moves.shift_mm[held]
            part = Moves(
                moves.mu[held], moves.jaws_mm[held], moves.bank1_mm[held], moves.bank2_mm[held], shift_mm
            )
            low_mm, high_mm = part.jaws_mm.min(axis=(0, 1)), part.jaws_mm.max(axis=(0, 1))
            opening = Box(low_mm[0], high_mm[1], low_mm[2], high_mm[3])
            grid, place = _window(opening.grown(6.0))
            rays = self._blurred(trace(part, strips, grid))
            passed = np.zeros(FINE.shape, np.float32)
            passed[place] = rays[1]
            stray = self._scatter(binned(passed), part, opening, beside)
            scatter += _turned(stray, COARSE, to_gantry, COARSE)
            box = opening.grown(6.0)
            x_mm, y_mm = to_gantry @ [
                [box.x_min_mm, box.x_max_mm] * 2,
                [box.y_min_mm] * 2 + [box.y_max_mm] * 2,
            ]
            onto, place = _window(Box(x_mm.min(), x_mm.max(), y_mm.min(), y_mm.max()))
            for total, group in zip(primary, rays, strict=True):
                total[place] += _turned(group, grid, to_gantry, onto)
        return Incident(primary, scatter)

    def _spells(self, beam: Beam, along_y: bool) -> tuple[Moves, Floats, Floats]:
        """The spells with the beam on, and their gantry and collimator angles."""
        turns = np.maximum(np.abs(np.diff(beam.collimator_deg)), np.abs(np.diff(beam.gantry_deg)) / 5)
        pieces = np.where(beam.step_mu > 0, np.maximum(np.ceil(turns / _TURN_STEP_DEG), 1), 0).astype(int)
        point = np.repeat(np.arange(len(pieces)), pieces)
        piece = np.concatenate([np.arange(count) for count in pieces])
        progress = (piece[:, None] + np.arange(2)) / pieces[point, None]

        def at_ends(values: Floats) -> Floats:
            values = values.reshape(len(values), -1 if values.size else 0)
            return np.asarray(
                values[point, None] + progress[..., None] * np.diff(values, axis=0)[point, None]
            )

        def jaws(stated_mm: Floats | None, absent_mm: tuple[float, float]) -> Floats:
            if stated_mm is None:
                return np.tile(absent_mm, (len(beam.cumulative_mu), 1))
            return np.asarray(stated_mm + np.array([-1, 1]) * self._collimator.jaw_offset_mm)

        along, across = (beam.jaws_y_mm, beam.jaws_x_mm) if along_y else (beam.jaws_x_mm, beam.jaws_y_mm)
        widest_mm = (-_WIDEST_MM, _WIDEST_MM)
        span_mm = tuple(beam.layers[0].boundaries_mm[[0, -1]]) if beam.layers else widest_mm
        jaws_mm = at_ends(np.hstack([jaws(along, widest_mm), jaws(across, span_mm)]))
        # Jaws that close send more scatter back into the monitor chamber, which then ends the beam early.
        width, length = np.clip(np.diff(jaws_mm.mean(axis=1))[:, ::2] / (2 * _WIDEST_MM), 0, 1).T
        output = 1 - self._head.monitor_backscatter * (1 - length * (0.7 + 0.3 * width))
        no_leaves = np.zeros((len(beam.cumulative_mu), 0))
        tip_mm = self._collimator.tip_offset_mm
        moves = Moves(
            output * beam.step_mu[point] / pieces[point],
            jaws_mm,
            at_ends(np.hstack([no_leaves, *(layer.bank1_mm - tip_mm for layer in beam.layers)])),
            at_ends(np.hstack([no_leaves, *(layer.bank2_mm + tip_mm for layer in beam.layers)])),
            np.zeros((len(point), 2)),
        )
        return (
            moves,
            at_ends(beam.gantry_deg).mean(axis=(1, 2)),
            at_ends(beam.collimator_deg).mean(axis=(1, 2)),
        )

    def _blurred(self, rays: Floats) -> Floats:
        """The penumbra of the finite source, as cast by the leaves."""
        pixels = (SAD_MM / self._collimator.leaf_distance_mm - 1) / FINE.dx_mm
        along, across = (sigma_mm * pixels for sigma_mm in self._head.spot_sigma_mm)
        return np.asarray(ndimage.gaussian_filter(rays, (0, across, along), mode="constant"))

    def _view(self, sigma_mm: float, jaw_distance_mm: float | None, low_mm: float, high_mm: float) -> Floats:
        """Along one axis: how much of a Gaussian source at the filter each point sees through each pixel of
        the leaves' aperture, past the jaws. At [point, pixel] of COARSE."""
        filter_mm, leaves_mm = self._head.filter_distance_mm, self._collimator.leaf_distance_mm
        point_mm = COARSE.x_mm[:, None]

        def on_filter(crossing_mm: Floats | float, distance_mm: float) -> Floats:
            """Where the line from each point through a crossing at that distance meets the filter."""
            onward = (SAD_MM - filter_mm) / (SAD_MM - distance_mm)
            return np.asarray(point_mm + (crossing_mm * distance_mm / SAD_MM - point_mm) * onward)

        jaw_mm = jaw_distance_mm or leaves_mm
        edges_mm = on_filter(COARSE.x_edges_mm, max(leaves_mm, jaw_mm))
        seen_mm = np.clip(edges_mm, on_filter(low_mm, jaw_mm), on_filter(max(low_mm, high_mm), jaw_mm))
        return np.asarray(np.diff(special.ndtr(seen_mm / sigma_mm)), np.float32)

    def _scatter(self, passed: Floats, moves: Moves, opening: Box, beside: Mask) -> Floats:
        """Photons from the filter, from the leaves, and through the jaws in the rows `beside` the MLC."""
        collimator = self._collimator
        jaws_mm = moves.jaws_mm.mean(axis=1)
        x, y = (np.diff(np.clip(COARSE.x_edges_mm, jaws_mm[:, [j]], jaws_mm[:, [j + 1]])) for j in (0, 2))
        blocked = (y.T * moves.mu) @ x / COARSE.dx_mm**2 - passed
        spread = np.diff(special.ndtr((COARSE.x_edges_mm - COARSE.x_mm[:, None]) / _LEAF_SCATTER_SIGMA_MM))
        scatter = collimator.leaf_scatter * (spread @ blocked @ spread.T)
        in_cone = np.hypot(COARSE.x_mm, COARSE.y_mm[:, None]) < CONE_RADIUS_MM
        scatter += collimator.leakage_beside_leaves * moves.mu.sum() * (beside & in_cone)
        passed = np.maximum(passed, collimator.unshielded_share * moves.mu.sum() * beside)
        for sigma_mm, share in self._head.scatter_sources:
            along = self._view(sigma_mm, collimator.x_jaw_distance_mm, opening.x_min_mm, opening.x_max_mm)
            across = self._view(sigma_mm, collimator.y_jaw_distance_mm, opening.y_min_mm, opening.y_max_mm)
            scatter += share * self._scatter_ratio * (across @ passed @ along.T)
        return np.asarray(scatter, np.float32)
