"""One image's expected signal, and its derivative by every parameter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

import numpy as np

from epidverify.commission.images.observation import BLUR_MM, Observation
from epidverify.commission.images.parameters import (
    BY_PAIR,
    FLOOD,
    LEAF_OFFSET,
    Acts,
    Key,
    Models,
    Parameter,
)
from epidverify.compare.background import DARK_DRIFT
from epidverify.core.arrays import Floats
from epidverify.core.filtering import convolve
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition
from epidverify.core.plan import Beam
from epidverify.machine.beam import BeamModel
from epidverify.predict.fluence import primary_fluence, scattered_fluence
from epidverify.predict.leaf_map import COMB_PITCH, comb, jaws_along_and_across, nearest_pair, pairs_in_beam

# What differs from one delivery to the next. Each image has its own of these beside the shared parameters.
OWN = ("output", "leaf_offset_mm", "shift_x_mm", "shift_y_mm", "dark")
_SHIFT_STEP_MM = 0.05


def own_covariance(observations: Sequence[Observation]) -> Floats:
    """Of every image's OWN in turn. Output and dark level drift between days, and hardly within one."""
    # Ghosting lowers the signal of a few MU.
    sigmas = [
        (0.0005 + 0.05 / each.beam.meterset_mu, 0.1, 0.15, 0.15, DARK_DRIFT / 5) for each in observations
    ]
    covariance = np.diag(np.ravel(sigmas) ** 2)
    days = np.array([(each.acquisition.taken_at or datetime.min).toordinal() for each in observations])
    for name, sigma in (("output", 0.004), ("dark", DARK_DRIFT)):
        every = slice(OWN.index(name), None, len(OWN))
        covariance[every, every] += sigma**2 * np.equal.outer(days, days)
    return covariance


@dataclass(frozen=True, eq=False)
class Expected:
    """The stages of one image's prediction, kept so that a derivative redoes only those that change."""

    observation: Observation
    models: Models
    own: Floats
    primary: Floats
    scatter: Floats
    blurred: Floats
    spread: Floats
    response: Floats

    @classmethod
    def of(cls, observation: Observation, models: Models, own: Floats) -> "Expected":
        primary, scatter = _primary(observation, models, own), _scatter(observation, models, own)
        blurred = _blurred(observation, models, primary + scatter)
        spread, response = _with_arm(observation, models, blurred), _response(observation, models)
        return cls(observation, models, own, primary, scatter, blurred, spread, response)

    @property
    def image(self) -> Floats:
        output, dark = (float(self.own[OWN.index(name)]) for name in ("output", "dark"))
        return (1 + output) * self.response * self.spread + dark * self.open_signal

    @property
    def open_signal(self) -> float:
        """What the beam's MU would give in an open field."""
        observation = self.observation
        return self.models.panel.open_signal_per_mu(observation.acquisition) * observation.beam.meterset_mu

    @cached_property
    def values(self) -> Floats:
        return self.observation.at_points(self.image)

    def changed(self, models: Models, acts: Acts, own: Floats | None = None) -> Floats:
        """The change in `values` that these models bring."""
        observation, own = self.observation, self.own if own is None else own
        if acts in (Acts.KERNEL, Acts.ARM, Acts.RESPONSE):
            mu = self.primary + self.scatter
            blurred = _blurred(observation, models, mu) if acts is Acts.KERNEL else self.blurred
            spread = self.spread if acts is Acts.RESPONSE else _with_arm(observation, models, blurred)
            return replace(self, spread=spread, response=_response(observation, models)).values - self.values
        primary = self.primary if acts is Acts.SCATTER else _primary(observation, models, own)
        scatter = _scatter(observation, models, own) if acts in (Acts.SCATTER, Acts.FLUENCE) else self.scatter
        if np.array_equal(primary, self.primary) and np.array_equal(scatter, self.scatter):
            return np.zeros_like(self.values)
        spread = _with_arm(observation, models, _blurred(observation, models, primary + scatter))
        return replace(self, spread=spread).values - self.values


def found_offset_mm(beam: Beam, acquisition: Acquisition, models: Models, own: Floats) -> tuple[float, float]:
    x_mm, y_mm = models.offset.during(beam, acquisition)
    return x_mm + float(own[OWN.index("shift_x_mm")]), y_mm + float(own[OWN.index("shift_y_mm")])


def _on_the_day(observation: Observation, models: Models, own: Floats) -> tuple[Beam, BeamModel, Grid]:
    moved = models.with_values([(LEAF_OFFSET, models.value(LEAF_OFFSET) + own[OWN.index("leaf_offset_mm")])])
    x_mm, y_mm = found_offset_mm(observation.beam, observation.acquisition, models, own)
    return (
        observation.beam,
        moved.beam,
        observation.grid.scaled(1 / models.panel.enlargement).shifted(-x_mm, -y_mm),
    )


def _primary(observation: Observation, models: Models, own: Floats) -> Floats:
    return primary_fluence(*_on_the_day(observation, models, own), BLUR_MM).mu


def _scatter(observation: Observation, models: Models, own: Floats) -> Floats:
    return scattered_fluence(*_on_the_day(observation, models, own)).mu


def _blurred(observation: Observation, models: Models, mu: Floats) -> Floats:
    return convolve(mu, observation.grid, models.panel.kernel(observation.acquisition))


def _with_arm(observation: Observation, models: Models, blurred: Floats) -> Floats:
    return models.panel.arm.added_to(blurred, observation.grid, observation.acquisition, observation.pixels)


