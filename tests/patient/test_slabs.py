import pytest
import slabs


@pytest.mark.parametrize("side_mm", [30, 100])
@pytest.mark.parametrize("megavolts", [6, 10])
@pytest.mark.parametrize("phantom", ["lung", "bone", "chest"])
def test_slabs_agree_with_monte_carlo_within_3_percent_or_2_mm(phantom, megavolts, side_mm):
    assert slabs.on_axis(phantom, megavolts, side_mm).agrees.all()
