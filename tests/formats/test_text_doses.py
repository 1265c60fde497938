"""Arrays' files and text planes: each value in its place and unit, or a refusal with its cause."""

import contextlib
import json
import zipfile

import numpy as np
import pytest
from clinic import run
from dose_builders import TENS, chequerboard, mapcheck, mcc, monaco, opg, saved, slope, sloping_dose
from hypothesis import given
from hypothesis import strategies as st

from epidverify.api.inspect import inspect
from epidverify.core.errors import InputError
from epidverify.formats.beam_data import find_beam_data
from epidverify.formats.discovery import discover
from epidverify.formats.text_doses.read import read_text_dose

PLANE = monaco(sloping_dose())
SAMPLES = {"mcc": mcc(), "1500": chequerboard(), "mapcheck": mapcheck(), "opg": opg(), "monaco": PLANE}


@pytest.fixture
def read(tmp_path):
    return lambda text: read_text_dose(saved(tmp_path / "file", text))


def detectors(found):
    dose = found.readings.dose
    return dose.gy.size - (0 if dose.masked is None else dose.masked.sum())


def assert_slopes(readings):
    dose = readings.dose
    known = np.ones(dose.grid.shape, bool) if dose.masked is None else ~dose.masked
    assert dose.gy[known] == pytest.approx(slope(dose.grid.x_mm, dose.grid.y_mm[:, None])[known], abs=1e-4)


@pytest.mark.parametrize(
    ("text", "count", "detector_mm"),
    [
        (mcc(), 729, 5),
        (mcc(lambda x, y: slope(x, -y), INPLANE_AXIS_DIR="GUN_TARGET"), 729, 5),
        (mcc(lambda x, y: slope(-x, y), CROSSPLANE_AXIS_DIR="RIGHT_LEFT"), 729, 5),
        (mcc(lambda x, y: 1000 * slope(x, y), MEAS_UNIT="mGy", DETECTOR="2D-ARRAY_SEVEN29"), 729, 5),
        (chequerboard(), 1405, 4.4),
        (mapcheck(), 31, 0.8),
        (opg(), 1020, 4),
        (opg(y_step=-1), 1020, 4),
        (opg(Separator='","').replace("\t", ","), 1020, 4),
        (PLANE, 41 * 26, 2),
        *((text.replace(".", ","), n, mm) for text, n, mm in [(mcc(), 729, 5), (opg(), 1020, 4)]),
        (PLANE.replace(" ", "\xa0"), 41 * 26, 2),
        ("\ufeff" + PLANE.replace("\n", ",,,\r\n"), 41 * 26, 2),
    ],
    ids=lambda value: "" if isinstance(value, str) else None,
)
def test_each_reading_is_in_gray_at_its_place(read, text, count, detector_mm):
    found = read(text)
    assert (found.unit, detectors(found), found.readings.detector_mm) == ("Gy", count, detector_mm)
    assert_slopes(found.in_gray(7.0))


@pytest.mark.parametrize(
    ("text", "factor"),
    [
        (mapcheck(per_count=0), 1e-4),
        (opg(**{"Data Type": "Counts", "Data Unit": "cnt"}), 1e-3),
        (opg(**{"Data Type": "Rel. Dose"}), 1e-3),
        (mcc(lambda x, y: 4 * slope(x, y), MEAS_UNIT="GY/MIN"), 0.25),
    ],
    ids=["mapcheck", "counts", "relative", "rate"],
)
def test_an_array_without_a_calibration_needs_the_users_factor(read, text, factor):
    with pytest.raises(InputError, match=r"no dose calibration.*--array-factor"):
        read(text).in_gray(None)
    assert_slopes(read(text).in_gray(factor))


def test_a_relative_plane_takes_no_factor(read):
    with pytest.raises(InputError, match="relative"):
        read(monaco(sloping_dose(), DoseUnits=" cGy, (100%) , 200.0 cGy, Rel")).in_gray(1.0)


