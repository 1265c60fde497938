"""A beam's moving opening, in the frame where the leaves travel along x."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from epidverify.core.arrays import Floats, Mask
from epidverify.core.grid import Box
from epidverify.core.plan import Beam, LeafLayer
from epidverify.core.resample import rebinning
from epidverify.machine.beam import BeamModel, JawModel, LeafModel
from epidverify.predict.sweep import sweep_strips

# No linac's beam reaches farther from its axis, and a missing jaw stands beyond it.
REACH_MM = 256.0
_CARRIAGE_BLUR_MM = 3.0
# Over about this distance the beam dies away behind a Halcyon's tip, so one farther back stops little more.
_LEVEL_WITHIN_MM = 0.5
_PENUMBRA_SIGMAS = np.linspace(0, 3.5, 8)


def _no_jaws(control_points: int) -> Floats:
    return np.tile([-2000.0, 2000.0], (control_points, 1))


@dataclass(frozen=True, eq=False)
class Aperture:
    """Jaw positions are the real edges, with the model's offsets added."""

    step_mu: Floats
    along_jaws_mm: Floats
    cross_jaws_mm: Floats
    layers: tuple[LeafLayer, ...]
    along_jaw: JawModel
    cross_jaw: JawModel
    leaves: LeafModel
    transposed: bool
    carriages_mm: tuple[float, float]

    @classmethod
    def of(cls, beam: Beam, model: BeamModel) -> "Aperture":
        def edges(jaws_mm: Floats | None, jaw: JawModel) -> Floats:
            if jaws_mm is None:
                return _no_jaws(len(beam.cumulative_mu))
            return np.asarray(jaws_mm + np.array([-jaw.offset_mm, jaw.offset_mm]))

        pairs = [(edges(beam.jaws_x_mm, model.jaws_x), model.jaws_x)]
        pairs.append((edges(beam.jaws_y_mm, model.jaws_y), model.jaws_y))
        transposed = any(layer.axis == "y" for layer in beam.layers)
        (along_mm, along), (cross_mm, cross) = pairs[::-1] if transposed else pairs
        angle = np.radians(beam.collimator_deg + 90 * transposed)
        pull = (np.sin(np.radians(beam.gantry_deg)) * np.cos(angle))[:, None]
        half_gap_mm = (model.leaves.gravity_gap_mm[0] * pull + model.leaves.gravity_gap_mm[1] * pull**2) / 2
        layers = tuple(
            LeafLayer(
                layer.axis,
                layer.boundaries_mm + model.leaves.cross_offset_mm,
                layer.bank1_mm - half_gap_mm,
                layer.bank2_mm + half_gap_mm,
            )
            for layer in beam.layers
        )
        # A carriage stands behind its bank's most withdrawn leaf, and stays there while the beam is on.
        carriages_mm = (
            min((float(layer.bank1_mm.min()) for layer in layers), default=0)
            - model.leaves.carriage_margin_mm,
            max((float(layer.bank2_mm.max()) for layer in layers), default=0)
            + model.leaves.carriage_margin_mm,
        )
        return cls(
            beam.step_mu, along_mm, cross_mm, layers, along, cross, model.leaves, transposed, carriages_mm
        )

    def during(self, first_step: int, stop_step: int) -> "Aperture":
        points = slice(first_step, stop_step + 1)
        return replace(
            self,
            step_mu=self.step_mu[first_step:stop_step],
            along_jaws_mm=self.along_jaws_mm[points],
            cross_jaws_mm=self.cross_jaws_mm[points],
            layers=tuple(
                replace(layer, bank1_mm=layer.bank1_mm[points], bank2_mm=layer.bank2_mm[points])
                for layer in self.layers
            ),
        )

    def without_jaws(self) -> "Aperture":
        wide = _no_jaws(len(self.along_jaws_mm))
        return replace(self, along_jaws_mm=wide, cross_jaws_mm=wide)


