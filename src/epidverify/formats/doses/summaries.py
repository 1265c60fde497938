"""What `inspect` says of a dose or of an array's file."""

import numpy as np

from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.formats.discovery import Inventory
from epidverify.formats.doses.beam_doses import dose_files
from epidverify.formats.doses.phantom import StatedSetup, UnstatedError
from epidverify.formats.doses.read import VIEWS, Cut, StoredDose
from epidverify.formats.text_doses.dose import TextDose

_USUAL_SAD_MM = 1000.0


def describe_rt_dose(stored: StoredDose) -> str:
    facts = stored.facts
    if facts.frames == 1:
        plane = stored.load()
        shape = f"one {VIEWS[plane.cut.axis]} plane of {_points(plane.dose.grid)}"
    else:
        z_mm, _ = stored.maxima_along("z")
        grid = stored.load(Cut("z", float(z_mm[0]))).dose.grid
        apart_mm = np.ptp(z_mm) / max(len(z_mm) - 1, 1)
        shape = f"a volume of {len(z_mm)} axial planes {apart_mm:.4g} mm apart, each of {_points(grid)}"
    return f"{shape}, in {facts.units}, summed as {facts.summation or 'unstated'}"


def describe_text_dose(found: TextDose) -> str:
    dose = found.readings.dose
    shape = f"{found.view}, {_points(dose.grid)}"
    if found.is_array:
        count = dose.gy.size if dose.masked is None else np.count_nonzero(~dose.masked)
        shape = f"{count} detectors of {found.readings.detector_mm:g} mm on {_points(dose.grid)}"
    lengths = {"SSD": found.ssd_mm, "depth": found.depth_mm}
    parts = [
        "simulated" if found.simulated else "",
        found.device,
        shape,
        f"in {found.unit}, up to {dose.gy.max():.4g}",
        *(f"{name} not stated" if mm is None else f"{name} {mm:g} mm" for name, mm in lengths.items()),
    ]
    return ", ".join(filter(None, parts))


def why_not_a_reference(one_dose: Inventory, gy_per_unit: float | None = None) -> str | None:
    """What would stop `verify` and `train` from using it, but for an SSD or depth that the user can give."""
    files, unusable = dose_files(one_dose, StatedSetup(gy_per_unit=gy_per_unit), {})
    for file in files:
        try:
            file.load(file.beam.sad_mm if file.beam else _USUAL_SAD_MM)
        except InputError as error:
            if not isinstance(error.__cause__, UnstatedError):
                return str(error).removeprefix(f"{file.source.name}: ")
    return unusable[0].reason if unusable else None


def _points(grid: Grid) -> str:
    pitch = " × ".join(dict.fromkeys(f"{mm:.4g}" for mm in (grid.dx_mm, grid.dy_mm)))
    return f"{grid.nx} × {grid.ny} points {pitch} mm apart"
