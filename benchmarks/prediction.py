"""Predict every public plan, compare fluence with pymedphys if that is installed, and time an arc.

python benchmarks/prediction.py DATA_FOLDER
"""

import importlib.util
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from epidverify.core.delivery import at_moments
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.formats.plan import read_plan
from epidverify.predict.dose import predict_dose
from epidverify.predict.fluence import predict_fluence
from epidverify.predict.generic import generic_model
from epidverify.predict.heads import head_of

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from ideal import ideal_model

PEER_BEAMS = {
    "step and shoot": "pinnacle-agility-step-shoot.dcm",
    "sliding window": "eclipse-sliding.dcm",
    "arc": "eclipse-arcs.dcm",
}


def every_plan(folder):
    for path in sorted(folder.glob("*.dcm")):
        plan = read_plan(path)
        peaks = [predict_dose(beam, generic_model(beam.quality, beam.layers)).gy.max() for beam in plan.beams]
        refused = sum(not beam.skipped for beam in plan.excluded)
        head = head_of(plan.beams[0].layers).name
        print(f"{path.name}: {head}, {len(peaks)} beams, peak {max(peaks):.2f} Gy, {refused} refused")
    for path in sorted(folder.glob("unsupported/*.dcm")):
        try:
            plan = read_plan(path)
            print(
                f"{path.name}: {len(plan.beams)} usable; "
                + "; ".join({beam.reason for beam in plan.excluded})
            )
        except InputError as error:
            print(error)


def against_pymedphys(beam):
    """The largest difference, as a percentage of the maximum."""
    from pymedphys import metersetmap

    layer = beam.layers[0]
    # pymedphys has no jaws along the leaves' travel, and no collimator angle.
    beam = replace(beam, jaws_x_mm=None, collimator_deg=np.zeros_like(beam.collimator_deg))
    # It gives each row to the nearest leaf centre, which is wrong where leaves change width: so split them.
    widths_mm = np.diff(layer.boundaries_mm)
    parts = np.round(widths_mm / widths_mm.min()).astype(int)
    leaves_mm = np.repeat(np.stack([-layer.bank1_mm, layer.bank2_mm], axis=-1), parts, axis=1)
    options = {
        "leaf_pair_widths": (widths_mm.min(),) * parts.sum(),
        "max_leaf_gap": 420,
        "grid_resolution": 1,
    }
    theirs = metersetmap.calculate(beam.cumulative_mu, leaves_mm, beam.jaws_y_mm * [-1, 1], **options)
    axes = metersetmap.grid(**options)
    grid = Grid(axes["mlc"][0], axes["jaw"][0], 1, 1, len(axes["mlc"]), len(axes["jaw"]))
    ours = predict_fluence(beam, ideal_model(beside_transmission=0), grid).mu
    return 100 * np.abs(ours - theirs).max() / theirs.max()


def seconds(beam, repeats=7):
    model, times = generic_model(beam.quality, beam.layers), []
    for _ in range(repeats):
        start = time.perf_counter()
        predict_dose(beam, model)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def timings(folder):
    for path in sorted(folder.glob("*.dcm")):
        for arc in [beam for beam in read_plan(path).beams if len(beam.cumulative_mu) == 178][:1]:
            once, tenfold = seconds(arc), seconds(at_moments(arc, np.linspace(0, 177, 1780)))
            print(f"{path.name}: 178 control points in {once:.3f} s, 1780 in {tenfold:.3f} s")


def main(data):
    every_plan(data / "plans")
    if importlib.util.find_spec("pymedphys"):
        for kind, name in PEER_BEAMS.items():
            percent = against_pymedphys(read_plan(data / "plans" / name).beams[0])
            print(
                f"{kind} ({name}): fluence differs from pymedphys's by at most {percent:.3f} % of its maximum"
            )
    else:
        print("pymedphys is not installed, so fluence was not compared with it")
    timings(data / "plans")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
