"""The fit is checked on data that `predict_dose` makes from a known model."""

from dataclasses import replace

import numpy as np
import public_beam_data as public
import pydicom
import pytest
from beam_data_samples import TABLE
from builders import SIX_MV, make_beam

from epidverify.api.commission import CommissionOptions, commission
from epidverify.commission.beam_data import compare, fit_beam_data, stage
from epidverify.commission.beam_data.tank import Tank
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.plan import Patient, Plan
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats.beam_data import BeamData, DoseSetup, OpenField, Outputs, Profile, find_beam_data
from epidverify.formats.discovery import discover
from epidverify.formats.doses.write import write_dose
from epidverify.formats.plans.read import read_plan
from epidverify.formats.plans.write import write_plan
from epidverify.machine.curves import RadialCurve
from epidverify.machine.folder import load_machine
from epidverify.predict.dose import Phantom, axis_dose_gy, predict_dose, reference_gy_per_mu
from epidverify.predict.generic import generic_model
from epidverify.predict.heads import shaped_open_field
from epidverify.report.commissioning_beam_data import beam_data_page

PRIOR = generic_model(SIX_MV)
TRUTH = PRIOR.model_copy(
    update={
        "gy_per_fluence_mu": 1.1 * PRIOR.gy_per_fluence_mu,
        "off_axis": RadialCurve(radii_mm=(0, 40, 120, 235, 260), values=(1, 1.03, 1.07, 1.07, 0.03)),
        "jaws_x": PRIOR.jaws_x.model_copy(update={"offset_mm": 0.6}),
        "head_scatter": PRIOR.head_scatter.model_copy(update={"narrow_weight": 0.06, "broad_weight": 0.035}),
    }
)
TANK = Phantom(100, 1000)


def square(size_mm, layers=()):
    return shaped_open_field(SIX_MV, size_mm, size_mm, layers)


