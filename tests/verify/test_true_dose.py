"""What makes the Gy true: the panel's view of the beam, the correction from the plan, and the background."""

from dataclasses import replace

import numpy as np
import pytest
from builders import MILLENNIUM, make_beam, times
from clinic import SMALL_PANEL, Clinic, check_of
from hypothesis import given
from hypothesis import strategies as st

import epidverify
from epidverify.compare.background import DARK_DRIFT, background_gy
from epidverify.convert.correction import corrected
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.resample import area_average
from epidverify.machine.beam import BeamDataRecord
from epidverify.machine.folder import save_machine
from epidverify.machine.spectrum import SpectralResponse
from epidverify.predict.dose import predict_dose
from epidverify.verify.checks.absolute_dose import absolute_dose_check

RESPONSE = SpectralResponse(leaves=0.65, scatter=1.15, gap_mm=0.3, falloff=0.05, blur_mm2=0.2, scale=0.99)
CENTRE = Grid(0, 0, 30, 30, 1, 1)


def sweep(gap_mm=10.0):
    centres = np.linspace(-50, 50, 11)[:, None]
    return make_beam((centres - gap_mm / 2, centres + gap_mm / 2), 300, (-40, 40), (-40, 40))


def at_centre(dose):
    return area_average(dose.gy, dose.grid, CENTRE).item()


def with_models(clinic, panel=(), beam=()):
    clinic.panel_model = clinic.panel_model.model_copy(update=dict(panel))
    clinic.beam_model = clinic.beam_model.model_copy(update=dict(beam))
    model = clinic.machine.qualities["6x"]
    calibration = model.calibration.model_copy(update={"panel": clinic.panel_model})
    model = model.model_copy(update={"beam": clinic.beam_model, "calibration": calibration})
    save_machine(
        clinic.machine.model_copy(update={"format_version": 2, "qualities": {"6x": model}}), clinic.folder
    )
    return clinic


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    plain = Clinic(tmp_path_factory.mktemp("linac"), pixels=SMALL_PANEL)
    return with_models(plain, {"spectrum": RESPONSE, "ghosting_mu": 0.3})


def converted(clinic, path, delivered, planned):
    return at_centre(epidverify.convert_image(clinic.deliver(path, None, delivered), clinic.folder, planned))


def test_the_plan_adds_the_dose_that_the_panel_misses(clinic, tmp_path):
    true_gy = at_centre(predict_dose(sweep(), clinic.beam_model))
    assert converted(clinic, tmp_path / "a.dcm", sweep(), None) < 0.95 * true_gy
    assert converted(clinic, tmp_path / "a.dcm", sweep(), sweep()) == pytest.approx(true_gy, rel=0.003)
    clinic.case(tmp_path / "case", [sweep()])
    (beam,) = clinic.verify(tmp_path / "case").beams
    assert (beam.verdict, beam.dose_ratio) == ("pass", pytest.approx(1, abs=0.003))
    assert 5 < check_of(beam, "correction").values["added_percent"] < 9


@pytest.mark.parametrize("gap_mm", [3, 10])
@pytest.mark.parametrize("fault", ["output", "gap", "stop"])
def test_an_error_reaches_the_corrected_dose_at_its_size(clinic, tmp_path, gap_mm, fault):
    planned = sweep(gap_mm)
    faulty = {"output": times(planned, 1.05), "gap": sweep(gap_mm + 1), "stop": times(planned, 0.5)}[fault]
    true, shown = (
        [at_centre(predict_dose(beam, clinic.beam_model)) for beam in (planned, faulty)],
        [converted(clinic, tmp_path / "a.dcm", beam, planned) for beam in (planned, faulty)],
    )
    assert 0.9 < np.diff(shown).item() / np.diff(true).item() < 1.1


def test_a_beam_of_few_mu_is_not_read_low(clinic, tmp_path):
    short = make_beam(mu=5, jaws_x=(-30, 30), jaws_y=(-30, 30))
    true_gy = at_centre(predict_dose(short, clinic.beam_model))
    assert converted(clinic, tmp_path / "a.dcm", short, None) < 0.99 * true_gy
    assert converted(clinic, tmp_path / "a.dcm", short, short) == pytest.approx(true_gy, rel=0.003)


@given(st.floats(0.5, 1.1), st.floats(1, 1.3), st.floats(-0.3, 0.5), st.floats(0, 0.3))
def test_the_way_to_the_panels_view_and_back_changes_nothing(clinic, leaves, scatter, gap_mm, blur_mm2):
    response = SpectralResponse(leaves=leaves, scatter=scatter, gap_mm=gap_mm, blur_mm2=blur_mm2, scale=0.99)
    before, after = clinic.beam_model, response.inverse().seen(response.seen(clinic.beam_model))
    assert after.source_sigma_mm == pytest.approx(before.source_sigma_mm)
    for part, names in (
        ("leaves", ("transmission", "gap_mm", "scatter")),
        ("head_scatter", ("broad_weight",)),
    ):
        for name in names:
            assert getattr(getattr(after, part), name) == pytest.approx(getattr(getattr(before, part), name))


