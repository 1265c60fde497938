"""How `verify` grows with a folder's size: python benchmarks/inputs.py [BEAMS]. Needs POSIX.

Each run is a process of its own, with no reports. Times are CPU times, less that of starting with no plan.
"""

import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from measuring import EPIDVERIFY, cost_of

from epidverify.core.plan import Beam

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from builders import make_beam
from clinic import Clinic
from dicom_builders import ct_slice, edited, save

SLICES = 5000


def cost(path: Path, clinic: Clinic, exit_code: int = 0) -> tuple[float, float]:
    """Seconds of CPU, and peak memory in MB."""
    found = cost_of(*EPIDVERIFY, "verify", path, "--machine", clinic.folder, "--json")
    if found.exit_code != exit_code:
        raise SystemExit(f"{path.name}: the exit code is not {exit_code}")
    return found.cpu_s, found.mb


def sweep(number: int) -> Beam:
    """A sliding window of its own shape, about 100 mm square."""
    random = np.random.default_rng(number)
    bank_mm = -60 + np.cumsum(random.uniform(0, 1, (10, 15)) ** 2 * 30, axis=0).repeat(4, axis=1)
    beam = make_beam((bank_mm, bank_mm + 25), jaws_x=(-60, 60), collimator=float(random.uniform(0, 90)))
    return replace(beam, number=number, name=str(number))


def with_slices(scratch: Path) -> None:
    clinic, folder = Clinic(scratch / "linac"), scratch / "export"
    clinic.case(folder, [sweep(1), sweep(2)])
    cost(folder, clinic)  # which may compile
    alone_s, alone_mb = cost(folder, clinic)
    dates = {f"{kind}Date": "20240506" for kind in ("InstanceCreation", "Study", "Series", "Acquisition")}
    # Only a slice's first 8 kB are read, so small slices cost what real ones do.
    content = save(edited(ct_slice(128), **dates), folder / "0").read_bytes()
    for index in range(1, SLICES):
        (folder / str(index)).write_bytes(content)
    for kind, path in (("folder", folder), ("zip", Path(shutil.make_archive(str(folder), "zip", folder)))):
        seconds, mb = cost(path, clinic)
        print(f"{SLICES} CT slices in a {kind} add {seconds - alone_s:.1f} s and {mb - alone_mb:.0f} MB")


def with_beams(scratch: Path, fewer: int, elekta: bool) -> None:
    clinic, seconds = Clinic(scratch / "linac", elekta), []
    start_s, _ = cost(clinic.folder, clinic, exit_code=3)
    for count in (fewer, 10 * fewer):
        clinic.case(scratch / str(count), [sweep(number) for number in range(1, count + 1)])
        total_s, mb = cost(scratch / str(count), clinic)
        seconds.append(total_s - start_s)
        how = "content" if elekta else "header"
        print(
            f"{count} beams matched by {how}: {seconds[-1]:.1f} s after {start_s:.1f} s to start, {mb:.0f} MB"
        )
    print(f"ten times the beams take {seconds[1] / seconds[0]:.1f} times as long")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        with_slices(Path(scratch, "slices"))
        for elekta in (False, True):
            with_beams(Path(scratch, str(elekta)), int(sys.argv[1]) if sys.argv[1:] else 10, elekta)