def profile(size_mm, direction="x", model=TRUTH, layers=()):
    grid = Grid.centred(size_mm / 2 + 30, 1.0)
    gy = predict_dose(square(size_mm, layers), model, grid, TANK).gy.astype(float)
    line = {"x": gy[grid.ny // 2], "y": gy[:, grid.nx // 2], "diagonal": gy.diagonal()}[direction]
    position_mm = grid.x_mm * 1.1 * (2**0.5 if direction == "diagonal" else 1)
    field = OpenField(size_mm, size_mm)
    return Profile(SourceFile("<b>scans.mcc"), SIX_MV, 1000, field, 100, direction, position_mm, line, 0.3)


def outputs(sizes_mm=(100, 30, 60, 200, 350)):
    gy = np.array([axis_dose_gy(square(mm), TRUTH, TANK) for mm in sizes_mm])
    fields = tuple(OpenField(mm, mm) for mm in sizes_mm)
    return Outputs(SourceFile("table.csv"), SIX_MV, 1000, 100, fields, gy / gy[0], gy[0])


@pytest.fixture(scope="module")
def fit():
    mislabelled = replace(profile(90, "y"), field=OpenField(100, 100))
    return fit_beam_data(
        BeamData((profile(40), profile(100), profile(300), mislabelled, outputs())), SIX_MV, PRIOR
    )


@pytest.mark.parametrize("size_mm", [45, 150, 250])
def test_the_fit_gives_the_true_dose_at_50_mm_in_fields_that_it_did_not_see(fit, size_mm):
    grid = Grid.centred(size_mm / 2 - 10, 2.0)
    true, fitted, prior = (
        predict_dose(square(size_mm), model, grid).gy for model in (TRUTH, fit.model, PRIOR)
    )
    assert np.abs(fitted / true - 1).max() < 0.012
    assert np.abs(prior / true - 1).max() > 0.08


def test_the_fit_says_what_it_found_and_names_the_wrong_curve(fit):
    assert fit.comparisons.misfits == ["100×100 mm y profile, 100 mm deep (<b>scans.mcc)"]
    assert fit.model.from_beam_data
    assert not fit.model.dose_is_nominal
    assert "measured reference dose" in fit.model.rests_on
    assert fit.model.jaws_x.offset_mm == pytest.approx(0.6, abs=0.25)
    from_data = {value.key: value.from_data for value in fit.values}
    assert from_data["jaws_x.offset_mm"]
    assert not from_data["water.attenuation_per_m"]


def test_the_page_shows_the_misfit_and_keeps_names_as_text(fit):
    page = beam_data_page("Linac <1>", fit)
    assert "8 of 9 comparisons within tolerance" in page
    assert "&lt;b&gt;scans.mcc" in page
    assert page.count(">outside<") == 1
    assert page.count("data:image/png") == 2


@pytest.mark.parametrize("layers", [(), public.AGILITY, public.HALCYON], ids=["jaws", "Agility", "Halcyon"])
@pytest.mark.parametrize(("size_mm", "direction"), [(20, "x"), (100, "y"), (260, "x"), (200, "diagonal")])
def test_the_quick_tank_agrees_with_the_dose_engine(layers, size_mm, direction):
    model = generic_model(SIX_MV, layers)
    slow, tank = profile(size_mm, direction, model, layers), Tank(model, SIX_MV, layers, 0.3, quick=True)
    centre = slow.values[len(slow.values) // 2]
    errors = np.interp(slow.position_mm, *tank.line(slow)) - slow.values / centre
    # The engine's grid ends with the scan, and a quick diagonal has coarse corners.
    compared = slow.values > 0.9 * centre if direction == "diagonal" else slice(4, -4)
    assert np.abs(errors[compared]).max() < (0.01 if direction == "diagonal" else 0.004)
    assert tank.axis_gy_per_mu(slow.field, 100, 1000) == pytest.approx(centre, rel=0.003)


def test_each_tolerance_catches_its_own_fault():
    true = profile(100)
    x_mm = true.position_mm
    faults = (
        replace(true, values=true.values * np.where((x_mm > 15) & (x_mm < 30), 1.025, 1)),
        replace(true, position_mm=x_mm + 2.3),
        replace(true, values=true.values + 0.035 * true.values.max() * (x_mm > 75)),
    )
    clean, field, shifted, tail = compare(BeamData((true, *faults)), TRUTH, SIX_MV).profiles
    assert [one.passed for one in (clean, field, shifted, tail)] == [True, False, False, False]
    assert field.field_percent == pytest.approx(-2.44, abs=0.1)
    assert shifted.penumbra_mm == pytest.approx(2.3, abs=0.1)
    assert tail.tail_percent == pytest.approx(-3.5, abs=0.1)


def test_a_diagonal_fixes_the_off_axis_curve_into_the_corners():
    fit = fit_beam_data(BeamData((profile(400, "diagonal"),)), SIX_MV, PRIOR)
    radii_mm = np.array([60.0, 150, 220])
    assert fit.model.off_axis.at(radii_mm) == pytest.approx(TRUTH.off_axis.at(radii_mm), abs=0.015)
    assert fit.off_axis_reach_mm > 260


def test_a_mistyped_output_is_named_and_does_not_bend_the_fit():
    true = outputs()
    fit = fit_beam_data(BeamData((replace(true, factors=true.factors * [1, 1, 1, 1, 1.2]),)), SIX_MV, PRIOR)
    assert fit.comparisons.misfits == ["350×350 mm output, 100 mm deep (table.csv)"]
    assert fit.comparisons.outputs[-1].percent == pytest.approx(100 / 1.2 - 100, abs=1)


def test_scans_of_another_quality_are_refused():
    unflattened = profile(200, model=generic_model(BeamQuality(6, True)))
    with pytest.raises(InputError, match="1 of 1 profiles are far from any 6x beam"):
        fit_beam_data(BeamData((unflattened,)), SIX_MV, PRIOR)


def test_a_reference_dose_alone_sets_the_gray_and_leaves_the_head_to_the_images():
    model = fit_beam_data(BeamData((outputs((100,)),)), SIX_MV, PRIOR).model
    assert (model.from_beam_data, model.dose_is_nominal) == (False, False)
    assert reference_gy_per_mu(model, TANK) == pytest.approx(reference_gy_per_mu(TRUTH, TANK), rel=0.002)


def test_without_a_reference_dose_gy_stay_nominal():
    model = fit_beam_data(BeamData((replace(outputs((100, 30)), gy_per_mu=None),)), SIX_MV, PRIOR).model
    assert model.dose_is_nominal
    assert reference_gy_per_mu(model) == pytest.approx(reference_gy_per_mu(PRIOR))


@pytest.mark.parametrize(("factor", "cause"), [(2, "times that of a linac"), (1.05, r"differs by \+5.0 %")])
def test_a_reference_dose_that_cannot_be_right_is_refused(factor, cause):
    series = outputs((100,))
    with pytest.raises(InputError, match=cause):
        fit_beam_data(BeamData((series, replace(series, gy_per_mu=factor * series.gy_per_mu))), SIX_MV, PRIOR)


def test_beam_data_alone_gives_a_machine_that_keeps_its_dose_and_learns_its_mlc(tmp_path):
    table, out = tmp_path / "table.csv", tmp_path / "linac"
    table.write_text(TABLE)
    commission([table], out)
    assert (out / "beam-data-10fff.html").is_file()
    before = load_machine(out).machine.qualities["6x"]
    assert before.calibration is None
    assert reference_gy_per_mu(before.beam, Phantom(100, 900)) == pytest.approx(0.008125, rel=0.002)
    with pytest.raises(InputError, match="leave out --reference-dose"):
        table.write_text("\n".join(TABLE.splitlines()[:3]))
        commission([table], out, CommissionOptions(reference_gy=0.95))

    table.write_text("\n".join(TABLE.splitlines()[:2]))
    plan = written_plan(tmp_path, make_beam((-50, 50), boundaries=public.HD120[0].boundaries_mm))
    after = commission([table, plan], out, CommissionOptions(replace=True)).machine.qualities
    assert not after["6x"].beam.dose_is_nominal
    assert reference_gy_per_mu(after["6x"].beam) == pytest.approx(reference_gy_per_mu(before.beam))
    assert after["10fff"].beam.leaves.beside_transmission == 1

    calibrated = load_machine(out).machine.model_copy(
        update={"qualities": {"6x": before.model_copy(update={"calibration": "of the panel"})}}
    )
    stage.check_can_add(calibrated, BeamData((outputs((100,)),)), [SIX_MV], has_dose=False)
    with pytest.raises(InputError, match="give the commissioning images again"):
        stage.check_can_add(calibrated, BeamData((outputs((100,)),)), [], has_dose=False)


def written_plan(folder, *beams):
    write_plan(folder / "plan.dcm", Plan(SourceFile(""), "1.2.3", "Open", Patient("QA"), "1.2.4", beams))
    return folder / "plan.dcm"


def test_planes_from_a_planning_system(tmp_path):
    beams = [make_beam((-half, half), jaws_x=(-90, 90), jaws_y=(-30, 30), number=half) for half in (20, 80)]
    plan = read_plan(written_plan(tmp_path, *beams, make_beam(jaws_x=(0, 50), number=3)))
    for beam in plan.beams:
        path, dose = tmp_path / f"{beam.number}.dcm", predict_dose(beam, TRUTH)
        ids = {"plan_uid": plan.uid, "beam_number": beam.number, "study_uid": plan.study_uid}
        write_dose(path, Dose(dose.grid, dose.gy), patient=plan.patient, **ids)
    assert not find_beam_data([tmp_path], discover([tmp_path]), setup=DoseSetup(950))
    for beam in plan.beams:
        dataset = pydicom.dcmread(tmp_path / f"{beam.number}.dcm")
        dataset.Manufacturer = "A planning system"
        dataset.save_as(tmp_path / f"{beam.number}.dcm")
    inventory = discover([tmp_path])
    data = find_beam_data([tmp_path], inventory, setup=DoseSetup(depth_mm=50))
    (series,) = data.every(Outputs)
    assert [str(field) for field in series.fields] == ["160×60 mm", "40×60 mm"]
    assert any("3.dcm" in note and "not a centred rectangle" in note for note in data.notes)
    found = compare(data, TRUTH, SIX_MV, unknown_radius_mm=0.3)
    assert (len(found), found.misfits) == (6, [])
    with pytest.raises(InputError, match="lies 100 mm deep, not 50"):
        find_beam_data([tmp_path], inventory, setup=DoseSetup(900, 50))
