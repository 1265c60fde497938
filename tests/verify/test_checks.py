"""A pass means that it was checked: the gantry, the dose, every delivery, and whose image it is."""

import copy
import json
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from builders import make_beam, times
from clinic import MORNING, SMALL_PANEL, Clinic, check_of, edit_dicom, objections, run
from hypothesis import given
from hypothesis import strategies as st

from epidverify.core.beams import between_mu
from epidverify.core.criteria import Criteria, PatchLimits
from epidverify.core.image import StoredImage
from epidverify.core.plan import Patient
from epidverify.core.quality import BeamQuality
from epidverify.machine.folder import save_machine
from epidverify.machine.machine import CommissioningRecord
from epidverify.match import Delivery
from epidverify.verify.checks.gantry import gantry_checks

SQUARE = make_beam(gantry=90.0)
_MIDDLE = np.linspace(-30, 30, 11)[:, None] * np.ones(60)
ARC = make_beam((_MIDDLE - 10, _MIDDLE + 10), mu=200.0, gantry=np.linspace(170, 32, 11))


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("linac"), pixels=SMALL_PANEL)


@pytest.fixture(scope="module")
def elekta(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("elekta"), elekta=True, pixels=SMALL_PANEL)


def scaled(factor):
    return lambda values, grid: values * factor


def judged(clinic, folder, planned, *deliveries, **options):
    """Each delivery is a beam, or a beam with changes to its image."""
    plan = clinic.plan(folder, [planned])
    for index, delivery in enumerate(deliveries or [planned]):
        beam, how = delivery if isinstance(delivery, tuple) else (delivery, {})
        clinic.deliver(folder / f"{index}.dcm", plan, beam, **how)
    return clinic.verify(folder, **options).beams[0]


def changed_machine(folder, clinic, **changes):
    other = copy.copy(clinic)
    other.folder = folder
    save_machine(clinic.machine.model_copy(update=changes), folder)
    return other


@pytest.mark.parametrize(
    ("planned", "stated_deg", "end_deg"),
    [(SQUARE, 120, 90), (SQUARE, 92, 90), (ARC, 328, 32), (ARC, 170, 32)],
)
def test_a_wrong_gantry_does_not_pass(clinic, tmp_path, planned, stated_deg, end_deg):
    beam = judged(clinic, tmp_path, planned, (planned, {"gantry_deg": stated_deg}))
    assert (beam.verdict, objections(beam)) == ("review", {"gantry_differs"})
    assert check_of(beam, "gantry").values == {"planned_deg": end_deg, "delivered_deg": stated_deg}


@given(st.floats(0, 360), st.floats(-358, 358), st.floats(-180, 180))
def test_the_gantry_passes_only_near_the_end_and_nearer_to_it_than_to_the_start(start, turn, off):
    beam, stated = make_beam(gantry=[start, start + turn]), (start + turn + off) % 360
    header = Clinic.acquisition(_NoClinic, None, beam, gantry_deg=stated)
    checks = gantry_checks(beam, Delivery(((StoredImage(header, None),),)), Criteria())
    if abs(off) >= 2 or (abs(turn) > 0.6 and abs((stated - start + 180) % 360 - 180) < 0.2):
        assert checks[0].code == "gantry_differs"
    elif abs(off) < 0.2:
        assert checks[0].outcome == "passed"


class _NoClinic:
    panel, sid_mm = None, 1000.0


def test_a_full_arc_that_never_left_its_start_does_not_pass(clinic, tmp_path):
    full = replace(ARC, gantry_deg=np.linspace(181, 539, 11))
    assert objections(judged(clinic, tmp_path, full, (full, {"gantry_deg": 180.95}))) == {"gantry_differs"}


def test_collapsed_beams_pass_on_the_clinics_word_and_the_report_says_so(clinic, tmp_path):
    assert judged(clinic, tmp_path / "x", ARC, (ARC, {"gantry_deg": 0.1})).verdict == "review"
    shown = run("verify", tmp_path / "x", "--machine", clinic.folder, "--collapsed-gantry", 0)
    assert (
        shown.exit_code == 0 and "Collapsed gantry" in shown.stdout and "170° to 32° / 0.1°" in shown.stdout
    )
    collapsing = changed_machine(tmp_path / "linac", clinic, criteria=Criteria(collapsed_gantry_deg=0))
    result = collapsing.verify(tmp_path / "x")
    assert (result.verdict, check_of(result, "gantry").code) == ("pass", "collapsed")
    assert judged(collapsing, tmp_path / "y", ARC, (ARC, {"gantry_deg": 90})).verdict == "review"


