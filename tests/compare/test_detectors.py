"""`gamma` with an array's detectors as the reference points, and with text planes."""

import json
from dataclasses import replace

import numpy as np
import pytest
from clinic import run
from dose_builders import chequerboard, mapcheck, mcc, monaco, opg, saved, slope, sloping_dose
from hypothesis import given
from hypothesis import strategies as st

from epidverify.api.gamma import gamma
from epidverify.compare.detectors import as_read_by
from epidverify.core.criteria import GammaCriteria
from epidverify.core.errors import ComparisonError, InputError
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.formats.doses.read import write_dose

WIDE = Grid.centred(140, 2.0)
TIGHT = GammaCriteria(dose_percent=0.5, distance_mm=0.1)


def written(tmp_path, dose):
    write_dose(tmp_path / "RD", dose)
    return tmp_path / "RD"


@pytest.mark.parametrize(
    ("text", "points"), [(mcc, 729), (chequerboard, 1405), (mapcheck, 31), (opg, 1020)], ids=lambda _: ""
)
def test_every_detector_is_one_point_in_either_order(tmp_path, text, points):
    array, dose = saved(tmp_path / "array", text()), written(tmp_path, sloping_dose(WIDE))
    for result in (gamma(array, dose, TIGHT), gamma(dose, array, TIGHT), gamma(array, array, TIGHT)):
        assert (result.points, result.coverage_percent, result.verdict) == (points, 100, "pass")
        assert result.max_gamma < 0.05 and result.reference.name == str(array)
    mirrored = saved(tmp_path / "mirrored", text(lambda x, y: slope(x, -y)))
    assert gamma(mirrored, dose, TIGHT).verdict == "fail"


def test_the_dose_is_averaged_over_the_chambers(tmp_path):
    grid = Grid.centred(140, 1.0)
    # A stripe 1 mm wide through each column of 5 mm chambers adds a fifth of its height.
    striped = Dose(grid, np.broadcast_to(1.0 + (grid.x_mm % 10 == 0), grid.shape))
    result = gamma(saved(tmp_path / "array", mcc(lambda x, y: 1.2)), written(tmp_path, striped), TIGHT)
    assert result.max_gamma < 0.05 and result.dose_ratio == pytest.approx(1, abs=1e-4)


@given(st.integers(0, 99), st.sampled_from([0.8, 2.3, 4.4, 5.0]))
def test_averaging_agrees_with_sampling_finely(seed, detector_mm):
    random, grid = np.random.default_rng(seed), Grid(-5, 3, 1.0, 2.0, 14, 9)
    gy, masked = random.random(grid.shape), np.zeros(grid.shape, bool)
    masked[0, 0] = True
    found, fine = as_read_by(Dose(grid, gy, masked), detector_mm), np.kron(gy, np.ones((40, 20)))
    half = round(10 * detector_mm)
    assert found.masked[0, 0] and not found.masked[4, 7]
    for row, column in np.argwhere(~found.masked):
        y, x = 40 * row + 20, 20 * column + 10
        assert min(x, y) >= half and (y - half >= 40 or x - half >= 20)
        assert found.gy[row, column] == pytest.approx(
            fine[y - half : y + half, x - half : x + half].mean(), 1e-4
        )


def test_detectors_off_the_dose_count_against_coverage(tmp_path):
    half = written(tmp_path, sloping_dose(replace(WIDE, ny=74)))
    result = gamma(saved(tmp_path / "array", mcc()), half)
    assert (result.verdict, result.points) == ("review", 27 * 14)
    assert result.coverage_percent == pytest.approx(100 * 14 / 27)


def test_a_detector_that_reads_nothing_in_the_field_never_passes(tmp_path):
    array = saved(tmp_path / "array", mcc(lambda x, y: slope(x, y) * ((x, y) != (20, 30))))
    result = gamma(array, written(tmp_path, sloping_dose(WIDE)))
    assert (result.verdict, result.points) == ("review", 729) and 99 < result.pass_rate_percent < 100


def test_counts_need_the_factor_and_a_moved_dose_its_centre(tmp_path):
    array, dose = (
        saved(tmp_path / "a", mapcheck(per_count=0)),
        written(tmp_path, sloping_dose(WIDE).shifted(30, -60)),
    )
    assert "--array-factor" in run("gamma", array, dose).stderr
    assert run("gamma", array, dose, "--array-factor", 1e-4).exit_code == 1
    result = json.loads(
        run("gamma", array, dose, "--array-factor", 1e-4, "--centre", 30, -60, "--json").stdout
    )
    assert (result["verdict"], result["detector_mm"]) == ("pass", 0.8)
    assert "0.0001 Gy a unit" in result["notes"][0]
    with pytest.raises(InputError, match="leave out --array-factor"):
        gamma(saved(tmp_path / "b", mcc()), dose, gy_per_unit=2)


def test_a_text_plane_meets_an_rt_dose_only_where_both_are_coronal(tmp_path):
    dose, plane = written(tmp_path, sloping_dose()), saved(tmp_path / "plane", monaco(sloping_dose()))
    assert gamma(plane, dose, TIGHT).max_gamma < 0.05
    axial = saved(tmp_path / "axial", monaco(sloping_dose(), PlaneDesc="T: 0.00 cm"))
    assert gamma(axial, axial).verdict == "pass"
    with pytest.raises(ComparisonError, match="axial and coronal"):
        gamma(axial, dose)
