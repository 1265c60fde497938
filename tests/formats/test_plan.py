from dataclasses import replace

import numpy as np
import pydicom
import pytest
from builders import MILLENNIUM, l_shaped_beam, make_beam, real_plan
from dicom_builders import dataset, edited, fraction_group, plan_dataset, save
from pydicom import uid

from epidverify.core.errors import InputError
from epidverify.core.plan import LeafLayer
from epidverify.core.quality import BeamQuality
from epidverify.formats.options import ReadOptions
from epidverify.formats.plans.read import read_plan


@pytest.fixture
def read(tmp_path):
    return lambda plan, **word: read_plan(save(plan, tmp_path / "RP.dcm"), ReadOptions(**word))


def sweep(points=5, **options):
    left = np.linspace(-40, 30, points)[:, None]
    return make_beam((left, left + 10), **options)


def points_of(plan):
    return plan.BeamSequence[0].ControlPointSequence


def test_no_preamble_no_file_meta_and_no_extension(tmp_path):
    path = save(plan_dataset(l_shaped_beam()), tmp_path / "plan", bare=True)
    assert path.read_bytes()[:2] == b"\x08\x00"
    (beam,) = read_plan(path).beams
    np.testing.assert_array_equal(beam.layers[0].bank2_mm, l_shaped_beam().layers[0].bank2_mm)
    assert beam.collimator_deg.tolist() == [30, 30]


def test_values_stated_only_where_they_change_are_carried_device_by_device(read):
    jaws_y = [(-50, 50)] * 2 + [(-20, 30)] * 3
    plan = plan_dataset(sweep(jaws_y=jaws_y, collimator=[10, 10, 10, 15, 15]))
    for index, point in enumerate(points_of(plan)[1:], 1):
        _, y, leaves = point.BeamLimitingDevicePositionSequence
        point.BeamLimitingDevicePositionSequence = [leaves, y] if index == 2 else [leaves]
        edited(
            point, NominalBeamEnergy=..., GantryAngle=..., BeamLimitingDeviceAngle=15 if index == 3 else ...
        )
    (beam,) = read(plan).beams
    assert beam.jaws_x_mm.tolist() == [[-50, 50]] * 5
    assert beam.jaws_y_mm.tolist() == [list(pair) for pair in jaws_y]
    assert beam.collimator_deg.tolist() == [10, 10, 10, 15, 15]


def test_step_and_shoot_typed_static_may_state_each_segment_once(read):
    left = np.array([[-40], [-40], [10], [10]])
    plan = plan_dataset(make_beam((left, left + 10), mu=[0, 30, 30, 100]))
    plan.BeamSequence[0].BeamType = "STATIC"
    for point in points_of(plan)[1::2]:
        del point.BeamLimitingDevicePositionSequence
    (beam,) = read(plan).beams
    assert beam.layers[0].bank1_mm[:, 0].tolist() == [-40, -40, 10, 10]
    assert beam.step_mu.tolist() == [30, 0, 70]


def test_mu_are_joined_by_beam_number_across_groups(read):
    plan = plan_dataset(*(make_beam(number=number) for number in (9, 0, 4, 7)))
    plan.BeamSequence[0].TreatmentDeliveryType = "SETUP"
    plan.FractionGroupSequence = [
        fraction_group({4: 44, 9: None, 0: 10}, 2, fractions=25),
        fraction_group({7: 77, 4: 44}, 5, fractions=5),
    ]
    found = read(plan)
    assert [(b.number, b.meterset_mu, b.fraction_group, b.fractions) for b in found.beams] == [
        (0, 10, 2, 25),
        (4, 44, 2, None),
        (7, 77, 5, 5),
    ]
    assert [(beam.number, beam.skipped) for beam in found.excluded] == [(9, True)]


@pytest.mark.parametrize("final", [100, 240])
def test_the_final_weight_is_divided_out(read, final):
    plan = plan_dataset(sweep(mu=240.0))
    plan.BeamSequence[0].FinalCumulativeMetersetWeight = final
    for point in points_of(plan):
        point.CumulativeMetersetWeight *= final
    assert read(plan).beams[0].cumulative_mu.tolist() == [0, 60, 120, 180, 240]


@pytest.mark.parametrize(
    "angles", [[350, 358, 366, 358, 350], [181, 539], [179, -179], [10, 250, 10], [20, 20, 20]]
)
def test_angles_are_unwrapped_by_their_direction(read, angles):
    (beam,) = read(plan_dataset(sweep(len(angles), gantry=angles, collimator=angles))).beams
    assert beam.gantry_deg.tolist() == beam.collimator_deg.tolist() == angles


def test_a_full_circle_in_two_control_points(read):
    assert read(plan_dataset(make_beam(gantry=[180, 540]))).beams[0].gantry_deg.tolist() == [180, 540]


