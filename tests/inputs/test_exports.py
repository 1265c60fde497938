"""Files as clinics export them, from the folder to the dose and the verdict."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from builders import l_shaped_beam, make_beam
from clinic import Clinic, edit_dicom, run
from dicom_builders import as_lossless_jpeg, ct_slice, edited, save

from epidverify.api.commission import commission
from epidverify.api.verify import verify
from epidverify.core.grid import Grid
from epidverify.core.plan import Patient
from epidverify.core.quality import BeamQuality
from epidverify.formats.doses.read import read_dose
from epidverify.machine.folder import save_machine

ELL = l_shaped_beam()


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("linac"))


@pytest.fixture(scope="module")
def elekta(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("elekta"), elekta=True)


def judged(clinic, folder, *options):
    (line,) = run("verify", folder, "--machine", clinic.folder, "--json", *options).stdout.splitlines()
    return json.loads(line)


def assert_right(beam):
    assert (beam["verdict"], beam["pass_rate_percent"], beam["coverage_percent"]) == ("pass", 100, 100)
    assert beam["dose_ratio"] == pytest.approx(1, abs=0.005) and beam["mean_gamma"] < 0.1


def with_model(clinic, folder, quality, **calibration):
    """Another folder with the clinic's machine, in which `quality` is its model with these changes."""
    model = clinic.machine.qualities["6x"]
    model = model.model_copy(update={"calibration": model.calibration.model_copy(update=calibration)})
    qualities = clinic.machine.qualities | {quality: model}
    save_machine(clinic.machine.model_copy(update={"qualities": qualities}), folder)
    return folder


@pytest.mark.parametrize(
    ("sid_mm", "shift_mm"), [(1000, (0, 0)), (1500, (0, 0)), (1600, (0, 0)), (1500, (30, -20))]
)
def test_a_field_has_one_width_place_and_dose_wherever_the_panel_is(clinic, tmp_path, sid_mm, shift_mm):
    machine = with_model(clinic, tmp_path / "linac", "6x", distances_mm=(1000.0, 1500.0, 1600.0))
    beam, case, pitch_mm = make_beam(jaws_x=(-20, 60), jaws_y=(-50, 10)), tmp_path / "case", 1000 / sid_mm
    x0_mm, y0_mm = np.add(shift_mm, pitch_mm * np.array([-139.5, -129.5]))
    pixels = Grid(x0_mm, y0_mm, pitch_mm, pitch_mm, 280, 260)
    clinic.deliver(case / "1.dcm", clinic.plan(case, [beam]), beam, pixels=pixels, sid_mm=sid_mm)
    assert_right(verify([case], machine)[0].beams[0].model_dump())
    run("convert", case, "--machine", machine, "--out", tmp_path / "dose")
    dose = read_dose(next((tmp_path / "dose").iterdir()))
    rows, columns = np.nonzero(dose.gy > dose.gy.max() / 2)
    edges_mm = [*dose.grid.x_mm[[columns.min(), columns.max()]], *dose.grid.y_mm[[rows.min(), rows.max()]]]
    assert edges_mm == pytest.approx([-20, 60, -50, 10], abs=0.8)


def test_the_scale_of_calibrated_units_comes_from_commissioning(clinic, tmp_path):
    def as_at_the_other_site(values, grid):
        return values * 100.9

    clinic.deliver(tmp_path / "open" / "1.dcm", None, make_beam(), edit=as_at_the_other_site)
    commission([tmp_path / "open"], tmp_path / "linac")
    beam, case = make_beam(jaws_x=(-40, 50), mu=50.0), tmp_path / "case"
    clinic.deliver(case / "1.dcm", clinic.plan(case, [beam]), beam, edit=as_at_the_other_site)
    (there,), (here,) = verify([case], tmp_path / "linac")[0].beams, clinic.verify(case).beams
    assert (there.verdict, there.dose_ratio) == ("pass", pytest.approx(1, abs=0.005))
    assert (here.verdict, here.dose_ratio) == ("fail", pytest.approx(100.9, rel=0.005))
    clinic.plan(tmp_path / "open", [make_beam()])
    (fitted,) = verify([tmp_path / "open"], tmp_path / "linac")[0].beams
    assert "no independent check" in fitted.notes[0] and not there.notes


def test_a_c_series_negative_slope_and_doubled_mu_change_nothing(clinic, tmp_path):
    arc = l_shaped_beam(mu=120.0, gantry=[170, 30])
    header = {"meterset_trusted": False, "meterset_mu": 286.0}
    image = clinic.deliver(tmp_path / "1.dcm", clinic.plan(tmp_path, [arc]), arc, **header)
    edit_dicom(image, lambda dataset: edited(dataset, PixelIntensityRelationshipSign=-1))
    assert_right(judged(clinic, tmp_path)["beams"][0])


