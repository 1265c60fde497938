"""The engine against Geant4. docs/patient-dose.md counts the layers that miss 3 % or 2 mm."""

import numpy as np
import pytest
import slabs


@pytest.mark.parametrize("side_mm", [30, 100])
@pytest.mark.parametrize("megavolts", [6, 10])
@pytest.mark.parametrize(
    ("phantom", "most_misses", "most_percent"), [("lung", 1, 3.3), ("bone", 0, 3.0), ("chest", 3, 5.5)]
)
def test_slabs_stay_as_near_to_monte_carlo_as_the_manual_says(
    phantom, most_misses, most_percent, megavolts, side_mm
):
    found = slabs.on_axis(phantom, megavolts, side_mm)
    assert np.count_nonzero(~found.agrees) <= most_misses
    assert np.abs(found.percent).max() < most_percent
