"""Laying a log over its plan: where the plan has each part at the log's samples, and what differs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from epidverify.core.arrays import Floats, Mask
from epidverify.core.log import BeamLog, Positions
from epidverify.core.openings import CLOSED_GAP_MM
from epidverify.core.plan import Beam

# Where the leaves of a plan that has none are taken to be.
_DRAWN_BACK_MM = 500.0
# A jaw at a leaf's edge leaves a sliver of the next pair uncovered, through its own rounding.
_SLIVER_MM = 0.5
# Less than this, in mm or degrees, needs no explaining.
_NO_DIFFERENCE = 0.1
# With this many control points, a delivered arc has one for each 0.6° or less.
_MOST_POINTS = 600
# Of a plan's control points that lie within a record's rounding of the MU, this many are tried.
_MOST_AT_ONE_MU = 20


@dataclass(frozen=True)
class Placement:
    """Where a log lies in its beam: a reading of its meter is at `start + scale * reading`.

    That is in the plan's MU or, for a log that counts in degrees, in degrees from the arc's start.
    """

    start: float = 0.0
    scale: float = 1.0

    def plan_mu(self, log: BeamLog, beam: Beam, readings: Floats) -> Floats:
        placed = self.start + self.scale * readings
        if log.facts.meter != "gantry":
            return placed
        turned_deg = np.append(0, np.abs(np.diff(beam.gantry_deg)).cumsum())
        return np.asarray(np.interp(placed, turned_deg, beam.cumulative_mu))

    def stretch_mu(self, log: BeamLog, beam: Beam) -> tuple[float, float]:
        """The plan's MU at the log's first and last sample."""
        first_mu, last_mu = self.plan_mu(log, beam, log.meter[[0, -1]])
        return float(first_mu), float(last_mu)


def layer_order(log: BeamLog, beam: Beam) -> list[int] | None:
    """The index in the beam of each of the log's layers, or None if the two are of different MLCs."""
    pairs = [layer.pairs for layer in beam.layers]
    if not pairs or not log.layer_pairs:
        return []
    if sorted(pairs) != sorted(log.layer_pairs):
        return None
    return (
        list(range(len(pairs))) if tuple(pairs) == log.layer_pairs else [*map(pairs.index, log.layer_pairs)]
    )


def leaf_edges_mm(log: BeamLog, beam: Beam | None) -> Floats | None:
    """Each pair's lower and upper edge: the plan's, or else those of the MLC that the log names."""
    if beam is None or not (order := layer_order(log, beam)):
        return log.leaf_edges_mm
    boundaries = [beam.layers[index].boundaries_mm for index in order]
    return np.concatenate([np.stack([mm[:-1], mm[1:]]) for mm in boundaries], axis=1)


def plan_positions(log: BeamLog, beam: Beam) -> Positions:
    """The beam's control points, with its leaves in the log's order."""
    points, leaves_mm = len(beam.cumulative_mu), None
    if order := layer_order(log, beam):
        layers = [beam.layers[index] for index in order]
        leaves_mm = np.concatenate([np.stack([a.bank1_mm, a.bank2_mm], axis=1) for a in layers], axis=2)
    elif log.layer_pairs and not beam.layers:
        sides_mm = np.array([[-_DRAWN_BACK_MM], [_DRAWN_BACK_MM]])
        leaves_mm = np.broadcast_to(sides_mm, (points, 2, sum(log.layer_pairs)))
    return Positions(
        gantry_deg=beam.gantry_deg,
        collimator_deg=beam.collimator_deg,
        couch_deg=None if beam.couch_deg is None else np.full(points, beam.couch_deg),
        jaws_x_mm=beam.jaws_x_mm,
        jaws_y_mm=beam.jaws_y_mm,
        leaves_mm=leaves_mm,
    )


def points_at(beam: Beam, mu: Floats) -> Floats:
    """The fractional control points at which the beam has given these MU."""
    return np.asarray(np.interp(mu, beam.cumulative_mu, np.arange(len(beam.cumulative_mu))))


def between_points(track: Floats, points: Floats) -> Floats:
    lower = np.minimum(points.astype(int), len(track) - 2)
    part = (points - lower).reshape(-1, *[1] * (track.ndim - 1))
    before = track[lower]
    return np.asarray(before + part * (track[lower + 1] - before))


def turn_deg(to_deg: Floats, from_deg: Floats) -> Floats:
    return (to_deg - from_deg + 180) % 360 - 180


