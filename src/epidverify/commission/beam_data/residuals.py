"""Which measurements a fit uses, and how much each counts."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from epidverify.commission.beam_data.comparison import SMALL_FIELD_MM, depth_dose, output_gy_per_mu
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
_DOSE_SIGMA, _EDGE_SIGMA_MM = 0.004, 0.3
_OUTPUT_SIGMA, _SMALL_OUTPUT_SIGMA, _CALCULATED_SIGMA = 0.0015, 0.008, 0.004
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


class Residuals:
    """Model minus data in units of its expected error, and how many readings each value counts as."""

    def __init__(self, data: BeamData, tank: Tank) -> None:
        self.data = data
        self._profiles = [(p, normalised(p), *_errors(p, tank)) for p in data.every(Profile)]
        counts = [counts for *_, counts in self._profiles]
        self.counts = np.concatenate([*counts, np.ones(len(self(tank)) - sum(map(len, counts)))])

    def __call__(self, tank: Tank) -> Floats:
        parts: list[Floats] = [np.zeros(0)]
        for profile, measured, sigma, _ in self._profiles:
            parts.append((np.interp(profile.position_mm, *tank.line(profile)) - measured) / sigma)
        for scan in self.data.every(DepthDose):
            curves = depth_dose(tank, scan, _DEPTH_DOSE_MM)
            ratios = (curves.modelled / curves.measured)[1:]
            parts.append((ratios - 1) / _DEPTH_DOSE_SIGMAS[: len(ratios)])
        for series in self.data.every(Outputs):
            modelled = output_gy_per_mu(tank, series)
            small = np.array([min(field.x_mm, field.y_mm) < SMALL_FIELD_MM for field in series.fields])
            usual = _CALCULATED_SIGMA if series.calculated else _OUTPUT_SIGMA
            parts.append(
                (modelled / modelled[0] / series.factors - 1) / np.where(small, _SMALL_OUTPUT_SIGMA, usual)
            )
        return np.concatenate(parts)


def _errors(profile: Profile, tank: Tank) -> tuple[Floats, Floats]:
    line_mm, line = tank.line(profile)
    edge_error = _EDGE_SIGMA_MM * np.interp(profile.position_mm, line_mm, np.abs(np.gradient(line, line_mm)))
    length_mm = np.where(edge_error > _DOSE_SIGMA, _INDEPENDENT_EDGE_MM, _INDEPENDENT_MM)
    # The model matters at 50 mm. Electrons from the head, which it lacks, reach the shallowest scans.
    off_depth = 1 + abs(profile.depth_mm - DEPTH_MM) / 150 + (profile.depth_mm < 35)
    return np.hypot(_DOSE_SIGMA, edge_error) * off_depth, np.gradient(profile.position_mm) / length_mm
