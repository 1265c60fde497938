from dataclasses import replace

import numpy as np
import pytest
from builders import make_beam
from hypothesis import given, settings
from hypothesis import strategies as st

from epidverify.core.complexity import modulation_complexity, plan_complexity
from epidverify.core.plan import LeafLayer

FOUR_PAIRS = np.arange(-20, 21, 10)
# X1 spans 20 mm in steps of 10, 10 and 0: 1 − (20/3)/20 = 2/3. X2 spans 10 in steps of 0, 10 and 10: 1/3.
RAGGED = ([-30, -20, -10, -10], [20, 20, 30, 20])


def beam(bank1, bank2, **options):
    return make_beam((bank1, bank2), **{"boundaries": FOUR_PAIRS} | options)


def test_an_open_rectangle_scores_one():
    assert modulation_complexity(beam(-20, 30)) == 1


def test_one_segment_scores_its_leaf_sequence():
    assert modulation_complexity(beam(*RAGGED)) == pytest.approx(2 / 9)


def test_step_and_shoot_weights_segments_by_mu():
    # The widest openings sum to 60 + 60 + 60 + 60; the ragged segment's to 160.
    bank1, bank2 = ([side] * 2 + [[wide] * 4] * 2 for side, wide in zip(RAGGED, (-30, 30), strict=True))
    score = modulation_complexity(beam(bank1, bank2, mu=[0, 25, 25, 100]))
    assert score == pytest.approx(0.25 * 160 / 240 * 2 / 9 + 0.75)


def test_a_moving_step_multiplies_the_means_of_its_ends():
    score = modulation_complexity(beam([RAGGED[0], [-30] * 4], [RAGGED[1], [30] * 4]))
    assert score == pytest.approx((160 / 240 + 1) / 2 * (2 / 9 + 1) / 2)


def test_a_sweeping_gap_scores_its_share_of_the_swept_width():
    assert modulation_complexity(beam([[-50], [40]], [[-40], [50]])) == pytest.approx(0.1)


def test_hidden_and_closed_leaves_do_not_count():
    assert modulation_complexity(beam([-45, -20, -20, 3], [0, 20, 20, 3.5], jaws_y=(-10, 20))) == 1
    assert modulation_complexity(beam(*RAGGED, jaws_x=(-10, 20))) == 1


def test_a_shape_that_gets_no_mu_does_not_count():
    assert modulation_complexity(beam([[-50], [-10], [-10]], [[50], [10], [10]], mu=[0, 0, 10])) == 1


def test_two_layers_act_as_one_finer_mlc():
    def layer(boundaries, bank1, bank2):
        return LeafLayer("x", np.array(boundaries), np.array([bank1] * 2), np.array([bank2] * 2))

    layers = (layer([-20, 0, 20], [-30, -10], [20, 30]), layer([-30, -10, 10, 30], [0, -20, 0], [0, 40, 25]))
    # Open from y = −10 up: −20..20, −10..30 and 0..25, and beyond the first layer 0..25.
    stacked = replace(beam(0, 0), layers=layers, jaws_x_mm=None, jaws_y_mm=None)
    assert modulation_complexity(stacked) == pytest.approx((1 - 20 / 3 / 20) * (1 - 15 / 3 / 10))


def test_leaves_along_y_swap_the_jaws():
    along_x = beam(*RAGGED, jaws_x=(-25, 50), jaws_y=(-20, 10))
    layers = (replace(along_x.layers[0], axis="y"),)
    along_y = replace(along_x, layers=layers, jaws_x_mm=along_x.jaws_y_mm, jaws_y_mm=along_x.jaws_x_mm)
    assert modulation_complexity(along_y) == modulation_complexity(along_x) == pytest.approx(0.25)


def test_a_plan_weights_the_beams_that_have_a_score():
    unscored = [make_beam(), beam(0, 0)]
    assert plan_complexity(unscored) is None
    beams = [beam(-20, 20, mu=100), beam(*RAGGED, mu=300), *unscored]
    assert plan_complexity(beams) == pytest.approx(0.25 + 0.75 * 2 / 9)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 2**31))
def test_the_score_is_a_fraction_that_mirroring_keeps(seed):
    bank1, bank2 = np.sort(np.random.default_rng(seed).uniform(-60, 60, (2, 5, 4)), axis=0)
    score = modulation_complexity(beam(bank1, bank2))
    assert 0 <= score <= 1
    assert modulation_complexity(beam(-bank2[:, ::-1], -bank1[:, ::-1])) == pytest.approx(score)
