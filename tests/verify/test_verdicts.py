"""Each way in which a folder of files could pass wrongly."""

import hashlib
from dataclasses import replace
from datetime import timedelta

import pytest
from builders import l_shaped_beam, make_beam
from clinic import MORNING, Clinic, answers, check_of, edit_dicom

from epidverify.api.verify import verify
from epidverify.core.grid import Grid
from epidverify.core.plan import Patient
from epidverify.core.quality import BeamQuality
from epidverify.formats.options import ReadOptions

SQUARE, ELL = make_beam(), l_shaped_beam(number=2)
SILENT = {"meterset_mu": None, "jaws_x_mm": None, "jaws_y_mm": None, "collimator_deg": None}


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("linac"), offset_mm=(-2.0, 3.5))


@pytest.fixture(scope="module")
def elekta(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("elekta"), elekta=True)


def delivered(clinic, folder, planned, actual=None, **how):
    plan = clinic.plan(folder, [planned])
    clinic.deliver(folder / "1.dcm", plan, actual or planned, **how)
    return clinic.verify(folder)


def as_setup_beam(path, index):
    def change(plan):
        plan.BeamSequence[index].TreatmentDeliveryType = "SETUP"
        plan.FractionGroupSequence[0].ReferencedBeamSequence[index].BeamMeterset = 0

    edit_dicom(path, change)


def test_a_right_delivery_passes_with_its_provenance(clinic, tmp_path):
    clinic.case(tmp_path, [SQUARE, ELL])
    result = clinic.verify(tmp_path)
    assert (result.verdict, result.reasons) == ("pass", ())
    assert result.simulated and result.dose_is_nominal and result.machine_criteria is None
    assert result.plan.sha256 == hashlib.sha256((tmp_path / "plan.dcm").read_bytes()).hexdigest()
    assert result.machine.sha256 == hashlib.sha256((clinic.folder / "machine.toml").read_bytes()).hexdigest()
    beam = result.beams[1]
    # The offset is twice the distance criterion, so its sign is right.
    assert beam.pass_rate_percent == beam.coverage_percent == 100 and beam.mean_gamma < 0.1
    assert beam.dose_ratio == pytest.approx(1, abs=0.005)
    assert beam.images[0].sha256 == hashlib.sha256((tmp_path / "2.dcm").read_bytes()).hexdigest()
    assert beam.images[0].panel_offset_mm == pytest.approx((-2.0, 3.5))
    assert (beam.match_method, beam.header_checked) == ("header", ("MU", "jaws", "collimator", "gantry"))
    assert 0 < beam.modulation_complexity <= 1


@pytest.mark.parametrize("actual", [l_shaped_beam(mu=105.0), l_shaped_beam(collimator=35.0)])
def test_a_wrong_delivery_fails_with_no_help_from_its_header(clinic, tmp_path, actual):
    assert delivered(clinic, tmp_path, l_shaped_beam(), actual, **SILENT).verdict == "fail"


def test_a_header_that_differs_asks_for_review_and_never_rescales(clinic, tmp_path):
    result = delivered(clinic, tmp_path, SQUARE, meterset_mu=90.0)
    assert result.verdict == "review"
    assert answers(result.beams[0])["mu", "mu_differ"] == {"planned_mu": 100, "delivered_mu": 90}
    assert result.beams[0].dose_ratio == pytest.approx(1, abs=0.005)


def test_a_small_patch_of_unplanned_dose_never_passes(clinic, tmp_path):
    def patch(values, grid):
        values[20:30, 20:30] += 0.5
        return values

    (beam,) = delivered(clinic, tmp_path, SQUARE, edit=patch).beams
    assert beam.pass_rate_percent > 98 and beam.verdict == "review"
    assert beam.findings[0].kind == "unplanned_dose"
    assert beam.findings[0].place_mm == pytest.approx((-115 + 2, -105 - 3.5), abs=1)


def test_dose_off_the_panel_counts_against_coverage(clinic, tmp_path):
    (beam,) = delivered(clinic, tmp_path, make_beam(jaws_x=(-30, 30), jaws_y=(-200, 200))).beams
    assert beam.verdict != "pass" and "coverage" in " ".join(beam.reasons)
    assert beam.coverage_percent == pytest.approx(100 * 258 / 406, abs=3)


