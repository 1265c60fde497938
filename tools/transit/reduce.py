"""Add up Geant4's tallies to the fields and spectra of the virtual TrueBeam: reduce.py TALLIES OUT.

Only the source is the virtual linac's: its spectrum at each radius, and each field's share of head scatter.
"""

import sys
from pathlib import Path

import numpy as np

from epidverify.core.quality import BeamQuality
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.detector import on_axis
from epidverify.simulate.parts import COARSE
from epidverify.simulate.spectrum import RADII_MM, attenuation

# As in transit.cc.
LINES, RINGS, BINS, BIN_MM, HALF_FIELD_MM = 10, 8, 48, 5.0, 100.0
PANELS_MM = (1400, 1500, 1600)
FIELDS_MM = (50, 75, 100, 150, 200)
CELL_MM = 40
PLACES_MM = BIN_MM * (np.arange(BINS) + 0.5 - BINS / 2)
LINAC = virtual_linac("truebeam")


def source(quality: str, field_mm: int) -> np.ndarray:
    """Energy fluence for each MU, by radius and line."""
    beam = LINAC.open_field(field_mm, mu=1, quality=BeamQuality.parse(quality))
    head = LINAC.treatment_head(beam.quality)
    emitted, middle = head.emit(beam), np.abs(COARSE.x_mm) < CELL_MM / 2
    stray = emitted.scatter[middle][:, middle].mean() / on_axis(emitted.primary[-1])
    return (head.spectrum.primary + stray * head.spectrum.scatter)[:, :LINES]


def over_square(by_radius: np.ndarray, places_mm: np.ndarray) -> np.ndarray:
    radius_mm = np.hypot(places_mm, places_mm[:, None])
    return np.array([np.interp(radius_mm, RADII_MM, line) for line in by_radius.T])


def photons_by_ring(by_radius: np.ndarray, field_mm: int) -> np.ndarray:
    """For each mm², at [ring, line]."""
    places_mm = np.arange(0.25, HALF_FIELD_MM, 0.5)
    half_mm = np.maximum(places_mm, places_mm[:, None])
    ring, fluence = (
        half_mm // (HALF_FIELD_MM / RINGS),
        over_square(by_radius, places_mm) * (half_mm < field_mm / 2),
    )
    return (
        np.array([fluence[:, ring == each].mean(axis=1) for each in range(RINGS)]) / attenuation()[0][:LINES]
    )


def cell(x_mm: float, is_slab: bool) -> np.ndarray:
    """Weights that average the bins of a cell on the x axis. Slabs look the same on all four half-axes."""
    weights = np.outer(np.abs(PLACES_MM) < CELL_MM / 2, np.abs(PLACES_MM - x_mm) < CELL_MM / 2).astype(float)
    if is_slab:
        weights = sum(np.rot90(weights, turns) for turns in range(4))
    return weights / weights.sum()


def rows_of(path: Path, sources: dict) -> list[str]:
    body, gantry_deg = path.stem.split("_")
    values, is_slab = np.fromfile(path), body.startswith("water")
    started, unscattered = values[: 2 * LINES].reshape(2, LINES)
    bare, passed = values[2 * LINES :][: 2 * LINES * BINS**2].reshape(2, LINES, BINS, BINS)
    tallies = values[2 * LINES * (1 + BINS**2) :].reshape(3, len(PANELS_MM), RINGS, LINES, BINS, BINS)

    inside = np.abs(PLACES_MM) < HALF_FIELD_MM
    expected = started @ (passed / bare)[:, inside][:, :, inside].mean(axis=(1, 2))
    print(f"{path.stem}: unscattered photons over the rays' forecast: {unscattered.sum() / expected:.4f}")

    rows = []
    for (quality, field_mm), by_radius in sources.items():
        # What one simulated photon adds to a bin, for each mm² of that bin.
        weights = photons_by_ring(by_radius, field_mm) * (2 * HALF_FIELD_MM / BIN_MM) ** 2 / started
        photons = over_square(by_radius, PLACES_MM) / attenuation()[0][:LINES, None, None]
        places_mm = [x for x in range(0 if is_slab else -75, 76, 25) if abs(x) + CELL_MM / 2 < field_mm / 2]
        for panel, sid_mm in enumerate(PANELS_MM):
            if sid_mm != 1500 and quality != "6x":
                continue
            scatter, squares, secondary = (
                np.tensordot(weights**power, tally[panel], 2)
                for tally, power in zip(tallies, (1, 2, 1), strict=True)
            )
            for x_mm in places_mm if (quality, sid_mm) == ("6x", 1500) or not is_slab else [0]:
                if sid_mm != 1500 and x_mm:
                    continue
                mean = cell(x_mm, is_slab)
                parts = [(photons * passed).sum(axis=0), scatter, secondary]
                parts = [*((mean * part).sum() for part in parts), np.sqrt((mean**2 * squares).sum())]
                ratios = np.array(parts) / (mean * photons * bare).sum()
                case = body, gantry_deg, quality, sid_mm, field_mm, x_mm
                rows.append(",".join([*map(str, case), *(f"{ratio:.5f}" for ratio in ratios)]))
    return rows


if __name__ == "__main__":
    tallies, out = map(Path, sys.argv[1:])
    sources = {(quality, mm): source(quality, mm) for quality in ("6x", "6fff", "10x") for mm in FIELDS_MM}
    rows = ["body,gantry_deg,quality,sid_mm,field_mm,x_mm,primary,scatter,secondary,scatter_sd"]
    rows += [row for path in sorted(tallies.glob("*.bin")) for row in rows_of(path, sources)]
    out.mkdir(exist_ok=True)
    (out / "transit.csv").write_text("\n".join(rows) + "\n")
    rows = ["quality,field_mm,radius_mm," + ",".join(f"{mev:g}" for mev in attenuation()[0][:LINES])]
    for (quality, field_mm), by_radius in sources.items():
        for radius_mm in range(0, int(field_mm / np.sqrt(2)) + 1, 35):
            shares = by_radius[radius_mm] / by_radius[0].sum()
            rows.append(f"{quality},{field_mm},{radius_mm}," + ",".join(f"{share:.5f}" for share in shares))
    (out / "spectra.csv").write_text("\n".join(rows) + "\n")
