"""The virtual linac's transport through a body: against every case of Geant4, and its speed.

python benchmarks/transit_simulator.py
"""

import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from epidverify.core.grid import Grid
from epidverify.core.planes import Fluence
from epidverify.simulate.body_family import BODY_SITES, varied_body
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.plans import make_plan
from epidverify.simulate.thorax import SITE, thorax_body
from epidverify.simulate.transit import HISTORIES, deliver_transit, scatter_sample

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from geant4_transit import at_phosphor, in_image, reference


def against_geant4() -> None:
    errors = defaultdict(list)
    # In this order each beam leaves the head only once.
    for case in sorted(reference(), key=lambda c: (c.quality, c.sid_mm, c.field_mm, c.gantry_deg)):
        is_main = (case.quality, case.sid_mm) == ("6x", 1500)
        if not is_main and case.field_mm not in (100, 200):
            continue
        rows = {f"{case.quality} at {case.sid_mm} mm": at_phosphor}
        if is_main:
            kind = "phantom" if case.body.startswith("thorax") else "water"
            rows = {f"6x at 1500 mm, {kind}": at_phosphor, f"In the image: 6x at 1500 mm, {kind}": in_image}
        for name, simulated in rows.items():
            for cell, primary, scatter in simulated(case):
                total = cell.primary + cell.scatter
                ratios = primary / cell.primary, scatter / cell.scatter, (primary + scatter) / total
                errors[name].append([*(100 * (ratio - 1) for ratio in ratios), 100 * cell.scatter_sd / total])
    print("| Case | Places | Primary, worst | Scatter, mean | Signal, RMS | Signal, worst | Geant4's SD |")
    for name, found in sorted(errors.items()):
        primary, scatter, total, sd = np.array(found).T
        worst = [each[np.abs(each).argmax()] for each in (primary, total)]
        print(
            f"| {name} | {len(found)} | {worst[0]:+.2f} % | {scatter.mean():+.1f} % "
            f"| {np.sqrt(np.mean(total**2)):.2f} % | {worst[1]:+.2f} % | {sd.max():.2f} % |"
        )


def speed() -> None:
    linac, body = virtual_linac("truebeam", sid_mm=1500), thorax_body().on_couch()
    deliver_transit(linac, linac.open_field(100), body)
    for technique in ("sliding-window", "arc"):
        beam = make_plan(linac, SITE, technique).beams[0]
        for when in ("first", "later"):
            start = time.process_time()
            deliver_transit(linac, beam, body.shifted(len(when)))
            print(f"{technique}, {when} fraction: {time.process_time() - start:.1f} s of one core")
    grid = Grid.centred(100, 5)
    fluence, noise, start = (
        Fluence(grid, np.outer(np.abs(grid.y_mm) < 80, np.abs(grid.x_mm) < 60)),
        [],
        time.process_time(),
    )
    for index, site in enumerate(BODY_SITES):
        case = linac, fluence, varied_body(site, 0).on_couch(), 70.0 * index, linac.qualities[0], grid
        planes = np.array(
            [scatter_sample(*case, histories=HISTORIES, seed=seed).scatter for seed in range(6)]
        )
        noise.append(100 * (planes.std(axis=0, ddof=1) / planes.mean(axis=0)).mean())
    seconds = (time.process_time() - start) / (6 * len(noise))
    print(
        f"{HISTORIES} histories: {seconds:.2f} s, noise {min(noise):.1f} to {max(noise):.1f} % of the scatter"
    )


if __name__ == "__main__":
    against_geant4()
    speed()
