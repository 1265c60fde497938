"""Keeping mislabelled data out of a fit, which would bend to suit it. It is still compared, and named."""

from dataclasses import replace

import numpy as np

from epidverify.commission.beam_data.comparison import compare_profile, depth_dose, output_gy_per_mu
from epidverify.commission.beam_data.tank import Tank
from epidverify.core.errors import InputError
from epidverify.formats.beam_data import BeamData, DepthDose, Outputs, Profile
from epidverify.formats.beam_data.measurements import Measurement
from epidverify.machine.beam import DEPTH_MM

# No linac of the stated quality is this far from its generic model.
_EDGE_MM, _FIELD_PERCENT, _DEPTH_DOSE_PERCENT = 3.0, 15.0, 8.0
_OUTPUT_SHARE, _SMALL_OUTPUT_SHARE = 0.08, 0.3
# Below this size a field hides much of the source, and its output differs more between linacs.
_HIDES_SOURCE_MM = 10.0


def plausible(data: BeamData, generic: Tank) -> BeamData:
    kept: list[Measurement] = [scan for scan in data.every(Profile) if _profile_is_near(scan, generic)]
    for scan in data.every(DepthDose):
        if abs(depth_dose(generic, scan, np.array([DEPTH_MM, 200])).worst_percent) < _DEPTH_DOSE_PERCENT:
            kept.append(scan)
    for kind, name in ((Profile, "profiles"), (DepthDose, "depth doses")):
        scans: list[Measurement] = data.every(kind)
        far = [scan for scan in scans if scan not in kept]
        if 2 * len(far) > len(scans):
            raise InputError(
                f"{far[0].source.name}: {len(far)} of {len(scans)} {name} are far from any {generic.quality} "
                "beam: check the quality, and the field sizes and SSD in the files"
            )
    kept += [_near_outputs(series, generic) for series in data.every(Outputs)]
    return replace(data, measurements=tuple(kept))


def _profile_is_near(scan: Profile, generic: Tank) -> bool:
    # The corners of a diagonal depend on the primary collimator, which differs between linacs.
    if scan.direction == "diagonal":
        return True
    found = compare_profile(generic, scan)
    return found.edge_mm < _EDGE_MM and abs(found.field_percent) < _FIELD_PERCENT


def _near_outputs(series: Outputs, generic: Tank) -> Outputs:
    modelled = output_gy_per_mu(generic, series)
    limits = [
        _SMALL_OUTPUT_SHARE * max(1, _HIDES_SOURCE_MM / field.side_mm) if field.is_small else _OUTPUT_SHARE
        for field in series.fields
    ]
    near = np.flatnonzero(np.abs(modelled / modelled[0] / series.factors - 1) < limits)
    return replace(series, fields=tuple(series.fields[index] for index in near), factors=series.factors[near])
