import numpy as np
import pytest
from builders import make_beam
from hypothesis import given
from hypothesis import strategies as st

from epidverify.core.errors import InputError
from epidverify.simulate.faults import Fault, with_fault

SWEEP = make_beam(([[-40.0], [0.0], [30.0]], [[-30.0], [10.0], [40.0]]), mu=[0, 40, 100])


def faulty(text, beam=SWEEP):
    return with_fault(beam, Fault.parse(text))


def moved_mm(text):
    before, after = SWEEP.layers[0], faulty(text).layers[0]
    return np.stack([after.bank1_mm - before.bank1_mm, after.bank2_mm - before.bank2_mm])


def test_leaves_move_along_plus_x():
    np.testing.assert_allclose(moved_mm("leaf_gap=1").mean(axis=(1, 2)), [-0.5, 0.5])
    np.testing.assert_allclose(moved_mm("bank=2,side=X1").mean(axis=(1, 2)), [2, 0])
    one = moved_mm(" Leaf = -2, Pair = 30, side = x2")
    assert (one[1, :, 29] == -2).all()
    assert np.count_nonzero(one) == 3


def test_a_stuck_leaf_stays_and_holds_its_opposite_back():
    layer = faulty("stuck_leaf,pair=1,side=X2").layers[0]
    assert layer.bank2_mm[:, 0].tolist() == [-30, -30, -30]
    assert layer.bank1_mm[:, 0].tolist() == [-40, -30, -30]
    assert (faulty("stuck_leaf=50,pair=1,side=X2").layers[0].bank2_mm[:, 0] == 50).all()


def test_jaw_and_collimator():
    assert faulty("jaw=3,side=Y1").jaws_y_mm[0].tolist() == [-47, 50]
    assert faulty("collimator=-2").collimator_deg[0] == -2


def test_a_dropped_segment_loses_its_mu():
    assert faulty("dropped_segment=1").cumulative_mu.tolist() == [0, 0, 60]


def test_an_interruption_stops_the_leaves_on_their_way():
    beam = faulty("incomplete=30")
    assert beam.cumulative_mu.tolist() == pytest.approx([0, 40, 70])
    assert beam.layers[0].bank1_mm[-1, 0] == pytest.approx(15)


@given(st.sampled_from(["leaf_gap={}", "bank={},side=X1", "leaf={},side=X2,pair=60"]), st.floats(-100, 100))
def test_leaves_never_cross(form, value):
    layer = faulty(form.format(value)).layers[0]
    assert (layer.bank1_mm <= layer.bank2_mm).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gap=1", "the kinds are"),
        ("output", "needs a value"),
        ("output=nan", "finite"),
        ("output=1,5", "give side="),
        ("output=-100", "from -99 to 100"),
        ("output=2,pair=3", "takes no pair"),
        ("leaf=1", "needs pair and side"),
        ("leaf=1,pair=0,side=X1", "60 leaf pairs"),
        ("leaf=1,pair=61,side=X1", "60 leaf pairs"),
        ("bank=1,side=Y1", "X1 and X2"),
        ("jaw=150,side=X1", "would pass its opposite"),
        ("dropped_segment=3", "has 2 segments"),
        ("dropped_segment=1.5", "whole numbers"),
    ],
)
def test_an_error_that_cannot_be_made_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        faulty(text)
