"""What the fit found, in plain words, and whether it is past its tolerance."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.criteria import Tolerances
from epidverify.core.plan import Beam
from epidverify.core.resample import rotation_matrix
from epidverify.diagnose.causes import GAP, LAG, OFFSET, Cause, tolerance
from epidverify.diagnose.motion import lag_distance_mm
from epidverify.diagnose.records import Finding, FindingKind
from epidverify.diagnose.regression import FittedSize
from epidverify.diagnose.selection import SIGMAS, Explanation
from epidverify.diagnose.wording import UNITS, is_dropped, pair_name, side_name, too_far, wording

_MOST_RIVALS = 2


def findings_of(found: Explanation, beam: Beam, tolerances: Tolerances) -> list[Finding]:
    """The best explanation first."""
    stuck = [_stuck_leaf(leaf, found.stuck_place(leaf), beam) for leaf in found.stuck_mm]
    # A leaf that is found both alone and with its pair is one finding.
    others: dict[tuple[object, ...], Finding] = {}
    for cause in found.freed:
        reading = found.readings[cause]
        if cause not in found.stuck_mm:
            for each in _of_cause(cause, reading, found, beam, tolerances):
                others.setdefault(
                    (each.kind, each.leaf_pair, each.bank, cause.axis * (each.kind == "shift"), cause.layer),
                    each,
                )
    return [*stuck, *others.values()]


def _of_cause(
    cause: Cause, reading: FittedSize, found: Explanation, beam: Beam, tolerances: Tolerances
) -> Iterator[Finding]:
    rivals = dict(sorted(found.rivals.get(cause, {}).items(), key=lambda item: -item[1].sigmas_from_zero))
    # Where the beam cannot tell causes apart, the one with the tightest tolerance decides.
    is_past = cause == LAG and lag_distance_mm(beam, reading.value) > tolerances.leaf_mm
    is_past |= any(abs(each.value) > tolerance(rival, tolerances) for rival, each in rivals.items())
    others = " or that ".join(wording(*rival, beam) for rival in list(rivals.items())[:_MOST_RIVALS])
    doubt = f". This beam cannot tell that from a finding that {others}" if rivals else ""

    def finding(kind: FindingKind, of: Cause, size: FittedSize, text: str) -> Finding:
        has_side = of.kind in ("leaf", "jaw") or kind == "bank"
        return Finding(
            kind=kind,
            value=size.value,
            sigma=size.sigma,
            unit="deg" if kind == "collimator" else UNITS.get(of.kind, "mm"),
            text=text + doubt,
            past_tolerance=is_past or (of != LAG and abs(size.value) > tolerance(of, tolerances)),
            leaf_pair=of.index + 1 if kind == "leaf" else None,
            bank=side_name(of) if has_side else None,
            place_mm=_place_mm(of, beam),
        )

    for side, size in _moved_banks(cause, found):
        bank = replace(OFFSET, axis=beam.layers[0].axis, side=side)
        yield finding("bank", bank, size, f"the {side_name(bank)} bank is {too_far(bank, size)}")
    if cause.is_of_one_pair:
        for side in (0, 1) if cause.kind == "pair" else (cause.side,):
            leaf = replace(cause, kind="leaf", side=side)
            parts = [
                found.readings[c] for c in (leaf, replace(leaf, kind="pair", side=0)) if c in found.freed
            ]
            size = FittedSize(sum(part.value for part in parts), max(part.sigma for part in parts))
            yield finding("leaf", leaf, size, wording(leaf, size, beam))
    elif cause.kind == "dropped_segment" and not is_dropped(cause, reading, beam):
        yield finding("segment_mu", cause, reading, wording(cause, reading, beam))
    elif cause.kind != "leaf_offset" and cause.kind != "pair":
        yield finding(cause.kind, cause, reading, wording(cause, reading, beam))


def _moved_banks(cause: Cause, found: Explanation) -> list[tuple[int, FittedSize]]:
    """Banks follow from the gap and the common offset, where the offset is known well enough to tell."""
    if cause not in (GAP, OFFSET):
        return []
    gap, offset = found.readings[GAP], found.readings[OFFSET]
    sigma = math.hypot(offset.sigma, gap.sigma / 2)
    banks = [FittedSize(offset.value + (side - 0.5) * gap.value, sigma) for side in (0, 1)]
    if OFFSET in found.freed and offset.sigmas_from_zero > SIGMAS:
        moved = [(side, bank) for side, bank in enumerate(banks) if bank.sigmas_from_zero > SIGMAS]
        return moved or list(enumerate(banks))
    still = min((0, 1), key=lambda side: banks[side].sigmas_from_zero)
    if offset.sigmas_from_zero**2 - banks[still].sigmas_from_zero ** 2 > 2.0**2:
        return [(1 - still, banks[1 - still])]
    return []


def _stuck_leaf(leaf: Cause, place: FittedSize, beam: Beam) -> Finding:
    return Finding(
        kind="stuck_leaf",
        value=place.value - beam.mean_over_mu(_track_mm(leaf, beam)),
        sigma=place.sigma if math.isfinite(place.sigma) else None,
        unit="mm",
        text=f"{side_name(leaf)} leaf {pair_name(leaf, beam)} stayed near {place.value:.0f} mm throughout",
        past_tolerance=True,
        leaf_pair=leaf.index + 1,
        bank=side_name(leaf),
        place_mm=_place_mm(leaf, beam),
    )


def _track_mm(cause: Cause, beam: Beam) -> Floats:
    if cause.kind == "jaw":
        return np.asarray(beam.jaws_x_mm if cause.axis == "x" else beam.jaws_y_mm)[:, cause.side]
    layer = beam.layers[cause.layer]
    return (layer.bank1_mm, layer.bank2_mm)[cause.side][:, cause.index]


def _place_mm(cause: Cause, beam: Beam) -> tuple[float, float] | None:
    """Where a leaf's tip or a jaw's edge stands on average, in the gantry frame."""
    if cause.kind == "leaf":
        across_mm = float(beam.layers[cause.layer].boundaries_mm[cause.index : cause.index + 2].mean())
    elif cause.kind == "jaw":
        other_mm = beam.jaws_y_mm if cause.axis == "x" else beam.jaws_x_mm
        across_mm = 0.0 if other_mm is None else beam.mean_over_mu(other_mm.mean(axis=1))
    else:
        return None
    point_mm = (beam.mean_over_mu(_track_mm(cause, beam)), across_mm)[:: 1 if cause.axis == "x" else -1]
    x_mm, y_mm = rotation_matrix(beam.mean_over_mu(beam.collimator_deg)) @ point_mm
    return float(x_mm), float(y_mm)
