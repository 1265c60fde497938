"""Predicted and measured dose against the true dose of another version's simulator, on clinical plans.

    python benchmarks/released_simulator.py CHECKOUT DATA/plans WORK [--seed 74]

CHECKOUT holds version 0.1.0, whose simulator has other physics and no chamber measurements. It makes the beam
data, the images and the true doses, so a gain here cannot come from a change of the simulator. Each plan
gives its first, middle and last beam. That version has no Halcyon: its TrueBeam delivers the two layers, and
gives only a reference dose, because jaws would shape its beam data. What WORK holds already is reused.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import epidverify
from epidverify.api.commission import CommissionOptions, commission
from epidverify.api.commissioning_plan import write_commissioning_plan
from epidverify.compare.statistics import compare
from epidverify.core.criteria import GammaCriteria
from epidverify.formats.plans.write import write_plan
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.plans import plan_of
from epidverify.studies.linacs import PANELS
from epidverify.studies.real_plans import beams_in

# Run by the other version, on a folder of plans.
DELIVER = """
import json, sys
from dataclasses import replace
from pathlib import Path
from epidverify.api.simulate import simulate, virtual_linac
from epidverify.core.quality import BeamQuality
from epidverify.simulate.beam_data import measure_beam_data

folder, (model, seed, sid_mm, quality, boundaries_mm, has_tank) = Path(sys.argv[1]), json.loads(sys.argv[2])
linac, quality = virtual_linac(model, seed, sid_mm), BeamQuality.parse(quality)
collimator = replace(linac.collimator, boundaries_mm=tuple(boundaries_mm))
linac = replace(linac, qualities=(quality,), has_array=False, collimator=collimator)
for number, plan in enumerate(sorted(folder.glob("plans/*.dcm"))):
    simulate(linac, folder / "delivered" / plan.stem, plan, seed=number)
if has_tank:
    simulate(linac, folder / "tank", beam_data=True)
(folder / "reference_gy").write_text(str(measure_beam_data(linac, quality).reference_gy))
"""


def deliver(checkout, folder, installation, cases):
    quality, is_halcyon = cases[0].quality, installation.model == "halcyon"
    sid_mm = virtual_linac(installation.model).panel.sid_mm
    model = "truebeam" if is_halcyon else installation.model
    name = virtual_linac(model, installation.seed).machine_name
    (folder / "plans").mkdir(parents=True)
    for case in cases:
        path = folder / "plans" / f"{case.name}.dcm"
        write_plan(path, plan_of([replace(case.beam, machine_name=name)], case.name[-16:]))
    write_commissioning_plan(path, folder / "plans", PANELS[installation.model], sid_mm)
    boundaries_mm = installation.template.layers[0].boundaries_mm.tolist()
    linac = json.dumps([model, installation.seed, sid_mm, str(quality), boundaries_mm, not is_halcyon])
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    subprocess.run([sys.executable, "-c", DELIVER, folder, linac], env=environment, check=True)


def errors_percent(folder, case):
    machine, delivered = folder / "machine", folder / "delivered"
    if not machine.exists():
        images, tank = next(delivered.glob("commissioning*")) / "delivery", folder / "tank/beam-data"
        reference = CommissionOptions(reference_gy=float((folder / "reference_gy").read_text()))
        commission(*(([images, tank], machine) if tank.exists() else ([images], machine, reference)))
    plan, image, truth = (next((delivered / case.name).glob(f"*/{kind}*")) for kind in ("RP", "RI", "RD"))
    (beam,), true = epidverify.read_plan(plan).beams, epidverify.read_dose(truth)
    doses = (
        epidverify.predict_dose(beam, machine, spacing_mm=0.5),
        epidverify.convert_image(image, machine, beam),
    )
    return [
        100 * (compare(true, dose, GammaCriteria(dose_percent=2)).statistics.dose_ratio - 1) for dose in doses
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkout", "plans", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seed", type=int, default=74)
    arguments = parser.parse_args()
    groups, errors = {}, []
    for installation, case in beams_in(arguments.plans, arguments.seed, 3).beams:
        groups.setdefault((installation, case.quality), []).append(case)
    for (installation, quality), cases in groups.items():
        folder = (
            arguments.work
            / f"{installation.model}-{installation.seed}-{installation.mlc.split()[0]}-{quality}"
        )
        if not folder.exists():
            deliver(arguments.checkout, folder, installation, cases)
        for case in cases:
            errors.append(errors_percent(folder, case))
            print(f"{folder.name:32} {case.name:48} {errors[-1][0]:+.2f} {errors[-1][1]:+.2f}", flush=True)
    print("| Against the true dose | Beams | Within 1 % | Within 3 % | Median, % | Range, % |")
    for name, own in zip(("Predicted", "Measured"), np.transpose(errors), strict=True):
        within = " | ".join(str((np.abs(own) <= limit).sum()) for limit in (1, 3))
        spread = f"{np.median(own):+.2f} | {own.min():+.1f} to {own.max():+.1f}"
        print(f"| {name} | {len(own)} | {within} | {spread} |")


if __name__ == "__main__":
    main()
