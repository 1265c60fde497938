"""What a plan's file says of its linac's head, followed through to the dose."""

from dataclasses import replace

import numpy as np
import pydicom
import pytest
from builders import make_beam
from dicom_builders import edited, plan_dataset, save

from epidverify.core.grid import Grid
from epidverify.formats.plans.read import read_plan
from epidverify.formats.plans.template import read_template
from epidverify.formats.plans.write import write_plan
from epidverify.predict.dose import field_grid, predict_dose
from epidverify.predict.generic import generic_model
from epidverify.predict.heads import head_of

FORTY = make_beam((-150, 150), boundaries=np.arange(-200.0, 201, 10))
EIGHTY = np.arange(-200.0, 201, 5)


@pytest.fixture
def read(tmp_path):
    return lambda plan: read_plan(save(plan, tmp_path / "RP.dcm"))


def dose_of(beam, grid=None):
    return predict_dose(beam, generic_model(beam.quality, beam.layers), grid)


@pytest.mark.parametrize(
    ("beam_tags", "distances_mm", "planning_system", "maker"),
    [
        ({"Manufacturer": "Varian Medical Systems"}, None, "ADAC", "Varian"),
        ({"Manufacturer": "Elekta"}, None, "Varian Medical Systems", "Elekta"),
        ({"ManufacturerModelName": "2100C/D"}, None, "CMS, Inc.", "Varian"),
        ({"Manufacturer": "Other"}, (445, 367, 538), "ADAC", "Varian"),
        ({}, (426, 509, 373), "Varian Medical Systems", "Elekta"),
        ({"TreatmentMachineName": "Clinac 2"}, None, "Elekta", "Varian"),
        ({"TreatmentMachineName": "Synergy"}, None, "Varian Medical Systems", "Elekta"),
        ({}, None, "VARIAN Medical Systems", "Varian"),
        ({}, None, "CMS, Inc.", "Elekta"),
    ],
)
def test_the_maker_of_40_pairs(read, beam_tags, distances_mm, planning_system, maker):
    plan = plan_dataset(FORTY, Manufacturer=planning_system)
    item = edited(plan.BeamSequence[0], **beam_tags)
    for device, distance_mm in zip(item.BeamLimitingDeviceSequence, distances_mm or (), strict=False):
        device.SourceToBeamLimitingDeviceDistance = distance_mm
    assert head_of(read(plan).beams[0].layers).name == f"40-pair {maker}"


@pytest.mark.parametrize(("maker", "low", "high"), [("Varian", 0.02, 0.06), ("Elekta", 0.12, 0.17)])
def test_only_elektas_backup_jaws_pass_a_tenth_and_a_written_plan_keeps_its_maker(
    read, tmp_path, maker, low, high
):
    plan = plan_dataset(FORTY)
    plan.BeamSequence[0].Manufacturer = maker
    write_plan(tmp_path / "again", read(plan))
    ((on_axis, behind_jaw),) = dose_of(read_plan(tmp_path / "again").beams[0], Grid(0, 0, 2, 2, 36, 1)).gy[
        :, ::35
    ]
    assert low < behind_jaw / on_axis < high


def test_the_real_40_pair_elekta_is_known_without_its_makers_name(read, real_data):
    plan = pydicom.dcmread(real_data / "plans/pinnacle-40-pair-step-shoot.dcm", force=True)
    del plan.BeamSequence[0].Manufacturer
    for beam in read(plan).beams[:2]:
        assert (beam.layers[0].maker, beam.jaws_x_mm is None) == ("Elekta", False)
        assert generic_model(beam.quality, beam.layers).jaws_x.transmission == 0.11


@pytest.mark.parametrize(("jaws_x", "kept"), [((-200, 200), False), ((-19.5, 30), False), ((-20, 27), True)])
def test_an_agilitys_x_jaws_count_only_if_they_shape_the_field(read, jaws_x, kept):
    behind_y_jaws = np.abs(EIGHTY[1:] - 2.5) > 50
    beam = make_beam((-20, np.where(behind_y_jaws, 90, 30)), jaws_x=jaws_x, boundaries=EIGHTY)
    assert (read(plan_dataset(beam)).beams[0].jaws_x_mm is not None) == kept


@pytest.mark.parametrize(
    "name", ["plans/pinnacle-agility-step-shoot", "plans/pinnacle-agility-arcs", "patients/neck/RP"]
)
def test_pinnacles_agility_plans_are_read_as_if_they_listed_no_x_jaws(real_data, name):
    path = real_data / f"{name}.dcm"
    assert [beam.jaws_x_mm for beam in read_plan(path).beams if beam.jaws_x_mm is not None] == []
    assert read_template(path).beam.jaws_x_mm is not None


def test_a_full_turn_of_the_collimator_gives_a_round_dose_out_to_the_corners(read):
    still = make_beam(jaws_x=(0, 120), jaws_y=(0, 20))
    (beam,) = read(plan_dataset(replace(still, collimator_deg=np.array([0.0, 360])))).beams
    gy = dose_of(beam, grid := field_grid(beam, 4.0)).gy
    ring = [
        gy[np.abs(grid.y_mm - y).argmin(), np.abs(grid.x_mm - x).argmin()]
        for x, y in [(100, 0), (-100, 0), (0, -100), (-60, 80)]
    ]
    # The strip covers 20 mm of the 628 mm circle.
    assert ring == pytest.approx([20 / 628] * 4, rel=0.35) and np.ptp(ring) < 0.05 * ring[0]