def test_the_setup_is_read_where_it_is_stated(read):
    stated = [opg(), mcc(SSD="950.00", SCAN_DEPTH="50.00")]
    stated += [monaco(sloping_dose(), QAssd=ssd, QAdepth=depth) for ssd, depth in [(950, 50), (95, 5)]]
    assert {(found.ssd_mm, found.depth_mm) for found in map(read, stated)} == {(950, 50)}
    assert {(found.ssd_mm, found.depth_mm) for found in map(read, [mcc(), mapcheck(), PLANE])} == {
        (None, None)
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (mcc(INPLANE_AXIS_DIR=""), "axes are unknown"),
        (mcc(DETECTOR="STARCHECK"), "size is unknown"),
        (mcc(SCAN_ANGLE="45.00"), "SCAN_ANGLE"),
        (mcc() + mcc(), "two readings"),
        (mcc().replace("MEAS_UNIT=GY", "MEAS_UNIT=MGY", 1), "differ in MEAS_UNIT"),
        (mcc(rows={0.0: TENS, 10.0: TENS + 3.7}), "not those of an array"),
        (mcc(lambda x, y: 0), "above zero"),
        (mcc(lambda x, y: np.nan), "not a usable number"),
        (mapcheck(device="1220 ArcCHECK"), "ArcCHECK"),
        (mapcheck(**{"Overrange Error": 1}), "saturated"),
        (mapcheck(Orientation=2), "Orientation"),
        (mapcheck(**{"Shift X": "5.0\tmm"}), "Shift X"),
        (opg(pitch_cm=0.1), "own grid"),
        (opg(**{"Device Rotation": 90}), "Rotation"),
        (opg(Plane="XZ"), "XY"),
        (opg() + opg(), "several planes"),
        (PLANE.replace(".", ","), "does not have"),
        *((text[: len(text) * 6 // 10], "cut short|tables named") for text in SAMPLES.values()),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_a_doubtful_file_is_refused_with_the_cause(read, text, cause):
    with pytest.raises(InputError, match=rf"file: .*({cause})"):
        read(text)


@given(
    st.sampled_from(["mcc", "mapcheck", "opg", "monaco"]),
    st.floats(0, 1),
    st.integers(0, 40),
    st.text(max_size=3),
)
def test_damage_never_crashes(tmp_path_factory, kind, where, length, inserted):
    text = SAMPLES[kind]
    at = int(where**3 * len(text))
    path = saved(tmp_path_factory.getbasetemp() / "damaged", text[:at] + inserted + text[at + length :])
    with contextlib.suppress(InputError):
        assert np.isfinite(read_text_dose(path).readings.dose.gy).all()


def test_files_are_found_by_content_and_are_never_images_or_tank_scans(tmp_path):
    # With these lines, the central row would make a sound tank scan.
    as_tank = {"SSD": 950, "SCAN_DEPTH": 50, "ENERGY": 6, "FIELD_INPLANE": 100, "FIELD_CROSSPLANE": 100}
    texts = [*SAMPLES.values(), mcc(TASK_NAME="Profiles", DETECTOR="2D_ARRAY_729", **as_tank)]
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for index, text in enumerate(texts):
            archive.writestr(f"{index}.dcm", text)
    found = discover([tmp_path])
    assert (len(found.text_doses), found.images, found.problems) == (6, (), ())
    assert not find_beam_data([tmp_path], found)
    assert [file.kind for file in inspect([tmp_path])] == [*["array"] * 4, "dose", "array"]


def test_utf_16_is_refused_and_not_passed_over(tmp_path):
    (tmp_path / "plane").write_text(PLANE, encoding="utf-16")
    assert "UTF-8" in inspect([tmp_path])[0].problems[0]


def test_inspect_takes_the_factor(tmp_path):
    saved(tmp_path / "counts", mapcheck(per_count=0))
    assert run("inspect", tmp_path).exit_code == 3
    done = run("inspect", tmp_path, "--array-factor", 1e-4, "--json")
    assert done.exit_code == 0 and "31 detectors of 0.8 mm" in json.loads(done.stdout)["summary"]


@pytest.mark.parametrize(
    ("name", "count", "shape", "pitch_mm", "unit", "highest"),
    [
        ("arrays/octavius-729.mcc", 729, (27, 27), 10, "Gy", 1.043),
        ("arrays/octavius-729-6x-200.mcc", 729, (27, 27), 10, "Gy", 0.83856),
        ("arrays/octavius-1000.mcc", 977, (45, 45), 2.5, "Gy", 2.7228),
        ("arrays/octavius-1500.mcc", 1405, (53, 53), 5, "Gy", 1.7271),
        ("arrays/mapcheck.txt", 445, (45, 45), 5, "Gy", 1.03572),
        ("arrays/mapcheck-uncalibrated.txt", 1527, (65, 53), 5, "counts", 258347.35),
        ("arrays/matrixx-counts.opg", 1020, (32, 32), 7.619, "counts", 55278.93),
        ("doses/monaco-plane.ALL", 145 * 145, (145, 145), 1, "Gy", 8.077),
        ("doses/xio-plane.txt", 306 * 361, (361, 306), 1, "Gy", 0.627),
    ],
)
def test_real_files(real_data, name, count, shape, pitch_mm, unit, highest):
    found = read_text_dose(real_data / name)
    dose = found.readings.dose
    assert (detectors(found), dose.grid.shape, found.unit) == (count, shape, unit)
    assert (dose.grid.dx_mm, dose.grid.dy_mm, dose.gy.max()) == pytest.approx(
        (pitch_mm, pitch_mm, highest), 1e-5
    )
    assert abs(dose.grid.x_mm.mean()) <= 0.5 and abs(dose.grid.y_mm.mean()) <= 0.5


def test_the_real_1000s_diagonals_lie_between_their_neighbours(real_data):
    gy = read_text_dose(real_data / "arrays/octavius-1000.mcc").readings.dose.gy
    for line in (gy.diagonal(), gy[::-1].diagonal(), gy[:, 22]):
        assert (np.diff(line[:12]) > 0).all() and (np.diff(line[-12:]) < 0).all()


def test_inspect_describes_every_real_dose(real_data):
    files = {f.file.replace("\\", "/").split("/")[-1]: f for f in inspect([real_data / "doses"])}
    for name, summary, cause in [
        ("RD.10x.dcm", "102 axial planes 2 mm apart, each of 100 × 101 points 2 mm apart, in GY", None),
        ("RD.10fff.dcm", "102 axial planes 2 mm apart, each of 100 × 101 points 2 mm apart, in GY", None),
        ("feet-first.dcm", "101 × 101 points 2 mm apart, in GY", "not among the files"),
        ("non-square-pixels.dcm", "77 × 65 points 1.008 × 1.031 mm apart, in GY", "not among the files"),
        ("eclipse-plane-with-markers.dcm", "256 × 256 points 0.7812 mm apart, in GY", "not among the files"),
        ("monaco-plane.ALL", "axial, 145 × 145 points 1 mm apart, in Gy", "its plane is axial"),
        ("xio-plane.txt", "coronal, 306 × 361 points 1 mm apart, in Gy", None),
    ]:
        assert summary in files[name].summary and not files[name].problems
        assert cause in files[name].warnings[0] if cause else not files[name].warnings
