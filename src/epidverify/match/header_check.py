"""The MU, jaws and collimator in an image's header against the plan, where the header can be trusted."""

from collections.abc import Sequence

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.checks import Check, CheckKind
from epidverify.core.criteria import Tolerances
from epidverify.core.image import Acquisition, Setting
from epidverify.core.plan import Beam

MU, JAWS, COLLIMATOR = CheckKind("mu"), CheckKind("jaws"), CheckKind("collimator")
# A difference typed as exactly the tolerance counts, whichever way binary rounds it.
ROUNDING = 1e-6
DELIVER_AS_PLANNED = "check that this plan was loaded on the linac unchanged, and deliver the beam again"


def check_headers(
    beam: Beam, positions: Sequence[Sequence[Acquisition]], tolerances: Tolerances
) -> list[Check]:
    """`positions` holds, for each place of the panel, the parts that make up the beam."""
    settings = [setting for parts in positions for part in parts for setting in part.settings]
    return [
        _meterset(beam, positions, tolerances),
        *_jaws(beam, settings, tolerances.jaw_mm),
        _collimator(beam, settings, tolerances.collimator_deg),
    ]


def trusted_mu(parts: Sequence[Acquisition]) -> float | None:
    """The MU of the parts together, if every header holds what was delivered."""
    if all(part.meterset_trusted and part.meterset_mu is not None for part in parts):
        return sum(part.meterset_mu or 0 for part in parts)
    return None


def meterset_tolerance_mu(beam: Beam, tolerances: Tolerances) -> float:
    return max(tolerances.meterset_mu, beam.meterset_mu * tolerances.meterset_percent / 100)


def degrees_outside(planned_deg: Floats, stated_deg: float) -> float:
    """How far an angle lies from the nearest that the plan passes through."""
    low_deg, high_deg = float(planned_deg.min()), float(planned_deg.max())
    from_middle_deg = abs((stated_deg - (low_deg + high_deg) / 2 + 180) % 360 - 180)
    return max(from_middle_deg - (high_deg - low_deg) / 2, 0.0)


def _least_mu(part: Acquisition) -> float:
    """What an image's header vouches for, even if some of its exposures state no MU."""
    return max(trusted_mu([part]) or 0, sum(mu or 0 for mu in part.exposures_mu))


def _meterset(beam: Beam, positions: Sequence[Sequence[Acquisition]], tolerances: Tolerances) -> Check:
    planned_mu, metersets = beam.meterset_mu, [trusted_mu(parts) for parts in positions]
    known = [mu for mu in metersets if mu is not None]
    known += [mu for parts in positions if (mu := sum(map(_least_mu, parts))) > planned_mu]
    stated_mu = max(known, key=lambda mu: abs(mu - planned_mu), default=planned_mu)
    text = f"the image's header has {stated_mu:.1f} MU, and the plan {planned_mu:.1f} MU"
    values = {"planned_mu": planned_mu, "delivered_mu": stated_mu}
    if abs(stated_mu - planned_mu) >= meterset_tolerance_mu(beam, tolerances) - ROUNDING:
        return MU.review(
            "mu_differ", text, "find out why on the linac, and deliver the whole beam again", **values
        )
    if None in metersets:
        return MU.not_checked("not_in_header", "the image does not state the MU that were delivered")
    return MU.passed("as_planned", text, **values)


def _jaws(beam: Beam, settings: Sequence[Setting], tolerance_mm: float) -> list[Check]:
    """The header holds one position, which for a moving jaw may be any along its way."""
    wrong, is_whole = {}, True
    for setting in settings:
        for axis, planned_mm, stated_mm in (
            ("X", beam.jaws_x_mm, setting.jaws_x_mm),
            ("Y", beam.jaws_y_mm, setting.jaws_y_mm),
        ):
            if planned_mm is None or stated_mm is None:
                is_whole &= planned_mm is None
                continue
            for side, mm in enumerate(stated_mm):
                low_mm, high_mm = float(planned_mm[:, side].min()), float(planned_mm[:, side].max())
                if max(low_mm - mm, mm - high_mm) >= tolerance_mm - ROUNDING:
                    wrong[axis, side] = _wrong_jaw(f"{axis}{side + 1}", low_mm, high_mm, mm)
    if wrong:
        return list(wrong.values())
    if is_whole and any(setting.jaws_x_mm or setting.jaws_y_mm for setting in settings):
        return [JAWS.passed("as_planned", "the image's header has the jaws as planned")]
    return [JAWS.not_checked("not_in_header", "the image does not state the positions of its jaws")]


def _wrong_jaw(jaw: str, low_mm: float, high_mm: float, stated_mm: float) -> Check:
    planned = f"at {low_mm:.1f}" if high_mm - low_mm < 0.1 else f"between {low_mm:.1f} and {high_mm:.1f}"
    text = f"the image's header has the {jaw} jaw at {stated_mm:.1f} mm, and the plan {planned} mm"
    nearest_mm = min(max(stated_mm, low_mm), high_mm)
    return JAWS.review(
        "jaw_differs", text, DELIVER_AS_PLANNED, jaw=jaw, planned_mm=nearest_mm, delivered_mm=stated_mm
    )


def _collimator(beam: Beam, settings: Sequence[Setting], tolerance_deg: float) -> Check:
    track_deg, stated = (
        beam.collimator_deg,
        [s.collimator_deg for s in settings if s.collimator_deg is not None],
    )
    stated_deg = max(stated, key=lambda deg: degrees_outside(track_deg, deg), default=float(track_deg[-1]))
    planned = f"at {track_deg.min() % 360:.1f}°"
    if np.ptp(track_deg) >= 0.1:
        planned = f"between {track_deg.min() % 360:.1f}° and {track_deg.max() % 360:.1f}°"
    text = f"the image's header has the collimator at {stated_deg:.1f}°, and the plan {planned}"
    values = {"planned_deg": float(track_deg[-1] % 360), "delivered_deg": stated_deg}
    if degrees_outside(track_deg, stated_deg) >= tolerance_deg - ROUNDING:
        return COLLIMATOR.review("collimator_differs", text, DELIVER_AS_PLANNED, **values)
    if len(stated) < len(settings):
        return COLLIMATOR.not_checked("not_in_header", "the image does not state its collimator angle")
    return COLLIMATOR.passed("as_planned", text, **values)