def test_panel_positions_are_joined(clinic, tmp_path):
    long = make_beam(jaws_x=(-30, 30), jaws_y=(-170, 170))
    plan = clinic.plan(tmp_path, [long])
    for y_mm in (-80, 80):
        pixels = Grid(-139.5, -129.5 + y_mm, 1, 1, 280, 260)
        clinic.deliver(tmp_path / f"{y_mm}.dcm", plan, long, pixels=pixels)
    (beam,) = clinic.verify(tmp_path).beams
    assert (beam.verdict, beam.coverage_percent, len(beam.images)) == ("pass", 100, 2)


def test_an_interrupted_beam_passes_only_with_both_parts(clinic, tmp_path):
    plan = clinic.plan(tmp_path, [SQUARE])
    clinic.deliver(tmp_path / "a.dcm", plan, make_beam(mu=70.0))
    assert clinic.verify(tmp_path).verdict == "fail"
    clinic.deliver(tmp_path / "b.dcm", plan, make_beam(mu=30.0))
    assert clinic.verify(tmp_path).verdict == "pass"


def test_the_latest_delivery_is_judged_and_the_earlier_listed(clinic, tmp_path):
    plan = clinic.case(tmp_path, [SQUARE])
    clinic.deliver(tmp_path / "0.dcm", plan, make_beam(jaws_x=(-50, 30)))
    (beam,) = clinic.verify(tmp_path).beams
    assert beam.verdict == "fail"
    assert [image.file for image in beam.earlier_images] == [str(tmp_path / "1.dcm")]


def test_one_beams_trouble_leaves_the_others_judged(clinic, tmp_path):
    beams = [make_beam(number=number) for number in (1, 2, 3, 4)]
    beams.append(make_beam(number=5, quality=BeamQuality(10, False)))
    plan = clinic.case(tmp_path, beams)
    (tmp_path / "2.dcm").unlink()
    clinic.deliver(tmp_path / "3.dcm", plan, beams[2], sid_mm=1100.0)
    edit_dicom(tmp_path / "plan.dcm", lambda plan: setattr(plan.BeamSequence[3], "RadiationType", "ELECTRON"))
    result = clinic.verify(tmp_path)
    assert result.verdict == "not_evaluated"
    assert [beam.verdict for beam in result.beams] == ["pass"] + ["not_evaluated"] * 4
    codes = ["no_image", "not_commissioned", "unsupported_beam", "not_commissioned"]
    assert [beam.checks[0].code for beam in result.beams[1:]] == codes
    for beam, cause in zip(result.beams[1:], ("no image", "1100 mm", "electron", "10x"), strict=True):
        assert cause in beam.reasons[0] and beam.pass_rate_percent is None


def test_beams_with_one_reason_share_a_line(clinic, tmp_path):
    clinic.plan(tmp_path, [SQUARE, ELL])
    result = clinic.verify(tmp_path)
    (reason,) = result.reasons
    assert answers(result)["image", "no_image"] == {"beams": (1, 2)} and "beams 1, 2" in reason


def test_setup_beams_are_skipped_but_cannot_pass_a_plan(clinic, tmp_path):
    plan = clinic.case(tmp_path, [SQUARE, ELL])
    clinic.deliver(tmp_path / "2.dcm", plan, make_beam(number=2, mu=2.0))
    as_setup_beam(tmp_path / "plan.dcm", 1)
    result = clinic.verify(tmp_path)
    assert (result.verdict, [beam.number for beam in result.skipped_beams]) == ("pass", [2])
    clinic.deliver(tmp_path / "2.dcm", plan, make_beam(number=2, mu=200.0))
    assert clinic.verify(tmp_path).verdict == "review"
    as_setup_beam(tmp_path / "plan.dcm", 0)
    result = clinic.verify(tmp_path)
    assert (result.verdict, check_of(result, "plan").code) == ("not_evaluated", "no_treatment_beam")


@pytest.mark.parametrize("hours", [-1, 1])
def test_an_image_of_a_beam_that_nobody_planned_never_passes(clinic, tmp_path, hours):
    plan = clinic.case(tmp_path, [SQUARE, ELL])
    stray = make_beam(number=9, jaws_x=(-120, -80), jaws_y=(-100, -60))
    clinic.deliver(tmp_path / "extra.dcm", plan, stray, taken_at=MORNING + timedelta(hours=hours))
    result = clinic.verify(tmp_path)
    assert result.verdict != "pass" and "extra.dcm" in " ".join(result.reasons)


