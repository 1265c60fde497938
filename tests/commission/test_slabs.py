"""Commissioning with slabs, on images that a known transit model made."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from builders import SIX_MV, make_beam
from clinic import Clinic, edit_dicom, run

from epidverify.api.commission import Commissioning, commission
from epidverify.api.restore_machine import restore_machine
from epidverify.commission import update
from epidverify.commission.delivery_limits import placed_panel
from epidverify.commission.slabs.fit import SlabImage, WrongSlabs, compare_slab_fits, fit_transit_model
from epidverify.commission.slabs.plan import SLAB_PATIENT, names_slabs, slab_beams, slab_minutes, slabs_mm
from epidverify.commission.slabs.series import slab_series
from epidverify.core.errors import InputError, MachineError
from epidverify.core.grid import Grid
from epidverify.core.image import PortalImage
from epidverify.core.planes import Dose, Fluence, Signal
from epidverify.formats.discovery import discover
from epidverify.formats.images.write import write_image
from epidverify.formats.plans.read import read_plan
from epidverify.machine.folder import load_machine, save_machine
from epidverify.machine.trained import commissioning_sha256
from epidverify.machine.transit import ScatterFactors, Spectrum, TransitModel
from epidverify.patient.portal_dose import ChosenModel, transit_model_for
from epidverify.patient.prediction import Origin
from epidverify.patient.rays import Slabs
from epidverify.patient.transit import TransitSetup, predict_behind
from epidverify.predict.signal import spread_in_panel
from epidverify.simulate.catalogue import virtual_linac

PIXELS = Grid(-119.25, -119.25, 1.5, 1.5, 160, 160)
TRUE = TransitModel(
    spectrum=Spectrum(median_mev=2.4, width=0.66),
    softening=0.1,
    leakage_factor=0.76,
    network_factors=ScatterFactors(scale=1.15),
    offset_mm=(0.8, -1.2),
    couch_mm=9,
)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("bare"), pixels=PIXELS)


@pytest.fixture(scope="module")
def export(clinic, tmp_path_factory):
    """The plan for an aS1000, whose fields are the smallest, and each beam's image."""
    folder = tmp_path_factory.mktemp("slabs")
    clinic.plan(folder, [make_beam((-20, 20))], name="template.dcm")
    words = "--panel", "aS1000", "--sid", 1700, "--slabs", "--out", folder / "export"
    assert run("commissioning-plan", folder / "template.dcm", *words).exit_code == 0
    plan, images = read_plan(folder / "export" / "slabs-6x.dcm"), []
    origin = Origin.of(plan.beams[0], clinic.machine, SIX_MV, 1700, {})
    for beam in plan.beams:
        setup = replace(
            TransitSetup.of(beam, clinic.machine, SIX_MV, 1700), chosen=ChosenModel(TRUE, "commissioned")
        )
        slabs = Slabs(slabs_mm(beam) or 0, 150, couch_mm=0 if slabs_mm(beam) is None else TRUE.couch_mm)
        dose, header = (
            predict_behind(beam, setup, slabs, origin).expected(PIXELS),
            clinic.acquisition(plan, beam, sid_mm=1700),
        )
        fluence = Fluence(PIXELS, dose.gy / clinic.beam_model.gy_per_fluence_mu)
        spread = spread_in_panel(fluence, clinic.panel_model, header, PIXELS)
        signal = Signal(PIXELS, spread * clinic.panel_model.response(PIXELS, header, PIXELS))
        header = replace(header, panel=replace(clinic.panel, pixel_mm=1.5 * 1.7))
        write_image(folder / "export" / f"{beam.number:02d}.dcm", PortalImage(header, signal))
        images.append(SlabImage(beam, dose, f"{beam.number:02d}.dcm"))
    save_machine(clinic.machine.model_copy(update={"panel": header.panel}), clinic.folder)
    return folder / "export", images


