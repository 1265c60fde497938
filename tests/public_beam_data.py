"""The public beam data, split once into what the generic models are fitted to and what is held out.

The tests, tools/fit_generic_models.py and benchmarks/beam_data.py all take the split from here.
"""

from dataclasses import replace

import numpy as np
import pydicom

from epidverify.commission.beam_data import compare
from epidverify.commission.beam_data.comparison import USUAL_RADIUS_MM
from epidverify.compare.gamma import gamma
from epidverify.core.criteria import GammaCriteria
from epidverify.core.grid import Grid
from epidverify.core.plan import LeafLayer
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.core.resample import interpolate
from epidverify.core.source import SourceFile
from epidverify.formats.beam_data import BeamData, OpenField, Outputs, find_beam_data
from epidverify.formats.beam_data.open_doses import open_field_of
from epidverify.formats.discovery import discover
from epidverify.formats.doses.read import Cut, read_dose
from epidverify.formats.plans.read import read_plan
from epidverify.predict.dose import Phantom, predict_dose, with_reference_dose
from epidverify.predict.generic import generic_model

AGILITY_OUTPUTS_FITTED_MM = (10, 30, 50, 100, 200, 400)
MONACO_FITTED_MM = (30, 100, 300)
VARIAN_HELD_OUT_MM = (20, 150, 250)
HALCYON_HELD_OUT_MM = (40, 80, 200)
# The file names no detector. This is what tools/fit_generic_models.py finds from the fitted scans.
HALCYON_DETECTOR_RADIUS_MM = 3.3


def layers(*boundaries):
    return tuple(LeafLayer("x", mm, *np.zeros((2, 2, len(mm) - 1))) for mm in boundaries)


AGILITY = layers(np.arange(-200, 201, 5))
MILLENNIUM = layers(np.r_[-200:-100:10, -100:100:5, 100:201:10])
HD120 = layers(np.r_[-110:-40:5, -40:40:2.5, 40:111:5])
HALCYON = layers(np.arange(-140, 141, 10), np.arange(-145, 146, 10))


def scans(data, quality, *names):
    paths = [data / "beam-data" / name for name in names]
    return find_beam_data(paths, discover(paths), BeamQuality.parse(quality))


def joined(*parts):
    return BeamData(tuple(item for part in parts for item in getattr(part, "measurements", [part])))


def split(data, held_out_mm):
    """The scans that are fitted, and those that are held out."""
    return [
        BeamData(tuple(scan for scan in data.measurements if (scan.field.x_mm in held_out_mm) == held_out))
        for held_out in (False, True)
    ]


def only(series, sizes_mm):
    kept = [index for index, field in enumerate(series.fields) if field.y_mm in sizes_mm]
    return replace(series, fields=tuple(series.fields[index] for index in kept), factors=series.factors[kept])


def _series(name, quality, depth_mm, by_field, absolute=False):
    fields = sorted(by_field, key=lambda field: (field.y_mm != 100, field.y_mm))
    values = np.array([by_field[field] for field in fields])
    setup = (SourceFile(name), BeamQuality.parse(quality), 1000 - depth_mm, depth_mm)
    return Outputs(*setup, tuple(fields), values / values[0], values[0] if absolute else None, absolute)


def agility_outputs(data):
    table = np.loadtxt(data / "beam-data/agility-6x/of.dat")
    return _series("of.dat", "6x", 100, {OpenField(mm, mm): factor for mm, factor in table})


def agility_outputs_at_50_mm(data):
    """Output factors times tissue-phantom ratios, which are smooth only to 1 %."""
    table, series = np.loadtxt(data / "beam-data/agility-6x/tpr.dat"), agility_outputs(data)
    ratios = np.interp([field.x_mm for field in series.fields], table[0, 1:], table[table[:, 0] == 50][0, 1:])
    by_field = dict(zip(series.fields, series.factors * ratios, strict=True))
    return replace(_series("of.dat × tpr.dat", "6x", 50, by_field), calculated=True)


def agility_radial_fluence(data):
    return np.loadtxt(data / "beam-data/agility-6x/primflu.dat").T


def monaco_outputs(data, quality):
    """The plan's own ten beams of one quality, with Monaco's dose 100 mm deep."""
    path = data / "beam-data/agility-monaco-open-fields.dcm"
    groups = pydicom.dcmread(path, force=True).FractionGroupSequence
    gy = {b.ReferencedBeamNumber: float(b.BeamDose) for group in groups for b in group.ReferencedBeamSequence}
    wanted = BeamQuality.parse(quality)
    by_field = {
        open_field_of(beam): gy[beam.number] / beam.meterset_mu
        for beam in read_plan(path).beams
        if beam.quality.energy_mv == wanted.energy_mv and ("FFF" in beam.name) == wanted.fff
    }
    return _series(path.name, quality, 100, by_field, absolute=True)


def agility_scans(data):
    return scans(data, "6x", "agility-6x")


def varian_scans(data):
    return split(scans(data, "6x", "varian-6x/profiles.asc", "varian-6x/depth-doses.asc"), VARIAN_HELD_OUT_MM)


def halcyon_scans(data):
    return split(scans(data, "6fff", "halcyon-6fff"), HALCYON_HELD_OUT_MM)


def generic_against(measured, quality, mlc, radius_mm=USUAL_RADIUS_MM):
    quality = BeamQuality.parse(quality)
    return compare(joined(measured), generic_model(quality, mlc), quality, mlc, radius_mm)


def monaco_percent(data, quality):
    """The generic model's dose against Monaco's, by field size, given only that of the 100 mm field."""
    outputs = generic_against(monaco_outputs(data, quality), quality, AGILITY).outputs
    scale = outputs[0].measured / outputs[0].modelled
    return {o.series.fields[o.index].y_mm: 100 * (scale * o.modelled / o.measured - 1) for o in outputs}


def eclipse_pass_percent(data, quality, depth_mm=50.0):
    """2 %/2 mm in Eclipse's phantom, whose surface is at the isocentre, given only the central dose."""
    folder, phantom = data / "doses/eclipse-phantom", Phantom(depth_mm, 1000)
    beam = next(b for b in read_plan(folder / "RP.dcm").beams if b.quality == BeamQuality.parse(quality))
    first = pydicom.dcmread(folder / "RP.dcm", force=True).BeamSequence[0].ControlPointSequence[0]
    eclipse = read_dose(folder / f"RD.{quality}.dcm", Cut("y", first.IsocenterPosition[1] + depth_mm))
    central_gy = float(interpolate(eclipse.gy, eclipse.grid, Grid(0, 0, 1, 1, 1, 1))[0, 0])
    model = with_reference_dose(
        generic_model(beam.quality, beam.layers), central_gy / beam.meterset_mu, phantom
    )
    predicted = predict_dose(beam, model, Grid.centred(110, 1.0), phantom)
    in_phantom = Dose(
        Grid.centred(110 * phantom.magnification(1000) - 1e-6, phantom.magnification(1000)), predicted.gy
    )
    found = gamma(eclipse, in_phantom, GammaCriteria(dose_percent=2, distance_mm=2))
    return 100 * float((found.values[found.over_threshold] <= 1).mean())