@dataclass(frozen=True, eq=False)
class Aperture:
    """What the jaws leave of the leaves' plane, at each sample. `rows` says which pairs it reaches."""

    along_mm: Floats | None
    rows: Mask | None

    @classmethod
    def of(cls, jaws: Positions, edges_mm: Floats | None, beam: Beam | None) -> "Aperture":
        along_mm, across_mm = jaws.jaws_x_mm, jaws.jaws_y_mm
        if beam and beam.layers and beam.layers[0].axis == "y":
            along_mm, across_mm = across_mm, along_mm
        if across_mm is None or edges_mm is None:
            return cls(along_mm, None)
        rows = (edges_mm[1] > across_mm[:, :1] + _SLIVER_MM) & (edges_mm[0] < across_mm[:, 1:] - _SLIVER_MM)
        return cls(along_mm, rows)

    def clipped(self, leaves_mm: Floats) -> Floats:
        if self.along_mm is None:
            return leaves_mm
        along_mm = self.along_mm.astype(leaves_mm.dtype)
        return np.minimum(np.maximum(leaves_mm, along_mm[:, :1, None]), along_mm[:, 1:, None])

    def difference(self, leaves_mm: Floats, meant_mm: Floats) -> tuple[Floats, Mask]:
        """How far each leaf's edge of the field is from where it was meant to be, and which pairs count.

        A pair counts while the jaws do not cover it and it is open in either. Elsewhere the difference is 0.
        """
        leaves_mm, meant_mm = self.clipped(leaves_mm), self.clipped(meant_mm)
        gap_mm = np.maximum(leaves_mm[:, 1] - leaves_mm[:, 0], meant_mm[:, 1] - meant_mm[:, 0])
        exposed = gap_mm > CLOSED_GAP_MM if self.rows is None else (gap_mm > CLOSED_GAP_MM) & self.rows
        return (leaves_mm - meant_mm) * exposed[:, None], exposed


@dataclass(frozen=True, eq=False)
class Differences:
    """For each part that can be compared, a difference at each sample, as in `Positions`.

    `sure` is the share of it that no doubt about the moment can explain. `exposed` has the pairs that count.
    """

    plain: Positions
    sure: Positions
    exposed: Mask | None


def against_plan(log: BeamLog, beam: Beam, placement: Placement, with_slack: bool = True) -> Differences:
    """What the linac expected, less the plan at the same MU."""
    planned, expected = plan_positions(log, beam).tracks(), log.expected.tracks()
    points = points_at(beam, placement.plan_mu(log, beam, log.expected_meter))
    first, last = (
        points_at(
            beam, placement.plan_mu(log, beam, log.expected_meter + sign * log.meter_slack) + sign * 1e-6
        )
        for sign in (-1, 1)
    )
    moments = [first, last, np.ceil(first).clip(max=last), np.floor(last).clip(min=first)]
    if not log.facts.is_sampled:
        more = range(1, min(int((last - first).max()) + 1, _MOST_AT_ONE_MU))
        moments += [(np.ceil(first) + count).clip(max=last) for count in more]
    aperture = Aperture.of(log.expected, leaf_edges_mm(log, beam), beam)
    plain, sure, exposed = {}, {}, None
    for name in (name for name in planned if name in expected):

        def less_plan(rows: slice | Mask, at: Floats, name: str = name) -> tuple[Floats, Mask | None]:
            stated, meant = expected[name][rows], between_points(planned[name], at[rows])
            if name == "leaves_mm":
                some = Aperture(*(None if a is None else a[rows] for a in (aperture.along_mm, aperture.rows)))  # type: ignore[arg-type]
                return some.difference(stated, meant.astype(stated.dtype))
            return turn_deg(stated, meant) if name.endswith("_deg") else stated - meant, None

        plain[name], counted = less_plan(slice(None), points)
        exposed = counted if name == "leaves_mm" else exposed
        sure[name] = plain[name].copy()
        rows = np.abs(plain[name]).reshape(len(points), -1).max(axis=1) > _NO_DIFFERENCE
        if with_slack and rows.any():
            tried = np.stack([plain[name][rows], *(less_plan(rows, at)[0] for at in moments)])
            if log.facts.is_sampled:
                # The least difference at any moment within the slack, which is 0 where the sign changes.
                sure[name][rows] = tried.min(axis=0).clip(min=0) + tried.max(axis=0).clip(max=0)
            else:
                # A record has a segment only at its ends, where any place between two segments would do.
                nearest = np.square(tried).reshape(*tried.shape[:2], -1).sum(axis=2).argmin(axis=0)
                sure[name][rows] = plain[name][rows] = tried[nearest, np.arange(len(nearest))]
    return Differences(Positions(**plain), Positions(**sure), exposed)