@dataclass(frozen=True, eq=False)
class Strips:
    """MU that pass the collimators, constant between neighbouring edges."""

    x_edges_mm: Floats
    y_edges_mm: Floats
    mu: Floats


def transmitted(aperture: Aperture, box: Box, pixel_mm: float, shared_zones: bool = True) -> Strips:
    """The aperture integrated over a box. Without `shared_zones`, leaves have plain sides and leak evenly."""
    leaves = aperture.leaves
    zone_mm = leaves.tongue_groove_mm if shared_zones else 0.0
    y_edges_mm = _strip_edges(aperture, zone_mm, box)
    y_mm = (y_edges_mm[:-1] + y_edges_mm[1:]) / 2
    # Still jaws are applied afterwards, which is exact even where a leaf's rounded tip lies behind one.
    jaws_mm = aperture.along_jaws_mm
    jaws_move = bool(np.ptp(jaws_mm, axis=0).any())
    openings = [(jaws_mm if jaws_move else _no_jaws(len(jaws_mm)))[None]]
    devices = [np.zeros(len(y_mm), np.int64)]
    transmissions = [np.full((len(y_mm), 2), aperture.along_jaw.transmission)]
    by_pair = [_by_pair(leaves, layer, is_first=index == 0) for index, layer in enumerate(aperture.layers)]
    tips_mm = [
        _tips_mm(leaves, layer, *own[1::2]) for layer, own in zip(aperture.layers, by_pair, strict=True)
    ]
    for index, layer in enumerate(aperture.layers):
        factors, _, leaks_mm, _ = by_pair[index]
        below, above = (np.searchsorted(layer.boundaries_mm, y_mm + side) - 1 for side in (-zone_mm, zone_mm))
        shared = below != above
        lower, upper = _half_leaves(aperture, tips_mm, index)
        # Each pair acts as up to four devices: with each half alone, and beside each of its neighbours.
        banks = [lower] if upper is lower else [lower, upper]
        centres_mm = (layer.boundaries_mm[:-1] + layer.boundaries_mm[1:]) / 2
        alone = (len(banks) - 1) * (y_mm > centres_mm[below.clip(0, layer.pairs - 1)])
        roles = np.where(shared, len(banks), alone), len(banks) + 1
        if zone_mm:
            banks.append(_beside_neighbour(upper, lower, 1, leaves.tongue_relief_mm))
            banks.append(_beside_neighbour(lower, upper, -1, leaves.tongue_relief_mm))
        for pair, acts, role in ((below, True, roles[0]), (above, shared, roles[1])):
            acts = acts & (pair >= 0) & (pair < layer.pairs)
            pair = np.clip(pair, 0, layer.pairs - 1)
            through = leaves.transmission * factors[pair]
            if zone_mm == 0:
                through += leaves.interleaf_mm / np.diff(layer.boundaries_mm)[pair]
            else:
                leak_mm = leaves.interleaf_mm + leaks_mm[np.clip(below, 0, layer.pairs - 1)]
                through += shared * leak_mm / (2 * zone_mm)
            by_bank = np.clip(
                np.outer(through, [1 - leaves.bank_difference, 1 + leaves.bank_difference]), 0, 1
            )
            devices.append(np.where(acts, pair + role * layer.pairs + sum(map(len, openings)), -1))
            # Where two neighbours share a zone, each gives half of the thickness.
            transmissions.append(np.where(shared[:, None], np.sqrt(by_bank), by_bank))
        openings += banks
    acting_first = np.argsort(np.column_stack(devices) < 0, axis=1, kind="stable")
    first, stop = math.floor(box.x_min_mm / pixel_mm), math.ceil(box.x_max_mm / pixel_mm)
    x_edges_mm, jaw = pixel_mm * np.arange(first, stop + 1.0), aperture.along_jaw
    mu = sweep_strips(
        np.array(aperture.step_mu),
        np.ascontiguousarray(np.concatenate(openings) / pixel_mm - first),
        np.take_along_axis(np.column_stack(devices), acting_first, axis=1),
        np.take_along_axis(np.stack(transmissions, axis=1), acting_first[:, :, None], axis=1),
        y_mm / pixel_mm,
        aperture.cross_jaws_mm / pixel_mm,
        max(aperture.cross_jaw.blur_mm, 1e-6) / pixel_mm,
        aperture.cross_jaw.transmission,
        aperture.along_jaw.blur_mm / pixel_mm,
        leaves.tip_fraction,
        leaves.tip_length_mm / pixel_mm,
        stop - first,
    )
    if aperture.layers:
        _shield_by_frame(mu, aperture, (x_edges_mm[:-1] + x_edges_mm[1:]) / 2, y_mm)
    if not jaws_move:
        between = rebinning(np.maximum.accumulate(jaws_mm[0]), x_edges_mm, jaw.blur_mm) @ np.ones(
            1, np.float32
        )
        mu *= between + (1 - between) * jaw.transmission
    return Strips(x_edges_mm, y_edges_mm, mu)


