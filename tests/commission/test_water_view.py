"""The chamber's measurements of the leaves, small fields, and two layers of leaves."""

from dataclasses import replace

import numpy as np
import pytest
from builders import SIX_MV, make_beam
from clinic import Clinic, run

from epidverify.api.commission import commission
from epidverify.commission.water_view import beam_in_water, chamber_readings, known_response, output_factors
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.quality import BeamQuality
from epidverify.formats.plans.write import write_plan
from epidverify.machine.beam import BeamDataRecord, ChamberLeaves
from epidverify.machine.folder import load_machine
from epidverify.predict.dose import Phantom, axis_dose_gy, reference_gy_per_mu
from epidverify.predict.generic import generic_model
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.detector import on_axis
from epidverify.simulate.plans import plan_of

LAYERS = make_beam((0, 1)).layers
TYPICAL = generic_model(SIX_MV, LAYERS)
SEEN = known_response(SIX_MV, LAYERS).seen(TYPICAL)
HEADER = "quality,leaf_transmission_percent,dosimetric_leaf_gap_mm,depth_mm,ssd_mm\n"


def with_data(**values):
    return TYPICAL.model_copy(update={"beam_data": BeamDataRecord(**values)})


def from_tank(**values):
    return with_data(**values).model_copy(update={"from_beam_data": True})


def chamber(**values):
    return with_data(chamber=ChamberLeaves(depth_mm=50, ssd_mm=950, **values))


def test_without_a_chamber_the_known_response_leads_to_water():
    beam, response = beam_in_water(SEEN, TYPICAL, SIX_MV, LAYERS)
    assert beam.leaves.transmission == pytest.approx(SEEN.leaves.transmission / 0.8)
    assert reference_gy_per_mu(beam) == pytest.approx(reference_gy_per_mu(TYPICAL))
    assert reference_gy_per_mu(response.seen(beam)) == pytest.approx(reference_gy_per_mu(TYPICAL))


@pytest.mark.parametrize("given", [(1.1, 0.15), (1.1, None), (None, -0.15)])
def test_the_chamber_sets_the_leaves_in_water_and_leaves_the_panels_view(given):
    percent, gap_mm = chamber_readings(TYPICAL, SIX_MV, LAYERS)
    wanted = percent * (given[0] or 1), gap_mm + (given[1] or 0)
    prior = chamber(transmission_percent=given[0] and wanted[0], dosimetric_gap_mm=given[1] and wanted[1])
    beam, response = beam_in_water(SEEN, prior, SIX_MV, LAYERS)
    assert chamber_readings(beam, SIX_MV, LAYERS) == pytest.approx(wanted, abs=0.01)
    assert response.seen(beam).leaves.gap_mm == pytest.approx(SEEN.leaves.gap_mm)


@pytest.mark.parametrize("wrong", [{"dosimetric_gap_mm": 0.13}, {"transmission_percent": 0.5}])
def test_a_chamber_value_that_the_images_contradict_is_refused(wrong):
    with pytest.raises(InputError, match="quality and units"):
        beam_in_water(SEEN, chamber(**wrong), SIX_MV, LAYERS)


@pytest.mark.parametrize("data", [{"smallest_field_mm": 5}, {"smallest_field_mm": 30, "profiles": 6}])
def test_a_small_field_or_a_profile_tells_the_panels_blur_from_the_sources(data):
    blurred = SEEN.model_copy(update={"source_sigma_mm": np.hypot(SEEN.source_sigma_mm, 0.7)})
    (true,) = output_factors(TYPICAL, [5], LAYERS)
    without, measured = (
        output_factors(beam_in_water(blurred, prior, SIX_MV, LAYERS)[0], [5], LAYERS)[0]
        for prior in (TYPICAL, from_tank(**data))
    )
    assert without < 0.95 * true and measured == pytest.approx(true, rel=0.005)


