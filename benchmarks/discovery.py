"""Time that 5,000 CT slices add to the search for one plan: python benchmarks/discovery.py"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from epidverify.formats.discovery import discover

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from dicom_builders import ct_slice, edited, plan_dataset, save

SLICES = 5000


def seconds(path: Path) -> float:
    start = time.perf_counter()
    found = discover([path])
    if len(found.plans) != 1 or found.problems:
        raise SystemExit(f"{path}: the plan was not found cleanly")
    return time.perf_counter() - start


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch, "export")
    save(plan_dataset(), folder / "plan")
    alone = seconds(folder)
    dates = {f"{kind}Date": "20240506" for kind in ("InstanceCreation", "Study", "Series", "Acquisition")}
    # Only a slice's first 8 kB are read, so small slices cost what real ones do.
    content = save(edited(ct_slice(128), **dates), folder / "0").read_bytes()
    for index in range(1, SLICES):
        (folder / str(index)).write_bytes(content)
    print(f"{SLICES} slices in a folder add {seconds(folder) - alone:.2f} s")
    archive = Path(shutil.make_archive(str(folder), "zip", folder))
    print(f"{SLICES} slices in a zip add {seconds(archive) - alone:.2f} s")
