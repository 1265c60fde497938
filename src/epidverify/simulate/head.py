"""The beam that leaves the treatment head: traced rays, blurred by the source, and scattered photons."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import ndimage, special

from epidverify.core.arrays import Floats
from epidverify.core.grid import Box, Grid
from epidverify.core.plan import Beam
from epidverify.core.quality import BeamQuality
from epidverify.simulate.detector import Incident
from epidverify.simulate.parts import BINNING, COARSE, FINE, SAD_MM, Collimator, Head
from epidverify.simulate.rays import Moves, RayStrips, cut_strips, trace
from epidverify.simulate.scatter import StrayRadiation
from epidverify.simulate.spectrum import GROUPS, Spectrum

_WIDEST_MM = 200.0
_TURN_STEP_DEG = 2.0  # a turning collimator is held still over steps of this size
_HEAD_LEAKAGE = 1e-4
# Beyond the jaws, for the widest penumbra.
_MARGIN_MM = 8.0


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
        filter_share = head.filter_scatter * (head.fff_scatter_ratio if quality.fff else 1.0)
        self._stray = StrayRadiation(head, collimator, self.spectrum, filter_share)

    def emit(self, beam: Beam, wobble_mm: Callable[[Floats], Floats] | None = None) -> Incident:
        """`wobble_mm` gives, for gantry angles, how far a moving detector sees the aperture displaced."""
        along_y = bool(beam.layers) and beam.layers[0].axis == "y"
        moves, gantry_deg, collimator_deg = self._spells(beam, along_y)
        boundaries_mm = [layer.boundaries_mm for layer in beam.layers]
        strips = cut_strips(boundaries_mm, self._collimator, self.spectrum, self._seed)
        primary = np.zeros((len(GROUPS), *FINE.shape), np.float32)
        primary[-1] = _HEAD_LEAKAGE * beam.meterset_mu
        scatter = np.zeros(COARSE.shape, np.float32)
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
            box = Box(low_mm[0], high_mm[1], low_mm[2], high_mm[3]).grown(_MARGIN_MM)
            grid, place = _window(box)
            rays = self._rays(part, strips, grid)
            scatter += _turned(self._stray.of(part, boundaries_mm), COARSE, to_gantry, COARSE)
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
        pull = np.sin(np.radians(beam.gantry_deg)) * np.cos(np.radians(beam.collimator_deg + 90 * along_y))
        tips_mm = [self._tip_offsets_mm(layer.boundaries_mm, pull) for layer in beam.layers]
        layers = list(zip(beam.layers, tips_mm, strict=True))
        moves = Moves(
            output * beam.step_mu[point] / pieces[point],
            jaws_mm,
            at_ends(np.hstack([no_leaves, *(layer.bank1_mm - tip_mm for layer, tip_mm in layers)])),
            at_ends(np.hstack([no_leaves, *(layer.bank2_mm + tip_mm for layer, tip_mm in layers)])),
            np.zeros((len(point), 2)),
        )
        return (
            moves,
            at_ends(beam.gantry_deg).mean(axis=(1, 2)),
            at_ends(beam.collimator_deg).mean(axis=(1, 2)),
        )

    def _tip_offsets_mm(self, boundaries_mm: Floats, pull: Floats) -> Floats:
        """How far each tip stands back, at [control point, pair]. `pull` is gravity along the travel."""
        collimator, widths_mm = self._collimator, np.diff(boundaries_mm)
        is_thin = widths_mm < 0.75 * widths_mm[1 % len(widths_mm)]
        by_pair_mm = collimator.tip_offset_mm + collimator.thin_tip_offset_mm * is_thin
        return np.asarray(by_pair_mm - collimator.backlash_mm / 2 * np.abs(pull)[:, None])

    def _rays(self, moves: Moves, strips: RayStrips, grid: Grid) -> Floats:
        """The traced beam with its penumbras. The nearer an edge is to the source, the wider its penumbra.

        A jaw that moves, or that lies below the leaves, is given the leaves' penumbra.
        """
        collimator, spot_mm = self._collimator, np.array(self._head.spot_sigma_mm)
        sigmas_mm = spot_mm * (SAD_MM / collimator.leaf_distance_mm - 1)
        jaws_mm, windows = moves.jaws_mm.copy(), []
        shifts_mm = np.average(moves.shift_mm, axis=0, weights=moves.mu)
        axes = (grid.x_mm, collimator.x_jaw_distance_mm), (grid.y_mm[:, None], collimator.y_jaw_distance_mm)
        for axis, (place_mm, distance_mm) in enumerate(axes):
            pair_mm = jaws_mm[:, :, 2 * axis : 2 * axis + 2]
            sigma_mm = spot_mm[axis] * (SAD_MM / (distance_mm or SAD_MM) - 1)
            if sigma_mm <= sigmas_mm[axis] or np.ptp(pair_mm, axis=(0, 1)).any():
                continue
            # Only what it has beyond the leaves' penumbra: one source casts both shadows.
            further_mm2 = sigma_mm**2 - sigmas_mm[axis] ** 2 + moves.shift_mm[:, axis].var()
            sigma_mm = math.sqrt(further_mm2 + grid.dx_mm**2 / 12)
            low, high = (special.ndtr((place_mm - mm) / sigma_mm) for mm in pair_mm[0, 0] + shifts_mm[axis])
            windows.append((low - high).astype(np.float32))
            pair_mm += (-_MARGIN_MM, _MARGIN_MM)
        rays = trace(replace(moves, jaws_mm=jaws_mm), strips, grid)
        for window in windows:
            rays *= window
        return np.asarray(ndimage.gaussian_filter(rays, (0, *sigmas_mm[::-1] / grid.dx_mm), mode="constant"))