def test_the_tanks_doses_stay_when_the_images_change_the_head():
    head = SEEN.head_scatter
    seen = SEEN.model_copy(
        update={"head_scatter": head.model_copy(update={"broad_weight": 0.7 * head.broad_weight})}
    )
    sides_mm, deep = [25, 40, 120, 240], Phantom(150, 850)
    generic, (kept, response) = (
        beam_in_water(seen, TYPICAL, SIX_MV, LAYERS)[0],
        beam_in_water(seen, from_tank(), SIX_MV, LAYERS),
    )
    tank = output_factors(TYPICAL, sides_mm, LAYERS)
    assert output_factors(generic, sides_mm, LAYERS) != pytest.approx(tank, abs=0.005)
    assert output_factors(kept, sides_mm, LAYERS) == pytest.approx(tank, abs=0.002)
    assert reference_gy_per_mu(kept, deep) == pytest.approx(reference_gy_per_mu(TYPICAL, deep), rel=0.005)
    assert reference_gy_per_mu(response.seen(kept)) == pytest.approx(reference_gy_per_mu(TYPICAL), rel=1e-3)


def test_thick_leaves_harden_the_beam_more():
    agility = virtual_linac("agility").open_field(100).layers
    assert known_response(SIX_MV, agility).leaves < known_response(SIX_MV, LAYERS).leaves - 0.03


def commission_leaves(folder, rows):
    (folder / "leaves.csv").write_text(HEADER + rows)
    write_plan(folder / "plan.dcm", plan_of([make_beam((0, 1))], "template"))
    return run("commission", folder / "leaves.csv", folder / "plan.dcm", "--out", folder / "linac")


def test_the_table_of_leaves_alone_gives_a_machine_that_predicts_them(tmp_path):
    assert commission_leaves(tmp_path, "6x,1.45,1.7,50,950\n").exit_code == 0
    beam = load_machine(tmp_path / "linac").machine.qualities["6x"].beam
    assert chamber_readings(beam, SIX_MV, LAYERS) == pytest.approx((1.45, 1.7), abs=0.02)
    assert not beam.from_beam_data


@pytest.mark.parametrize("with_plan", [False, True])
def test_images_of_still_fields_keep_the_chambers_values(tmp_path, monkeypatch, with_plan):
    monkeypatch.setattr("epidverify.api.commission.commissioning_page", lambda *_: "")
    assert commission_leaves(tmp_path, "6x,1.6,2.0,50,950\n").exit_code == 0
    clinic = Clinic(tmp_path / "truth", pixels=Grid(-49.5, -49.5, 1, 1, 100, 100))
    square = make_beam((-60, 60), jaws_x=(-25, 25), jaws_y=(-25, 25))
    plan = clinic.plan(tmp_path / "in", [square]) if with_plan else None
    clinic.deliver(tmp_path / "in/square.dcm", plan, square)
    beam = commission([tmp_path / "in"], tmp_path / "linac").machine.qualities["6x"].beam
    assert chamber_readings(beam, SIX_MV, LAYERS) == pytest.approx((1.6, 2.0), abs=0.05)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("6x,0.0145,1.7,50,950\n", "in percent"),
        ("6x,,,50,950\n", "neither"),
        ("6x,1.4,1.7,5,95\n", "in mm"),
        ("6x,1.4,1.7,50,950\n6X,1.5,1.7,50,950\n", "line 2"),
    ],
)
def test_a_wrong_table_of_leaves_names_its_cause(tmp_path, rows, cause):
    outcome = commission_leaves(tmp_path, rows)
    assert outcome.exit_code and cause in " ".join(outcome.output.split())
    assert not (tmp_path / "linac" / "machine.toml").exists()


def test_two_level_tips_pass_less_than_one_in_the_model_as_in_the_simulator():
    linac, quality = virtual_linac("halcyon"), BeamQuality(6, True)
    square = linac.open_field(100)
    ends = np.array([[-30.0], [30.0]])

    def swept(*moving):
        layers = [
            replace(layer, bank1_mm=ends - 2 + 0 * layer.bank1_mm, bank2_mm=ends + 2 + 0 * layer.bank1_mm)
            if index in moving
            else layer
            for index, layer in enumerate(square.layers)
        ]
        return replace(square, layers=tuple(layers))

    model = generic_model(quality, square.layers)
    true = on_axis(linac.dose(swept(0)).gy) / on_axis(linac.dose(swept(0, 1)).gy)
    assert true > 1.1
    assert axis_dose_gy(swept(0), model) / axis_dose_gy(swept(0, 1), model) == pytest.approx(true, abs=0.04)
