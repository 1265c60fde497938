"""The accuracy and the speed of the transit prediction, for docs/transit-prediction.md.

python benchmarks/transit_prediction.py geant4 [--work DIR]          against Geant4's slabs and thorax
python benchmarks/transit_prediction.py patients DATA [--work DIR]   real plans and contours, simulated images
python benchmarks/transit_prediction.py speed DATA                   two arcs
python benchmarks/transit_prediction.py mistakes [--work DIR]        which wrong stacks of slabs are refused

DIR keeps the commissioned machines and the images of slabs, which take most of the time.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import cycle
from pathlib import Path

import numpy as np

from epidverify.api.commission import commission
from epidverify.commission.delivery_limits import recognise_mlc
from epidverify.commission.slabs.fit import SlabImage, WrongSlabs, fit_transit_model
from epidverify.commission.slabs.plan import FIELDS, slabs_mm
from epidverify.compare.statistics import compare
from epidverify.core.criteria import GammaCriteria
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.quality import BeamQuality
from epidverify.core.structures import BodyOptions
from epidverify.formats.discovery import discover
from epidverify.machine.folder import MACHINE_FILE, load_machine
from epidverify.patient.portal_dose import portal_dose
from epidverify.patient.prediction import Origin, TransitPrediction
from epidverify.patient.rays import PlacedBody
from epidverify.patient.transit import TransitSetup, predict_behind, predict_transit
from epidverify.simulate import transit
from epidverify.simulate.bodies import VoxelBody
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.transit import deliver_transit, transit_truth
from epidverify.studies.real_plans import Installation, beams_in
from epidverify.studies.scatter_examples import body_for_prediction
from epidverify.studies.slabs import write_slab_images
from epidverify.verify.patient.case import read_case
from epidverify.verify.patient.files import PatientSearch

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))
import geant4_transit  # noqa: E402

SEED, SID_MM = 71, 1500
PATIENTS = {
    "neck": {},
    "brain-three-isocentres": {},
    "breast": {"Lt Lung": 0.25},
    "phantom-arcs": {},
    "head-bolus": {},
}
GAMMA = GammaCriteria(dose_percent=3, distance_mm=3)
_FIELD_SHARE = 0.2


def slab_images(installation, quality, sid_mm, work):
    """The linac with its panel at that distance, its bare machine's folder, and the folder of its slabs."""
    own = installation.commissioned(work / "machines").linac
    linac = replace(own, panel=virtual_linac(own.model, own.seed, sid_mm).panel)
    name = "-".join(map(str, (own.model, own.seed, installation.mlc.split()[0], *installation.qualities)))
    images = work / "slabs" / f"{name}-{quality}-{linac.panel.sid_mm:g}"
    if not images.exists():
        write_slab_images(linac, quality, images, installation.template)
    return linac, work / "machines" / name, images


@cache
def with_slabs(installation, quality, sid_mm, work):
    linac, bare, images = slab_images(installation, quality, sid_mm, work)
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(bare / MACHINE_FILE, scratch)
        return linac, commission([images], Path(scratch)).machine


def by_physical_model(beam, machine, sid_mm, body, bolus=frozenset()):
    setup = replace(TransitSetup.of(beam, machine, beam.quality, sid_mm), network=None)
    placed = PlacedBody(beam, body, body.with_bolus(bolus), 0 if body.couch else setup.model.couch_mm)
    return predict_behind(beam, setup, placed, Origin.of(beam, machine, beam.quality, sid_mm, {}))


