"""The plan's own BeamDose, recalculated under a flat surface. It needs no file but the plan."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from epidverify.core.checks import Check, CheckKind, Value
from epidverify.core.criteria import PatientLimits
from epidverify.core.errors import EpidVerifyError
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam, BeamPlanning, Plan
from epidverify.core.volumes import DoseVolume, values_at
from epidverify.machine.beam import BeamModel
from epidverify.patient.beam_model import dose_in_water
from epidverify.patient.geometry import BeamView, mean_gantry_deg, sectors_of
from epidverify.verify.patient.checks import is_plausible

BEAM_DOSE = CheckKind("beam_dose")
# An SSD gives the depth only of a point near the axis, and an arc's depths must be stated this often.
_NEAR_AXIS_MM, _DEPTH_STEP_DEG = 10.0, 15.0
# Nearer the skin, the dose depends on electrons from the head.
_SHALLOWEST_MM = 10.0
# As in gamma, the stated dose may be found this far from its point.
_PLACES_MM = np.arange(-2.0, 3)
# A point is shielded if it gets under this share of what the beam's MU give in an open field.
_SHIELDED_SHARE = 0.1
_SECTOR_DEG = 20.0


def beam_dose_check(plan: Plan, model_of: Callable[[Beam], BeamModel], limits: PatientLimits) -> Check | None:
    """None where no beam states a point and a depth that allow it."""
    ratios: dict[int, float] = {}
    shares: dict[int, float] = {}
    is_nominal = False
    for beam in plan.beams:
        with suppress(EpidVerifyError):  # The beam's own checks say what it lacks.
            planning = plan.planning.of(beam)
            if planning.point_dose and (ratio := _ratio(beam, planning, model_of(beam))) is not None:
                limit = limits.point_dose_percent * (1 if planning.point_dose.is_water_equivalent else 2)
                ratios[beam.number], shares[beam.number] = ratio, 100 * abs(ratio - 1) / limit
                is_nominal |= model_of(beam).dose_is_nominal
    if not ratios:
        return None
    worst = max(ratios, key=lambda n: (not is_plausible(ratios[n]), shares[n]))
    values: dict[str, Value] = {"beams": tuple(ratios), "beam": worst, "dose_ratio": ratios[worst]}
    text = f"beam {worst} gives {ratios[worst]:.2f} times the dose that the plan states at its point"
    if not is_plausible(ratios[worst]) or (shares[worst] >= 1 and not is_nominal):
        step = "check the MU against the approved plan, or give the dose, structures and CT for a full check"
        return BEAM_DOSE.review("point_dose_differs", text, step, **values)
    if is_nominal:
        text = "with nominal Gy, the plan's point doses show only that its MU are not grossly wrong"
        return BEAM_DOSE.not_checked("nominal_gy", text, "commission a reference dose", **values)
    text = f"{len(ratios)} of {len(plan.beams)} beams were checked at their dose points; at worst, {text}"
    return BEAM_DOSE.passed("agrees", text, **values)


def _ratio(beam: Beam, planning: BeamPlanning, model: BeamModel) -> float | None:
    """Our dose over the stated one, at the place near the point where they agree best."""
    stated = planning.point_dose
    if stated is None or planning.is_couch_tilted:
        return None
    point_mm = np.array([stated.point_mm])
    indices, depths_mm = [index for index, _ in stated.depths_mm], [mm for _, mm in stated.depths_mm]
    if not indices and planning.ssd_mm and not planning.bolus:
        x_mm, y_mm, distance_mm = BeamView.of(beam, beam.gantry_deg[0]).seen(point_mm)[0]
        if np.hypot(x_mm, y_mm) <= _NEAR_AXIS_MM:
            indices, depths_mm = [0], [distance_mm - planning.ssd_mm]
    if not indices or min(depths_mm) < _SHALLOWEST_MM:
        return None
    order = np.argsort(angles_deg := beam.gantry_deg[indices])
    known_deg = np.r_[beam.gantry_deg.min(), angles_deg[order], beam.gantry_deg.max()]
    if np.diff(known_deg).max() > _DEPTH_STEP_DEG:
        return None
    gy = np.zeros((len(_PLACES_MM),) * 2)
    for _, part in sectors_of(beam, _SECTOR_DEG):
        x_mm, y_mm, distance_mm = BeamView.of(beam, mean_gantry_deg([part])).seen(point_mm)[0]
        if max(abs(x_mm), abs(y_mm), abs(distance_mm - beam.sad_mm)) > beam.sad_mm / 2:
            return None
        depth_mm = float(
            np.interp(part.mean_over_mu(part.gantry_deg), angles_deg[order], np.take(depths_mm, order))
        )
        grid = Grid(x_mm + _PLACES_MM[0], y_mm + _PLACES_MM[0], 1, 1, *gy.shape)
        gy += dose_in_water(part, model, grid, depth_mm, distance_mm)
    if gy.min() < _SHIELDED_SHARE * beam.meterset_mu * model.gy_per_fluence_mu:
        return None
    return float(np.clip(stated.gy, gy.min(), gy.max()) / stated.gy)


def fractions_in(dose: DoseVolume, plan: Plan) -> float | None:
    """How many fractions a dose holds, going by the plan's doses at one point."""
    stated = [plan.planning.of(beam).point_dose for beam in plan.beams]
    points = {each.point_mm if each else None for each in stated}
    if len(points) != 1 or None in points:
        return None
    gy = float(values_at(dose.gy, dose.voxels, np.array(list(points)))[0])
    return gy / sum(each.gy for each in stated if each) if gy > 0 else None
