"""Turns openings drawn as rectangles into the leaf and jaw positions of one linac."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from epidverify.commission.delivery_limits import MlcLimits
from epidverify.core.arrays import Floats
from epidverify.core.grid import Box
from epidverify.core.plan import Beam, LeafLayer

# Leaves stay open this far behind a Y jaw, so that the jaw alone makes the edge.
GUARD_MM = 10.0
# Boundaries in a plan file may be rounded.
_TOUCH_MM = 0.2

# One control point's opening. No leaf pair can serve two rectangles side by side.
Opening = Sequence[Box]


@dataclass(frozen=True)
class FieldMaker:
    template: Beam
    mlc: MlcLimits

    def shaped(
        self, name: str, openings: Sequence[Opening], cumulative_mu: Sequence[float], jaws: Box
    ) -> Beam:
        """A beam at gantry and collimator 0. Jaws that the plan lists but the head lacks stay wide open."""
        points = len(openings)

        def jaw_track(axis: str, listed: Floats | None, low_mm: float, high_mm: float) -> Floats | None:
            wide = (-self.mlc.reach_mm, self.mlc.reach_mm)
            track = np.tile((low_mm, high_mm) if axis in self.mlc.jaws else wide, (points, 1))
            return None if listed is None else track

        layers = []
        for layer in self.template.layers:
            banks = np.array([self._banks(layer, opening, jaws) for opening in openings])
            layers.append(replace(layer, bank1_mm=banks[:, 0], bank2_mm=banks[:, 1]))
        return replace(
            self.template,
            name=name,
            cumulative_mu=np.array(cumulative_mu, float),
            gantry_deg=np.zeros(points),
            collimator_deg=np.zeros(points),
            jaws_x_mm=jaw_track("x", self.template.jaws_x_mm, jaws.x_min_mm, jaws.x_max_mm),
            jaws_y_mm=jaw_track("y", self.template.jaws_y_mm, jaws.y_min_mm, jaws.y_max_mm),
            layers=tuple(layers),
            fraction_group=1,
            fractions=1,
        )

    def static(self, name: str, opening: Opening, mu: float, jaws: Box) -> Beam:
        return self.shaped(name, [opening, opening], [0, mu], jaws)

    def stepped(self, name: str, segments: Sequence[Opening], mu_each: float, jaws: Box) -> Beam:
        """Step and shoot: the beam is off while the leaves move."""
        ends = range(2 * len(segments))
        return self.shaped(
            name, [segments[end // 2] for end in ends], [(end + 1) // 2 * mu_each for end in ends], jaws
        )

    def open_rectangle(self, name: str, box: Box, mu: float) -> Beam:
        if not self.mlc.jaws_shape_squares:
            return self.static(name, [box], mu, box)
        reach_mm, side_mm = self.mlc.reach_mm, self.template.layers[0].boundaries_mm[-1]
        beam = self.static(name, [Box(-reach_mm, reach_mm, -side_mm, side_mm)], mu, box)
        # The jaws may pass the outermost leaves only in a field that leaves the MLC parked.
        return beam if box.y_max_mm <= side_mm else replace(beam, layers=())

    def with_layer_closed(self, beam: Beam, index: int) -> Beam:
        layers = list(beam.layers)
        parked_mm = np.full_like(layers[index].bank1_mm, -self.mlc.reach_mm)
        layers[index] = replace(layers[index], bank1_mm=parked_mm, bank2_mm=parked_mm)
        return replace(beam, layers=tuple(layers))

    def _banks(self, layer: LeafLayer, opening: Opening, jaws: Box) -> Floats:
        low_mm, high_mm = np.full(layer.pairs, np.inf), np.full(layer.pairs, -np.inf)
        guard_mm = GUARD_MM if "y" in self.mlc.jaws else 0.0
        for box in opening:
            bottom_mm = box.y_min_mm - (guard_mm if box.y_min_mm <= jaws.y_min_mm else 0)
            top_mm = box.y_max_mm + (guard_mm if box.y_max_mm >= jaws.y_max_mm else 0)
            edges_mm = layer.boundaries_mm
            pairs = (edges_mm[1:] > bottom_mm + _TOUCH_MM) & (edges_mm[:-1] < top_mm - _TOUCH_MM)
            low_mm[pairs] = np.minimum(low_mm[pairs], box.x_min_mm)
            high_mm[pairs] = np.maximum(high_mm[pairs], box.x_max_mm)
        is_open = np.isfinite(low_mm)
        if "y" not in self.mlc.jaws:
            # No jaw hides the ends of closed leaves, so they meet at the rim of the beam.
            return np.where(is_open, [low_mm, high_mm], -self.mlc.reach_mm)
        # Closed pairs meet in line with the nearest opening, which needs no interdigitation.
        nearest = np.clip(np.arange(layer.pairs), *np.flatnonzero(is_open)[[0, -1]])
        low_mm, high_mm = low_mm[nearest], high_mm[nearest]
        if (high_mm - low_mm).max() / 2 > self.mlc.span_mm:
            # They cannot get that far ahead of their bank, and stay open behind the jaws.
            return np.array([low_mm, high_mm])
        middle_mm, half_gap_mm = (low_mm + high_mm) / 2, self.mlc.min_gap_mm / 2
        return np.where(is_open, [low_mm, high_mm], [middle_mm - half_gap_mm, middle_mm + half_gap_mm])
