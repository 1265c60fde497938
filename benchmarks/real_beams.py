"""Commission on the public TrueBeam's `commission` folders, and print the table of its proper beams.

python benchmarks/real_beams.py DATA/truebeam [--machine FOLDER]
"""

import argparse
import tempfile
from pathlib import Path
from statistics import mean

from epidverify.api.commission import commission
from epidverify.api.verify import VerifyOptions, verify
from epidverify.formats.discovery import discover

QUALITIES = ("6x", "6fff")


def print_table(data: Path, machine: Path) -> None:
    print("| Quality | Delivery | Beam | Verdict | 3 %/2 mm | 2 %/2 mm | Mean γ, 2 %/2 mm | Dose ratio |")
    print("|---|---|---|---|--:|--:|--:|--:|")
    rows = []
    for quality in QUALITIES:
        fitted = {plan.uid for plan in discover([data / quality / "commission"]).plans}
        for folder in (*sorted(data.glob(f"{quality}/verify/*")), *sorted(data.glob(f"{quality}/hard/*"))):
            (usual,) = verify([folder], machine)
            (tight,) = verify([folder], machine, options=VerifyOptions(gamma={"dose_percent": 2}))
            mark = " †" if usual.plan.uid in fitted else ""
            mark += " ‡" if folder.parent.name == "hard" else ""
            for beam, closer in zip(usual.beams, tight.beams, strict=True):
                row = beam.pass_rate_percent, closer.pass_rate_percent, closer.mean_gamma
                rows += [row] * (folder.parent.name == "verify")
                figures = "{:.1f} | {:.1f} | {:.2f}".format(*row)
                names = f"{quality} | {folder.name}{mark} | {beam.name} | {beam.verdict}"
                print(f"| {names} | {figures} | {beam.dose_ratio:.3f} |", flush=True)
    means = "{:.1f} | {:.1f} | {:.2f}".format(*map(mean, zip(*rows, strict=True)))
    print(f"| | Mean of the {len(rows)} beams without ‡ | | | {means} | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--machine", type=Path, help="keep the machine here, or reuse it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        machine = arguments.machine or Path(scratch) / "linac"
        if not machine.exists():
            for quality in QUALITIES:
                commission([arguments.data / quality / "commission"], machine)
        print_table(arguments.data, machine)


if __name__ == "__main__":
    main()
