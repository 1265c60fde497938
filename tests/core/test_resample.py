import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, signal

from epidverify.core.filtering import convolve
from epidverify.core.grid import Box, Grid
from epidverify.core.resample import area_average, interpolate, rebinning, rotation_matrix, sample_mapped
from epidverify.machine.water import WaterKernel

GRID = Grid(-20.2, -11.0, 0.7, 1.1, 50, 30)


@given(seed=st.integers(0, 2**32), spacing=st.floats(0.3, 5), sigma=st.sampled_from([0, 0.4, 3]))
def test_area_averaging_keeps_the_integral(seed, spacing, sigma):
    values = np.random.default_rng(seed).uniform(size=GRID.shape)
    onto = Grid.covering(GRID.box.grown(20), spacing)
    total = area_average(values, GRID, onto, sigma).sum() * spacing**2
    assert total == pytest.approx(values.sum() * 0.7 * 1.1, rel=1e-4)


def test_a_bin_takes_its_share_of_each_overlap():
    assert rebinning(np.array([0.0, 1, 3]), np.array([-1.0, 0.5, 2.5])) @ [6, 2] == pytest.approx([2, 3])


def test_interpolation_and_turning_reproduce_a_ramp():
    ramp, inner = 2 * GRID.x_mm + GRID.y_mm[:, None], Grid(-4, -3, 1.3, 0.9, 7, 6)
    assert interpolate(ramp, GRID, inner) == pytest.approx(2 * inner.x_mm + inner.y_mm[:, None], abs=1e-4)
    turned = sample_mapped(ramp, GRID, rotation_matrix(90), inner)
    assert turned == pytest.approx(inner.x_mm - 2 * inner.y_mm[:, None], abs=1e-4)


def test_an_extended_grid_keeps_its_points():
    wide, (rows, columns) = GRID.extended_to(Box(-40, 3, 0, 50))
    assert wide.box.x_min_mm <= -40 and wide.box.y_max_mm >= 50
    assert wide.x_mm[columns] == pytest.approx(GRID.x_mm)
    assert wide.y_mm[rows] == pytest.approx(GRID.y_mm)


def test_a_long_tail_equals_direct_summation_and_does_not_wrap():
    grid, per_mm = Grid.centred(150, 3), 0.0125
    values = np.exp(-((grid.x_mm - 120) ** 2 + grid.y_mm[:, None] ** 2) / 200)
    offsets_mm = 3.0 * np.arange(-100, 101)
    radius_mm = np.hypot(offsets_mm, offsets_mm[:, None]).clip(3 / 3.9)
    direct = signal.fftconvolve(
        values, 9 * per_mm * np.exp(-per_mm * radius_mm) / (2 * np.pi * radius_mm), "same"
    )
    assert convolve(values, grid, WaterKernel(0, 1, 1, per_mm)) == pytest.approx(
        direct, abs=0.004 * direct.max()
    )


@given(seed=st.integers(0, 2**32), nx=st.integers(1, 9), ny=st.integers(1, 9), angle=st.floats(-180, 180))
def test_the_compiled_loops_equal_scipy(seed, nx, ny, angle):
    own, onto = Grid(-3, -2, 0.9, 1.3, nx, ny), Grid(-5, -4, 0.7, 0.6, 15, 14)
    values = np.random.default_rng(seed).uniform(size=own.shape).astype(np.float32)
    x_mm, y_mm = np.tensordot(rotation_matrix(angle), np.meshgrid(onto.x_mm, onto.y_mm), 1)
    turned = ndimage.map_coordinates(values, [(y_mm + 2) / 1.3, (x_mm + 3) / 0.9], order=1, mode="nearest")
    assert sample_mapped(values, own, rotation_matrix(angle), onto) == pytest.approx(turned, abs=1e-5)
    in_double = area_average(values.astype(float), own, onto, 0.5)
    assert area_average(values, own, onto, 0.5) == pytest.approx(in_double, abs=1e-5)