@pytest.mark.parametrize(("side_mm", "factor"), [(5, 1.2), (10, 1.05), (10, 0.96)])
def test_a_wrong_dose_in_a_small_field_does_not_pass(clinic, tmp_path, side_mm, factor):
    jaws = (-side_mm / 2, side_mm / 2)
    small = make_beam(jaws_x=jaws, jaws_y=jaws)
    right = check_of(judged(clinic, tmp_path, small), "dose").values["difference_percent"]
    check = check_of(judged(clinic, tmp_path, small, (small, {"edit": scaled(factor)})), "dose")
    assert (check.outcome, check.values["limit_percent"]) == ("review", 3)
    assert check.values["difference_percent"] == pytest.approx(100 * (factor - 1) + right, abs=0.7)


@pytest.mark.parametrize("linac", ["clinic", "elekta"])
def test_parts_are_added_only_if_each_shows_its_own(request, tmp_path, linac):
    clinic = request.getfixturevalue(linac)
    parts = judged(clinic, tmp_path / "parts", ARC, between_mu(ARC, 0, 70), between_mu(ARC, 70, 200))
    assert (parts.verdict, len(parts.images)) == ("pass", 2)
    halves = judged(clinic, tmp_path / "halves", ARC, times(ARC, 0.5), times(ARC, 0.5))
    assert halves.verdict != "pass" and len(halves.images) < 2


def test_two_whole_arcs_of_one_aperture_are_told_by_their_angles(clinic, tmp_path):
    conformal = replace(SQUARE, gantry_deg=np.array([170.0, 32]))
    beam = judged(clinic, tmp_path, conformal, times(conformal, 0.5), times(conformal, 0.5))
    assert objections(beam) == {"gantry_differs"}


@pytest.mark.parametrize(
    "first",
    [
        (ARC, {"edit": scaled(1.08)}),
        (times(ARC, 0.5), {}),
        (ARC, {"gantry_deg": 170}),
        (ARC, {"sid_mm": 1200}),
    ],
)
def test_a_good_repeat_does_not_undo_a_bad_delivery(clinic, tmp_path, first):
    beam = judged(clinic, tmp_path, ARC, first, ARC)
    assert (beam.verdict, beam.pass_rate_percent) == ("review", 100)
    (earlier,), check = beam.earlier_deliveries, check_of(beam, "earlier_delivery")
    assert earlier.verdict == check.values["verdict"] != "pass"
    assert (
        [image.file for image in beam.earlier_images] == [check.values["file"]] == [str(tmp_path / "0.dcm")]
    )


@pytest.mark.parametrize("linac", ["clinic", "elekta"])
def test_a_beam_that_stopped_and_was_then_given_whole_passes_and_lists_the_stop(request, tmp_path, linac):
    beam = judged(request.getfixturevalue(linac), tmp_path, ARC, between_mu(ARC, 0, 150), ARC)
    check = check_of(beam, "earlier_delivery")
    assert (beam.verdict, check.code, check.values["delivered_mu"]) == (
        "pass",
        "stopped",
        pytest.approx(150, abs=2),
    )


def test_a_stop_does_not_excuse_a_fault_before_it(clinic, tmp_path):
    beam = judged(clinic, tmp_path, ARC, (between_mu(ARC, 0, 150), {"edit": scaled(1.08)}), ARC)
    assert objections(beam) == {"did_not_pass"}


def test_two_good_deliveries_pass(clinic, tmp_path):
    beam = judged(clinic, tmp_path, SQUARE, SQUARE, SQUARE)
    assert (beam.verdict, beam.earlier_deliveries[0].verdict) == ("pass", "pass")


@pytest.mark.parametrize(
    ("hours", "has_time", "outcome"),
    [
        (-90 * 24, False, "review"),
        (-24, False, "review"),
        (-3, True, "review"),
        (-1, True, "not_checked"),
        (0, False, "not_checked"),
        (1, True, "passed"),
        (30 * 24, False, "passed"),
    ],
)
def test_an_image_that_is_older_than_its_plan_does_not_pass(elekta, tmp_path, hours, has_time, outcome):
    def dated(plan):
        plan.RTPlanDate, plan.RTPlanTime = f"{MORNING:%Y%m%d}", f"{MORNING:%H%M%S}" * has_time

    judged(elekta, tmp_path, SQUARE, (SQUARE, {"taken_at": MORNING + timedelta(hours=hours)}))
    edit_dicom(tmp_path / "plan.dcm", dated)
    result = elekta.verify(tmp_path)
    (beam,) = result.beams
    assert (check_of(beam, "date").outcome, beam.verdict == "pass") == (outcome, outcome != "review")
    (paired,) = elekta.verify(tmp_path, only_plan=result.plan.uid, pairings={"0.dcm": 1}).beams
    assert check_of(paired, "date").outcome == outcome


