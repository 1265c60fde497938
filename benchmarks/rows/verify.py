"""`verify --json` of two real beams in a new process, beside a script that only decodes the same files."""

import json
import sys
from statistics import median

import pydicom
from measuring import EPIDVERIFY, cost_of

from rows.common import agreed, duration, growth, memory, outcome

BARE = """
import pathlib, sys, pydicom
for file in pathlib.Path(sys.argv[1]).iterdir():
    dataset = pydicom.dcmread(file)
    if "PixelData" in dataset:
        print(dataset.pixel_array.shape)
"""


def two_beams(setup):
    return setup.data / "truebeam" / "6x" / "verify" / "dose-rate"


def prepare(setup):
    from epidverify.api.commission import commission

    commission([setup.data / "truebeam" / "6x" / "commission"], setup.folder / "linac")
    (setup.folder / "tenfold").mkdir()
    for file in two_beams(setup).iterdir():
        dataset = pydicom.dcmread(file)
        for patient in range(10):
            dataset.PatientID = str(patient)
            dataset.save_as(setup.folder / "tenfold" / f"{patient}-{file.name}")


def lines(setup):
    def verify(folder, cold=False):
        words = "verify", folder, "--machine", setup.folder / "linac", "--json", "--workers", 1
        return cost_of(*EPIDVERIFY, *words, **setup.cache(cold))

    first = verify(two_beams(setup), cold=True)
    runs = [
        (verify(two_beams(setup)), cost_of(sys.executable, "-c", BARE, two_beams(setup))) for _ in range(5)
    ]
    (own, peer), large = runs[-1], verify(setup.folder / "tenfold")
    fitted = [beam for beam in json.loads(own.output)["beams"] if beam["fit"]]
    holds = len(fitted) == len(peer.output.splitlines()) == 2 and own.exit_code == large.exit_code == 0
    own_s, peer_s = (median(map(setup.seconds, side)) for side in zip(*runs, strict=True))
    yield (
        "`verify --json` of two real beams with diagnosis, in a new process",
        "Importing pydicom and decoding the files",
        agreed(holds, "both beams are fitted, and pass"),
        duration(own_s),
        duration(peer_s),
        f"{own_s / peer_s:.1f}× as long",
        outcome("12× in 600 MB", own_s <= 12 * peer_s and own.mb <= 600),
        memory(own, peer),
        growth(own_s, setup.seconds(large), large.mb),
        duration(setup.seconds(first)),
    )
