"""Fitting a beam model to beam data, with priors that hold what the data cannot fix."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import lsq_linear

from epidverify.commission.beam_data.build_up import with_build_up
from epidverify.commission.beam_data.comparison import USUAL_RADIUS_MM, Comparisons, compare
from epidverify.commission.beam_data.parameters import DETECTOR, PARAMETERS, BeamParameter, Space, value_of
from epidverify.commission.beam_data.residuals import Residuals, chosen_for_fit
from epidverify.commission.beam_data.screening import plausible
from epidverify.commission.beam_data.tank import Tank
from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.core.plan import LeafLayer
from epidverify.core.progress import Progress, silent
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats.beam_data import BeamData, DepthDose, Outputs, Profile
from epidverify.machine.beam import DEPTH_MM, BeamModel
from epidverify.predict.dose import reference_gy_per_mu, with_reference_dose
from epidverify.predict.generic import PLAUSIBLE_OVER_NOMINAL
from epidverify.predict.heads import head_of

_ROUNDS, _STEPS_IN_ROUND = 2, 4
_SLOPE_STEP = 0.2
_PENUMBRA_MM = 8.0
# Past this many sigmas a point loses weight, so that one wrong curve does not spoil the others.
_OUTLIER_SIGMAS = 4.0
_FIXED_SHARE = 0.7
_AGREEING_SCALES = 0.03


@dataclass(frozen=True)
class FittedBeamValue:
    """`from_data` is false where the data barely narrow the prior, so that the value is mostly assumed."""

    key: str
    prior: float
    value: float
    from_data: bool


@dataclass(frozen=True, eq=False)
class BeamDataFit:
    """`comparisons` covers all the data, and `fitted_on` is the part that the fit saw."""

    quality: BeamQuality
    model: BeamModel
    comparisons: Comparisons
    values: tuple[FittedBeamValue, ...]
    off_axis_reach_mm: float
    fitted_on: BeamData
    sources: tuple[SourceFile, ...]

    @property
    def warnings(self) -> list[str]:
        lines = []
        if misfits := self.comparisons.misfits:
            more = f"; and {len(misfits) - 5} more" if len(misfits) > 5 else ""
            lines.append(f"Out of tolerance: {'; '.join(misfits[:5])}{more}")
        if self.model.dose_is_nominal:
            lines.append("The beam data has no reference dose, so Gy are nominal.")
        return lines


def fit_beam_data(
    data: BeamData,
    quality: BeamQuality,
    prior: BeamModel,
    layers: Sequence[LeafLayer] = (),
    progress: Progress = silent,
    held: Collection[str] = (),
) -> BeamDataFit:
    """`layers` is the linac's MLC, which says what shapes an open field. `held` keys keep their priors."""
    data = data.of(quality)
    if not data:
        raise InputError(f"there is no beam data for {quality}")
    chosen = chosen_for_fit(plausible(data, Tank(prior, quality, layers, USUAL_RADIUS_MM, quick=True)))
    free = [p for p in PARAMETERS if p.key not in held and _can_act(p, chosen, layers)]
    reach_mm = 0.0 if "off_axis" in held else max(map(_reach_mm, chosen.every(Profile)), default=0.0)
    space = Space(prior, free, reach_mm)
    task = f"Fitting {quality} beam data"
    point, remaining = _solve(space, chosen, quality, layers, lambda _, *steps: progress(task, *steps))
    model, radius_mm = space.at(point)
    model = _in_gray(model, prior, data, Tank(model, quality, layers, radius_mm))
    # A reference dose alone says nothing of the head, so images may still fit that.
    shaped = bool(data.every(Profile) or data.every(DepthDose))
    shaped |= any(len(series.fields) > 1 for series in data.every(Outputs))
    model = model.model_copy(update={"from_beam_data": shaped, "rests_on": _described(data, prior)})
    values = tuple(
        FittedBeamValue(key, value_of(prior, key), value, bool(share < _FIXED_SHARE))
        for (key, value), share in zip(space.values(point).items(), remaining, strict=False)
    )
    comparisons = compare(data, model, quality, layers, radius_mm)
    model = with_build_up(model, data, Tank(model, quality, layers, radius_mm, quick=True))
    progress(task, _ROUNDS * space.size, _ROUNDS * space.size)
    return BeamDataFit(quality, model, comparisons, values, reach_mm, chosen, tuple(data.sources))


def _reach_mm(profile: Profile) -> float:
    """How far off axis a scan stays clear of the penumbra, at the isocentre."""
    x_mm, y_mm = profile.field.x_mm / 2 - _PENUMBRA_MM, profile.field.y_mm / 2 - _PENUMBRA_MM
    clear_mm = {"x": x_mm, "y": y_mm, "diagonal": min(x_mm, y_mm) * 2**0.5}[profile.direction]
    scanned_mm = np.abs(profile.position_mm).max() * 1000 / (profile.ssd_mm + profile.depth_mm)
    return float(np.clip(clear_mm, 0, scanned_mm))