def _tips_mm(leaves: LeafModel, layer: LeafLayer, extra_gaps_mm: Floats, offsets_mm: Floats) -> Floats:
    """Where the edges lie, at [pair, control point, bank]."""
    middle_mm = (layer.bank1_mm + layer.bank2_mm) / 2
    # Tips touch; they never overlap.
    half_open_mm = np.maximum(layer.bank2_mm - middle_mm + (leaves.gap_mm + extra_gaps_mm) / 2, 0)
    banks_mm = np.stack([middle_mm - half_open_mm, middle_mm + half_open_mm], axis=-1)
    return np.asarray(banks_mm.transpose(1, 0, 2) + (leaves.offset_mm + offsets_mm)[:, None, None])


def _half_leaves(aperture: Aperture, tips_mm: list[Floats], index: int) -> tuple[Floats, Floats]:
    """The edges of one layer in the lower and in the upper half of each leaf.

    Where a tip of the other layer is level with it, the beam must pass through both, so the edge moves in.
    """
    own_mm, leaves = tips_mm[index], aperture.leaves
    if len(tips_mm) != 2 or not leaves.level_tips_mm:
        return own_mm, own_mm
    edges_mm, other_edges_mm = (aperture.layers[each].boundaries_mm for each in (index, 1 - index))

    def half(share: float) -> Floats:
        others = np.searchsorted(other_edges_mm, edges_mm[:-1] + share * np.diff(edges_mm)) - 1
        apart_mm = np.abs(own_mm - tips_mm[1 - index][others.clip(0, len(other_edges_mm) - 2)])
        inward_mm = (leaves.level_tips_mm or 0) * np.exp(-apart_mm / _LEVEL_WITHIN_MM)
        inward_mm = np.minimum(inward_mm, np.diff(own_mm, axis=-1) / 2)
        return np.asarray(own_mm + inward_mm * np.array([1, -1]))

    return half(0.25), half(0.75)


def _beside_neighbour(banks_mm: Floats, facing_mm: Floats, step: int, relief_mm: float) -> Floats:
    """Where each pair's tips act in the zone that it shares with the pair `step` further on.

    A tip is rounded and its tongue is half as thick, so the beam passes well behind the leading leaf's tip.
    While the two are nearly level, they act as one leaf halfway between them. `facing_mm` has the halves
    of the leaves that face `banks_mm`.
    """
    outward = np.array([-1.0, 1.0])
    neighbour_mm = facing_mm[np.clip(np.arange(len(banks_mm)) + step, 0, len(banks_mm) - 1)]
    lead_mm = np.maximum((neighbour_mm - banks_mm) * outward, 0)
    return np.asarray(banks_mm - outward * relief_mm * np.expm1(-lead_mm / (2 * relief_mm)))


