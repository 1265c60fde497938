"""Geant4's signal behind a body, from tools/transit, and the virtual linac's in the same cases.

Each value is a mean over a square of CELL_MM at the isocentre's scale, centred at (x_mm, 0), over the mean of
the same field there with no body. `secondary` is the part of `scatter` from bremsstrahlung and annihilation.
The panel lies square to the beam, and there is no air. docs/simulator-transit.md describes bodies and source.
"""

import csv
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from epidverify.core.grid import Grid
from epidverify.core.quality import BeamQuality
from epidverify.core.resample import area_average
from epidverify.simulate import transit
from epidverify.simulate.bodies import water_slabs
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.detector import binned, radial_map
from epidverify.simulate.parts import COARSE
from epidverify.simulate.spectrum import by_group, response
from epidverify.simulate.thorax import thorax_body

CELL_MM = 40.0


@dataclass(frozen=True)
class SquareThroughBody:
    """A square field of the nominal virtual TrueBeam, with the middle of the body at the isocentre."""

    body: str
    gantry_deg: int
    quality: str
    sid_mm: int
    field_mm: int

    def linac(self):
        return virtual_linac("truebeam", sid_mm=self.sid_mm)

    def beam(self):
        return _beam(self.field_mm, self.quality, self.gantry_deg)

    def voxel_body(self):
        name, _, couch = self.body.partition("+")
        body = thorax_body() if name == "thorax" else water_slabs(float(name.removeprefix("water-")))
        return body.on_couch() if couch else body


@dataclass(frozen=True)
class Cell:
    x_mm: float
    primary: float
    scatter: float
    secondary: float
    scatter_sd: float

    def mean_of(self, values, grid):
        return float(area_average(values, grid, Grid(self.x_mm, 0, CELL_MM, CELL_MM, 1, 1))[0, 0])


@cache
def _beam(field_mm, quality, gantry_deg):
    beam = virtual_linac("truebeam").open_field(field_mm, quality=BeamQuality.parse(quality))
    return replace(beam, gantry_deg=np.full(2, float(gantry_deg)))


@cache
def reference():
    """The cells of each SquareThroughBody."""
    cells = {}
    with (Path(__file__).parent / "simulate" / "geant4" / "transit.csv").open() as table:
        for body, gantry_deg, quality, sid_mm, field_mm, *values in list(csv.reader(table))[1:]:
            exposure = SquareThroughBody(body, int(gantry_deg), quality, int(sid_mm), int(field_mm))
            cells.setdefault(exposure, []).append(Cell(*map(float, values)))
    return cells


def in_image(exposure):
    """For each cell: the cell, and the primary beam and the scatter in the virtual linac's image."""
    truth = transit.transit_truth(exposure.linac(), exposure.beam(), exposure.voxel_body())
    return _by_cell(
        exposure, [part.values for part in (truth.open, truth.primary, truth.scatter)], truth.open.grid
    )


def at_phosphor(exposure):
    """The same where the photons arrive, as Geant4 scores them: before the panel spreads their signal."""
    linac, beam = exposure.linac(), exposure.beam()
    emission, sectors = transit._prepared(linac, beam, ())
    passed, scattered, _ = transit._through(linac, emission, sectors, exposure.voxel_body())
    spectrum = linac.treatment_head(beam.quality).spectrum
    by_radius, stray = by_group(spectrum.primary * response("panel")), spectrum.scatter @ response("panel")
    bare, primary = (
        binned(sum(mu * radial_map(light) for mu, light in zip(each.primary, by_radius, strict=True)))
        + each.scatter * stray
        for each in (emission.incident, passed)
    )
    return _by_cell(exposure, [bare, primary, scattered * stray], COARSE)


def _by_cell(exposure, planes, grid):
    for cell in reference()[exposure]:
        bare, primary, scatter = (cell.mean_of(plane, grid) for plane in planes)
        yield cell, primary / bare, scatter / bare
