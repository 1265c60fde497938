"""Enhanced beam limiting devices. No real sample is public, so these are classic plans, rewritten."""

from dataclasses import replace

import numpy as np
import pydicom
import pytest
from builders import l_shaped_beam, make_beam
from dicom_builders import dataset, edited, plan_dataset, removals, save, with_enhanced_devices
from hypothesis import given, settings
from hypothesis import strategies as st

from epidverify.core.errors import InputError
from epidverify.formats.plans.read import read_plan
from epidverify.formats.plans.template import read_template

LEFT = np.array([[-40.0, -35], [0, 5], [20, 30]])
SWEEP = make_beam((LEFT, LEFT + 10), jaws_x=(-45, 60), jaws_y=(-4, 9), boundaries=np.array([-5.0, 0, 10]))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("enhanced") / "RP.dcm"
    return lambda plan: read_plan(save(plan, path))


def assert_same(beam, expected):
    def tracks(each):
        leaves = [mm for layer in each.layers for mm in (layer.boundaries_mm, layer.bank1_mm, layer.bank2_mm)]
        return [each.cumulative_mu, each.collimator_deg, each.jaws_x_mm, each.jaws_y_mm, *leaves]

    for own, other in zip(tracks(beam), tracks(expected), strict=True):
        np.testing.assert_allclose(own, other, atol=1e-9)


@settings(max_examples=10)
@given(offset_mm=st.tuples(st.floats(-50, 50), st.floats(-50, 50)))
def test_any_offset_gives_the_classic_beam(read, offset_mm):
    classic = (l_shaped_beam(), replace(SWEEP, number=2), make_beam(jaws_y=(-10, 30), number=3))
    for beam, expected in zip(
        read(with_enhanced_devices(plan_dataset(*classic), offset_mm)).beams, classic, strict=True
    ):
        assert_same(beam, expected)


def test_an_offset_alone_moves_the_leaves(read):
    plan = with_enhanced_devices(plan_dataset(make_beam((-5, 5))))
    last = plan.BeamSequence[0].ControlPointSequence[1]
    last.EnhancedRTBeamLimitingOpeningSequence = [
        dataset(ReferencedDeviceIndex=1, RTBeamLimitingDeviceOffset=[20.0, 0.0])
    ]
    assert read(plan).beams[0].layers[0].bank2_mm[:, 0].tolist() == [5, 25]
    last.EnhancedRTBeamLimitingOpeningSequence[0].RTBeamLimitingDeviceOffset = [0.0, 2.5]
    assert "moves across" in read(plan).excluded[0].reason


def test_the_real_halcyon_plan_rewritten(read, real_data, tmp_path):
    path = real_data / "plans/halcyon-arcs.dcm"
    enhanced = edited(with_enhanced_devices(pydicom.dcmread(path)), SOPClassUID=pydicom.uid.RTPlanStorage)
    for beam, expected in zip(read(enhanced).beams, read_plan(path).beams, strict=True):
        assert_same(beam, expected)
    template = read_template(save(enhanced, tmp_path / "RP"))
    assert (list(template.devices), template.halcyon_class) == (["ASYMY", "ASYMX", "MLCX1", "MLCX2"], True)


@pytest.mark.parametrize(
    ("device", "delimiters", "cause"),
    [
        (
            {"DeviceTypeCodeSequence": [dataset(CodeValue="130333", CodeMeaning="Single Leaves")]},
            {},
            "Single Leaves",
        ),
        ({"BeamModifierOrientationAngle": 45.0}, {}, "45°"),
        ({"BeamModifierOrientationAngle": 90.0}, {}, "different axes"),
        (
            {"BeamModifierOrientationAngle": 90.0},
            {"ParallelRTBeamDelimiterDeviceOrientationLabelCodeSequence": ...},
            "along Y",
        ),
        ({}, {"ParallelRTBeamDelimiterOpeningMode": "BINARY"}, "open or shut"),
        ({}, {"NumberOfParallelRTBeamDelimiters": 3}, "3 values instead of 4"),
        ({"DeviceIndex": 2}, {}, "not defined once"),
    ],
)
def test_other_devices_exclude_the_beam_with_the_cause(read, device, delimiters, cause):
    plan = with_enhanced_devices(plan_dataset(SWEEP))
    leaves = edited(plan.BeamSequence[0].EnhancedRTBeamLimitingDeviceSequence[0], **device)
    edited(leaves.ParallelRTBeamDelimiterDeviceSequence[0], **delimiters)
    assert cause in read(plan).excluded[0].reason


def test_without_any_one_tag_the_beam_is_the_same_or_excluded(read):
    plan, same = with_enhanced_devices(plan_dataset(SWEEP)), set()
    for tag in removals(plan, plan.BeamSequence[0]):
        try:
            beams = read(plan).beams
        except InputError:
            continue
        for beam in beams:
            assert_same(beam, SWEEP)
            same.add(tag)
    assert "EnhancedRTBeamLimitingDeviceDefinitionFlag" in same
