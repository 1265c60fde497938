"""The acceptance test: do errors reach the converted dose at their size?

A clinic has no faulty images, so the predicted change of signal is added to its real ones.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.converter import Converter
from epidverify.core.arrays import Floats
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.resample import area_average
from epidverify.diagnose.causes import GAP, OFFSET, OUTPUT, Cause, delivered
from epidverify.learn.examples import Example
from epidverify.learn.scoring import SCORING_SPACING_MM
from epidverify.machine.trained import Transfer
from epidverify.predict.dose import predict_dose
from epidverify.predict.signal import predict_signal

LOWEST_PERCENT, HIGHEST_PERCENT = 90.0, 110.0
OUTPUT_ERROR, LEAF_ERRORS = "3 % of output", ("1 mm of leaf gap", "all leaves by 1 mm", "one leaf by 2 mm")
# A change that is fainter than this share of the maximum everywhere, as of hidden leaves, tests nothing.
_FAINTEST_SHARE = 0.01


@dataclass(frozen=True)
class Passed:
    """How much of one error on one beam reached a converter's dose."""

    error: str
    percent: float


def transfers_on(
    example: Example, converters: Sequence[Converter], analytic: AnalyticConverter, sign: int
) -> Iterator[Passed]:
    """The size that arrived is the projection of the converted change onto the predicted one."""
    facts, cleaned = example.acquisition, example.image
    before = [converter.dose_of(cleaned, facts) for converter in converters]
    fine = before[0].grid
    grid = Grid.covering(fine.box.grown(-2 * SCORING_SPACING_MM), SCORING_SPACING_MM)

    def signal_of(beam: Beam) -> Floats:
        return predict_signal(
            beam, analytic.beam, analytic.panel, facts, cleaned.signal.grid, example.offset_mm
        ).values

    def dose_of(beam: Beam) -> Dose:
        return predict_dose(beam, analytic.beam, fine.shifted(-example.offset_mm[0], -example.offset_mm[1]))

    signal, planned = signal_of(example.beam), dose_of(example.beam)
    for error, values in _errors(example.beam, sign).items():
        faulty = delivered(example.beam, values)
        change_gy = dose_of(faulty).gy - planned.gy
        if np.abs(change_gy).max() < _FAINTEST_SHARE * planned.gy.max():
            continue
        image = replace(
            cleaned, signal=replace(cleaned.signal, values=cleaned.signal.values + signal_of(faulty) - signal)
        )
        for converter, faultless in zip(converters, before, strict=True):
            known = 1 if faultless.masked is None else ~faultless.masked
            expected = area_average(change_gy * known, fine, grid).astype(float)
            arrived = area_average((converter.dose_of(image, facts).gy - faultless.gy) * known, fine, grid)
            if expected.any():
                yield Passed(error, 100 * float(np.vdot(expected, arrived) / np.vdot(expected, expected)))


def summarised(passed: Sequence[Passed]) -> tuple[Transfer, ...]:
    by_error = defaultdict(list)
    for each in passed:
        by_error[each.error].append(round(each.percent, 1))
    return tuple(
        Transfer(error=error, lowest_percent=min(percents), highest_percent=max(percents))
        for error, percents in by_error.items()
    )


def is_within_limits(transfer: Transfer) -> bool:
    return transfer.lowest_percent >= LOWEST_PERCENT and transfer.highest_percent <= HIGHEST_PERCENT


def is_accepted(transfers: Sequence[Transfer]) -> bool:
    """An error that no beam could show counts as failed."""
    return {each.error for each in transfers} == {OUTPUT_ERROR, *LEAF_ERRORS} and all(
        map(is_within_limits, transfers)
    )


def _errors(beam: Beam, sign: int) -> dict[str, Mapping[Cause, float]]:
    errors: dict[str, Mapping[Cause, float]] = {OUTPUT_ERROR: {OUTPUT: 3.0 * sign}}
    if beam.layers:
        layer = beam.layers[0]
        centres_mm = (layer.boundaries_mm[:-1] + layer.boundaries_mm[1:]) / 2
        gaps_mm = np.minimum(layer.bank2_mm - layer.bank1_mm, 20).mean(axis=0)
        # The pair that is open for longest, and of those the nearest to the axis.
        leaf = Cause("leaf", side=int(sign > 0), index=int(np.argmax(gaps_mm - 0.02 * np.abs(centres_mm))))
        # The gap and the leaf only open, as leaves that touch cannot close.
        errors |= zip(LEAF_ERRORS, ({GAP: 1.0}, {OFFSET: 1.0 * sign}, {leaf: 2.0 * sign}), strict=True)
    return errors
