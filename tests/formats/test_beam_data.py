import zipfile

import numpy as np
import pytest
from beam_data_samples import DEPTH_DOSE, PROFILE, TABLE, eclipse_curve, mcc, w2cad
from hypothesis import given, settings
from hypothesis import strategies as st

from epidverify.core.errors import InputError
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats.beam_data import DepthDose, DoseSetup, OpenField, Outputs, Profile, find_beam_data
from epidverify.formats.beam_data.mcc import read_mcc
from epidverify.formats.beam_data.w2cad import read_w2cad
from epidverify.formats.discovery import discover

SIX_MV = BeamQuality(6, False)
POSITIONS, VALUES = map(list, zip(*PROFILE, strict=True))


@pytest.fixture
def find(tmp_path):
    def found(*contents, quality=SIX_MV):
        for index, content in enumerate(contents):
            (tmp_path / f"file-{index}").write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        return find_beam_data([tmp_path], discover([tmp_path]), quality)

    return found


def test_an_mcc_profile_keeps_its_geometry(find):
    (scan,) = find(mcc(PROFILE[::-1], FILTER="FFF", ENERGY="10.00")).every(Profile)
    assert (scan.field, scan.ssd_mm, scan.depth_mm, scan.direction) == (OpenField(100, 120), 900, 100, "x")
    assert (scan.quality, scan.detector_radius_mm) == (BeamQuality(10, True), 2.75)
    assert (scan.position_mm.tolist(), scan.values.tolist()) == (POSITIONS, VALUES)


@pytest.mark.parametrize(
    ("text", "direction"),
    [
        (mcc(SCAN_CURVETYPE="INPLANE_PROFILE"), "y"),
        (mcc(COLL_ANGLE="270.00", FIELD_INPLANE="100"), "y"),
        (mcc(SCAN_DIAGONAL="FIRST_DIAGONAL", FIELD_INPLANE="100"), "diagonal"),
        (w2cad(), "x"),
        (w2cad([(0, mm, 50, value) for mm, value in PROFILE]), "y"),
        (w2cad(TYPE="DPR", FLSZ="100*100"), "diagonal"),
        (eclipse_curve(), "x"),
    ],
)
def test_the_direction_of_a_scan(find, text, direction):
    (scan,) = find(text).every(Profile)
    assert (scan.direction, scan.position_mm.tolist()) == (direction, POSITIONS)


@pytest.mark.parametrize(
    ("curve", "axes", "sign"),
    [
        ("CROSSPLANE", {"CROSSPLANE_AXIS_DIR": "RIGHT_LEFT"}, -1),
        ("CROSSPLANE", {"CROSSPLANE_AXIS_DIR": "LEFT_RIGHT", "INPLANE_AXIS_DIR": "GUN_TARGET"}, 1),
        ("INPLANE", {"INPLANE_AXIS_DIR": "GUN_TARGET"}, -1),
        ("INPLANE", {"INPLANE_AXIS_DIR": "TARGET_GUN", "DEPTH_AXIS_DIR": "DOWN_UP", "SCAN_DEPTH": -100}, 1),
    ],
)
def test_a_reversed_axis_gives_the_same_profile(find, curve, axes, sign):
    points = [(sign * mm, value) for mm, value in PROFILE]
    (scan,) = find(mcc(points, SCAN_CURVETYPE=f"{curve}_PROFILE", **axes)).every(Profile)
    assert (scan.position_mm.tolist(), scan.values.tolist(), scan.depth_mm) == (POSITIONS, VALUES, 100)


def test_a_reversed_depth_axis_gives_the_same_depth_dose_and_an_unknown_one_is_refused(find):
    upward = [(-mm, value) for mm, value in DEPTH_DOSE]
    (scan,) = find(mcc(upward, SCAN_CURVETYPE="PDD", DEPTH_AXIS_DIR="DOWN_UP")).every(DepthDose)
    assert list(zip(scan.depth_mm, scan.values, strict=True)) == DEPTH_DOSE
    with pytest.raises(InputError, match="CROSSPLANE_AXIS_DIR is 'A_B'"):
        find(mcc(CROSSPLANE_AXIS_DIR="A_B"))