def _can_act(parameter: BeamParameter, data: BeamData, layers: Sequence[LeafLayer]) -> bool:
    """An edge is fitted only where a profile crosses it."""
    profiles, by_leaves = data.every(Profile), head_of(layers).leaves_set
    crossed = {profile.direction for profile in profiles}
    if parameter.key == DETECTOR:
        return any(not (scan.detector_radius_mm or scan.field.is_small) for scan in profiles)
    if parameter.key.startswith("jaws_"):
        axis = parameter.key[5]
        return axis in crossed and axis not in by_leaves
    if parameter.key == "head_scatter.monitor_backscatter":
        # Elekta shields the monitor chamber from the collimators, and a Halcyon has no jaws.
        return not by_leaves
    if parameter.key == "leaves.travel_blur_mm":
        return crossed >= {"x", "y"} and by_leaves == "x"
    if parameter.key.startswith("leaves."):
        return "x" in crossed and bool(by_leaves)
    return bool(profiles) or parameter.key != "source_sigma_mm"


def _solve(
    space: Space, data: BeamData, quality: BeamQuality, layers: Sequence[LeafLayer], progress: Progress
) -> tuple[Floats, Floats]:
    """Gauss-Newton steps that reuse their slopes. Also returns what is left of each prior's spread."""

    def tank_at(point: Floats) -> Tank:
        model, radius_mm = space.at(point)
        return Tank(model, quality, layers, radius_mm, quick=True)

    point: Floats = np.zeros(space.size)
    tank, identity, (low, high) = tank_at(point), np.eye(space.size), space.bounds
    residuals = Residuals(data, tank)

    def cost(misfit: Floats, point: Floats) -> float:
        softened = 2 * _OUTLIER_SIGMAS**2 * (np.hypot(1, misfit / _OUTLIER_SIGMAS) - 1)
        return float(residuals.counts @ softened + point @ point)

    misfit, weighted = residuals(tank), np.zeros((0, space.size))
    for round_ in range(_ROUNDS):
        slopes = np.empty((len(misfit), space.size))
        for index in range(space.size):
            progress("", round_ * space.size + index, _ROUNDS * space.size)
            varied = tank.varied(*space.at(point + _SLOPE_STEP * identity[index]))
            slopes[:, index] = (residuals(varied) - misfit) / _SLOPE_STEP
        moved = 0.0
        for _ in range(_STEPS_IN_ROUND):
            weights = np.sqrt(residuals.counts / np.hypot(1, misfit / _OUTLIER_SIGMAS))
            weighted = slopes * weights[:, None]
            system = np.vstack([weighted, identity]), -np.r_[weights * misfit, point]
            step = lsq_linear(*system, bounds=(low - point, high - point), method="bvls").x
            for share in (1.0, 0.4):
                trial = point + share * step
                trial_tank = tank_at(trial)
                if cost(trial_misfit := residuals(trial_tank), trial) < cost(misfit, point):
                    point, tank, misfit = trial, trial_tank, trial_misfit
                    moved += share * np.abs(step).max()
                    break
            if point is not trial or np.abs(step).max() < 0.05:
                break
        if moved < 1:
            break
    return point, np.sqrt(np.linalg.inv(weighted.T @ weighted + identity).diagonal())


def _in_gray(model: BeamModel, prior: BeamModel, data: BeamData, tank: Tank) -> BeamModel:
    """Scaled to the reference dose nearest to 50 mm deep, a measured one before a calculated one."""
    model_gy, prior_gy = reference_gy_per_mu(model), reference_gy_per_mu(prior)
    scales = {
        series: series.gy_per_mu / tank.axis_gy_per_mu(series.fields[0], series.depth_mm, series.ssd_mm)
        for series in sorted(data.every(Outputs), key=lambda s: (s.calculated, abs(s.depth_mm - DEPTH_MM)))
        if series.gy_per_mu
    }
    if not scales:
        return with_reference_dose(model, prior_gy)
    best, scale = next(iter(scales.items()))
    for series, other in scales.items():
        if not PLAUSIBLE_OVER_NOMINAL[0] < other * model_gy / prior_gy < PLAUSIBLE_OVER_NOMINAL[1]:
            raise InputError(
                f"{series.source.name}: its reference dose is {other * model_gy / prior_gy:.2f} times that "
                "of a linac set to 1 cGy/MU: check its dose, MU, depth and SSD"
            )
        if abs(other / scale - 1) > _AGREEING_SCALES:
            raise InputError(
                f"{series.source.name}: its reference dose, {series.depth_mm:g} mm deep, differs by "
                f"{100 * (other / scale - 1):+.1f} % from that in {best.source.name}: keep the right one"
            )
    return model.model_copy(
        update={"gy_per_fluence_mu": model.gy_per_fluence_mu * scale, "dose_is_nominal": False}
    )


def _described(data: BeamData, prior: BeamModel) -> str:
    series = data.every(Outputs)
    counts = {
        "profiles": len(data.every(Profile)),
        "depth doses": len(data.every(DepthDose)),
        "outputs": sum(len(one.fields) for one in series),
    }
    absolute = [one.calculated for one in series if one.gy_per_mu]
    gray = "the planning system's dose" if all(absolute) else "a measured reference dose"
    listed = ", ".join(f"{name}: {count}" for name, count in counts.items() if count)
    without = "no reference dose" if prior.dose_is_nominal else "Gy from a reference dose given apart"
    scale = f"Gy from {gray}" if absolute else without
    return f"the clinic's beam data ({listed}; {scale}), starting from: {prior.rests_on}"