@pytest.mark.parametrize(
    ("patient", "outcome"),
    [
        (Patient("", "Other^Person"), "review"),
        (Patient("", "Test^Paula"), "review"),
        (Patient("P1", "Other^Person"), "review"),
        (Patient("", "PHÄNTOM, test"), "passed"),
        (Patient("P1", "Test^P."), "passed"),
        (Patient("", "T^P"), "not_checked"),
        (Patient("", ""), "not_checked"),
    ],
)
def test_an_image_with_another_patients_name_does_not_pass(elekta, tmp_path, patient, outcome):
    beam = judged(elekta, tmp_path, SQUARE, (SQUARE, {"patient": patient}))
    assert (check_of(beam, "patient").outcome, beam.verdict == "pass") == (outcome, outcome != "review")
    assert "Other" not in beam.model_dump_json()


def test_another_linacs_image_passes_only_under_one_of_the_machines_other_names(clinic, tmp_path):
    beam = judged(clinic, tmp_path / "x", SQUARE, (SQUARE, {"machine_name": "TB2"}))
    assert (beam.verdict, objections(beam)) == ("review", {"other_linac"})
    assert (
        changed_machine(tmp_path / "linac", clinic, other_names=(" tb2",)).verify(tmp_path / "x").verdict
        == "pass"
    )


def test_what_an_elekta_header_lacks_is_named_on_the_first_page(elekta, tmp_path):
    elekta.case(tmp_path / "x", [SQUARE])
    result = elekta.verify(tmp_path / "x", tmp_path / "out")
    unchecked = {check.name: check for check in result.checks if check.outcome == "not_checked"}
    assert result.verdict == "pass" and {"energy", "gantry", "collimator", "jaws", "mu", "linac"} <= set(
        unchecked
    )
    (page,) = (tmp_path / "out").glob("*.html")
    first_page = page.read_text("utf-8").partition("<section")[0]
    shown = " ".join(run("verify", tmp_path / "x", "--machine", elekta.folder).stdout.split())
    assert all(unchecked[name].text in text for name in ("energy", "gantry") for text in (first_page, shown))
    assert "90° / –" in first_page and "6x 90° / –" in shown


def test_the_users_word_is_no_check_of_the_energy(elekta, tmp_path):
    elekta.case(tmp_path, [SQUARE])
    shown = run("verify", tmp_path, "--machine", elekta.folder, "--quality", "6x", "--json")
    assert {c["name"]: c["outcome"] for c in json.loads(shown.stdout)["checks"]}["energy"] == "not_checked"


def test_a_beam_of_a_quality_that_is_not_commissioned_says_so(elekta, tmp_path):
    elekta.case(tmp_path, [SQUARE, make_beam(jaws_x=(0, 40), number=2, quality=BeamQuality(10, False))])
    second = elekta.verify(tmp_path).beams[1]
    assert (second.verdict, [check.code for check in second.checks]) == (
        "not_evaluated",
        ["not_commissioned"],
    )


@pytest.mark.parametrize(
    ("changes", "code", "verdict"),
    [
        ({}, "sound", "pass"),
        ({"images": 2}, "weak", "pass"),
        ({"failed_panel_checks": ("uniformity",)}, "weak", "pass"),
        ({"failed_panel_checks": ("repeatability",)}, "failed", "review"),
        ({"misfit_images": 3, "left_out_images": 2}, "failed", "review"),
        ({"modulated_images": 0}, "leaves_not_commissioned", "review"),
    ],
)
def test_a_weak_or_failed_commissioning_is_in_the_result(clinic, tmp_path, changes, code, verdict):
    sound = {
        "images": 9,
        "modulated_images": 4,
        "misfit_images": 0,
        "left_out_images": 0,
        "failed_panel_checks": (),
    }
    model = clinic.machine.qualities["6x"]
    calibration = model.calibration.model_copy(update={"record": CommissioningRecord(**sound | changes)})
    other = changed_machine(
        tmp_path / "linac", clinic, qualities={"6x": model.model_copy(update={"calibration": calibration})}
    )
    beam = judged(other, tmp_path / "x", ARC)
    assert (check_of(beam, "commissioning").code, beam.verdict) == (code, verdict)


