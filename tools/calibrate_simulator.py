"""Fits the virtual TrueBeam to real images and prints the values for simulate/catalogue.py.

    python tools/calibrate_simulator.py DATA

It reads only the fences and the leaf-speed test in truebeam/*/commission. The open squares there and all of
truebeam/*/verify are left for tools/validate_simulator.py.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from real_truebeam import RealBeam, best_scale, best_shift_mm, on_grid, real_beams

from epidverify.core.arrays import Floats
from epidverify.core.planes import Signal
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.linac import VirtualLinac

START = virtual_linac("truebeam")
# Each value's plausible change. It sets the derivative's step, and weakly holds what the images do not fix.
COLLIMATOR = {
    "tip_offset_mm": 0.2,
    "tip_radius_mm": 40.0,
    "leaf_height_mm": 3.0,
    "overlap_fill": 0.1,
    "thin_tip_offset_mm": 0.05,
    "jaw_transmission": 0.0005,
    "frame_mm": 2.0,
}
GLARE, SPOT_MM, PROFILE = 0.04, 0.2, 0.01
VALUES = len(COLLIMATOR) + len(START.panel.glare) + 5
HOLD = 0.15


def varied(steps: Floats) -> VirtualLinac:
    step, head = iter(steps.tolist()), START.head

    def bent(profile: tuple[float, ...]) -> tuple[float, ...]:
        """Two smooth terms, which stop growing at the 125 mm that the fields reach."""
        reach = np.minimum(np.arange(len(profile)) / 4, 1.25)
        bend = next(step) * np.sin(np.pi * reach / 2) ** 2 + next(step) * reach**2
        return tuple((profile * (1 + PROFILE * bend)).round(4).tolist())

    leaves = {name: getattr(START.collimator, name) + size * next(step) for name, size in COLLIMATOR.items()}
    glare = tuple((range_mm, share + GLARE * next(step)) for range_mm, share in START.panel.glare)
    wider_mm = SPOT_MM * next(step)
    spot_mm = (head.spot_sigma_mm[0] + wider_mm, head.spot_sigma_mm[1] + wider_mm)
    return replace(
        START,
        collimator=replace(START.collimator, **leaves),
        head=replace(head, spot_sigma_mm=spot_mm, horns=bent(head.horns), fff_profile=bent(head.fff_profile)),
        panel=replace(
            START.panel, glare=glare, block_offset_sd=0.0, dark_drift_sd=0.0, hot_pixels=0, dead_pixels=0
        ),
    )


def images(steps: Floats, beams: list[RealBeam]) -> list[Signal]:
    linac = varied(steps)
    return [linac.deliver(real.beam).image.signal for real in beams]


def misfit(signals: list[Signal], shifts_mm: list[Floats], beams: list[RealBeam]) -> Floats:
    """As shares of each image's maximum, after one scale factor for each quality."""
    peaks = np.array([real.values.max() for real in beams])[:, None, None]
    real = np.array([real.values for real in beams], dtype=float) / peaks
    simulated = np.array(list(map(on_grid, signals, shifts_mm)), dtype=float) / peaks
    is_fff = np.array([real.beam.quality.fff for real in beams])
    for same in (is_fff, ~is_fff):
        simulated[same] *= best_scale(simulated[same], real[same])
    return simulated - real


def main(data: Path) -> None:
    beams = [real for q in ("6x", "6fff") for real in real_beams(data / "truebeam" / q / "commission", q)]
    beams = [real for real in beams if not real.name.startswith("static-fence") or real.beam.number == 1]
    # A fence holds little dose, so its read-out bands are large against its maximum.
    weights = np.array([0.25 if "fence" in real.name else 1.0 for real in beams])[:, None, None]
    steps = np.zeros(VALUES)
    for iteration in range(3):
        signals = images(steps, beams)
        shifts_mm = [best_shift_mm(signal, real.values) for signal, real in zip(signals, beams, strict=True)]
        base = misfit(signals, shifts_mm, beams)
        print("RMS, % of the maximum:", (100 * np.sqrt((base**2).mean(axis=(1, 2)))).round(2), flush=True)
        if iteration == 2:
            break
        moved = (misfit(images(steps + 0.2 * unit, beams), shifts_mm, beams) for unit in np.eye(VALUES))
        slopes = np.array([(weights * (other - base)).ravel() / 0.2 for other in moved])
        gradient = slopes @ (weights * base).ravel() + HOLD**2 * steps
        steps -= np.linalg.solve(slopes @ slopes.T + HOLD**2 * np.eye(VALUES), gradient)
    fitted = varied(steps)
    print({name: round(getattr(fitted.collimator, name), 4) for name in COLLIMATOR})
    print(fitted.head, f"glare={fitted.panel.glare}", sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