def test_dead_columns_and_hot_pixels_give_the_clean_result_and_are_counted(clinic, tmp_path):
    def spoiled(values, grid):
        values += 0.001 * np.random.default_rng(0).random(values.shape, np.float32)
        values[:, :5] = 0
        values[[20, 160, 170, 240], [30, 160, 135, 250]] = 3.0
        return values

    plan = clinic.case(tmp_path, [ELL])
    (clean,) = judged(clinic, tmp_path)["beams"]
    clinic.deliver(tmp_path / "1.dcm", plan, ELL, edit=spoiled)
    (beam,) = judged(clinic, tmp_path)["beams"]
    assert_right(beam)
    assert beam["dose_ratio"] == pytest.approx(clean["dose_ratio"], abs=0.001)
    assert beam["images"][0]["masked_pixels"] == 5 * 260
    assert beam["images"][0]["repaired_pixels"] - clean["images"][0]["repaired_pixels"] == 4


def test_a_unity_needs_its_centre_and_has_its_border_counted(elekta, tmp_path):
    def as_unity(dataset):
        pixels = np.roll(dataset.pixel_array, 12, axis=1)
        pixels[-30:] = 0
        edited(dataset, ManufacturerModelName="Unity", PixelData=pixels.tobytes())

    elekta.case(tmp_path, [ELL])
    edit_dicom(tmp_path / "1.dcm", as_unity)
    refused = judged(elekta, tmp_path)
    assert refused["verdict"] == "not_evaluated" and "--unity-centre" in refused["reasons"][0]
    (beam,) = judged(elekta, tmp_path, "--unity-centre", 151.5, 129.5)["beams"]
    assert_right(beam)
    assert beam["images"][0]["masked_pixels"] == 30 * 280


def saturated(dataset):
    dataset.PixelData = np.minimum(dataset.pixel_array * 1.5, 65535).astype("<u2").tobytes()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (saturated, "saturated"),
        (lambda dataset: edited(dataset, RTImageDescription="6x [MV] Integration : false"), "imaging mode"),
        (lambda dataset: edited(dataset, RescaleType="US"), "averaged frames"),
        (lambda dataset: edited(dataset, RTImageDescription="6xFFF [MV]"), "6fff"),
    ],
)
def test_an_unusable_image_leaves_its_beam_unjudged_with_the_cause(clinic, tmp_path, change, cause):
    clinic.case(tmp_path, [ELL])
    edit_dicom(tmp_path / "1.dcm", change)
    (beam,) = judged(clinic, tmp_path)["beams"]
    assert (beam["verdict"], beam["dose_ratio"]) == ("not_evaluated", None) and cause in beam["reasons"][0]


def test_a_predicted_image_never_stands_in_for_a_faulty_measurement(clinic, tmp_path):
    plan = clinic.plan(tmp_path, [ELL])
    measured = clinic.deliver(tmp_path / "measured.dcm", plan, l_shaped_beam(mu=110.0))
    edit_dicom(clinic.deliver(tmp_path / "later.dcm", plan, ELL), lambda d: edited(d, RescaleType="GY/MU"))
    assert judged(clinic, tmp_path)["beams"][0]["dose_ratio"] == pytest.approx(1.1, abs=0.005)
    measured.unlink()
    assert judged(clinic, tmp_path)["verdict"] == "not_evaluated"


def test_content_time_orders_repeats_and_a_copy_is_not_added(clinic, tmp_path):
    plan = clinic.plan(tmp_path, [ELL])
    for name, mu, saved in (("b", 100.0, "180001"), ("a", 50.0, "180000")):
        image = clinic.deliver(tmp_path / f"{name}.dcm", plan, l_shaped_beam(mu=mu))
        edit_dicom(image, lambda d: edited(d, AcquisitionTime=saved, EndCumulativeMetersetWeight=0.001))  # noqa: B023
    shutil.copy(tmp_path / "a.dcm", tmp_path / "a copy.dcm")
    (beam,) = judged(clinic, tmp_path)["beams"]
    assert (beam["verdict"], beam["dose_ratio"]) == ("fail", pytest.approx(0.5, abs=0.005))
    assert [image["file"] for image in beam["earlier_images"]] == [str(tmp_path / "b.dcm")]


def test_an_elekta_beam_stopped_between_segments_is_added_up(elekta, tmp_path):
    bank = np.array([[-50.0], [-50], [0], [0]])
    plan = elekta.plan(tmp_path, [make_beam((bank, bank + 50), mu=[0, 60, 60, 100])])
    elekta.deliver(tmp_path / "b.dcm", plan, make_beam((-50, 0), mu=60.0))
    assert judged(elekta, tmp_path)["verdict"] != "pass"
    elekta.deliver(tmp_path / "a.dcm", plan, make_beam((0, 50), mu=40.0))
    (beam,) = judged(elekta, tmp_path)["beams"]
    assert_right(beam)
    assert len(beam["images"]) == 2


