"""Gamma between the images of one arc on two days, beside pymedphys."""

from functools import partial
from pathlib import Path

import numpy as np

from rows.common import faster, memory
from rows.gamma import agreement

DAYS = ("2018-10-05", "2018-10-12")


def prepare(setup):
    """Each image as it was read, on its own grid."""
    from epidverify.formats.discovery import discover

    for day in DAYS:
        (image,) = discover([setup.data / "truebeam" / "6x" / "verify" / f"arc-fence-{day}"]).images
        signal = image.load().signal
        np.savez(setup.folder / f"{day}.npz", x=signal.grid.x_mm, y=signal.grid.y_mm, values=signal.values)


def images(folder):
    files = (np.load(Path(folder, f"{day}.npz")) for day in DAYS)
    return [(file["x"], file["y"], file["values"]) for file in files]


def ours(folder):
    from epidverify.compare.gamma import gamma
    from epidverify.core.criteria import GammaCriteria
    from epidverify.core.grid import Grid
    from epidverify.core.planes import Dose

    doses = [
        Dose(Grid(x[0], y[0], x[1] - x[0], y[1] - y[0], len(x), len(y)), gy) for x, y, gy in images(folder)
    ]
    call = partial(gamma, *doses, GammaCriteria(dose_percent=2, distance_mm=2), cap=2)
    return call, lambda found: np.save(Path(folder, "ours.npy"), found.values)


def of_pymedphys(folder):
    import pymedphys

    both = [part for x, y, gy in images(folder) for part in ((y, x), gy.astype(float))]
    call = partial(pymedphys.gamma, *both, 2, 2, 10, max_gamma=2)
    return call, partial(np.save, Path(folder, "pymedphys.npy"))


def lines(setup):
    own = setup.time(ours, setup.folder, repeats=15)
    peer = setup.time(of_pymedphys, setup.folder, repeats=3, python=setup.peer_python)
    answers = agreement(*(np.load(setup.folder / f"{side}.npy") for side in ("ours", "pymedphys")))
    work = "Gamma of one real arc on two days, 1190², 2 %/2 mm, capped at 2"
    yield (
        work,
        "pymedphys, default step",
        answers,
        *faster(own.seconds, peer.seconds),
        memory(own, peer),
        "",
        "",
    )