def nominal_truebeam():
    qualities = tuple(map(BeamQuality.parse, ("6x", "6fff", "10x")))
    template = virtual_linac("truebeam").open_field(100)
    return Installation("truebeam", 0, recognise_mlc(template).name, qualities, template)


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def geant4(work):
    """The machine is commissioned on the virtual linac's slabs, so no figure of Geant4's is fitted."""
    installation, grid = nominal_truebeam(), Grid.centred(130, 2)
    fitted_sides = {side for sides in FIELDS.values() for side in sides}
    rows, bodies = defaultdict(list), {}
    for exposure, cells in geant4_transit.reference().items():
        if exposure.field_mm in fitted_sides or exposure.body.partition("+")[0] in {
            f"water-{mm}" for mm in FIELDS
        }:
            continue
        beam = replace(exposure.beam(), isocentre_mm=(0, 0, 0), couch_deg=0, patient_position="HFS")
        _, machine = with_slabs(installation, beam.quality, exposure.sid_mm, work)
        if exposure.body not in bodies:
            bodies[exposure.body] = body_for_prediction(exposure.voxel_body())
        body = bodies[exposure.body]
        learned = predict_transit(beam, machine, beam.quality, exposure.sid_mm, body)
        physical = by_physical_model(beam, machine, exposure.sid_mm, body)
        planes = learned.without_patient(grid), learned.expected(grid), physical.expected(grid)
        planes += learned.scatter(grid), physical.scatter(grid)
        for cell in cells:
            if abs(cell.x_mm) + geant4_transit.CELL_MM / 2 < exposure.field_mm / 2:
                bare, *found = (cell.mean_of(plane.gy, grid) for plane in planes)
                true = [cell.primary + cell.scatter] * 2 + [cell.scatter] * 2
                errors = [*(100 * (np.array(found) / bare / true - 1)), 100 * cell.scatter_sd / cell.scatter]
                rows["thorax" if "thorax" in exposure.body else "water", exposure.quality].append(errors)
    print(
        "| Body | Beam | Squares | Signal, RMS | Largest | Largest, physical |",
        "Scatter, RMS | Physical | Geant4's noise |",
    )
    print("|---" * 9 + "|")
    for (body, quality), errors in [
        *rows.items(),
        (("all", ""), [e for each in rows.values() for e in each]),
    ]:
        signal, physical, *scatters = np.array(errors).T
        largest = (f"{each[np.abs(each).argmax()]:+.1f} %" for each in (signal, physical))
        cells = (
            body,
            quality,
            len(errors),
            f"{rms(signal):.1f} %",
            *largest,
            *(f"{rms(each):.1f} %" for each in scatters),
        )
        print("|", " | ".join(map(str, cells)), "|")


def read_patient(data, name):
    inventory = discover([data / "patients" / name])
    plan = inventory.plans[0]
    return plan, read_case(
        plan, PatientSearch(inventory).files_of(plan), BodyOptions(densities=PATIENTS[name])
    ).body


