"""The speed of the dose in the patient, for docs/performance.md. Needs POSIX.

python benchmarks/patient_speed.py neck DATA             the whole command, on two arcs
python benchmarks/patient_speed.py growth                ten times the voxels, and the control points
python benchmarks/patient_speed.py gamma DATA --peer-python PYTHON     beside pymedphys
python benchmarks/patient_speed.py beam --peer-python PYTHON           beside pyRadPlan

Each side of a comparison runs once to compile, and is then timed. Times are given as wall and CPU.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

FIVE_ANGLES = (0.0, 72.0, 144.0, 216.0, 288.0)


def timed(work: Callable[[], Any], repeats: int = 3) -> tuple[Any, np.ndarray]:
    """The answer, and the medians of wall and CPU time."""
    times = []
    for _ in range(repeats):
        start = np.array([time.perf_counter(), time.process_time()])
        answer = work()
        times.append([time.perf_counter(), time.process_time()] - start)
    return answer, np.median(times, axis=0)


def seconds(times: np.ndarray) -> str:
    return f"{times[0]:.3g} s ({times[1]:.3g} s of CPU)"


def peer(python: str, what: str, file: Path) -> Any:
    subprocess.run(
        [python, __file__, what, file],
        check=True,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"TQDM_DISABLE": "1"},
    )
    return np.load(file)


def neck(data: Path) -> None:
    from measuring import measure

    with tempfile.TemporaryDirectory() as out:
        measure("first run, which may compile", "recalculate", data / "patients" / "neck")
        measure("recalculate", "recalculate", data / "patients" / "neck")
        measure("with reports and the RT Dose", "recalculate", data / "patients" / "neck", "--out", out)


def our_dose(beam: Any, density: Any, points_mm: np.ndarray) -> np.ndarray:
    from epidverify.patient.engine import BeamInPatient, dose_at
    from epidverify.predict.generic import generic_model

    return dose_at(points_mm, [BeamInPatient(beam, generic_model(beam.quality, beam.layers), density)])


def growth() -> None:
    from builders import make_beam
    from patients import circle, placed, prism, structure_set

    from epidverify.core.structures import BodyOptions
    from epidverify.core.volumes import Voxels
    from epidverify.patient.body import body_of

    outline = prism("Body", "EXTERNAL", [circle(100)], np.arange(-100.0, 101, 5))
    body = body_of(structure_set(outline), None, BodyOptions())

    def cost(spacing_mm: float, control_points: int) -> np.ndarray:
        voxels = Voxels.covering(np.full(3, -100), np.full(3, 100), spacing_mm)
        bank_mm = 30 * np.sin(np.linspace(0, 9, control_points)[:, None] + np.arange(60) / 5)
        arc = placed(make_beam((bank_mm - 15, bank_mm + 15), gantry=np.linspace(0, 90, control_points)))
        points_mm = voxels.points_mm(body.holds(voxels))
        _, times = timed(lambda: our_dose(arc, body.density, points_mm), 2)
        print(f"{len(points_mm):,} voxels and {control_points} control points: {seconds(times)}")
        return times

    cost(20, 2)
    usual = cost(3, 46)
    for name, larger in (("voxels", cost(3 / np.cbrt(10), 46)), ("control points", cost(3, 460))):
        print(f"ten times the {name} take {larger[1] / usual[1]:.1f} times the CPU time")


def gamma(data: Path, python: str, file: Path) -> None:
    import epidverify as ev
    from epidverify.compare.gamma_volume import gamma_of_volumes

    maps = ev.recalculate_plan(data / "patients" / "neck").maps
    planning, ours, region = maps.doses["planning"], maps.doses["recalculated"], ~np.isnan(maps.gamma)
    reference = ev.DoseVolume(planning.voxels, planning.gy * region)
    values, times = timed(lambda: gamma_of_volumes(reference, ours, ev.GammaCriteria(), cap=2))
    np.savez(
        file, **dict(zip("xyz", ours.voxels.axes_mm, strict=True)), reference=reference.gy, evaluated=ours.gy
    )
    theirs = peer(python, "pymedphys", file)
    for name, found, cost in (("epidverify", values, times), ("pymedphys", theirs["gamma"], theirs["times"])):
        scored = found[~np.isnan(found)]
        print(f"{name}: {seconds(cost)}; {100 * (scored <= 1).mean():.2f} % of {scored.size:,} points pass")
    print("{:.0f} times as fast, and {:.0f} times in CPU time".format(*theirs["times"] / times))


def by_pymedphys(file: Path) -> None:
    import pymedphys

    given = dict(np.load(file))
    axes = given["z"], given["y"], given["x"]

    def work(cutoff_percent: float = 10) -> np.ndarray:
        return pymedphys.gamma(
            axes, given["reference"], axes, given["evaluated"], 3, 2, cutoff_percent, max_gamma=2
        )

    work(98)
    values, times = timed(work, 1)
    np.savez(file, gamma=values, times=times)


def beam(python: str, file: Path) -> None:
    """pyRadPlan's TG-119 phantom, with a field around its target, on the grid that it chooses."""
    from builders import make_beam
    from patients import placed

    from epidverify.core.structures import BodyOptions
    from epidverify.core.volumes import CtVolume, Voxels
    from epidverify.patient.body import body_in_ct

    theirs = peer(python, "pyradplan", file)
    ct = CtVolume(Voxels(*(theirs[f"ct_{axis}"] for axis in "xyz")), theirs["hu"])
    voxels = Voxels(*(theirs[f"dose_{axis}"] for axis in "xyz"))
    body, once = timed(lambda: body_in_ct(ct, BodyOptions()))
    print(f"dose grid {voxels.shape}; epidverify prepares the density once, in {seconds(once)}")
    for gantry, (x_mm, y_mm), cost in zip(FIVE_ANGLES, theirs["fields_mm"], theirs["times"], strict=True):
        field = make_beam(tuple(x_mm), jaws_x=x_mm, jaws_y=y_mm, gantry=gantry)
        field = placed(field, isocentre_mm=tuple(theirs["isocentre_mm"]))
        _, times = timed(
            lambda field=field: our_dose(field, body.density, voxels.points_mm(body.holds(voxels)))
        )
        print(f"gantry {gantry:g}°: epidverify {seconds(times)}, pyRadPlan {seconds(cost)}")