def against_expected(log: BeamLog, beam: Beam | None) -> Differences:
    """What the linac did, less what it expected, for each part of which it records both."""
    expected, found, exposed = log.expected.tracks(), {}, None
    for name, actual in log.actual.tracks().items():
        if actual is expected[name]:
            continue
        if name == "leaves_mm":
            aperture = Aperture.of(log.actual, leaf_edges_mm(log, beam), beam)
            found[name], exposed = aperture.difference(actual, expected[name])
        elif name == "couch_mm":
            # A real couch stood 1.4 mm from its expected height throughout. What matters is that it stays.
            found[name] = (apart_mm := actual - expected[name]) - apart_mm[0]
        else:
            found[name] = turn_deg(actual, expected[name]) if "_deg" in name else actual - expected[name]
    return Differences(Positions(**found), Positions(**found), exposed)


def sustained(values: Floats, samples: int) -> Floats:
    """For each column, the largest size that is kept up for this many samples in a row."""
    sizes, samples = np.abs(values), min(max(samples, 1), len(values))
    return np.asarray(sliding_window_view(sizes, samples, axis=0).min(axis=-1).max(axis=0))


def as_delivered(beam: Beam, parts: Sequence[tuple[BeamLog, Placement]]) -> Beam | None:
    """The beam with the angles, jaws, leaves and MU that its logs recorded, or None if they gave no dose.

    The MU of a log that has none are the plan's.
    """
    steps_mu, tracks = list[Floats](), list[dict[str, Floats]]()
    for log, placement in parts:
        if log.beam_on.any():
            rows, readings = _control_points(log, _MOST_POINTS // len(parts))
            mu = readings if log.facts.meter == "mu" else placement.plan_mu(log, beam, readings)
            steps_mu.append(np.diff(mu, prepend=mu[0]).clip(0))
            tracks.append(log.at(rows).actual.tracks())
    if not steps_mu or not np.concatenate(steps_mu).any():
        return None
    joined = {name: np.concatenate([each[name] for each in tracks], dtype=float) for name in tracks[0]}
    layers, log = list(beam.layers), parts[0][0]
    for index, end in zip(layer_order(log, beam) or (), np.cumsum(log.layer_pairs), strict=False):
        low_mm, high_mm = _uncrossed(joined["leaves_mm"][:, :, end - layers[index].pairs : end])
        layers[index] = replace(layers[index], bank1_mm=low_mm, bank2_mm=high_mm)

    def jaws(name: str) -> Floats | None:
        if (planned_mm := getattr(beam, name)) is None:
            return None
        if name in joined:
            return np.stack(_uncrossed(joined[name]), axis=1)
        return between_points(planned_mm, points_at(beam, np.concatenate(steps_mu).cumsum()))

    def angles(name: str) -> Floats:
        angles_deg = np.unwrap(joined[name], period=360)
        return np.asarray(angles_deg - 360 * np.round((angles_deg[0] - getattr(beam, name)[0]) / 360))

    return replace(
        beam,
        cumulative_mu=np.concatenate(steps_mu).cumsum(),
        gantry_deg=angles("gantry_deg"),
        collimator_deg=angles("collimator_deg"),
        jaws_x_mm=jaws("jaws_x_mm"),
        jaws_y_mm=jaws("jaws_y_mm"),
        layers=tuple(layers),
    )


def _uncrossed(sides_mm: Floats) -> tuple[Floats, Floats]:
    middle_mm = sides_mm.mean(axis=1)
    return np.minimum(sides_mm[:, 0], middle_mm), np.maximum(sides_mm[:, 1], middle_mm)


def _control_points(log: BeamLog, most: int) -> tuple[np.typing.NDArray[np.intp], Floats]:
    """Some samples, and their readings. No dose flows while parts move between two spells of beam."""
    changes = np.flatnonzero(np.diff(log.beam_on, prepend=False, append=False))
    firsts, lasts = changes[::2], changes[1::2] - 1
    between = log.meter[(lasts[:-1] + firsts[1:]) // 2]
    stride = -(-int(log.beam_on.sum()) // max(most, 1))
    rows, readings = [], []
    for first, last, low, high in zip(
        firsts, lasts, [log.meter[0], *between], [*between, log.meter[-1]], strict=True
    ):
        inner = np.arange(first + stride, last, stride)
        rows += [first, *inner, last]
        readings += [low, *log.meter[inner], high]
    return np.array(rows), np.array(readings)
