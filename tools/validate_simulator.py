"""Scores the virtual linacs against real data, and prints the tables of docs/simulator.md.

python tools/validate_simulator.py DATA
"""

import sys
from pathlib import Path

import numpy as np
from real_truebeam import GRID, best_scale, best_shift_mm, on_grid, real_beams

from epidverify.compare.gamma import gamma
from epidverify.core.arrays import Floats
from epidverify.core.criteria import GammaCriteria
from epidverify.core.planes import Dose, Signal
from epidverify.core.quality import BeamQuality
from epidverify.formats.images.read import read_image
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.detector import on_axis

QUALITIES = ("6x", "6fff")


def agility_output(data: Path) -> dict[float, tuple[float, float]]:
    """Real and simulated output 50 mm deep, over that of the 100 mm field, by field size."""
    factors, ratios = (np.loadtxt(data / "beam-data" / "agility-6x" / name) for name in ("of.dat", "tpr.dat"))
    fields_mm, linac = factors[(factors[:, 0] >= 30) & (factors[:, 0] <= 300), 0], virtual_linac("agility")
    at_50_mm = ratios[ratios[:, 0] == 50][0, 1:]
    real = np.interp(fields_mm, *factors.T) * np.interp(fields_mm, ratios[0, 1:], at_50_mm)
    simulated = np.array([on_axis(linac.dose(linac.open_field(mm)).gy) for mm in fields_mm])
    both = np.column_stack([real, simulated])
    return dict(zip(fields_mm.tolist(), map(tuple, both / both[fields_mm == 100]), strict=True))


def truebeam_ratio(data: Path, quality: str) -> tuple[float, float]:
    """Real and simulated signal for each MU in the central 10 mm, the 150 mm field over the 100 mm one."""

    def central(signal: Signal) -> float:
        return float(np.median(signal.values[np.ix_(abs(signal.grid.y_mm) < 5, abs(signal.grid.x_mm) < 5)]))

    linac, per_mu = virtual_linac("truebeam"), []
    for field_mm in (100, 150):
        image = read_image(data / "truebeam" / quality / "commission" / f"RI.open-{field_mm}.dcm")
        mu = image.acquisition.meterset_mu
        simulated = linac.deliver(linac.open_field(field_mm, mu=mu, quality=BeamQuality.parse(quality)))
        per_mu.append(np.array([central(image.signal), central(simulated.image.signal)]) / mu)
    return tuple(per_mu[1] / per_mu[0])


def pass_rate_percent(real: Floats, simulated: Floats, dose_percent: float) -> float:
    criteria = GammaCriteria(dose_percent=dose_percent, distance_mm=2)
    result = gamma(Dose(GRID, real), Dose(GRID, simulated), criteria, cap=1.1)
    return 100 * float((result.values[result.scored] <= 1).mean())


def image_scores(folder: Path, quality: str) -> dict[str, tuple[float, float, float]]:
    """For each image: the scale factor, and the pass rates at 3 %/2 mm and 2 %/2 mm."""
    linac, scores = virtual_linac("truebeam"), {}
    for real in real_beams(folder, quality):
        signal = linac.deliver(real.beam).image.signal
        simulated = on_grid(signal, best_shift_mm(signal, real.values))
        scale = best_scale(simulated, real.values)
        scores[real.name] = (scale, *(pass_rate_percent(real.values, scale * simulated, p) for p in (3, 2)))
    return scores


def main(data: Path) -> None:
    def row(name: str, real: float, simulated: float) -> None:
        print(f"| {name} | {real:.3f} | {simulated:.3f} | {100 * (simulated / real - 1):+.1f} % |")

    print("| Ratio to the 100 mm field | Real | Simulated | Difference |\n|---|---|---|---|")
    for field_mm, pair in agility_output(data).items():
        if field_mm != 100:
            row(f"Agility, dose in water, {field_mm:g} mm", *pair)
    for quality in QUALITIES:
        row(f"TrueBeam {quality}, signal for each MU, 150 mm", *truebeam_ratio(data, quality))

    print("\n| TrueBeam delivery | Beam | Plan | Scale | 3 %/2 mm | 2 %/2 mm |\n|---|---|---|---|---|---|")
    for quality in QUALITIES:
        for folder in sorted((data / "truebeam" / quality / "verify").iterdir()):
            use = "held out" if folder.name.startswith(("dose-rate", "fence-with")) else "fitted"
            for name, (scale, loose, tight) in image_scores(folder, quality).items():
                beam = "open" if name.endswith(".1") else "arc"
                print(
                    f"| {quality} {folder.name} | {beam} | {use} | {scale:.3f} | {loose:.1f} | {tight:.1f} |"
                )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