def by_pyradplan(file: Path) -> None:
    import SimpleITK
    from pyRadPlan import PhotonPlan, calc_dose_forward, calc_dose_influence, generate_stf, load_tg119

    ct, structures = load_tg119()
    plan, fields_mm, times = PhotonPlan(machine="Generic"), [], []
    for gantry in FIVE_ANGLES[:1] + FIVE_ANGLES:
        plan.prop_stf = {"gantry_angles": [gantry], "couch_angles": [0.0]}
        steering = generate_stf(ct, structures, plan)
        (own,) = steering.beams
        if not fields_mm:
            grid = calc_dose_influence(ct, structures, steering, plan).dose_grid
        rays_mm = np.array([ray.ray_pos_bev for ray in own.rays])[:, [0, 2]]
        fields_mm.append(
            np.array([rays_mm.min(axis=0), rays_mm.max(axis=0)]).T + own.bixel_width * np.array([-0.5, 0.5])
        )
        weights = np.ones(len(rays_mm))
        times.append(timed(lambda s=steering, w=weights: calc_dose_forward(ct, structures, s, plan, w), 1)[1])
    np.savez(
        file,
        hu=SimpleITK.GetArrayFromImage(ct.cube_hu).round().astype(np.int16),
        **{f"ct_{axis}": getattr(ct, axis) for axis in "xyz"},
        **{f"dose_{axis}": getattr(grid, axis) for axis in "xyz"},
        isocentre_mm=own.iso_center,
        fields_mm=fields_mm[1:],
        times=times[1:],
    )


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("neck", "growth", "gamma", "beam", "pymedphys", "pyradplan"))
    parser.add_argument("data", type=Path, nargs="?", default=Path("../shared/data"))
    parser.add_argument("--peer-python", default=sys.executable)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        exchange = Path(scratch, "exchange.npz")
        {
            "neck": lambda: neck(given.data),
            "growth": growth,
            "gamma": lambda: gamma(given.data, given.peer_python, exchange),
            "beam": lambda: beam(given.peer_python, exchange),
            "pymedphys": lambda: by_pymedphys(given.data),
            "pyradplan": lambda: by_pyradplan(given.data),
        }[given.what]()
