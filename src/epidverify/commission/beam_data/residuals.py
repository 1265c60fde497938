"""Which measurements a fit uses, and how much each counts."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from epidverify.commission.beam_data.comparison import depth_dose, output_gy_per_mu
from epidverify.commission.beam_data.tank import Tank, normalised
from epidverify.core.arrays import Floats
from epidverify.formats.beam_data import BeamData, DepthDose, OpenField, Outputs, Profile
from epidverify.formats.beam_data.measurements import Measurement
from epidverify.machine.beam import DEPTH_MM

# More data than this fixes the model no better, and only costs time.
_MOST_SCANNED_FIELDS, _MOST_DEPTH_DOSES, _MOST_OUTPUTS, _MOST_SERIES = 6, 4, 12, 2
_PROFILE_DEPTHS_MM = (DEPTH_MM, 100.0, 250.0)
_DEPTH_DOSE_MM = np.array([DEPTH_MM, 100, 200, 300])
_DEPTH_DOSE_SIGMAS = np.array([0.0015, 0.003, 0.005])
_DOSE_SIGMA, _EDGE_SIGMA_MM, _CORNER_SIGMA_MM = 0.004, 0.2, 2.0
_CENTRE_SIGMA_MM, _WIDTH_SIGMA_MM, _SCALE_SIGMA = 0.7, 0.2, 0.003
_OUTPUT_SIGMA, _SMALL_OUTPUT_SIGMA, _CALCULATED_SIGMA = 0.001, 0.008, 0.004
# Neighbouring points share their errors, so a profile counts as one reading for this length.
_INDEPENDENT_MM, _INDEPENDENT_EDGE_MM = 25.0, 4.0


def chosen_for_fit(data: BeamData) -> BeamData:
    profiles, depth_doses = data.every(Profile), data.every(DepthDose)
    chosen: list[Measurement] = []
    fields = _spread((profile.field for profile in profiles), _MOST_SCANNED_FIELDS)
    for field, direction in dict.fromkeys((p.field, p.direction) for p in profiles if p.field in fields):
        scans = [p for p in profiles if (p.field, p.direction) == (field, direction)]
        depths_mm = np.array([scan.depth_mm for scan in scans])
        chosen += dict.fromkeys(scans[np.abs(depths_mm - mm).argmin()] for mm in _PROFILE_DEPTHS_MM)
    for field in _spread((scan.field for scan in depth_doses), _MOST_DEPTH_DOSES):
        chosen.append(next(scan for scan in depth_doses if scan.field == field))
    for series in sorted(data.every(Outputs), key=lambda series: -len(series.fields))[:_MOST_SERIES]:
        kept = {series.fields[0], *_spread(series.fields, _MOST_OUTPUTS)}
        indices = [index for index, field in enumerate(series.fields) if field in kept]
        fields = [series.fields[index] for index in indices]
        chosen.append(replace(series, fields=tuple(fields), factors=series.factors[indices]))
    return replace(data, measurements=tuple(chosen))


def _spread(fields: Iterable[OpenField], most: int) -> list[OpenField]:
    """From the smallest to the largest."""
    ordered = sorted(dict.fromkeys(fields), key=lambda field: field.side_mm)
    return [ordered[round(index)] for index in np.linspace(0, len(ordered) - 1, min(most, len(ordered)))]


class _ProfileResiduals:
    """Each scan may be a little off centre, and its field a little wide or narrow, at a small cost."""

    def __init__(self, profile: Profile, tank: Tank) -> None:
        self.profile, self.measured, position_mm = profile, normalised(profile), profile.position_mm
        line_mm, line = tank.line(profile)
        slope = np.interp(position_mm, line_mm, np.gradient(line, line_mm))
        # The model matters at 50 mm. Electrons from the head, which it lacks, reach the shallowest scans.
        off_depth = 1 + abs(profile.depth_mm - DEPTH_MM) / 150 + (profile.depth_mm < 35)
        # A diagonal is fitted on coarse pixels, for the off-axis curve and not for its corners.
        edge_mm = _CORNER_SIGMA_MM if profile.direction == "diagonal" else _EDGE_SIGMA_MM
        self.sigma = np.hypot(_DOSE_SIGMA, edge_mm * slope) * off_depth
        counts = np.gradient(position_mm) / np.where(
            np.abs(slope) > 0.01, _INDEPENDENT_EDGE_MM, _INDEPENDENT_MM
        )
        width_mm = np.sign(position_mm) * _WIDTH_SIGMA_MM + position_mm * _SCALE_SIGMA
        self.moves = np.column_stack([slope * _CENTRE_SIGMA_MM, slope * width_mm]) / self.sigma[:, None]
        weighted = self.moves.T * counts
        self.best_moves = np.linalg.solve(weighted @ self.moves + np.eye(2), weighted)
        self.counts = np.r_[counts, 1, 1]

    def __call__(self, tank: Tank) -> Floats:
        misfit = (np.interp(self.profile.position_mm, *tank.line(self.profile)) - self.measured) / self.sigma
        moved = self.best_moves @ misfit
        return np.concatenate([misfit - self.moves @ moved, moved])


class Residuals:
    """Model minus data in units of its expected error, and how many readings each value counts as."""

    def __init__(self, data: BeamData, tank: Tank) -> None:
        self.data = data
        self._profiles = [_ProfileResiduals(profile, tank) for profile in data.every(Profile)]
        counts = [profile.counts for profile in self._profiles]
        self.counts = np.concatenate([*counts, np.ones(len(self(tank)) - sum(map(len, counts)))])

    def __call__(self, tank: Tank) -> Floats:
        parts = [np.zeros(0), *(profile(tank) for profile in self._profiles)]
        for scan in self.data.every(DepthDose):
            curves = depth_dose(tank, scan, _DEPTH_DOSE_MM)
            ratios = (curves.modelled / curves.measured)[1:]
            parts.append((ratios - 1) / _DEPTH_DOSE_SIGMAS[: len(ratios)])
        for series in self.data.every(Outputs):
            modelled = output_gy_per_mu(tank, series)
            small = np.array([field.is_small for field in series.fields])
            usual = _CALCULATED_SIGMA if series.calculated else _OUTPUT_SIGMA
            parts.append(
                (modelled / modelled[0] / series.factors - 1) / np.where(small, _SMALL_OUTPUT_SIGMA, usual)
            )
        return np.concatenate(parts)