def test_a_diagonal_in_two_coordinates_is_measured_along_itself(find):
    (scan,) = find(w2cad([(mm, -mm, 50, v) for mm, v in PROFILE], TYPE="DPR", FLSZ="100*100")).every(Profile)
    assert scan.position_mm == pytest.approx(np.sqrt(2) * np.array(POSITIONS), abs=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        mcc(DEPTH_DOSE, SCAN_CURVETYPE="PDD"),
        w2cad([(0, 0, *point) for point in DEPTH_DOSE], TYPE="OPD"),
        eclipse_curve(DEPTH_DOSE, "Measured Depth Doses"),
    ],
)
def test_depth_doses(find, text):
    (scan,) = find(text).every(DepthDose)
    assert list(zip(scan.depth_mm, scan.values, strict=True)) == DEPTH_DOSE


@pytest.mark.parametrize("text", [mcc(), w2cad(), eclipse_curve()])
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(".", ",").encode(),
        lambda text: text.replace("V1.9", "Köln").replace("#\n", "# Müller\n").encode("cp1252"),
    ],
)
def test_scans_as_other_computers_save_them(find, text, saved):
    (scan,) = find(saved(text)).every(Profile)
    assert (scan.position_mm.tolist(), scan.values.tolist()) == (POSITIONS, VALUES)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (mcc(WEDGE_ANGLE="60.00"), "wedge"),
        (mcc(MODALITY="EL"), "photon"),
        (mcc(COLL_OFFSET_INPLANE="20"), "off centre"),
        (mcc(SCAN_OFFAXIS_INPLANE="20"), "beam axis"),
        (mcc(COLL_ANGLE="90"), "turned"),
        (mcc(MEAS_MEDIUM="AIR"), "water"),
        (mcc(TASK_NAME="DOSE"), "array"),
        (w2cad(TYPE="WDP"), "open field"),
        (w2cad(BMTY="ELE"), "photon"),
        (w2cad([(mm, 30, 50, value) for mm, value in PROFILE]), "neither an axis"),
    ],
)
def test_scans_that_the_model_cannot_use_are_named(find, text, reason):
    data = find(text)
    assert not data
    assert "file-0" in data.notes[0]
    assert reason in data.notes[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (mcc()[:-60], "cut short"),
        (mcc(SSD=None), "SSD is missing"),
        (mcc(SSD="90"), "outside 600 to 1500"),
        (mcc().replace("1.0100E+02", "nan"), "not a usable number"),
        (mcc().encode("utf-16"), "UTF-8"),
        (w2cad()[:-12], "cut short"),
        (w2cad().replace("NUMS 001", "NUMS 002"), "cut short"),
        (w2cad(PNTS=20), "9 of its 20 points"),
        (w2cad(FLSZ="100"), "two sizes"),
        (TABLE.replace("ssd_mm", "distance"), "no column ssd_mm"),
        (TABLE.replace("0.8125", "81.25"), "line 3.*not cGy"),
        (TABLE.replace("0.8125,100", "0.8125,"), "both dose_gy and mu"),
        (TABLE.replace("0.835,,", "0.835,0.68,100"), "reference row alone"),
        (TABLE.replace("0.835", "83.5"), "percent"),
        (TABLE.replace("6x,30,30", "6x,300,300"), "already on line 2"),
        (TABLE.replace("6x,100,100", "6x,10,10"), "mm, not cm"),
        (TABLE.replace("6x,30", "6e,30"), "line 2.*not a beam quality"),
        (TABLE.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_broken_file_is_named_with_the_cause(find, content, cause):
    with pytest.raises(InputError, match=f"file-0.*{cause}"):
        find(content)


def test_stray_text_and_copies_are_passed_over(find):
    data = find(
        "Notes on the output_factor, and BEGIN_SCAN\n", b"\x89PNG\0\0", "file,beam\na,1\n", mcc(), mcc()
    )
    assert len(data.measurements) == 1


def test_beam_data_in_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("scan", mcc())
        archive.writestr("table", TABLE)
    assert len(find_beam_data([tmp_path], discover([tmp_path])).measurements) == 3


def test_the_table_gives_a_series_for_each_quality(find):
    flattened, unflattened = find(TABLE).every(Outputs)
    assert [field.y_mm for field in flattened.fields] == [100, 30, 200, 300]
    assert flattened.factors.tolist() == [1, 0.835, 0.962, 1.146]
    assert (flattened.gy_per_mu, flattened.depth_mm, flattened.ssd_mm) == (0.008125, 100, 900)
    assert (unflattened.quality, unflattened.gy_per_mu) == (BeamQuality(10, True), None)


def test_the_table_may_have_remarks(find):
    (series,) = find(TABLE.splitlines()[0] + ",Remarks\n6x,30,30,100,900,0.83,,,diode\n").every(Outputs)
    assert series.factors.tolist() == [1, 0.83]


def test_a_dose_in_another_field_is_carried_to_the_reference(find):
    (series,) = find(TABLE.splitlines()[0] + "\n6x,200,200,100,900,1.1,1.76,200\n").every(Outputs)
    assert (series.fields[0], series.gy_per_mu) == (OpenField(100, 100), pytest.approx(0.008))


def test_an_unstated_quality_is_never_guessed_among_several(find):
    with pytest.raises(InputError, match=r"whether 6 MV is FFF.*--quality"):
        find(mcc(FILTER=None), quality=None)
    assert find(mcc(FILTER=None), TABLE, quality=None).every(Profile)[0].quality == SIX_MV
    with pytest.raises(InputError, match="does not state the beam quality"):
        find(w2cad(), TABLE, quality=None)


def test_a_stated_quality_outranks_the_users_word(find):
    data = find(mcc(FILTER=None, BLOCK="FFF"), w2cad(comment="machine: HALCYON, 6X-FFF"))
    assert data.qualities == [BeamQuality(6, True)]


@settings(max_examples=300)
@given(
    st.sampled_from([(read_mcc, mcc()), (read_w2cad, w2cad()), (read_w2cad, eclipse_curve())]),
    st.floats(0, 1),
    st.integers(0, 12),
    st.binary(max_size=4) | st.sampled_from([b"\n", b"1e999", b"\n%\n", b"\n<>\n", b"-"]),
)
def test_damage_gives_finite_numbers_or_a_clear_error(sample, place, length, inserted):
    read, text = sample
    start = int(place * len(text))
    try:
        data = read(SourceFile("scan"), text[:start].encode() + inserted + text[start + length :].encode())
    except InputError as error:
        assert str(error).startswith("scan")
    else:
        assert all(np.isfinite(scan.values).all() for scan in data.measurements)


@pytest.mark.parametrize(
    ("name", "scans"), [("agility-6x", 18), ("agility-6fff", 9), ("varian-6x", 58), ("halcyon-6fff", 35)]
)
def test_every_public_scan_is_read(real_data, name, scans):
    paths = [real_data / "beam-data" / name]
    assert len(find_beam_data(paths, discover(paths), SIX_MV).measurements) == scans


def test_eclipses_open_fields_need_the_right_ssd(real_data):
    paths = [real_data / "doses/eclipse-phantom"]
    inventory = discover(paths)
    data = find_beam_data(paths, inventory, setup=DoseSetup(ssd_mm=1000))
    doses = {str(series.quality): 100 * series.gy_per_mu for series in data.every(Outputs)}
    assert doses == pytest.approx({"10x": 0.9214, "10fff": 0.9155}, abs=1e-4)
    assert "on the user's word" in data.notes[0]
    with pytest.raises(InputError, match="give --ssd"):
        find_beam_data(paths, inventory)
    with pytest.raises(InputError, match="check the SSD"):
        find_beam_data(paths, inventory, setup=DoseSetup(ssd_mm=900))
