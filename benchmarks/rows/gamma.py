"""Gamma on simulated doses, beside pymedphys, and beside plastimatch where it is installed."""

import shutil
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from measuring import cost_of

from rows.common import agreed, faster, growth, memory

PIXELS, TENFOLD, TINY, SPACING_MM = 1024, 3238, 20, 0.4
WORK = "Gamma of unlike doses, 1024², 2 %/2 mm, capped at 2"


def prepare(setup):
    """A modulated field over 60 % of the width, and the same 1.5 % higher, 0.9 mm aside, with 0.3 % noise."""
    from scipy import ndimage

    for pixels in (PIXELS, TENFOLD, TINY):
        random = np.random.default_rng(0)
        lit = max(12, 12 * pixels // PIXELS)
        segments = np.pad(random.uniform(0.3, 1, (lit, lit)), lit // 3)
        index = np.arange(pixels) * len(segments) // pixels
        gy = ndimage.gaussian_filter(segments[np.ix_(index, index)], 3 / SPACING_MM)
        moved = ndimage.shift(gy, (0.5 / SPACING_MM, 0.75 / SPACING_MM), order=1)
        doses = np.array([gy, 1.015 * moved + random.normal(0, 0.003, gy.shape)], "<f4")
        np.save(setup.folder / f"{pixels}.npy", doses)
        header = (
            f"ObjectType = Image\nNDims = 3\nDimSize = {pixels} {pixels} 1\nElementType = MET_FLOAT\n"
            f"ElementSpacing = {SPACING_MM} {SPACING_MM} {SPACING_MM}\nElementDataFile = LOCAL\n"
        )
        for index, dose in enumerate(doses):
            (setup.folder / f"{pixels}-{index}.mha").write_bytes(header.encode() + dose.tobytes())


def ours(folder, pixels):
    from epidverify.compare.gamma import gamma
    from epidverify.core.criteria import GammaCriteria
    from epidverify.core.grid import Grid
    from epidverify.core.planes import Dose

    grid = Grid(0, 0, SPACING_MM, SPACING_MM, int(pixels), int(pixels))
    doses = [Dose(grid, gy) for gy in np.load(Path(folder, f"{pixels}.npy"))]
    call = partial(gamma, *doses, GammaCriteria(dose_percent=2, distance_mm=2), cap=2)
    return call, lambda found: np.save(Path(folder, f"ours-{pixels}.npy"), found.values)


def of_pymedphys(folder):
    import pymedphys

    axes = (SPACING_MM * np.arange(PIXELS),) * 2
    reference, evaluated = np.load(Path(folder, f"{PIXELS}.npy")).astype(float)
    call = partial(pymedphys.gamma, axes, reference, axes, evaluated, 2, 2, 10, max_gamma=2)
    return call, partial(np.save, Path(folder, "pymedphys.npy"))


def of_plastimatch(setup):
    """It is a command, so its time on a tiny dose is taken off, and it writes its map only in a last run."""

    def run(pixels, *more):
        criteria = "--dose-tolerance", 0.02, "--dta-tolerance", 2, "--gamma-max", 2, "--ref-only-threshold"
        files = (setup.folder / f"{pixels}-{index}.mha" for index in range(2))
        return cost_of("plastimatch", "gamma", *criteria, *more, *files)

    whole_s, start_s = (median(setup.seconds(run(pixels)) for _ in range(3)) for pixels in (PIXELS, TINY))
    cost = run(PIXELS, "--output", setup.folder / "plastimatch.mha")
    values = np.frombuffer((setup.folder / "plastimatch.mha").read_bytes()[-4 * PIXELS**2 :], "<f4")
    return whole_s - start_s, cost, values.reshape(PIXELS, PIXELS)


def agreement(exact, sampled):
    """The peers sample the surface, so they read high. A bilinear one may pass a little nearer than ours."""
    scored = np.isfinite(exact)
    excess, passing = (
        (sampled - exact)[scored],
        [100 * np.mean(each[scored] <= 1) for each in (exact, sampled)],
    )
    holds = excess.min() > -0.05 and 0 <= excess.mean() < 0.1 and abs(passing[0] - passing[1]) < 1
    return agreed(holds, f"its mean γ is {excess.mean():.3f} higher")


def lines(setup):
    first = setup.first_run(ours, setup.folder, PIXELS)
    own, large = (
        setup.time(ours, setup.folder, PIXELS, repeats=15),
        setup.time(ours, setup.folder, TENFOLD, repeats=3),
    )
    exact = np.load(setup.folder / f"ours-{PIXELS}.npy")
    peer = setup.time(of_pymedphys, setup.folder, repeats=2, python=setup.peer_python)
    answers = agreement(exact, np.load(setup.folder / "pymedphys.npy"))
    figures = *faster(own.seconds, peer.seconds), memory(own, peer)
    yield (
        WORK,
        "pymedphys, default step",
        answers,
        *figures,
        growth(own.seconds, large.seconds, large.mb),
        first,
    )
    if not shutil.which("plastimatch"):
        return
    seconds, cost, values = of_plastimatch(setup)
    figures = *faster(own.seconds, seconds), memory(own, cost)
    yield "The same", "plastimatch, not interpolating", agreement(exact, values), *figures, "", ""
