"""Run epidverify beside its peers on the same inputs, and print the table of docs/performance.md.

Needs Linux, the dev extra and pymedphys. A row whose answers disagree is left out,
and the command fails.
"""

import argparse
import importlib
import os
import sys
from pathlib import Path

from rows.common import HEADS, Setup

ROWS = ("real_gamma", "gamma", "fluence", "unet", "verify", "batch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the public data set")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--work", type=Path, default=Path("build/peers"), help="keeps the prepared inputs")
    parser.add_argument("--peer-python", default=sys.executable, help="has pymedphys, for the gamma rows")
    parser.add_argument("--threads", type=int, default=2, help="for each side of a row")
    parser.add_argument("--plans", type=int, default=200, help="in the batch")
    parser.add_argument("--cpu", action="store_true", help="take CPU time, for a busy computer")
    parser.add_argument("--prepare", action="store_true", help="only prepare the inputs")
    given = parser.parse_args()

    for name in [name for name in os.environ if name.startswith(("MALLOC_", "PYTHONDONTWRITE"))]:
        del os.environ[name]
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ.update({f"{name}_NUM_THREADS": str(given.threads) for name in ("NUMBA", "OMP", "MKL")})
    lines, failures = [HEADS, ("---",) * len(HEADS)], []
    for name in given.rows:
        print(f"{name} ...", file=sys.stderr)
        setup = Setup(
            given.data.resolve(), given.work.resolve() / name, given.plans, given.cpu, given.peer_python
        )
        row = importlib.import_module(f"rows.{name}")
        setup.prepare(row)
        try:
            for line in () if given.prepare else row.lines(setup):
                print(" | ".join(line), file=sys.stderr)
                lines.append(line)
        except SystemExit as failure:
            failures.append(f"{name}: {failure}")
    for line in () if given.prepare else lines:
        print(f"| {' | '.join(line)} |")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
