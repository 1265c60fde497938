"""Commission on the public TrueBeam's `commission` folders, and print the table of its proper beams.

python benchmarks/real_beams.py DATA/truebeam [--machine FOLDER] [--simulated SEED]

With --simulated, a virtual TrueBeam delivers the same plans, each on a day of its own.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from statistics import mean

from epidverify.api.commission import commission
from epidverify.api.simulate import simulate, virtual_linac
from epidverify.api.verify import VerifyOptions, verify
from epidverify.core.quality import BeamQuality
from epidverify.formats.discovery import discover
from epidverify.simulate.plans import plan_of

QUALITIES = ("6x", "6fff")


def print_table(data: Path, machine: Path) -> None:
    print("| Quality | Delivery | Beam | Verdict | 3 %/2 mm | 2 %/2 mm | Mean γ, 2 %/2 mm | Dose ratio |")
    print("|---|---|---|---|--:|--:|--:|--:|")
    rows, arcs = [], []
    for quality in QUALITIES:
        fitted = {plan.uid for plan in discover([data / quality / "commission"]).plans}
        for folder in (*sorted(data.glob(f"{quality}/verify/*")), *sorted(data.glob(f"{quality}/hard/*"))):
            (usual,) = verify([folder], machine)
            (tight,) = verify([folder], machine, options=VerifyOptions(gamma={"dose_percent": 2}))
            mark = " †" if usual.plan.uid in fitted else ""
            for beam, closer in zip(usual.beams, tight.beams, strict=True):
                row = beam.pass_rate_percent, closer.pass_rate_percent, closer.mean_gamma
                rows.append(row)
                arcs += [row] * (beam.gantry.planned_start_deg != beam.gantry.planned_end_deg)
                figures = "{:.1f} | {:.1f} | {:.2f}".format(*row)
                names = f"{quality} | {folder.name}{mark} | {beam.name} | {beam.verdict}"
                print(f"| {names} | {figures} | {beam.dose_ratio:.3f} |", flush=True)
    for name, own in (("beams", rows), ("arcs", arcs)):
        means = "{:.1f} | {:.1f} | {:.3f}".format(*map(mean, zip(*own, strict=True)))
        print(f"| | Mean of the {len(own)} {name} | | | {means} | |")


def simulated_copy(data: Path, copy: Path, seed: int) -> Path:
    linac = virtual_linac("truebeam", seed)
    for day, plan in enumerate(sorted(data.glob("*/*/**/RP.*"))):
        place = plan.parent.relative_to(data)
        if place.parts[1] != "faults":
            day_seed = 0 if place.name == "commission" else day + 1
            made = simulate(linac, copy / "made" / str(day), plan, seed=day_seed).delivery
            shutil.copytree(made, copy / place / str(day))
    for quality in QUALITIES:
        squares = [linac.open_field(mm, mu=72, quality=BeamQuality.parse(quality)) for mm in (100, 150)]
        made = simulate(linac, copy / "made" / quality, plan_of(squares, "squares")).delivery
        shutil.copytree(made, copy / quality / "commission" / "squares")
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--machine", type=Path, help="keep the machine here, or reuse it")
    parser.add_argument("--simulated", type=int, metavar="SEED")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        machine = arguments.machine or Path(scratch) / "linac"
        if arguments.simulated is not None:
            arguments.data = simulated_copy(arguments.data, Path(scratch) / "data", arguments.simulated)
        if not machine.exists():
            for quality in QUALITIES:
                commission([arguments.data / quality / "commission"], machine)
        print_table(arguments.data, machine)


if __name__ == "__main__":
    main()
