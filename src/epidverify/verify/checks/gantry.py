"""The gantry angle in an image's header against the plan's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from epidverify.core.checks import Check, CheckKind
from epidverify.core.criteria import Criteria
from epidverify.core.image import Acquisition
from epidverify.core.plan import Beam
from epidverify.match import Delivery
from epidverify.match.header_check import ROUNDING, degrees_outside, meterset_tolerance_mu, trusted_mu

GANTRY: CheckKind = CheckKind("gantry")
_MOTION = CheckKind("gantry_motion")
# A header's angle is good to 0.1°, so it tells apart the two ends of an arc that are this far apart.
_DISTINCT_ENDS_DEG = 0.5
_NEXT_STEP = (
    "deliver the beam at its planned angles or, if your clinic collapses its QA beams to one angle, set the "
    "collapsed gantry angle"
)


def as_delivered(beam: Beam, delivery: Delivery, criteria: Criteria) -> Beam:
    """The beam at the collapsed angle, if it was given there: panel and leaves sag with the gantry."""
    if not _is_collapsed(beam, delivery, criteria):
        return beam
    return replace(beam, gantry_deg=np.full_like(beam.gantry_deg, criteria.collapsed_gantry_deg))


def gantry_checks(beam: Beam, delivery: Delivery, criteria: Criteria) -> list[Check]:
    stated, end_deg = _stated_deg(delivery), round(float(beam.gantry_deg[-1] % 360), 6)
    if _is_collapsed(beam, delivery, criteria):
        text = f"the gantry was collapsed to {criteria.collapsed_gantry_deg:g}°, and not as planned"
        return [GANTRY.not_checked("collapsed", text, planned_deg=end_deg, delivered_deg=stated[-1])]
    for parts in delivery.positions:
        if wrong := next(_wrong_angles(beam, [part.acquisition for part in parts], criteria), None):
            return [wrong]
    if None in stated:
        return [GANTRY.not_checked("not_in_header", "the image does not state its gantry angle")]
    if beam.is_arc and not _left_its_start(beam, stated, criteria):
        text = "the arc ends where it starts, so the image's angle does not show that the gantry turned"
        return [GANTRY.not_checked("ends_alike", text, planned_deg=end_deg, delivered_deg=stated[-1])]
    text = f"the gantry {'ended' if beam.is_arc else 'stood'} at {stated[-1]:.1f}°"
    checks = [GANTRY.passed("as_planned", text, planned_deg=end_deg, delivered_deg=stated[-1])]
    if beam.is_arc:
        text = "an arc's image holds only its last gantry angle, and not how the gantry turned"
        checks.append(_MOTION.not_checked("only_last_angle", text))
    return checks


def _stated_deg(delivery: Delivery) -> list[float | None]:
    return [setting.gantry_deg for image in delivery.images for setting in image.acquisition.settings]


def _apart_deg(first_deg: float, second_deg: float) -> float:
    return abs((first_deg - second_deg + 180) % 360 - 180)


def _is_collapsed(beam: Beam, delivery: Delivery, criteria: Criteria) -> bool:
    if (collapsed_deg := criteria.collapsed_gantry_deg) is None:
        return False
    tolerance_deg = criteria.tolerances.gantry_deg - ROUNDING
    is_planned = not beam.is_arc and _apart_deg(beam.gantry_deg[0], collapsed_deg) < tolerance_deg
    angles = _stated_deg(delivery)
    return not is_planned and all(
        deg is None or _apart_deg(deg, collapsed_deg) < tolerance_deg for deg in angles
    )


def _exposures(parts: Sequence[Acquisition]) -> Iterator[tuple[float | None, float | None]]:
    """The angle at the end of each exposure, and the MU that had been delivered by then."""
    for index, part in enumerate(parts):
        mu = trusted_mu(parts[:index])
        for setting, own_mu in zip_longest(part.earlier_settings, part.exposures_mu[:-1]):
            mu = None if mu is None or own_mu is None else mu + own_mu
            yield setting.gantry_deg, mu
        yield part.gantry_deg, trusted_mu(parts[: index + 1])


def _wrong_angles(beam: Beam, parts: Sequence[Acquisition], criteria: Criteria) -> Iterator[Check]:
    """The exposures of an interrupted arc each end where their MU put them, and the last at the arc's end."""
    tolerance_deg, track_deg = criteria.tolerances.gantry_deg - ROUNDING, beam.gantry_deg
    margin_mu, exposures = meterset_tolerance_mu(beam, criteria.tolerances), list(_exposures(parts))
    for count, (stated_deg, mu) in enumerate(exposures, 1):
        if stated_deg is None:
            continue
        is_last = count == len(exposures)
        if mu is not None and (mu < beam.meterset_mu - margin_mu or not is_last):
            stop_deg = np.interp([mu - margin_mu, mu, mu + margin_mu], beam.cumulative_mu, track_deg)
            if degrees_outside(stop_deg, stated_deg) < tolerance_deg:
                continue
            if not is_last:
                yield _differs(beam, stop_deg[1], stated_deg)
        if is_last != _is_at_end(beam, stated_deg, tolerance_deg) and (is_last or beam.is_arc):
            yield _differs(beam, track_deg[-1], stated_deg) if is_last else _ended_twice(stated_deg)
        elif degrees_outside(track_deg, stated_deg) >= tolerance_deg:
            yield _differs(beam, track_deg[-1], stated_deg)


def _left_its_start(beam: Beam, stated: Sequence[float | None], criteria: Criteria) -> bool:
    """Whether some angle is one that a gantry parked at the arc's start would not have written."""
    start_deg, end_deg = beam.gantry_deg[[0, -1]]
    ends_differ = _apart_deg(start_deg, end_deg) > _DISTINCT_ENDS_DEG
    return any(
        _apart_deg(deg, start_deg) >= criteria.tolerances.gantry_deg
        or (ends_differ and _apart_deg(deg, end_deg) < _apart_deg(deg, start_deg))
        for deg in stated
        if deg is not None
    )


def _is_at_end(beam: Beam, stated_deg: float, tolerance_deg: float) -> bool:
    """A full arc ends within the tolerance of its start, where a parked or mirrored one would stand."""
    start_deg, end_deg = beam.gantry_deg[[0, -1]]
    from_end_deg = _apart_deg(stated_deg, end_deg)
    is_at_start = (
        _apart_deg(start_deg, end_deg) > _DISTINCT_ENDS_DEG
        and _apart_deg(stated_deg, start_deg) < from_end_deg
    )
    return from_end_deg < tolerance_deg and not is_at_start


def _differs(beam: Beam, planned_deg: float, stated_deg: float) -> Check:
    planned_deg = round(float(planned_deg % 360), 6)
    what = "the arc ended" if beam.is_arc else "the gantry stood"
    text = f"{what} at {angle_text(stated_deg)}, not at {angle_text(planned_deg)}"
    return GANTRY.review(
        "gantry_differs", text, _NEXT_STEP, planned_deg=planned_deg, delivered_deg=stated_deg
    )


def _ended_twice(stated_deg: float) -> Check:
    text = (
        f"two parts of an interrupted arc both ended at {angle_text(stated_deg)}, so each may be a whole arc"
    )
    return GANTRY.review("arc_ended_twice", text, "deliver the whole beam again", delivered_deg=stated_deg)


def angle_text(angle_deg: float) -> str:
    return f"{round(angle_deg, 1) % 360:g}°"