def test_a_plan_beside_its_verification_copy_is_a_tie_with_a_remedy(elekta, tmp_path):
    elekta.case(tmp_path, [ELL])
    elekta.plan(tmp_path, [ELL], name="copy.dcm")
    results = verify([tmp_path], elekta.folder)
    assert [result.verdict for result in results] == ["not_evaluated"] * 2
    assert all(words in results[0].reasons[0] for words in ("copy.dcm", "plan.dcm", "give only the plan"))


def test_the_machine_or_the_user_settles_a_missing_fluence_mode(clinic, tmp_path):
    beam, case = replace(ELL, quality=BeamQuality(6, None)), tmp_path / "case"
    clinic.deliver(case / "1.dcm", clinic.plan(case, [beam]), ELL, meterset_trusted=False)
    assert judged(clinic, case)["beams"][0]["model"]["quality"] == "6x"
    command = ("verify", case, "--machine", with_model(clinic, tmp_path / "both", "6fff"), "--json")
    assert "--quality" in json.loads(run(*command).stdout)["reasons"][0]
    assert json.loads(run(*command, "--quality", "6fff").stdout)["beams"][0]["model"]["quality"] == "6fff"


def test_a_beam_without_mu_stops_the_plan_until_it_is_marked(clinic, tmp_path):
    clinic.deliver(tmp_path / "1.dcm", clinic.plan(tmp_path, [ELL, make_beam(number=7)]), ELL)
    edit_dicom(
        tmp_path / "plan.dcm",
        lambda plan: edited(plan.FractionGroupSequence[0].ReferencedBeamSequence[1], BeamMeterset=...),
    )
    assert "--setup-beam 7" in judged(clinic, tmp_path)["reasons"][0]
    assert judged(clinic, tmp_path, "--setup-beam", 7)["verdict"] == "pass"


def test_a_table_serves_images_that_are_named_one_by_one(elekta, tmp_path):
    def strip(dataset):
        (tmp_path / "scale-factors.csv").write_text(f"file;scale factor\n1.dcm;{dataset[0x00211002].value}")
        dataset.remove_private_tags()

    elekta.case(tmp_path, [ELL])
    edit_dicom(tmp_path / "1.dcm", strip)
    (result,) = verify([tmp_path / "plan.dcm", tmp_path / "1.dcm"], elekta.folder)
    assert_right(result.beams[0].model_dump())


def test_a_zip_of_two_patients_with_slices_strays_and_jpeg(clinic, tmp_path):
    pytest.importorskip("gdcm")
    export = tmp_path / "export"
    clinic.case(export / "Müller & 100% [a]" / "RT", [ELL], name="no extension")
    edit_dicom(export / "Müller & 100% [a]" / "RT" / "1.dcm", as_lossless_jpeg)
    other = clinic.plan(export, [ELL], patient=Patient("P2"))
    clinic.deliver(export / "image.txt", other, l_shaped_beam(mu=110.0))
    save(ct_slice(), export / "CT" / "RI.1.dcm")
    (export / "Thumbs.db").write_bytes(bytes(range(256)))
    results = verify([tmp_path / shutil.make_archive(str(export), "zip", export)], clinic.folder)
    found = {result.plan.patient_id: (result.verdict, result.beams[0].dose_ratio) for result in results}
    assert found["P1"] == ("pass", pytest.approx(1, abs=0.005))
    assert found["P2"] == ("fail", pytest.approx(1.1, abs=0.005))


@pytest.mark.parametrize(("ending", "verdict"), [(".tar.gz", "fail"), (".7z", "not_evaluated")])
def test_a_later_delivery_in_an_archive_is_never_passed_over(tmp_path, ending, verdict):
    clinic, beam = Clinic(tmp_path / "linac"), make_beam()
    plan = clinic.case(tmp_path / "export", [beam])
    later = clinic.deliver(tmp_path / "later/1.dcm", plan, beam, lambda values, grid: 1.15 * values)
    archive = Path(shutil.make_archive(tmp_path / "export/later", "gztar", later.parent))
    if ending == ".7z":
        archive.write_bytes(b"7z\xbc\xaf\x27\x1c" + archive.read_bytes())
    (tmp_path / "export/note.dcm").write_text("export failed")
    result = clinic.verify(tmp_path / "export")
    assert result.verdict == verdict and "holds text" in result.unused_files[-1].reason