def _shield_by_frame(mu: Floats, aperture: Aperture, x_mm: Floats, y_mm: Floats) -> None:
    """Apply what holds the leaves: the carriages behind them, and the frame beside the outermost."""
    leaves, (low_mm, high_mm) = aperture.leaves, aperture.carriages_mm
    behind = special.ndtr(np.maximum(low_mm - x_mm, x_mm - high_mm) / _CARRIAGE_BLUR_MM).astype(np.float32)
    span_mm = aperture.layers[0].boundaries_mm[[0, -1]]
    first, stop = np.searchsorted(y_mm, span_mm[0]), np.searchsorted(y_mm, span_mm[1], "right")
    mu[first:stop] *= 1 - behind * (1 - leaves.carriage_factor)
    past_jaws = np.maximum(aperture.cross_jaws_mm.min() - y_mm, y_mm - aperture.cross_jaws_mm.max()) > 0
    for part, beside_mm in (
        (slice(first), span_mm[0] - y_mm[:first]),
        (slice(stop, None), y_mm[stop:] - span_mm[1]),
    ):
        rows = mu[part]
        if leaves.height_mm:
            # A jaw's penumbra comes from the far side of the source, which the MLC hides from here.
            through_jaw = aperture.cross_jaw.transmission * aperture.step_mu.sum()
            rows[past_jaws[part]] = np.minimum(rows[past_jaws[part]], through_jaw)
        rows *= leaves.beside_transmission * (1 - behind * (1 - leaves.carriage_factor_beside))
        rows[beside_mm <= leaves.beside_margin_mm] = 0


def thin_pairs(layer: LeafLayer) -> Mask:
    """The narrow leaves in the middle of a bank, which are made differently from the others."""
    widths_mm = np.diff(layer.boundaries_mm)
    return np.asarray(widths_mm < 0.75 * widths_mm[1 % layer.pairs])


def _by_pair(leaves: LeafModel, layer: LeafLayer, is_first: bool) -> list[Floats]:
    """Each pair's factor of transmission, extra gap, extra leakage and offset."""
    factors, gaps_mm, leaks_mm, offsets_mm = (
        np.array(values) if is_first and values else np.full(layer.pairs, neutral)
        for values, neutral in (
            (leaves.transmission_factor_by_pair, 1.0),
            (leaves.extra_gap_by_pair_mm, 0.0),
            (leaves.interleaf_extra_by_pair_mm, 0.0),
            (leaves.extra_offset_by_pair_mm, 0.0),
        )
    )
    is_thin = thin_pairs(layer)
    factors[is_thin] *= leaves.thin_leaf_transmission or 1
    gaps_mm[is_thin] += leaves.thin_leaf_gap_mm or 0
    gaps_mm += 0 if is_first else leaves.second_layer_gap_mm or 0
    return [factors, gaps_mm, leaks_mm, offsets_mm]


def _strip_edges(aperture: Aperture, zone_mm: float, box: Box) -> Floats:
    edges: list[Floats] = [np.array([box.y_min_mm, box.y_max_mm])]
    for layer in aperture.layers:
        edges += [layer.boundaries_mm - zone_mm, layer.boundaries_mm + zone_mm]
        edges.append(layer.boundaries_mm[[0, -1]] + aperture.leaves.beside_margin_mm * np.array([-1, 1]))
    blur_mm = aperture.cross_jaw.blur_mm
    for jaw_mm in aperture.cross_jaws_mm.T:
        low, high = jaw_mm.min(), jaw_mm.max()
        # Strips that move with the jaw keep the fluence a smooth function of its position.
        edges += [low - blur_mm * _PENUMBRA_SIGMAS, high + blur_mm * _PENUMBRA_SIGMAS]
        if high > low:
            spacing_mm = max(blur_mm, 0.25)
            edges.append(np.arange(max(low, -REACH_MM), min(high, REACH_MM), spacing_mm))
    return np.unique(np.clip(np.concatenate(edges), box.y_min_mm, box.y_max_mm).round(6))
