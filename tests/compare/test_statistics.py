import numpy as np
import pytest

from epidverify.compare.statistics import compare
from epidverify.core.criteria import GammaCriteria
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose

GRID = Grid(0, 0, 1, 1, 100, 10)
FLAT = Dose(GRID, np.ones(GRID.shape))


def test_statistics_worked_out_by_hand():
    gy = np.tile(np.repeat([1.015, 1.036, 1.06, 9], [50, 20, 10, 20]), (10, 1))
    # So short a distance leaves the dose difference alone: gamma is 0.5, 1.2 and 2.
    result = compare(FLAT, Dose(GRID, gy, gy == 9), GammaCriteria(distance_mm=0.01))
    assert result.statistics.model_dump() == pytest.approx(
        {
            "pass_rate_percent": 62.5,
            "mean_gamma": (50 * 0.5 + 20 * 1.2 + 10 * 2) / 80,
            "max_gamma": 2,
            "above_1_5_percent": 12.5,
            "points": 800,
            "coverage_percent": 80,
            "dose_ratio": 1.015,
            "beyond_reference_mm2": 0,
        },
        abs=1e-3,
    )
    assert np.array_equal(result.difference.masked, gy == 9)
    np.testing.assert_allclose(result.difference.gy, np.where(gy == 9, 0, gy - 1), atol=1e-6)


def test_no_dose_ratio_when_the_high_dose_is_uncovered():
    reference = Dose(GRID, np.tile(np.linspace(0.2, 1, 100), (10, 1)))
    statistics = compare(reference, FLAT.shifted(-80, 0), GammaCriteria()).statistics
    assert statistics.dose_ratio is None
    assert statistics.coverage_percent == 20


def test_a_reference_cropped_through_the_field_reports_what_lies_beyond():
    cropped = Dose(Grid(0, 0, 1, 1, 60, 10), np.ones((10, 60)))
    result = compare(cropped, FLAT, GammaCriteria())
    assert result.unplanned == ()
    assert (result.statistics.coverage_percent, result.statistics.beyond_reference_mm2) == (100, 400)


def test_a_masked_marker_does_not_leak_into_the_difference():
    gy = np.ones(GRID.shape)
    gy[0, 0] = 25560
    result = compare(FLAT, Dose(GRID, gy, gy > 1).shifted(0.0005, 0), GammaCriteria())
    assert abs(result.difference.gy).max() < 0.001
