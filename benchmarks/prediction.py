"""Predict every public plan, and compare fluence with pymedphys if that is installed.

python benchmarks/prediction.py DATA_FOLDER
"""

import importlib.util
import sys
from pathlib import Path

from rows.fluence import difference_percent, meterset_map

from epidverify.core.errors import InputError
from epidverify.formats.plans.read import read_plan
from epidverify.predict.dose import predict_dose
from epidverify.predict.generic import generic_model
from epidverify.predict.heads import head_of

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


def main(data):
    every_plan(data / "plans")
    if importlib.util.find_spec("pymedphys"):
        for kind, name in PEER_BEAMS.items():
            beam = read_plan(data / "plans" / name).beams[0]
            theirs, grid = meterset_map(beam)
            percent = difference_percent(beam, theirs(), grid)
            print(
                f"{kind} ({name}): fluence differs from pymedphys's by at most {percent:.3f} % of its maximum"
            )
    else:
        print("pymedphys is not installed, so fluence was not compared with it")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