@pytest.fixture(scope="module")
def commissioned(clinic, export, tmp_path_factory):
    folder = shutil.copytree(clinic.folder, tmp_path_factory.mktemp("fitted") / "machine")
    shown = run("commission", export[0], "--out", folder)
    assert shown.exit_code == 0, shown.output
    return folder


@pytest.mark.parametrize(
    ("model", "panel", "sid_mm"),
    [
        ("truebeam", "aS1200", 1500),
        ("clinac", "aS1000", 1500),
        ("agility", "iViewGT", None),
        ("halcyon", "Halcyon", None),
    ],
)
def test_the_plan_fits_its_time_and_its_panel(model, panel, sid_mm):
    placed = placed_panel(panel, sid_mm)
    beams = slab_beams(virtual_linac(model).open_field(100), placed)
    assert slab_minutes(beams) <= 20
    assert list(dict.fromkeys(map(slabs_mm, beams))) == [None, 0, 40, 110, 190, 280]
    assert all(len(beam.name) <= 16 and not beam.gantry_deg.any() for beam in beams)
    if model != "halcyon":
        assert max(beam.jaws_y_mm.max() for beam in beams) <= placed.half_field_mm(1000)[1]


def test_the_sheet_gives_each_stack_and_a_near_panel_is_refused(export, tmp_path):
    assert "With 190 mm of slabs, SSD 960 mm:" in (export[0] / "slabs-6x.txt").read_text("utf-8")
    words = "--panel", "aS1200", "--sid", 1000, "--slabs", "--out", tmp_path
    assert "leaves no room" in " ".join(
        run("commissioning-plan", export[0] / "slabs-6x.dcm", *words).output.split()
    )
    assert [names_slabs(name) for name in ("07 S110 F120-1_1_2", "air_mlc", "Chair F100", "MLC QA")] == [
        True,
        True,
        False,
        False,
    ]


def test_the_fit_finds_the_model_and_changes_nothing_else(clinic, commissioned):
    machine, before = load_machine(commissioned).machine, clinic.machine.qualities["6x"]
    chosen, depths_mm = transit_model_for(machine, SIX_MV, 1700), np.array([70.0, 150, 240, 350])
    assert (chosen.standing, len(chosen.fit.input_sha256)) == ("commissioned", 18)
    np.testing.assert_allclose(
        chosen.model.spectrum.transmission(depths_mm), TRUE.spectrum.transmission(depths_mm), rtol=0.008
    )
    assert chosen.model.couch_mm == pytest.approx(9, abs=0.4)
    assert chosen.model.offset_mm == pytest.approx(TRUE.offset_mm, abs=0.15)
    assert chosen.model.network_factors.scale == pytest.approx(1.15, abs=0.05)
    assert chosen.model.leakage_factor == pytest.approx(0.76, abs=0.03)
    assert chosen.model.off_axis_factor(np.array(90.0)) == pytest.approx(
        TRUE.off_axis_factor(np.array(90.0)), abs=0.006
    )
    after = machine.qualities["6x"]
    assert (after.sha256, commissioning_sha256(after)) == (before.sha256, commissioning_sha256(before))
    assert {path.name for path in commissioned.glob("slabs*")} == {"slabs-1700-6x.html", "slabs-1700-6x.pdf"}


def test_the_fit_is_sealed_and_can_be_undone(commissioned, tmp_path):
    folder = shutil.copytree(commissioned, tmp_path / "machine")
    assert restore_machine(folder).machine.qualities["6x"].slab_fits is None
    assert not list(folder.glob("slabs*"))
    assert restore_machine(folder).machine == load_machine(commissioned).machine
    assert (folder / "slabs-1700-6x.html").exists()
    file = folder / "machine.toml"
    file.write_text(file.read_text().replace("distance_mm = 1700", "distance_mm = 1500"))
    with pytest.raises(MachineError, match="damaged"):
        load_machine(folder)