def real_cases(data):
    """Up to three beams of each patient's own plan, and one of every second other plan in each by turns."""
    others = beams_in(data / "plans", SEED, most_of_a_plan=1).beams
    patients = {name: read_patient(data, name) for name in PATIENTS}
    for name, (plan, body) in patients.items():
        for index in sorted({0, len(plan.beams) // 2, len(plan.beams) - 1}):
            beam = plan.beams[index]
            bolus, quality = (
                plan.planning.of(beam).bolus,
                BeamQuality(beam.quality.energy_mv, bool(beam.quality.fff)),
            )
            try:
                mlc = recognise_mlc(beam).name
            except InputError:
                continue
            for installation in [each for each, _ in others if each.mlc == mlc and quality in each.qualities][
                :1
            ]:
                yield f"{name}, beam {beam.number}", installation, replace(beam, quality=quality), body, bolus
    for (installation, case), name in zip(others[1::2], cycle(patients), strict=False):
        plan, body = patients[name]
        own = plan.beams[0]
        beam = replace(case.beam, isocentre_mm=own.isocentre_mm, couch_deg=0, patient_position="HFS")
        yield (
            f"{case.name.rsplit('-', 2)[0]} in {name}",
            installation,
            beam,
            body,
            plan.planning.of(own).bolus,
        )


def patients(data, work):
    print("| Beam | Linac | Scatter's share | Its error | Physical | Mean gamma | Physical | Pass | Level |")
    print("|---" * 9 + "|")
    rows = []
    # So that the noise of the true scatter is small beside the errors.
    transit.HISTORIES = 24_000
    for name, installation, beam, body, bolus in real_cases(data):
        sid_mm = SID_MM if installation.model in ("truebeam", "clinac") else None
        linac, machine = with_slabs(installation, beam.quality, sid_mm, work)
        density, sid_mm = body.with_bolus(bolus), linac.panel.sid_mm
        # The contours hold no couch, so the prediction has only the one that commissioning measured.
        patient = VoxelBody(density.voxels, density.values)
        patient = patient if body.couch else patient.on_couch()
        image, truth = (
            deliver_transit(linac, beam, patient, seed=len(rows)).image,
            transit_truth(linac, beam, patient),
        )
        signals = image.signal.values, truth.primary.values, truth.primary.values + truth.scatter.values
        measured, primary, whole = (
            portal_dose(
                replace(image, signal=replace(image.signal, values=values)), machine, beam.quality, beam
            )
            for values in signals
        )
        both = (
            predict_transit(beam, machine, beam.quality, sid_mm, body, bolus),
            by_physical_model(beam, machine, sid_mm, body, bolus),
        )
        grid, bare = measured.grid, both[0].without_patient(measured.grid).gy
        field = (bare > _FIELD_SHARE * bare.max()) & (True if measured.masked is None else ~measured.masked)
        scatter = (whole.gy - primary.gy)[field]
        errors = [100 * rms(each.scatter(grid).gy[field] - scatter) / scatter.mean() for each in both]
        found = [compare(each.expected(grid), measured, GAMMA).statistics for each in both]
        share, level = 100 * scatter.sum() / whole.gy[field].sum(), 100 * (found[0].dose_ratio - 1)
        rows.append([share, *errors, *(each.mean_gamma for each in found), found[0].pass_rate_percent, level])
        fallback = (
            ""
            if both[0].facts.network_share > 0.99
            else f", {both[0].facts.network_share:.0%} by the network"
        )
        print(f"| {name}{fallback} | {linac.model} {beam.quality} {_cells(rows[-1])}", flush=True)
    for label, summary in (("Mean", np.mean), ("Median", np.median), ("Least", np.min), ("Most", np.max)):
        print(f"| {label} of {len(rows)} | {_cells(summary(rows, axis=0))}")


def _cells(row):
    return "| {:.1f} % | {:.1f} % | {:.1f} % | {:.2f} | {:.2f} | {:.1f} % | {:+.1f} % |".format(*row)


def speed(data):
    """The neck's two arcs are the widest of the real plans."""
    machine, quality = load_machine(TESTS / "real" / "machines" / "agility").machine, BeamQuality.parse("6x")
    plan, body = read_patient(data, "neck")
    predict_transit(
        replace(plan.beams[0], gantry_deg=0 * plan.beams[0].gantry_deg), machine, quality, 1600, body
    )
    wall, cpu = time.perf_counter(), time.process_time()
    found = [predict_transit(beam, machine, quality, 1600, body) for beam in plan.beams]
    print(
        f"{len(found)} arcs: {time.perf_counter() - wall:.1f} s, and {time.process_time() - cpu:.1f} s of CPU"
    )
    with tempfile.TemporaryDirectory() as scratch:
        found[0].save(path := Path(scratch, "prediction"))
        wall = time.perf_counter()
        TransitPrediction.load(path)
        milliseconds = 1000 * (time.perf_counter() - wall)
        print(f"one arc's file: {path.stat().st_size / 1000:.0f} kB, read in {milliseconds:.0f} ms")


def mistakes(work):
    """The images stay, and the plan states other slabs than they show."""
    installation, quality = nominal_truebeam(), BeamQuality.parse("6x")
    _, bare, folder = slab_images(installation, quality, SID_MM, work)
    machine, inventory = load_machine(bare).machine, discover([folder])
    images = [
        SlabImage(beam, portal_dose(image.load(), machine, quality, beam), "")
        for beam, image in zip(inventory.plans[0].beams, inventory.images, strict=True)
    ]
    stacks = [mm for mm in FIELDS if mm]
    cases = {"none": {}} | {
        f"the {mm} mm stack, by {by:+} mm": {mm: mm + by} for mm in stacks for by in (5, -10)
    }
    cases |= {
        f"all stacks from {first} mm on, by +10 mm": {mm: mm + 10 for mm in stacks if mm >= first}
        for first in stacks[:3]
    }
    cases |= {"two stacks swapped": {110: 190, 190: 110}}
    cases |= {
        f"all stacks, by {percent} %": {mm: round(mm * (1 + percent / 100)) for mm in stacks}
        for percent in (4, -13)
    }
    print("| The plan differs from the slabs in | Outcome |\n|---|---|")
    for label, stated in cases.items():
        renamed = [
            replace(
                each, beam=replace(each.beam, name=each.beam.name.replace(f"S{mm:03d}", f"S{stated[mm]:03d}"))
            )
            if (mm := slabs_mm(each.beam)) in stated
            else each
            for each in images
        ]
        try:
            model, residuals = fit_transit_model(renamed, machine, quality, SID_MM)
            worst = max(abs(each.residual_percent) for each in residuals if not each.is_closed)
            kept = model.spectrum.transmission(np.array(200.0))
            outcome = f"fits within {worst:.2f} %, and 200 mm pass {kept:.4f}"
        except WrongSlabs as error:
            outcome = f"refused: {error}"
        print(f"| {label} | {outcome} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["geant4", "patients", "speed", "mistakes"])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--work", type=Path)
    options = parser.parse_args()
    if options.part in ("patients", "speed") and options.data is None:
        parser.error("give the folder of the public data")
    with tempfile.TemporaryDirectory() as scratch:
        work = options.work or Path(scratch)
        parts = {
            "geant4": lambda: geant4(work),
            "patients": lambda: patients(options.data, work),
            "speed": lambda: speed(options.data),
            "mistakes": lambda: mistakes(work),
        }
        parts[options.part]()


if __name__ == "__main__":
    main()
