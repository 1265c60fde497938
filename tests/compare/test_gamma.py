import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epidverify.compare.gamma import gamma
from epidverify.compare.statistics import compare
from epidverify.core.criteria import GammaCriteria
from epidverify.core.errors import ComparisonError
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.formats.doses.read import read_dose

DEFAULT = GammaCriteria()
GRID = Grid(-20, -15, 1.0, 0.8, 41, 37)


def plane(grid, formula, masked=None):
    x, y = np.meshgrid(grid.x_mm, grid.y_mm)
    return Dose(grid, formula(x, y) + 0 * x, masked)


def ramp(x, y):
    return 1 + 0.012 * x + 0.005 * y


def triangles_of(dose):
    points = np.stack([*np.meshgrid(dose.grid.x_mm, dose.grid.y_mm), dose.gy], axis=-1)
    triangles = []
    for iy, ix in np.ndindex(dose.grid.ny - 1, dose.grid.nx - 1):
        if dose.masked is None or not dose.masked[iy : iy + 2, ix : ix + 2].any():
            diagonal = points[iy, ix + 1], points[iy + 1, ix]
            triangles += [(points[iy, ix], *diagonal), (points[iy + 1, ix + 1], *diagonal)]
    return np.array(triangles)


def brute_force(triangles):
    """Distance from the origin to the nearest triangle: sweep each with segments, and zoom in on the best."""
    a, b, c = triangles.transpose(1, 0, 2)[:, :, None]
    steps = np.linspace(-1, 1, 41)
    each = np.arange(len(triangles))
    centre, width = np.full(len(triangles), 0.5), 0.5
    for _ in range(5):
        sweep = np.clip(centre[:, None] + width * steps, 0, 1)[..., None]
        start, along = a + sweep * (c - a), (1 - sweep) * (b - a)
        share = -(start * along).sum(-1) / np.maximum((along * along).sum(-1), 1e-300)
        distance = np.linalg.norm(start + np.clip(share, 0, 1)[..., None] * along, axis=-1)
        centre, width = sweep[each, distance.argmin(axis=1), 0], width / 20
    return distance.min()


@settings(max_examples=40)
@given(
    st.integers(0, 2**32), st.booleans(), st.sampled_from([0.02, 0.3, 1.0]), st.sampled_from([1, 1, 0.3, 5])
)
def test_equals_brute_force(seed, local, roughness, scale):
    random = np.random.default_rng(seed)

    def random_dose(grid, factor):
        masked = random.random(grid.shape) < 0.06
        masked[:2, :2] = False
        return Dose(grid, factor * (1 - roughness * random.random(grid.shape)), masked)

    spacing = random.uniform(0.3, 3, 2)
    evaluated = random_dose(Grid(-170, 90, *spacing, *random.integers(2, 12, 2)), scale)
    origin = np.array([-170, 90]) + spacing * random.random(2)
    reference = random_dose(Grid(*origin, *spacing * random.uniform(0.3, 1.5, 2), 10, 6), 1)
    criteria = GammaCriteria(
        dose_percent=random.uniform(1, 5), distance_mm=random.uniform(1, 4), threshold_percent=0, local=local
    )
    result = gamma(reference, evaluated, criteria)
    triangles = triangles_of(evaluated)
    assert result.scored.any()
    assert np.array_equal(np.isfinite(result.values), result.scored)
    for iy, ix in np.argwhere(result.scored):
        point = reference.grid.x_mm[ix], reference.grid.y_mm[iy], reference.gy[iy, ix]
        norm_gy = point[2] if local else reference.gy[~reference.masked].max()
        unit = criteria.distance_mm, criteria.distance_mm, norm_gy * criteria.dose_percent / 100
        expected = brute_force((triangles - point) / unit)
        assert result.values[iy, ix] == pytest.approx(expected, abs=0.001, rel=1e-5)


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("offset_gy", [0.01, -0.05, 0.3])
def test_offset_ramp_is_at_the_distance_of_a_plane(local, offset_gy):
    reference = plane(GRID, ramp)
    evaluated = plane(Grid(-60.3, -61.1, 0.7, 1.9, 180, 70), lambda x, y: ramp(x, y) + offset_gy)
    tolerance_gy = 0.03 * (reference.gy if local else reference.gy.max())
    expected = abs(offset_gy) / np.hypot(tolerance_gy, 2 * np.hypot(0.012, 0.005))
    values = gamma(reference, evaluated, GammaCriteria(local=local)).values
    np.testing.assert_allclose(values, expected, atol=1e-4)


