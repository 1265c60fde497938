"""From wanted fluence to leaf positions. Fluence is at [leaf pair, column], in MU."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from epidverify.core.arrays import Floats, Mask
from epidverify.simulate.anatomy import smooth_noise

COLUMN_MM = 2.0
X_EDGES_MM = np.arange(-130.0, 131.0, COLUMN_MM)
X_MM = X_EDGES_MM[:-1] + COLUMN_MM / 2
_LEAST_SEGMENT_MU = 2.0
_LEAST_COLUMNS = 3
_ALIKE = 0.95  # apertures that share more of their area are one segment
_LEAF_SPEED_MM_PER_MU = 3.75  # 25 mm/s at 400 MU/min
_ARC_TRAVEL_MM = 9.0  # from one control point to the next


@dataclass(frozen=True, eq=False)
class Sequenced:
    """Positions are at [control point, pair], and mean nothing where the pair is not `in_use`."""

    cumulative_mu: Floats
    bank1_mm: Floats
    bank2_mm: Floats
    in_use: Mask


def _best_runs(gain: Floats, least: int) -> tuple[Floats, Mask]:
    """For each row, the run of at least `least` columns with the greatest sum: that sum, and the run."""
    total = np.pad(gain.cumsum(axis=1), ((0, 0), (1, 0)))
    ending = total[:, least:] - np.minimum.accumulate(total, axis=1)[:, :-least]
    stop, columns = ending.argmax(axis=1)[:, None] + least, np.arange(total.shape[1])
    start = np.where(columns <= stop - least, total, np.inf).argmin(axis=1)[:, None]
    return ending.max(axis=1), ((columns >= start) & (columns < stop))[:, :-1]


def _best_aperture(missing: Floats, inside: Mask) -> Mask:
    """The connected aperture that, at some weight, takes most from the squared error."""
    candidates = []
    for level in np.linspace(0.15, 0.9, 6) * missing.max():
        row_gains, runs = _best_runs(
            np.where(inside, level * (2 * missing - level), -9 * level**2), _LEAST_COLUMNS
        )
        gain, rows = _best_runs(row_gains[None], 2)
        candidates.append((gain[0], runs & rows.T))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def step_and_shoot(fluence: Floats, segments: int, shrink: float, random: np.random.Generator) -> Sequenced:
    """Add apertures greedily, each for what is still missing, then fit their weights.

    Each is credited with only `shrink` of its best weight, so small values give many large, alike apertures.
    """
    inside, missing = fluence > 0, fluence.copy()
    apertures: list[Mask] = []
    while len(apertures) < segments:
        aperture = _best_aperture(missing, inside)
        repeats = any((aperture & known).sum() > _ALIKE * (aperture | known).sum() for known in apertures)
        if not repeats or missing[aperture].mean() < 0.01 * fluence.max():
            apertures.append(aperture)
        missing -= (max(shrink, 0.5) if repeats else shrink) * missing[aperture].mean() * aperture
    opened = np.array(apertures)
    opened = opened[np.argsort([(a * X_MM).sum() / a.sum() for a in opened], kind="stable")]
    shapes = opened.reshape(segments, -1)[:, inside.ravel()].T.astype(float)
    least_mu = max(_LEAST_SEGMENT_MU, 0.2 * fluence.max() / segments)
    mu = least_mu + nnls(shapes, fluence[inside] - least_mu * shapes.sum(axis=1), maxiter=100 * segments)[0]
    bank1_mm = X_EDGES_MM[opened.argmax(axis=2)]
    banks_mm = np.stack([bank1_mm, bank1_mm + COLUMN_MM * opened.sum(axis=2)])
    banks_mm += random.uniform(-0.5, 0.5, banks_mm.shape) * COLUMN_MM  # an optimiser knows no columns
    cumulative_mu = np.append(0, mu.cumsum()).repeat(2)[1:-1]
    bank1_mm, bank2_mm = banks_mm.repeat(2, axis=1)
    return Sequenced(cumulative_mu, bank1_mm, bank2_mm, opened.any(axis=2).repeat(2, axis=0))


def sliding_window(fluence: Floats, points: int) -> Sequenced:
    """One sweep toward +x (Spirou and Chui 1994), with every pair starting and ending together."""
    rise = np.diff(fluence, axis=1, prepend=0)
    covered_mu, opened_mu = np.maximum(rise, 0).cumsum(axis=1), np.maximum(-rise, 0).cumsum(axis=1)
    in_use = fluence.any(axis=1)
    first = (fluence > 0).argmax(axis=1)
    last = fluence.shape[1] - (fluence[:, ::-1] > 0).argmax(axis=1)
    total_mu = (covered_mu[:, -1] + (last - first) * COLUMN_MM / _LEAF_SPEED_MM_PER_MU)[in_use].max()
    cumulative_mu = np.linspace(0, total_mu, points)
    banks_mm = np.zeros((2, points, len(fluence)))
    for pair in np.flatnonzero(in_use):
        columns = slice(first[pair], last[pair])
        x_mm = np.concatenate([X_EDGES_MM[[columns.start]], X_MM[columns], X_EDGES_MM[[columns.stop]]])
        travel_mu = (x_mm - x_mm[0]) / np.ptp(x_mm) * (total_mu - covered_mu[pair, -1])
        for bank_mm, waited_mu in zip(banks_mm, (covered_mu, opened_mu), strict=True):
            arrival_mu = np.pad(waited_mu[pair, columns], 1, mode="edge") + travel_mu
            bank_mm[:, pair] = np.interp(cumulative_mu, arrival_mu, x_mm)
    return Sequenced(cumulative_mu, banks_mm[0], banks_mm[1], np.tile(in_use, (points, 1)))


def arc(wanted: Floats, y_mm: Floats, dose_mu: float, random: np.random.Generator) -> Sequenced:
    """A window that sweeps to and fro over what is `wanted` at [control point, pair, column].

    It opens between two quantiles of each pair's fluence, so it hurries over the organs.
    """
    points = np.arange(len(wanted), dtype=float)[:, None]
    phase = 2 * np.pi * (points / random.uniform(24, 40) + random.random())
    centre = 0.5 + 0.33 * np.sin(phase) + 0.13 * smooth_noise(random, points / 6, y_mm / 10)
    width = random.uniform(0.35, 0.6) * np.exp(0.35 * smooth_noise(random, points / 8, y_mm / 12))
    reached = wanted.cumsum(axis=2)
    shares = np.clip([centre - width / 2, centre + width / 2], 1e-6, 1 - 1e-6)
    banks_mm = X_MM[(reached >= shares[..., None] * reached[..., -1:]).argmax(axis=3)]
    banks_mm += random.uniform(-0.5, 0.5, banks_mm.shape) * COLUMN_MM
    seen = wanted.max(axis=2) > 0
    for pair in np.flatnonzero(seen.any(axis=0)):
        # A pair that has left the target waits, closed, between where it left and where it returns.
        known = seen[:, pair]
        waiting_mm = np.interp(points[:, 0], points[known, 0], banks_mm[:, known, pair].mean(axis=0))
        banks_mm[:, ~known, pair] = waiting_mm[~known]
    banks_mm.sort(axis=0)
    for point in range(1, len(wanted)):
        before = banks_mm[:, point - 1]
        banks_mm[:, point] = np.clip(banks_mm[:, point], before - _ARC_TRAVEL_MM, before + _ARC_TRAVEL_MM)
    rate = np.exp(0.4 * smooth_noise(random, points[1:, 0] / 10, np.zeros(1)))
    open_share = (banks_mm[1] - banks_mm[0])[seen].sum() / (COLUMN_MM * np.count_nonzero(wanted))
    cumulative_mu = np.append(0, rate.cumsum()) / rate.sum() * dose_mu / open_share
    return Sequenced(cumulative_mu, banks_mm[0], banks_mm[1], np.tile(seen.any(axis=0), (len(wanted), 1)))
