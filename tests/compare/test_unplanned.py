import numpy as np
import pytest
from scipy import special

from epidverify.compare.statistics import compare
from epidverify.core.criteria import GammaCriteria
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose

CRITERIA = GammaCriteria()
PLANNED = Grid.centred(120, 1.0)
PANEL = Grid(-119.7, -119.9, 0.6, 0.7, 400, 343)


def field(grid, leakage=0.0, shift_mm=0.0, penumbra_mm=2.0):
    """An 80 mm square of 1 Gy."""
    x, y = (special.ndtr((40 - abs(axis - shift_mm)) / penumbra_mm) for axis in (grid.x_mm, grid.y_mm))
    return leakage + (1 - leakage) * y[:, None] * x


def square(grid, x_mm, y_mm, side_mm):
    return (abs(grid.y_mm - y_mm) < side_mm / 2)[:, None] & (abs(grid.x_mm - x_mm) < side_mm / 2)


@pytest.mark.parametrize(
    ("x_mm", "side_mm", "gy", "leakage"),
    [
        (90, 30, 0.5, 0),
        (90, 30, 0.103, 0),
        (90, 30, 0.103, 0.05),
        (90, 30, 0.2, 0.11),
        (90, 3, 0.8, 0),
        (56, 30, 0.15, 0.01),
    ],
    ids=[
        "plain",
        "faint",
        "faint on leakage",
        "on leakage over the threshold",
        "small",
        "touching the field",
    ],
)
def test_a_patch_is_found_and_its_points_fail(x_mm, side_mm, gy, leakage):
    reference, clean = Dose(PLANNED, field(PLANNED, leakage)), field(PANEL, leakage)
    measured = np.maximum(clean, gy * square(PANEL, x_mm, -20, side_mm))
    result = compare(reference, Dose(PANEL, measured), CRITERIA)
    (patch,) = result.unplanned
    assert (patch.x_mm, patch.y_mm) == pytest.approx((x_mm, -20), abs=3.5)
    assert patch.area_mm2 == pytest.approx(side_mm**2, rel=0.25)
    assert patch.peak_percent == pytest.approx(100 * gy, abs=0.1)
    assert (result.gamma.values[square(PLANNED, x_mm, -20, side_mm / 3)] > 1).all()


def test_a_patch_adds_its_points_with_the_measured_dose_as_reference():
    reference = Dose(PLANNED, field(PLANNED))
    measured = Dose(PLANNED, reference.gy + 0.3 * square(PLANNED, -90, 80, 31))
    result = compare(reference, measured, CRITERIA)
    field_points = np.count_nonzero(reference.gy > 0.1)
    assert result.statistics.points == field_points + 31**2
    assert result.statistics.pass_rate_percent == pytest.approx(100 * field_points / (field_points + 31**2))
    np.testing.assert_allclose(result.gamma.values[square(PLANNED, -90, 80, 31)], 10, rtol=1e-4)


@pytest.mark.parametrize("spacing_mm", [0.336, 1.0, 2.5])
def test_specks_are_not_patches(spacing_mm):
    grid = Grid.centred(100, spacing_mm)
    measured = field(grid)
    measured[3::11, 3::13] += 2
    assert compare(Dose(PLANNED, field(PLANNED)), Dose(grid, measured), CRITERIA).unplanned == ()


@pytest.mark.parametrize("penumbra_mm", [0.7, 3.0])
@pytest.mark.parametrize("shift_mm", [2, -3, 3])
def test_a_shifted_edge_is_not_a_patch(shift_mm, penumbra_mm):
    reference = Dose(PLANNED, field(PLANNED, penumbra_mm=penumbra_mm))
    measured = Dose(PANEL, field(PANEL, shift_mm=shift_mm, penumbra_mm=penumbra_mm))
    assert compare(reference, measured, CRITERIA).unplanned == ()


@pytest.mark.parametrize("leakage", [0.05, 0.072, 0.095, 0.12])
def test_leakage_within_the_model_error_is_not_a_patch(leakage):
    measured = field(PANEL, leakage + 0.03) + np.random.default_rng(0).normal(0, 0.004, PANEL.shape)
    assert compare(Dose(PLANNED, field(PLANNED, leakage)), Dose(PANEL, measured), CRITERIA).unplanned == ()


def test_masked_pixels_are_not_a_patch():
    masked = square(PANEL, 90, 0, 30)
    result = compare(Dose(PLANNED, field(PLANNED)), Dose(PANEL, field(PANEL) + masked, masked), CRITERIA)
    assert result.unplanned == ()
    assert result.statistics.coverage_percent == 100


def test_a_patch_beyond_the_reference_grid_is_found_and_lowers_coverage():
    cropped = Grid.centred(55, 1.0)
    measured = Dose(PANEL, field(PANEL) + 0.3 * square(PANEL, 90, 0, 30))
    result = compare(Dose(cropped, field(cropped)), measured, CRITERIA)
    points = result.statistics.points
    assert [round(patch.x_mm) for patch in result.unplanned] == [90]
    assert result.statistics.coverage_percent == pytest.approx(100 * points / (points + 900), abs=0.3)