def _response(observation: Observation, models: Models) -> Floats:
    return models.panel.response(observation.grid, observation.acquisition, observation.pixels)


def jacobians(repeats: Sequence[Expected], parameters: list[Parameter]) -> list[Floats]:
    """For images of one set-up, whose derivatives differ only in scale."""
    first, observations = repeats[0], [each.observation for each in repeats]
    merged = replace(first.observation, points=np.concatenate([each.points for each in observations]))
    rows = _jacobian(replace(first, observation=merged), parameters)
    parts = np.split(rows, np.cumsum([len(each.points) for each in observations])[:-1], axis=1)
    return [
        part * np.float32(each.beam.meterset_mu / merged.beam.meterset_mu)
        for part, each in zip(parts, observations, strict=True)
    ]


def _jacobian(expected: Expected, parameters: list[Parameter]) -> Floats:
    """One row for each parameter, then one for each of OWN; one column for each point."""
    observation, models = expected.observation, expected.models
    shows_mlc = _shows_mlc(observation.beam)
    rows = np.zeros((len(parameters) + len(OWN), len(observation.points)), np.float32)
    row_of = {parameter.path: row for row, parameter in enumerate(parameters)}
    own_rows = dict(zip(OWN, rows[len(parameters) :], strict=True))
    for axis in "xy":
        moved = expected.own + _SHIFT_STEP_MM * (np.array(OWN) == f"shift_{axis}_mm")
        own_rows[f"shift_{axis}_mm"][:] = expected.changed(models, Acts.OFFSET, moved) / _SHIFT_STEP_MM
    for row, parameter in zip(rows, parameters, strict=False):
        path, acts = parameter.path, parameter.acts
        if acts is Acts.OFFSET:
            row[:] = own_rows[f"shift_{path[1]}"] * observation.harmonics[int(path[2])]
        elif acts is not Acts.PAIR and path[:-1] != FLOOD and (shows_mlc or "leaves" not in path):
            step = 0.1 * parameter.sigma * (-1 if models.value(path) >= parameter.high else 1)
            row[:] = expected.changed(models.with_values([(path, models.value(path) + step)]), acts) / step
    _add_flood_rows(expected, rows, row_of)
    if shows_mlc:
        _add_pair_rows(expected, rows, row_of, parameters)
    own_rows["output"][:] = observation.at_points(expected.response * expected.spread)
    own_rows["dark"][:] = expected.open_signal
    if LEAF_OFFSET in row_of:
        own_rows["leaf_offset_mm"][:] = rows[row_of[LEAF_OFFSET]]
    return rows


def _shows_mlc(beam: Beam) -> bool:
    """Not where the jaws hide every leaf, and the MLC's sides."""
    if not beam.layers:
        return False
    across_mm = jaws_along_and_across(beam)[1]
    if across_mm is None or len(beam.layers) > 1:
        return True
    return bool(pairs_in_beam(beam).any() or np.abs(across_mm).max() > beam.layers[0].boundaries_mm[-1] - 5)


def _point_positions_mm(observation: Observation) -> tuple[Floats, Floats]:
    row, column = np.divmod(observation.points, observation.grid.nx)
    return observation.grid.x_mm[column], observation.grid.y_mm[row]


def _add_flood_rows(expected: Expected, rows: Floats, row_of: dict[Key, int]) -> None:
    observation, flood = expected.observation, expected.models.panel.flood_correction
    x_mm, y_mm = _point_positions_mm(observation)
    radius_mm = np.hypot(x_mm - observation.pixels.x_mm.mean(), y_mm - observation.pixels.y_mm.mean())
    radius_mm *= observation.acquisition.sid_mm / observation.acquisition.sad_mm
    without = observation.at_points(expected.response * expected.spread) / flood.at(radius_mm)
    for knot, alone in enumerate(np.eye(len(flood.values))[1:], start=1):
        rows[row_of[(*FLOOD, knot)]] = without * np.interp(radius_mm, flood.radii_mm, alone)


def _add_pair_rows(
    expected: Expected, rows: Floats, row_of: dict[Key, int], parameters: list[Parameter]
) -> None:
    observation, models = expected.observation, expected.models
    x_mm, y_mm = _point_positions_mm(observation)
    shift_x_mm, shift_y_mm = found_offset_mm(observation.beam, observation.acquisition, models, expected.own)
    pairs = observation.beam.layers[0].pairs
    behind_leaves = np.flatnonzero(pairs_in_beam(observation.beam))
    for path in BY_PAIR:
        first_row = np.array([row_of[(*path, pair)] for pair in range(pairs)])
        step = parameters[first_row[0]].sigma
        for tooth in range(min(COMB_PITCH, pairs)):
            changed = np.intersect1d(comb(pairs, tooth), behind_leaves)
            if not len(changed):
                continue
            slope = _pair_change(expected, path, step * np.isin(np.arange(pairs), changed)) / step
            owner = nearest_pair(observation.beam, changed, x_mm - shift_x_mm, y_mm - shift_y_mm)
            rows[first_row[owner], np.arange(len(owner))] = slope


def _pair_change(expected: Expected, path: Key, steps: Floats) -> Floats:
    def change(signed_steps: Floats) -> Floats:
        return expected.changed(expected.models.with_added(path, signed_steps), Acts.PAIR)

    # A pair moved either way from its neighbours loses dose to tongue and groove, which is no slope.
    return (change(steps) - change(-steps)) / 2 if "extra_offset_by_pair_mm" in path else change(steps)