def test_the_blur_of_a_sagging_panel_is_taken_out():
    grid = Grid.centred(30, 0.5)

    def spot(variance_mm2):
        profile = np.exp(-(grid.x_mm**2) / 2 / variance_mm2) / np.sqrt(variance_mm2)
        return Dose(grid, np.outer(profile, np.exp(-(grid.x_mm**2) / 50)).astype(np.float32))

    sharp, blurred = spot(9), spot(9.5)
    assert corrected(blurred, sharp, sharp, (0, 0.5)).gy.max() == pytest.approx(sharp.gy.max(), rel=0.003)
    assert blurred.gy.max() < 0.98 * sharp.gy.max()


@pytest.mark.parametrize(
    ("side_mm", "smallest_mm", "code"),
    [(10, None, "small_field"), (10, 20, "small_field"), (10, 10, "confirmed"), (40, None, "confirmed")],
)
def test_a_field_under_the_commissioned_size_says_so(tmp_path, side_mm, smallest_mm, code):
    known = {"dose_is_nominal": False, "beam_data": BeamDataRecord(outputs=5, smallest_field_mm=smallest_mm)}
    clinic = with_models(Clinic(tmp_path / "linac", pixels=SMALL_PANEL), beam=known)
    clinic.case(tmp_path / "case", [make_beam(jaws_x=(-side_mm / 2, side_mm / 2))])
    check = check_of(clinic.verify(tmp_path / "case").beams[0], "absolute_dose")
    assert (check.code, check.outcome == "passed") == (code, code == "confirmed")


def absolute_dose_of(clinic, beam, **panel):
    model = clinic.machine.qualities["6x"]
    measured = clinic.beam_model.model_copy(update={"dose_is_nominal": False})
    calibration = model.calibration.model_copy(update={"panel": clinic.panel_model.model_copy(update=panel)})
    model = model.model_copy(update={"beam": measured, "calibration": calibration})
    return absolute_dose_check(model, beam, predict_dose(beam, measured))


def test_a_small_target_beside_a_large_one_is_a_small_field(clinic):
    centres = (MILLENNIUM[:-1] + MILLENNIUM[1:]) / 2
    half_mm = np.select([abs(centres + 25) < 20, abs(centres - 30) < 5], [20.0, 5.0])
    parked_mm = np.where(half_mm, 0, 80)
    check = absolute_dose_of(clinic, make_beam((parked_mm - half_mm, parked_mm + half_mm)))
    assert (check.code, check.values["width_mm"]) == ("small_field", pytest.approx(10, abs=1.5))


def test_a_machine_of_an_earlier_release_confirms_no_modulated_beams_gy(clinic):
    assert absolute_dose_of(clinic, sweep()).code == "confirmed"
    assert absolute_dose_of(clinic, make_beam(), spectrum=None).code == "confirmed"
    check = absolute_dose_of(clinic, sweep(), spectrum=None)
    assert (check.outcome, check.code) == ("not_checked", "earlier_model")


def faint_field(peak_gy):
    grid = Grid.centred(100, 0.5)
    inside = (np.abs(grid.x_mm) < 40) & (np.abs(grid.y_mm[:, None]) < 40)
    return Dose(grid, (peak_gy * inside).astype(np.float32))


def test_the_drift_of_the_panel_and_of_its_columns_is_found_in_a_faint_beam():
    planned = faint_field(0.03)
    drift = DARK_DRIFT * (1 + 0.4 * np.sign(np.sin(planned.grid.x_mm / 2)))
    found = background_gy(planned, replace(planned, gy=planned.gy + drift), 1.0, 0.2)
    assert np.abs(found - drift).mean() < 0.35 * DARK_DRIFT


@pytest.mark.parametrize(("peak_gy", "level_gy"), [(1.0, 1e-3), (0.03, 5e-3)])
def test_a_level_that_may_be_radiation_stays(peak_gy, level_gy):
    planned = faint_field(peak_gy)
    assert (
        np.abs(background_gy(planned, replace(planned, gy=planned.gy + level_gy), 1.0, 0.2)).max()
        < level_gy / 10
    )


@given(st.floats(0.5, 1.5))
def test_an_error_in_the_field_is_no_background(factor):
    planned = faint_field(0.03)
    assert not background_gy(planned, replace(planned, gy=planned.gy * factor), 1.0, 0.2).any()