@pytest.mark.parametrize("order", [1, -1])
def test_ramp_matches_itself_up_to_the_border(order):
    grids = Grid(-20.1, -19.7, 0.25, 0.25, 160, 150), Grid(-18.9, -21.3, 2.5, 2.5, 18, 15)
    own, other = grids[::order]
    result = gamma(plane(own, ramp), plane(other, ramp), DEFAULT)
    inside_x = (own.x_mm >= other.x_mm[0]) & (own.x_mm <= other.x_mm[-1])
    inside_y = (own.y_mm >= other.y_mm[0]) & (own.y_mm <= other.y_mm[-1])
    assert result.over_threshold.all()
    assert np.array_equal(result.scored, inside_y[:, None] & inside_x)
    assert np.nanmax(result.values) < 1e-3


def test_a_dose_covers_itself():
    dose = plane(Grid(-20.1, 3.3, 0.336, 0.392, 50, 31), ramp)
    assert gamma(dose, dose, DEFAULT).values.max() < 1e-4


def test_points_without_a_match_fail_and_stay_in_the_count():
    reference, evaluated = plane(GRID, lambda x, y: 1.0), plane(GRID, lambda x, y: 0.4)
    np.testing.assert_allclose(gamma(reference, evaluated, DEFAULT).values, 20, rtol=1e-5)
    tight = GammaCriteria(dose_percent=0.1, distance_mm=0.1)
    assert (gamma(reference, evaluated, tight, cap=2).values == 2).all()
    with pytest.raises(ValueError, match="every point pass"):
        gamma(reference, evaluated, DEFAULT, cap=1)


def test_masked_values_are_never_matched():
    masked = np.zeros(GRID.shape, bool)
    masked[10, 20] = masked[:, 0] = True
    result = gamma(plane(GRID, lambda x, y: 1.0), Dose(GRID, np.where(masked, 1, 0.7), masked), DEFAULT)
    assert np.array_equal(result.uncovered, masked)
    np.testing.assert_allclose(result.values[~masked], 10, rtol=1e-5)


def test_masked_reference_counts_against_coverage_only_in_the_field():
    field = plane(GRID, lambda x, y: (abs(x) < 10) * 1.0)
    masked = np.zeros(GRID.shape, bool)
    masked[0, 0] = masked[18, 20] = True
    result = gamma(Dose(GRID, np.where(masked, 25560, field.gy), masked), field, DEFAULT)
    assert np.array_equal(result.over_threshold, field.gy > 0)
    assert np.argwhere(result.uncovered).tolist() == [[18, 20]]


def test_a_field_hidden_by_the_reference_mask_is_uncovered():
    two_fields = plane(GRID, lambda x, y: (abs(x) > 10) * 1.0)
    masked = np.broadcast_to(GRID.x_mm > 5, GRID.shape)
    result = gamma(Dose(GRID, two_fields.gy * ~masked, masked), two_fields, DEFAULT)
    assert np.array_equal(result.uncovered, masked & (two_fields.gy > 0))


GOOD = plane(GRID, ramp)
UNUSABLE = {
    "zero": plane(GRID, lambda x, y: 0.0),
    "negative": plane(GRID, lambda x, y: -1.0),
    "masked": plane(GRID, ramp, np.ones(GRID.shape, bool)),
    "do not overlap": GOOD.shifted(100, 0),
    "at least 2": plane(Grid(0, 0, 1, 1, 9, 1), ramp),
}


@pytest.mark.parametrize("function", [gamma, compare])
@pytest.mark.parametrize("cause", UNUSABLE)
def test_nothing_to_compare_is_an_error(function, cause):
    for pair in (GOOD, UNUSABLE[cause]), (UNUSABLE[cause], GOOD):
        with pytest.raises(ComparisonError, match=cause):
            function(*pair, DEFAULT)


@pytest.mark.parametrize(("pixel", "expected"), [("1mm", 93.9), ("0_25mm", 97.1)])
def test_head_and_neck_pairs_of_agnew_and_mcgarry(real_data, pixel, expected):
    pair = [
        read_dose(real_data / f"gamma/HandN_VMAT_{role}_{pixel}Px.dcm") for role in ("Reference", "Evaluated")
    ]
    criteria = GammaCriteria(dose_percent=1, distance_mm=1, threshold_percent=20, local=True)
    statistics = compare(*pair, criteria).statistics
    assert statistics.pass_rate_percent == pytest.approx(expected, abs=0.3)
