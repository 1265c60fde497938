"""`verify` and `commission` of real images in a new process, beside a script that only decodes them."""

import json
import shutil
import sys
from statistics import median

import pydicom
from measuring import EPIDVERIFY, cost_of

from rows.common import agreed, duration, growth, memory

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


def beside_decoding(setup, run, folder, repeats):
    """The last costs of `run` and of decoding the folder, the median time of `run`, and four cells."""
    runs = [(run(), cost_of(sys.executable, "-c", BARE, folder)) for _ in range(repeats)]
    own_s, peer_s = (median(map(setup.seconds, side)) for side in zip(*runs, strict=True))
    cells = duration(own_s), duration(peer_s), f"{own_s / peer_s:.1f}× as long", memory(*runs[-1])
    return *runs[-1], own_s, cells


def lines(setup):
    beams, nine, out = two_beams(setup), setup.data / "truebeam" / "6x" / "commission", setup.folder / "out"

    def verify(folder, *words, cold=False):
        shutil.rmtree(out, ignore_errors=True)
        words = "verify", folder, "--machine", setup.folder / "linac", "--workers", 1, *words
        return cost_of(*EPIDVERIFY, *words, **setup.cache(cold))

    def commission():
        shutil.rmtree(out, ignore_errors=True)
        return cost_of(*EPIDVERIFY, "commission", nine, "--out", out, **setup.cache())

    first = verify(beams, "--json", cold=True)
    own, peer, own_s, cells = beside_decoding(setup, lambda: verify(beams, "--json"), beams, 5)
    large = verify(setup.folder / "tenfold", "--json")
    fitted = [beam for beam in json.loads(own.output)["beams"] if beam["fit"]]
    holds = len(fitted) == len(peer.output.splitlines()) == 2 and own.exit_code == large.exit_code == 0
    yield (
        "`verify --json` of two real beams with diagnosis, in a new process",
        "Importing pydicom and decoding the files",
        agreed(holds, "both beams are fitted, and pass"),
        *cells,
        growth(own_s, setup.seconds(large), large.mb),
        duration(setup.seconds(first)),
    )
    own, _, _, cells = beside_decoding(setup, lambda: verify(beams, "--out", out), beams, 5)
    holds = own.exit_code == 0 and all(any(out.glob(f"*.{kind}")) for kind in ("html", "pdf"))
    yield "The same, with HTML and PDF reports", "The same", agreed(holds, "both are written"), *cells, "", ""
    own, peer, _, cells = beside_decoding(setup, commission, nine, 3)
    holds = own.exit_code == 0 and len(peer.output.splitlines()) == 9
    yield (
        "`commission` from nine real images",
        "The same",
        agreed(holds, "a machine is written"),
        *cells,
        "",
        "",
    )
