"""Time gamma on simulated doses, beside pymedphys if that is installed: python benchmarks/gamma.py"""

import importlib.util
import time
from functools import partial

import numpy as np
from scipy import ndimage

from epidverify.compare.gamma import gamma
from epidverify.core.criteria import GammaCriteria
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose


def modulated_pair(pixels, spacing_mm):
    """A modulated field over 60 % of the width, and the same 1.5 % higher, 0.9 mm aside, with 0.3 % noise."""
    random = np.random.default_rng(0)
    grid = Grid(0, 0, spacing_mm, spacing_mm, pixels, pixels)
    segments = np.pad(random.uniform(0.3, 1, (12, 12)), 4)
    index = np.arange(pixels) * len(segments) // pixels
    gy = ndimage.gaussian_filter(segments[np.ix_(index, index)], 3 / spacing_mm)
    moved = ndimage.shift(gy, (0.5 / spacing_mm, 0.75 / spacing_mm), order=1)
    return Dose(grid, gy), Dose(grid, 1.015 * moved + random.normal(0, 0.003, gy.shape))


def best_of(repeats, work):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def beside_pymedphys(reference, evaluated, values, seconds):
    import pymedphys

    axes = reference.grid.y_mm, reference.grid.x_mm
    doses = axes, reference.gy.astype(float), axes, evaluated.gy.astype(float)
    peer_seconds, peer = best_of(2, partial(pymedphys.gamma, *doses, 2, 2, 10, max_gamma=2))
    # It samples the surface, so it reads a little high.
    excess = np.nanmean(peer - values)
    if not 0 <= excess < 0.1:
        raise SystemExit(f"the answers disagree: pymedphys is {excess:+.3f} from ours on average")
    print(
        f"  pymedphys: {peer_seconds:.2f} s ({peer_seconds / seconds:.0f} times), mean {np.nanmean(peer):.3f}"
    )


def main():
    criteria = GammaCriteria(dose_percent=2, distance_mm=2)
    seconds, _ = best_of(1, partial(gamma, *modulated_pair(40, 2.0), criteria))
    print(f"First call (compiles, or loads the cache): {seconds:.1f} s")
    for pixels, spacing_mm in (256, 1.0), (1024, 0.4), (1024, 0.25):
        pair = modulated_pair(pixels, spacing_mm)
        seconds, result = best_of(7, partial(gamma, *pair, criteria, cap=2))
        print(
            f"{pixels}² at {spacing_mm} mm, 2 %/2 mm, capped at 2: {1000 * seconds:.0f} ms, "
            f"{result.scored.sum()} points, mean {np.nanmean(result.values):.3f}"
        )
        if importlib.util.find_spec("pymedphys"):
            beside_pymedphys(*pair, result.values, seconds)

    field, measured = modulated_pair(668, 0.5)
    wrong = {"half": measured.gy / 2, "100 times": measured.gy * 100, "mirrored": measured.gy[::-1]}
    for name, gy in wrong.items():
        seconds, result = best_of(3, partial(gamma, field, Dose(field.grid, gy), GammaCriteria()))
        print(
            f"Wrong dose ({name}) at 0.5 mm, uncapped: {1000 * seconds:.0f} ms, "
            f"{result.scored.sum()} points, maximum {np.nanmax(result.values):.1f}"
        )


if __name__ == "__main__":
    main()