def test_more_mu_are_not_called_a_wrong_output(clinic, tmp_path):
    beam = judged(clinic, tmp_path, SQUARE, times(SQUARE, 1.1))
    assert "mu_differ" in objections(beam) and not beam.findings


def test_the_patch_limits_are_the_machines_and_hold_for_gamma_too(clinic, tmp_path):
    def hole(values, grid):
        values[70:85, 70:85] *= 0.5
        return values

    beam = judged(clinic, tmp_path / "x", SQUARE, (SQUARE, {"edit": hole}))
    assert beam.pass_rate_percent > 95 and "gamma_fails_locally" in objections(beam)
    limits = PatchLimits(area_mm2=2000, severe_area_mm2=2000)
    result = changed_machine(tmp_path / "linac", clinic, criteria=Criteria(patches=limits)).verify(
        tmp_path / "x"
    )
    assert result.criteria.patches == limits and "gamma_fails_locally" not in objections(result)
    for command, file in (("predict", "plan.dcm"), ("convert", "0.dcm")):
        run(command, tmp_path / "x" / file, "--machine", clinic.folder, "--out", tmp_path / command)
    compared = json.loads(run("gamma", tmp_path / "predict", tmp_path / "convert", "--json").stdout)
    assert [c["code"] for c in compared["checks"] if c["outcome"] == "review"] == ["gamma_fails_locally"]


def in_two_exposures(image, first_mu, second_mu, **second):
    items = [copy.deepcopy(image.ExposureSequence[0]) for _ in range(2)]
    items[0].MetersetExposure, items[1].MetersetExposure = first_mu, second_mu
    for keyword, value in second.items():
        setattr(items[1], keyword, value)
    image.ExposureSequence = items


def with_mu_outside_the_exposure(image):
    del image.ExposureSequence[0].MetersetExposure
    image.MetersetExposure = 97


@pytest.mark.parametrize(
    ("change", "verdict", "codes"),
    [
        (lambda image: in_two_exposures(image, 60, 40), "pass", set()),
        (lambda image: in_two_exposures(image, 60, 37), "review", {"mu_differ"}),
        (lambda image: in_two_exposures(image, 60, 40, GantryAngle=10), "review", {"gantry_differs"}),
        (lambda image: in_two_exposures(image, 60, 40, KVP=10000), "not_evaluated", set()),
        (lambda image: setattr(image, "GantryAngle", 10), "pass", set()),
        (with_mu_outside_the_exposure, "review", {"mu_differ"}),
    ],
)
def test_the_exposure_sequence_is_read_whole(clinic, tmp_path, change, verdict, codes):
    clinic.case(tmp_path, [SQUARE])
    edit_dicom(tmp_path / "1.dcm", change)
    (beam,) = clinic.verify(tmp_path).beams
    assert (beam.verdict, objections(beam)) == (verdict, codes)


@pytest.mark.parametrize(
    ("share", "factor", "taken_out"), [(0.001, 1, True), (0.001, 1.05, True), (0.01, 1, False)]
)
def test_a_small_even_background_is_taken_out_and_hides_no_error(clinic, tmp_path, share, factor, taken_out):
    """The background is a share of the open field's signal."""
    slit = make_beam((_MIDDLE - 1, _MIDDLE + 1), mu=500.0)
    beam = judged(clinic, tmp_path, slit, (slit, {"edit": lambda values, grid: factor * values + 5 * share}))
    assert (beam.background_taken_out_gy > 0, beam.verdict == "pass") == (
        taken_out,
        taken_out and factor == 1,
    )
    assert not taken_out or beam.dose_ratio == pytest.approx(factor, abs=0.01)


def test_a_stuck_leaf_is_never_named_beyond_its_reach(clinic, tmp_path):
    def dim_one_row(values, grid):
        return values * np.where((grid.y_mm[:, None] > 0) & (grid.y_mm[:, None] < 5), 0.1, 1)

    wide = make_beam((-50, 50))
    beam = judged(clinic, tmp_path, wide, (wide, {"edit": dim_one_row}))
    assert beam.verdict != "pass" and beam.findings
    assert all(abs(finding.value) < 150 for finding in beam.findings if finding.kind == "stuck_leaf")
