from dataclasses import replace

import numpy as np
import public_beam_data as public
import pytest
from builders import make_beam, real_plan
from hypothesis import given
from hypothesis import strategies as st

from epidverify.core.grid import Grid
from epidverify.core.quality import BeamQuality
from epidverify.machine.water import WaterModel
from epidverify.predict.dose import Phantom, axis_dose_gy, predict_dose, reference_gy_per_mu
from epidverify.predict.generic import generic_model
from epidverify.predict.heads import head_of, shaped_open_field

HEADS = {
    "Agility": public.AGILITY,
    "Millennium": public.MILLENNIUM,
    "HD120": public.HD120,
    "Halcyon": public.HALCYON,
    "40-pair Elekta": public.layers(np.arange(-200, 201, 10)),
    "m3": public.layers(np.linspace(-51, 51, 27)),
    "unrecognised MLC": public.layers(np.arange(-100, 101, 20)),
    "no MLC": (),
}


@pytest.mark.parametrize("name", HEADS)
def test_the_mlc_chooses_the_head(name):
    model = generic_model(BeamQuality(6, None), HEADS[name])
    assert head_of(HEADS[name]).name == name
    assert name in model.rests_on
    assert (model.leaves.beside_transmission == 1) == (name == "HD120")
    assert model.dose_is_nominal
    assert not model.from_beam_data


@given(st.floats(1, 50), st.booleans(), st.sampled_from(list(HEADS)))
def test_every_quality_has_a_plausible_dose_however_its_field_is_shaped(energy_mv, fff, name):
    quality = BeamQuality(energy_mv, fff or name == "Halcyon")
    model = generic_model(quality, HEADS[name])
    assert 0.0082 < reference_gy_per_mu(model) < 0.0112
    shaped = axis_dose_gy(shaped_open_field(quality, 100, 100, HEADS[name]), model)
    assert shaped == pytest.approx(reference_gy_per_mu(model), rel=0.006)


@pytest.mark.parametrize(("energy_mv", "percent"), [(4, 63), (6, 66.5), (10, 74), (18, 80)])
def test_a_made_up_field_has_the_usual_dose_100_mm_deep(energy_mv, percent):
    beam = make_beam(quality=BeamQuality(energy_mv, False))
    gy = axis_dose_gy(beam, generic_model(beam.quality), Phantom(100, 1000))
    assert gy == pytest.approx(percent / 100, rel=0.035)


@pytest.mark.parametrize("energy_mv", [4, 18])
def test_a_made_up_turning_collimator_gives_a_round_dose(energy_mv):
    beam = make_beam((-40, 40), collimator=[0, 90], jaws_y=(-40, 40), quality=BeamQuality(energy_mv, False))
    model = generic_model(beam.quality, beam.layers)
    gy = predict_dose(beam, model, Grid.centred(70, 1.0)).gy
    assert gy[70, 70] == pytest.approx(
        axis_dose_gy(replace(beam, collimator_deg=np.zeros(2)), model), rel=0.003
    )
    assert gy[70 + 27, 70 + 36] == pytest.approx(gy[70, 70 + 45], abs=0.025 * float(gy[70, 70]))
    assert 0.2 < gy[70, 70 + 45] / gy[70, 70] < 0.6


def test_an_unflattened_peak_narrows_with_energy():
    at_100_mm = [generic_model(BeamQuality(mv, True)).off_axis.at(100.0) for mv in (4, 6, 7, 8, 10, 15)]
    assert (np.diff(at_100_mm) < 0).all()
    assert generic_model(BeamQuality(6, None)).off_axis.at(100.0) > 1
    assert generic_model(BeamQuality(6, None), public.HALCYON).off_axis.at(100.0) < 0.8


def test_corrections_for_depth_leave_the_plane_at_50_mm_alone():
    plain = WaterModel(tpr_20_10=0.68)
    corrected = WaterModel(
        tpr_20_10=0.68, attenuation_per_m=1, off_axis_attenuation_per_m=1, scatter_growth_per_m=1
    )
    assert corrected.kernel(50) == plain.kernel(50)
    assert corrected.kernel(150).primary_weight == pytest.approx(
        plain.kernel(150).primary_weight * np.exp(-0.1)
    )
    assert corrected.off_axis_factor(np.array([0.0, 150.0]), 150) == pytest.approx([1, np.exp(-0.1)])


def test_all_public_plans_predict(real_data):
    plans = [real_plan(path) for path in (real_data / "plans").glob("*.dcm")]
    assert len(plans) == 25
    for plan in plans:
        assert all(beam.skipped for beam in plan.excluded)
        # benchmarks/prediction.py predicts every beam.
        for beam in (plan.beams[0], plan.beams[-1]):
            assert head_of(beam.layers).name != "unrecognised MLC"
            gy = predict_dose(beam, generic_model(beam.quality, beam.layers), Grid.centred(100, 4.0)).gy
            assert 0.0002 < gy.max() / beam.meterset_mu < 0.012, plan.source.name


def test_agility_against_measured_outputs_and_scans(real_data):
    outputs = public.generic_against(public.agility_outputs(real_data), "6x", public.AGILITY).outputs
    assert all(abs(output.percent) <= 1 for output in outputs if 30 <= output.field.x_mm <= 300)
    assert not public.generic_against(public.agility_scans(real_data), "6x", public.AGILITY).misfits


def test_held_out_varian_profiles(real_data):
    profiles = public.generic_against(public.varian_scans(real_data)[1], "6x", public.MILLENNIUM).profiles
    assert [profile.passed for profile in profiles] == [True] * 15


def test_held_out_halcyon_profiles(real_data):
    held_out, radius_mm = public.halcyon_scans(real_data)[1], public.HALCYON_DETECTOR_RADIUS_MM
    profiles = public.generic_against(held_out, "6fff", public.HALCYON, radius_mm).profiles
    assert len(profiles) == 15
    # The known miss, which docs/generic-models.md explains.
    assert {str(p) for p in profiles if not p.passed} <= {
        f"40×40 mm x profile, {mm} mm deep" for mm in (13, 300)
    }
    assert max(profile.penumbra_mm for profile in profiles) < 2.2


@pytest.mark.parametrize("quality", ["6x", "10x", "6fff", "10fff"])
def test_against_monaco(real_data, quality):
    percent = public.monaco_percent(real_data, quality)
    assert len(percent) == 10
    assert max(map(abs, percent.values())) <= 3


@pytest.mark.parametrize("quality", ["10x", "10fff"])
def test_against_eclipse(real_data, quality):
    assert public.eclipse_pass_percent(real_data, quality) >= 95


def test_eclipse_tells_a_wrong_model(real_data, monkeypatch):
    monkeypatch.setattr(public, "generic_model", lambda *_: generic_model(BeamQuality(6, True)))
    assert public.eclipse_pass_percent(real_data, "10fff") < 80