@pytest.mark.parametrize("angles", [[10, 370], [10, -350], [0, 360, 360, 0], [0, 90, 450]])
def test_equal_collimator_angles_with_a_direction_are_a_full_turn(read, angles):
    assert (
        read(plan_dataset(sweep(len(angles), collimator=angles))).beams[0].collimator_deg.tolist() == angles
    )


def test_a_full_circle_of_the_gantry_among_other_control_points(read):
    angles = [180, 180, -180]
    assert read(plan_dataset(sweep(3, gantry=angles))).beams[0].gantry_deg.tolist() == angles


def test_a_pause_in_a_turn_of_many_steps_is_no_full_turn(read):
    angles = [0, 2, 4, 4, 4, 6, 8, 10, 12, 14]
    plan = plan_dataset(sweep(10, gantry=angles, collimator=angles))
    for point in points_of(plan)[1:]:
        edited(point, GantryRotationDirection=..., BeamLimitingDeviceRotationDirection=...)
    (beam,) = read(plan).beams
    assert beam.gantry_deg.tolist() == beam.collimator_deg.tolist() == angles


@pytest.mark.parametrize(("points", "angle"), [(2, ...), (20, 0)])
def test_a_direction_that_the_collimators_angles_do_not_bear_out_excludes_the_beam(read, points, angle):
    plan = plan_dataset(sweep(points))
    points_of(plan)[0].BeamLimitingDeviceRotationDirection = "CW"
    for point in points_of(plan)[1:]:
        edited(point, BeamLimitingDeviceAngle=angle, BeamLimitingDeviceRotationDirection=...)
    assert "says that the collimator turns" in read(plan).excluded[0].reason


def test_devices_are_read_from_the_file(read):
    def layer(axis, boundaries):
        return LeafLayer(axis, boundaries, np.full((2, 2), -9.999), np.full((2, 2), 10.0))

    for layers in ((layer("y", [-7, 0.5, 3]),), (layer("x", [-10, 0, 10]), layer("x", [-15, -5, 5]))):
        (beam,) = read(plan_dataset(replace(make_beam(jaws_x=None), layers=layers))).beams
        assert beam.jaws_x_mm is None
        assert [(a.axis, a.boundaries_mm.tolist(), a.bank1_mm[0, 0]) for a in beam.layers] == [
            (a.axis, a.boundaries_mm.tolist(), -9.999) for a in layers
        ]


def test_leaves_that_cross_by_a_rounding_error_meet(read):
    (layer,) = read(plan_dataset(make_beam((5.1, 4.9)))).beams[0].layers
    assert layer.bank1_mm[0, 0] == layer.bank2_mm[0, 0] == 5


def test_an_absent_fluence_mode_stays_open_until_the_user_says(read):
    plan = plan_dataset(make_beam(quality=BeamQuality(6, None)), make_beam(number=2))
    assert [beam.quality.fff for beam in read(plan).beams] == [None, False]
    assert [beam.quality.fff for beam in read(plan, quality=BeamQuality(6, True)).beams] == [True, False]


def device(kind):
    return dataset(RTBeamLimitingDeviceType=kind, NumberOfLeafJawPairs=1)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"RadiationType": "ELECTRON"}, "electron"),
        ({"RadiationType": "PROTON"}, "proton"),
        ({"NumberOfWedges": 1}, "wedge"),
        ({"WedgeSequence": [dataset(WedgeType="DYNAMIC")]}, "wedge"),
        ({"NumberOfBlocks": 1}, "block"),
        ({"CompensatorSequence": [dataset(CompensatorNumber=1)]}, "compensator"),
        ({"ApplicatorSequence": [dataset(ApplicatorID="CC10")]}, "cone"),
        ({"PrimaryDosimeterUnit": "MINUTE"}, "helical"),
        ({"PrimaryFluenceModeSequence": [dataset(FluenceMode="NON_STANDARD", FluenceModeID="SRS")]}, "SRS"),
        ({"BeamLimitingDeviceSequence": [device("IRIS")]}, "IRIS"),
        ({"BeamLimitingDeviceSequence": [device("MLCX"), device("MLCX")]}, "two collimating devices"),
        ({"EnhancedRTBeamLimitingDeviceDefinitionFlag": "YES"}, "enhanced"),
        ({"NumberOfControlPoints": 6}, "5 of its 6"),
        ({"NumberOfControlPoints": 50_000}, "limits"),
        ({"FinalCumulativeMetersetWeight": 2}, "end at 1 of 2"),
    ],
)
def test_an_unsupported_beam_is_excluded_and_the_others_are_read(read, tags, cause):
    plan = plan_dataset(sweep(), make_beam(number=2))
    edited(plan.BeamSequence[0], **tags)
    found = read(plan)
    (excluded,) = found.excluded
    assert cause in excluded.reason
    assert (excluded.name, excluded.skipped, found.beams[0].number) == ("Beam 1", False, 2)