def test_another_patients_image_is_listed_without_their_id(clinic, tmp_path):
    clinic.case(tmp_path, [SQUARE])
    clinic.deliver(tmp_path / "other.dcm", None, ELL, patient=Patient("SECRET"))
    result = clinic.verify(tmp_path)
    assert result.verdict == "pass" and result.unused_files[0].file.endswith("other.dcm")
    assert "SECRET" not in result.model_dump_json()


@pytest.mark.parametrize("kept_bytes", [0, 1500, -1000])
def test_a_damaged_repeat_never_leaves_the_earlier_image_to_pass(clinic, tmp_path, kept_bytes):
    plan = clinic.case(tmp_path, [SQUARE])
    repeat = clinic.deliver(tmp_path / "repeat.dcm", plan, SQUARE)
    repeat.write_bytes(repeat.read_bytes()[:kept_bytes])
    result = clinic.verify(tmp_path)
    assert result.verdict == "not_evaluated" and "repeat.dcm" in result.reasons[0]
    assert answers(result)["image", "later_file_unusable"]["file"].endswith("repeat.dcm")


def test_an_unreadable_second_plan_has_its_own_result(clinic, tmp_path):
    clinic.case(tmp_path, [SQUARE])
    clinic.plan(tmp_path, [ELL], name="second.dcm")
    edit_dicom(tmp_path / "second.dcm", lambda plan: delattr(plan, "BeamSequence"))
    first, second = verify([tmp_path], clinic.folder)
    assert (first.verdict, second.verdict) == ("pass", "not_evaluated")
    assert check_of(second, "plan").code == "unreadable_plan" and "second.dcm" in second.reasons[0]


def test_an_image_of_a_plan_that_is_not_there_is_listed(clinic, tmp_path):
    clinic.case(tmp_path / "first", [SQUARE])
    clinic.case(tmp_path / "boost", [ELL])
    (tmp_path / "boost" / "plan.dcm").unlink()
    (result,) = verify([tmp_path], clinic.folder)
    assert "not among the files" in result.unused_files[0].reason


def test_the_user_cannot_overrule_a_stated_quality(clinic, tmp_path):
    clinic.case(tmp_path, [SQUARE])
    result = clinic.verify(tmp_path, read=ReadOptions(quality=BeamQuality(6, True)))
    assert result.verdict == "not_evaluated" and result.stated_by_user == ("beam quality 6fff",)


def test_changed_criteria_apply_and_are_recorded(clinic, tmp_path):
    assert delivered(clinic, tmp_path, SQUARE, make_beam(mu=102.0), **SILENT).beams[0].pass_rate_percent > 99
    result = clinic.verify(tmp_path, gamma={"dose_percent": 1})
    assert result.verdict == "fail"
    assert (result.criteria.gamma.dose_percent, result.machine_criteria.gamma.dose_percent) == (1, 3)


def test_elekta_images_are_matched_by_content_and_a_swap_never_passes(elekta, tmp_path):
    plan = elekta.case(tmp_path, [SQUARE, ELL])
    result = elekta.verify(tmp_path)
    assert result.verdict == "pass"
    assert all(beam.match_method == "content" and beam.match_margin > 0.3 for beam in result.beams)
    elekta.deliver(tmp_path / "2.dcm", plan, replace(ELL, collimator_deg=ELL.collimator_deg + 90))
    assert elekta.verify(tmp_path).verdict != "pass"


def test_a_table_beside_the_images_gives_their_scale(elekta, tmp_path):
    elekta.case(tmp_path, [SQUARE])
    factors = []

    def strip(image):
        factors.append(image[0x00211002].value)
        image.remove_private_tags()

    edit_dicom(tmp_path / "1.dcm", strip)
    assert elekta.verify(tmp_path).verdict == "not_evaluated"
    (tmp_path / "Scale-Factors.csv").write_text(f"File,Scale factor\n1.DCM,{float(factors[0]):.4f}\n")
    result = elekta.verify(tmp_path)
    assert result.verdict == "pass" and "scale factor" in result.stated_by_user[0]
