"""Time one two-arc fraction with and without its stored prediction, and weigh a long course against a short.

python benchmarks/transit.py FOLDER

The first run fills FOLDER with a commissioned virtual linac and a simulated course, which takes two minutes.
Each figure is of the whole command, start-up included, on an aS1200's full images.
"""

import argparse
import shutil
import tempfile
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

import pydicom
from measuring import measure

FRACTIONS, SIMULATED, SEED = 35, 3, 71


def prepare(folder):
    from epidverify.api.simulate_course import simulate_course, with_room
    from epidverify.core.progress import silent
    from epidverify.patient.portal_dose import transit_model_for
    from epidverify.simulate.catalogue import virtual_linac
    from epidverify.simulate.plans import make_plan
    from epidverify.studies.real_plans import Installation
    from epidverify.studies.slabs import commission_slabs

    linac = virtual_linac("truebeam", SEED)
    quality = linac.qualities[0]
    plan = make_plan(linac, "lung", "arc", quality=quality, beams=2)
    installation = Installation("truebeam", SEED, "own", (quality,), plan.beams[0])
    machine = folder / installation.folder_name
    ready = installation.commissioned(folder)
    linac = replace(ready.linac, panel=with_room(ready.linac).panel)
    if transit_model_for(ready.machine, quality, linac.panel.sid_mm).standing != "commissioned":
        commission_slabs(linac, quality, machine)
    if not (folder / "course").exists():
        simulate_course(linac, folder / "course", plan, SIMULATED, progress=silent)
    return machine


def long_course(delivered, folder):
    """The simulated fractions over and over, each on a day of its own."""
    simulated, days = sorted(delivered.glob("fraction-*")), []
    for number in range(FRACTIONS):
        days.append(folder / f"day-{number:02d}")
        days[-1].mkdir()
        for file in simulated[number % SIMULATED].iterdir():
            image = pydicom.dcmread(file)
            image.ContentDate = f"{date(2026, 1, 1) + timedelta(days=number):%Y%m%d}"
            image.SOPInstanceUID = pydicom.uid.generate_uid()
            image.save_as(days[-1] / file.name)
    return days


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    machine, delivered = prepare(folder), folder / "course" / "delivery"
    with tempfile.TemporaryDirectory() as scratch:
        days, plan = long_course(delivered, Path(scratch)), sorted(delivered.glob("*.dcm"))
        words = ["transit", *plan, folder / "course" / "patient", "--machine", machine, "--json"]
        words += ["--predictions", Path(scratch, "predictions")]
        measure("One fraction, with its prediction to be made", *words, days[0])
        measure("One fraction, with its prediction stored", *words, days[0])
        for count in (1, 3, FRACTIONS):
            measure(f"{count} with the reports", *words, *days[:count], "--out", Path(scratch, "out"))
            shutil.rmtree(Path(scratch, "out"))


if __name__ == "__main__":
    main()