def test_bolus_a_retracted_wedge_and_a_setup_label_on_a_treatment_do_not_exclude(read):
    plan = plan_dataset(sweep())
    edited(plan.BeamSequence[0], NumberOfBoli=1, NumberOfWedges=1, TreatmentDeliveryType="SETUP")
    plan.BeamSequence[0].WedgeSequence = [dataset(WedgeType="MOTORIZED")]
    points_of(plan)[0].WedgePositionSequence = [dataset(WedgePosition="OUT")]
    assert len(read(plan).beams) == 1
    points_of(plan)[2].WedgePositionSequence = [dataset(WedgePosition="IN")]
    assert "wedge" in read(plan).excluded[0].reason


def test_only_a_beam_without_mu_can_be_marked_as_setup(read):
    plan = plan_dataset(make_beam(), make_beam(number=2))
    plan.FractionGroupSequence = [fraction_group({1: 100, 2: None})]
    assert [(beam.number, beam.skipped) for beam in read(plan).excluded] == [(2, False)]
    assert [(beam.number, beam.skipped) for beam in read(plan, setup_beams={1, 2}).excluded] == [(2, True)]


def test_conflicts_and_losses_exclude_the_beam(read):
    plan = plan_dataset(sweep(), make_beam(number=2), make_beam((8, -8), number=3))
    plan.FractionGroupSequence = [fraction_group({1: 100, 2: 50, 3: 9, 4: 9}), fraction_group({2: 60}, 2)]
    del points_of(plan)[2].BeamLimitingDevicePositionSequence[2]
    reasons = {beam.number: beam.reason for beam in read(plan).excluded if not beam.skipped}
    for number, cause in enumerate(["point 2 lacks", "different MU", "cross by 16", "not describe"], 1):
        assert cause in reasons[number]


def test_ion_and_brachytherapy_plans_name_their_beams(read):
    ion = plan_dataset(SOPClassUID=uid.RTIonPlanStorage, BeamSequence=...)
    ion.IonBeamSequence = [dataset(BeamNumber=1, BeamName="Spot", RadiationType="PROTON")]
    assert [(beam.name, beam.reason[:6]) for beam in read(ion).excluded] == [("Spot", "proton")]
    brachy = plan_dataset(BeamSequence=..., FractionGroupSequence=...)
    brachy.ApplicationSetupSequence = [dataset(ApplicationSetupNumber=1)]
    assert "brachytherapy" in read(brachy).excluded[0].reason


def test_a_plan_past_the_limit_or_with_a_number_twice_is_refused(read):
    with pytest.raises(InputError, match="two beams have the number 1"):
        read(plan_dataset(make_beam(), make_beam()))
    plan = plan_dataset(*(make_beam((0, 5), number=n, boundaries=MILLENNIUM) for n in range(9)))
    for beam in plan.BeamSequence:
        beam.NumberOfControlPoints = 20_000
    with pytest.raises(InputError, match="leaf positions are past the limit"):
        read(plan)


def test_all_real_plans_agree_with_a_plain_reading(real_data):
    paths = sorted((real_data / "plans").glob("*.dcm"))
    assert len(paths) == 25
    for path in paths:
        plan, plain = real_plan(path), pydicom.dcmread(path, force=True)
        assert plan.beams and all(beam.skipped for beam in plan.excluded), path
        assert len(plan.beams) + len(plan.excluded) == len(plain.BeamSequence)
        groups, items = plain.FractionGroupSequence, {item.BeamNumber: item for item in plain.BeamSequence}
        mu = {r.ReferencedBeamNumber: r.get("BeamMeterset") for g in groups for r in g.ReferencedBeamSequence}
        for beam in plan.beams:
            assert beam.meterset_mu == pytest.approx(mu[beam.number])
            assert np.abs(np.diff(beam.gantry_deg)).max() <= 30
            points = items[beam.number].ControlPointSequence
            index = len(points) // 2 - 1
            leaves = points[index].BeamLimitingDevicePositionSequence[-1].LeafJawPositions
            layer = beam.layers[-1]
            np.testing.assert_allclose([*layer.bank1_mm[index], *layer.bank2_mm[index]], leaves, atol=0.01)


@pytest.mark.parametrize(
    ("name", "beams", "cause"),
    [
        ("electron", 0, "electron"),
        ("gamma-knife", 0, "only linac beams"),
        ("no-meterset", 4, "no MU"),
        ("physical-wedge", 0, "wedge"),
        ("tomotherapy", 0, "helical"),
    ],
)
def test_real_unsupported_beams(real_data, name, beams, cause):
    plan = read_plan(real_data / "plans/unsupported" / f"{name}.dcm")
    (excluded,) = plan.excluded
    assert cause in excluded.reason
    assert (len(plan.beams), excluded.skipped) == (beams, False)
