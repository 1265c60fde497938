from dataclasses import replace

import numpy as np
import pytest
from builders import SIX_MV
from hypothesis import given, settings
from hypothesis import strategies as st

from epidverify.core.grid import Grid
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.detector import Detector, Incident, on_axis
from epidverify.simulate.parts import COARSE, FINE
from epidverify.simulate.rays import Moves, cut_strips, trace
from epidverify.simulate.spectrum import Spectrum, response, rings

LINAC = virtual_linac("clinac")
LEAVES, SPECTRUM = LINAC.collimator, Spectrum.of(LINAC.head, SIX_MV)
GRID = Grid(-29.75, -9.75, 0.5, 0.5, 120, 40)
BOUNDARIES = np.array([-7.5, -2.5, 2.5, 7.5])
OPEN_JAWS = [[[-30, 30, -10, 10]] * 2]


def moves(bank1, bank2, jaws=OPEN_JAWS, mu=(1.0,)):
    arrays = (np.array(values, float) for values in (mu, jaws, bank1, bank2))
    return Moves(*arrays, np.zeros((len(mu), 2)))


def traced_slowly(motion, strips, instants=60, rays=4):
    """Point rays at many instants, each attenuated by the chords that it crosses."""
    x = (GRID.x_mm[:, None] + ((np.arange(rays) + 0.5) / rays - 0.5) * GRID.dx_mm).ravel()
    paths_mm = np.linspace(0, 1, 2000) ** 2 * LEAVES.leaf_height_mm
    table = SPECTRUM.through_tungsten(paths_mm)[:, 2]
    total = np.zeros(GRID.shape)
    for t in (np.arange(instants) + 0.5) / instants:
        jaws, bank1, bank2 = (
            (1 - t) * ends[0, 0] + t * ends[0, 1]
            for ends in (motion.jaws_mm, motion.bank1_mm, motion.bank2_mm)
        )
        for (low, high), pairs, halved in zip(strips.y_mm, strips.pairs, strips.halved, strict=True):
            passed = ((x > jaws[0]) & (x < jaws[1])).astype(float)
            for pair, half in zip(pairs[pairs >= 0], halved[pairs >= 0], strict=True):
                for behind in (bank1[pair] - x, x - bank2[pair]):
                    depth = np.clip(behind * LEAVES.leaf_distance_mm / 1000, 0, LEAVES.tip_radius_mm)
                    chord = np.minimum(2 * np.sqrt(depth * (2 * LEAVES.tip_radius_mm - depth)), paths_mm[-1])
                    passed *= np.interp(chord / (1 + half), paths_mm, table)
            low, high = max(low, jaws[2]), min(high, jaws[3])
            rows = np.diff(np.clip(GRID.y_edges_mm, low, max(low, high))) / GRID.dy_mm
            total += np.outer(rows, passed.reshape(-1, rays).mean(axis=1)) / instants
    return total


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.integers(1, 2))
def test_tracing_agrees_with_point_rays(seed, layers):
    random = np.random.default_rng(seed)
    boundaries = [BOUNDARIES + 2.5 * layer for layer in range(layers)]
    strips = cut_strips(boundaries, LEAVES, SPECTRUM, 0)
    # The twin knows no differences from leaf to leaf.
    strips = replace(strips, floor=SPECTRUM.through_tungsten(LEAVES.leaf_height_mm / (1 + strips.halved)))
    bank1 = random.uniform(-28, 8, (1, 2, 3 * layers))
    jaws = random.uniform([-29, 10, -9.9, 2], [-10, 29, -2, 9.9], (1, 2, 4))
    motion = moves(bank1, bank1 + random.uniform(0, 25, bank1.shape), jaws)
    difference = trace(motion, strips, GRID)[2] - traced_slowly(motion, strips)
    # Steps of 1 mm leave a ripple that the source's blur, here two pixels wide, takes out.
    assert np.abs(difference.reshape(20, 2, 30, 4).mean(axis=(1, 3))).max() < 0.02
    assert abs(difference.mean()) < 2e-4


@given(st.floats(0, 0.5))
def test_a_hundredth_of_a_millimetre_counts_anywhere_in_a_pixel(tip_mm):
    strips = cut_strips([BOUNDARIES], LEAVES, SPECTRUM, 0)
    width = [
        trace(moves(np.full((1, 2, 3), -10), np.full((1, 2, 3), tip)), strips, GRID)[2, 20].sum(dtype=float)
        / 2
        for tip in (tip_mm, tip_mm + 0.01)
    ]
    assert width[1] - width[0] == pytest.approx(0.01, abs=0.003)


def test_tongue_and_groove_leave_a_cold_line_between_neighbours_opened_in_turn():
    half = np.array([[[20, 0, 20]] * 2, [[0, 20, 0]] * 2])
    motion = moves(np.where(half, -20, -99), np.where(half, 20, -99), OPEN_JAWS * 2, mu=(1, 1))
    column = trace(motion, cut_strips([BOUNDARIES], LEAVES, SPECTRUM, 0), GRID)[2, :, 60]
    assert column[20] == pytest.approx(1.02, abs=0.02)
    assert column[[14, 15, 24, 25]].max() < 0.6


def test_the_spectrum_softens_off_axis_and_hardens_in_tungsten():
    panel_over_water = SPECTRUM.primary @ response("panel") / (SPECTRUM.primary @ response("water-50"))
    assert 1.05 < panel_over_water[150] / panel_over_water[0] < 1.2
    soft, middle, hard = SPECTRUM.through_tungsten(np.array(50.0))
    assert soft < middle < hard


@pytest.mark.parametrize("radius_mm", [6, 20, 85])
def test_convolution_gives_the_rings_inside_a_round_field(radius_mm):
    even = Spectrum(np.tile(SPECTRUM.primary[0], (len(SPECTRUM.primary), 1)), SPECTRUM.scatter)
    disc = np.clip((radius_mm - np.hypot(FINE.x_mm, FINE.y_mm[:, None])) / FINE.dx_mm + 0.5, 0, 1)
    absorbed = Detector("water-50", even).absorbed(Incident(np.stack([disc] * 3), np.zeros(COARSE.shape)))
    outer_mm, deposits = rings("water-50")
    assert on_axis(absorbed) == pytest.approx(even.primary[0] @ deposits @ (outer_mm <= radius_mm), rel=0.004)
