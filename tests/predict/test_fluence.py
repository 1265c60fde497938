from dataclasses import replace

import numpy as np
import pytest
from builders import SIX_MV, l_shaped_beam, make_beam
from hypothesis import given
from hypothesis import strategies as st
from ideal import ideal_model

from epidverify.core.beams import at_moments
from epidverify.core.grid import Grid
from epidverify.core.plan import LeafLayer
from epidverify.core.resample import area_average
from epidverify.predict.fluence import predict_fluence
from epidverify.predict.generic import generic_model

GRID = Grid(-29.5, -29.5, 1, 1, 60, 60)
BOUNDARIES = np.array([-30.0, -17, -10, 0, 5, 14, 30])


def by_sampling(beam, leaf_transmission, jaw_transmission):
    """The slow twin: look at the opening at many moments, on a fine grid."""
    fine = Grid(-29.95, -29.75, 0.1, 0.5, 600, 120)
    x, y = fine.x_mm, fine.y_mm[:, None]
    beam = at_moments(beam, np.linspace(0, len(beam.step_mu), 240 * len(beam.step_mu) + 1))
    total = np.zeros(fine.shape)
    for step in range(0, len(beam.step_mu), 2):
        now = step + 1
        through = np.where((x > beam.jaws_x_mm[now, 0]) & (x < beam.jaws_x_mm[now, 1]), 1, jaw_transmission)
        covered = np.minimum(y + 0.25, beam.jaws_y_mm[now, 1]) - np.maximum(y - 0.25, beam.jaws_y_mm[now, 0])
        through = through * (jaw_transmission + (1 - jaw_transmission) * np.clip(covered / 0.5, 0, 1))
        for layer in beam.layers:
            pair = np.searchsorted(layer.boundaries_mm, y) - 1
            is_open = (x > layer.bank1_mm[now][pair]) & (x < layer.bank2_mm[now][pair])
            through = through * np.where(is_open, 1, leaf_transmission)
        total += through * beam.step_mu[step : step + 2].sum()
    return area_average(total, fine, GRID)


@given(seed=st.integers(0, 2**32), layers=st.integers(1, 2))
def test_equals_sampling_with_moving_leaves_and_jaws(seed, layers):
    random = np.random.default_rng(seed)

    def openings(*shape):
        return np.sort(random.uniform(-28, 28, (2, *shape)), axis=0)

    beam = make_beam(mu=[0, 30, 30, 100], jaws_x=openings(4).T, jaws_y=openings(4).T)
    boundaries = (BOUNDARIES, np.array([-30.0, -20, -5, 2, 9, 21, 30]))[:layers]
    beam = replace(beam, layers=tuple(LeafLayer("x", mm, *openings(4, 6)) for mm in boundaries))
    fluence = predict_fluence(beam, ideal_model(leaf_transmission=0.05, jaw_transmission=0.02), GRID)
    assert np.abs(fluence.mu - by_sampling(beam, 0.05, 0.02)).max() < 1.2


def test_a_leaf_moved_by_a_micrometre_changes_a_thousandth_of_a_pixel():
    at_ten, nearly = (predict_fluence(make_beam((-10, edge)), ideal_model(), GRID).mu for edge in (10, 9.999))
    assert (at_ten - nearly).max() == pytest.approx(0.1, rel=0.02)


def test_a_sweeping_gap_delivers_its_width_plus_the_dosimetric_gap():
    model = ideal_model(gap_mm=0.3, tip_fraction=0.25, tip_length_mm=1.2)
    beam = make_beam(([[-60], [40]], [[-55], [45]]), jaws_x=(-80, 80))
    assert predict_fluence(beam, model, GRID).mu == pytest.approx(5 + 0.3 + 2 * 0.25 * 1.2, rel=1e-3)


def test_alternating_leaves_lose_the_tongue_and_groove_zone_twice():
    odd = np.arange(60) % 2 * 40.0
    banks = (-20.0, np.array([odd, odd, 40 - odd, 40 - odd]) - 20)
    beam = make_beam(banks, mu=[0, 100, 100, 200])
    fluence = predict_fluence(beam, ideal_model(tongue_groove_mm=0.4), GRID)
    assert fluence.mu[:, 30].mean() == pytest.approx(100 * (1 - 0.8 / 5), rel=1e-3)


def test_leakage_between_leaves_and_transmission_by_leaf():
    factors = tuple(2.0 if pair == 31 else 1.0 for pair in range(1, 61))
    model = ideal_model(leaf_transmission=0.01, transmission_factor_by_pair=factors)
    closed = make_beam((-45.0, -45.0))
    column = predict_fluence(closed, model, GRID).mu[:, 30]
    assert column[30:35] == pytest.approx(2, rel=1e-3)
    assert column[:30] == pytest.approx(1, rel=1e-3)
    model = ideal_model(leaf_transmission=0.01, tongue_groove_mm=0.4, interleaf_mm=0.01)
    assert predict_fluence(closed, model, GRID).mu.mean() == pytest.approx(1 + 100 * 0.01 / 5, rel=1e-3)


@pytest.mark.parametrize("angle", [0, 90, 180, 270])
def test_right_angles_agree_with_their_neighbours(angle):
    model, grid = generic_model(SIX_MV), Grid(-110.3, -105.1, 1.0, 0.8, 220, 270)
    exact, turned = (predict_fluence(l_shaped_beam(angle + by), model, grid).mu for by in (0, 0.01))
    assert np.abs(exact - turned).max() < 0.025 * exact.max()


def test_leaves_along_y_give_the_mirrored_field():
    beam, grid = l_shaped_beam(0), Grid.centred(100, 1)
    layers = (replace(beam.layers[0], axis="y"),)
    along_y = replace(beam, layers=layers, jaws_x_mm=beam.jaws_y_mm, jaws_y_mm=beam.jaws_x_mm)
    model = ideal_model(leaf_transmission=0.01)
    assert predict_fluence(along_y, model, grid).mu == pytest.approx(
        predict_fluence(beam, model, grid).mu.T, abs=1e-3
    )


def test_a_turning_collimator_spreads_a_slit_over_its_sector():
    slit = make_beam(jaws_x=(0, 60), jaws_y=(-2, 2), collimator=[0, 90])
    grid = Grid.centred(60, 1)
    mu = predict_fluence(slit, ideal_model(), grid).mu
    assert mu[60 + 30, 60 + 30] == pytest.approx(100 * 4 / (np.hypot(30, 30) * np.pi / 2), rel=0.03)
    assert mu[60 - 30, 60 + 30] == pytest.approx(0, abs=1e-3)


def test_head_scatter_passes_beside_a_short_mlc():
    closed = make_beam(
        (0.0, 0.0), jaws_x=(-100, 100), jaws_y=(-100, 100), boundaries=np.linspace(-110, 110, 61)
    )
    mu = predict_fluence(closed, generic_model(SIX_MV, closed.layers), Grid(20, 115, 1, 45, 1, 2)).mu[:, 0]
    assert mu[1] > 2 * mu[0]


def test_nearly_level_leaves_lose_little_to_tongue_and_groove():
    def lost_mu(lead_mm):
        beam = make_beam((-40.0, np.resize([0.0, lead_mm], 60)))
        plain, tongued = (predict_fluence(beam, ideal_model(tongue_groove_mm=mm), GRID).mu for mm in (0, 0.4))
        return (plain - tongued).mean(axis=0).sum()

    assert lost_mu(0.4) == pytest.approx(0, abs=0.2)
    assert lost_mu(24) == pytest.approx(100 * 0.8 / 5 * (24 / 2 - 2), rel=0.02)