def test_a_new_model_of_the_bare_panel_puts_the_fit_out_of_use_and_says_so(commissioned):
    machine = load_machine(commissioned).machine
    stored = machine.qualities["6x"]
    again = update.with_quality(machine, SIX_MV, stored.beam, stored.calibration, ["new"])
    assert transit_model_for(again, SIX_MV, 1700).standing == "slab_fit_outdated"
    assert len(Commissioning(again, {SIX_MV: None}, (), ()).outdated_slab_fits) == 1


def test_each_distance_keeps_one_fit_and_a_moved_transmission_needs_the_users_word(commissioned):
    machine = load_machine(commissioned).machine
    (fit,) = machine.qualities["6x"].slab_fits
    for distance_mm in (1500, 1710):
        machine = update.with_slab_fit(machine, SIX_MV, fit.model_copy(update={"distance_mm": distance_mm}))
    assert [each.distance_mm for each in machine.qualities["6x"].slab_fits] == [1500, 1710]
    for couch_mm, objects in ((10, False), (16, True)):
        new = fit.model_copy(update={"model": fit.model.model_copy(update={"couch_mm": couch_mm})})
        assert bool(compare_slab_fits(SIX_MV, fit, new).objections) == objects


def test_closed_leaves_are_fitted_from_both_of_their_images_or_from_none(clinic, export):
    files = [file for file in export[0].glob("*.dcm") if file.name != "01.dcm"]
    (series,), unused = slab_series(discover(files), {}, clinic.machine, None)
    assert len(series.pairs) == 15
    assert [each.file[-6:] for each in unused] == ["11.dcm"]


def exchanged(images, first, second):
    """Each beam of one stack gets the image of the same field through the other."""
    by_name = {image.beam.name[3:]: image for image in images}
    swaps = {first: second, second: first}
    twins = [by_name.get(swaps.get(stack, stack) + " " + field) for stack, field in map(str.split, by_name)]
    return [replace(image, dose=(twin or image).dose) for image, twin in zip(images, twins, strict=True)]


def dimmed(images, stack, factor):
    return [replace(i, dose=Dose(PIXELS, i.dose.gy * factor)) if stack in i.beam.name else i for i in images]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda images: exchanged(images, "S110", "S190"), r"S110 F120 looks like [12]\d0 mm"),
        (lambda images: exchanged(images, "AIR", "S110"), "take couch and slabs out"),
        (lambda images: dimmed(images, "S110", 0.955), "measure every stack"),
    ],
)
def test_wrong_slabs_are_refused(clinic, export, mistake, words):
    with pytest.raises(WrongSlabs, match=words):
        fit_transit_model(mistake(export[1]), clinic.machine, SIX_MV, 1700)


def test_slab_images_are_never_taken_for_the_bare_panels(clinic, export, tmp_path):
    def refusal(paths, out=clinic.folder):
        with pytest.raises((InputError, MachineError)) as raised:
            commission(paths, out)
        return str(raised.value)

    image, plan = export[0] / "09.dcm", export[0] / "slabs-6x.dcm"
    assert "image of the slab plan, which is not among the files" in refusal([image])

    def of_another_patient(dataset):
        dataset.PatientID, dataset.RTImageLabel = "QA", "09 S110 F120-1"

    edit_dicom(shutil.copy(image, tmp_path / "copy.dcm"), of_another_patient)
    assert "image of the slab plan" in refusal([tmp_path / "copy.dcm"])
    assert "commission the bare panel first" in refusal([image, plan], tmp_path / "new")
    assert "has none of 02 AIR F" in refusal([image, plan])
    clinic.case(tmp_path / "bare", [make_beam()])
    assert "is no slab plan" in refusal([image, plan, tmp_path / "bare"])
    assert read_plan(plan).patient == SLAB_PATIENT
    assert load_machine(clinic.folder).machine.qualities["6x"].slab_fits is None
