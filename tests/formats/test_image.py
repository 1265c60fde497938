from datetime import datetime

import numpy as np
import pydicom
import pytest
from dicom_builders import (
    C_SERIES,
    TRUEBEAM,
    edited,
    elekta_factor,
    elekta_image,
    l_pixels,
    l_shape,
    save,
    varian_image,
    with_pixels,
)
from hypothesis import example, given
from hypothesis import strategies as st

from epidverify.core.errors import InputError
from epidverify.core.quality import BeamQuality
from epidverify.formats.images.read import read_image
from epidverify.formats.options import ReadOptions

L = l_pixels()


@pytest.fixture
def read(tmp_path):
    return lambda image, **word: read_image(save(image, tmp_path / "RI.dcm"), ReadOptions(**word))


def assert_is_the_l(signal, scale=1.0):
    expected = l_shape(signal.grid.x_mm, signal.grid.y_mm[:, None])
    assert expected.max() == 1
    known = np.s_[:] if signal.masked is None else ~signal.masked
    np.testing.assert_allclose((signal.values / scale)[known], expected[known], atol=2e-4)


def noisy(values):
    return values + np.random.default_rng(0).uniform(0, 0.005, values.shape)


@pytest.mark.parametrize("rows", [2, 77, 100])
@pytest.mark.parametrize("make", [varian_image, elekta_image])
def test_polarity_does_not_depend_on_the_share_of_the_panel_in_the_field(read, make, rows):
    field = noisy(np.where(np.arange(100)[:, None] < rows, 1.0, 0.0) * np.ones(100))
    np.testing.assert_allclose(read(make(field)).signal.values, field[::-1], atol=1e-4)


@pytest.mark.parametrize("sign", [..., 1, -1])
@pytest.mark.parametrize(("slope", "intercept"), [(2e-5, 0), (4e-5, -0.5), (-1e-4, 1.6384)])
def test_any_slope_and_intercept_give_one_signal_whatever_the_sign_tag(read, slope, intercept, sign):
    image = with_pixels(varian_image(L), np.rint((L - intercept) / slope).astype("<u2"))
    edited(image, RescaleSlope=slope, RescaleIntercept=intercept, PixelIntensityRelationshipSign=sign)
    assert_is_the_l(read(image).signal)


def test_calibrated_units_are_kept_whatever_the_header_mu(read):
    assert_is_the_l(read(varian_image(100.9 * L, mu=286)).signal, 100.9)


def frame_average(description=C_SERIES):
    image = with_pixels(varian_image(L), np.rint(16384 - 5000 * L).astype("<u2"))
    return edited(
        image, RescaleSlope=1, RescaleIntercept=-16384, RescaleType="US", RTImageDescription=description
    )


def test_a_frame_average_is_multiplied_by_its_frames(read):
    image = read(frame_average())
    assert_is_the_l(image.signal, 5000 * 100)
    assert image.acquisition.panel.signal_unit == "varian-counts"


def test_elekta_is_inverted_centred_and_has_no_angles(read):
    image = read(elekta_image(3e5 * L))
    assert_is_the_l(image.signal, 3e5)
    facts = image.acquisition
    assert (facts.gantry_deg, facts.plan_uid, facts.beam_number, facts.quality) == (None,) * 4


@pytest.mark.parametrize("entry", [None, "RI.dcm", "ri.DCM", ".\\RI.dcm"])
def test_the_user_supplies_a_missing_scale_factor(read, entry):
    factor = elekta_factor(L)
    word = (
        {"scale_factors": {entry: factor, "I.dcm": 5}, "scale_factor": 7}
        if entry
        else {"scale_factor": factor}
    )
    assert_is_the_l(read(elekta_image(L, tagged=False), **word).signal)


def test_the_users_factor_never_overrides_a_tag_or_rescues_a_varian_image(read):
    assert_is_the_l(read(elekta_image(L), scale_factor=7).signal)
    with pytest.raises(InputError, match="the table says 7"):
        read(elekta_image(L), scale_factors={"RI.dcm": 7})
    with pytest.raises(InputError, match="RescaleType"):
        read(varian_image(L, RescaleType=..., RescaleSlope=..., RescaleIntercept=...), scale_factor=7)


def test_a_mosaiq_export_of_a_square_panel_needs_its_polarity_stated(read):
    square = l_pixels((100, 100))
    image = elekta_image(square, tagged=False, ManufacturerModelName="MOSAIQ")
    with pytest.raises(InputError, match="inverted"):
        read(image, scale_factor=elekta_factor(square))
    assert_is_the_l(read(image, scale_factor=elekta_factor(square), inverted=True).signal)


@pytest.mark.parametrize("sid_mm", [1000, 1500, 1600])
@pytest.mark.parametrize("centre_mm", [(0, 0), (20, -6)])
def test_distance_and_a_moved_panel_leave_the_field_in_place(read, sid_mm, centre_mm):
    magnified = sid_mm / 1000
    shift_mm = [magnified * value for value in centre_mm]
    image = read(varian_image(l_pixels(centre_mm=centre_mm), 2 * magnified, sid_mm, shift_mm))
    assert_is_the_l(image.signal)
    assert image.acquisition.panel_centre_mm == pytest.approx(centre_mm)


@pytest.mark.parametrize("angle_deg", [0, 90, 180, 270])
@pytest.mark.parametrize(
    "cosines", [(1, 0, 0, 0, -1, 0), (-1, 0, 0, 0, -1, 0), (1, 0, 0, 0, 1, 0), (0, -1, 0, 1, 0, 0)]
)
def test_orientation_then_receptor_angle_then_translation(read, angle_deg, cosines):
    along_row, down_column = complex(*cosines[:2]), complex(*cosines[3:5])
    first = -99 * along_row - 119.5 * down_column
    rows, columns = np.indices((240, 100))
    on_receptor = first + 2 * columns * along_row + rows * down_column
    in_gantry = on_receptor * 1j ** (angle_deg // 90) + complex(12, -4)
    image = varian_image(l_shape(in_gantry.real, in_gantry.imag), shift_mm=(12, -4))
    edited(image, RTImageOrientation=list(cosines), RTImagePosition=[first.real, first.imag])
    edited(image, XRayImageReceptorAngle=angle_deg, ImagePlanePixelSpacing=[1, 2])
    assert_is_the_l(read(image).signal)


def test_without_orientation_and_translation_the_standards_defaults_hold(read):
    image = varian_image(l_pixels(centre_mm=(20, -6)), RTImagePosition=[-99, 93])
    found = read(edited(image, RTImageOrientation=..., XRayImageReceptorTranslation=...))
    assert_is_the_l(found.signal)
    assert found.acquisition.panel_centre_mm == (20, -6)


@example(askew_deg=0.15, quarters=0, by_cosines=False)
@given(askew_deg=st.floats(-5, 5), quarters=st.integers(0, 3), by_cosines=st.booleans())
def test_a_small_turn_of_the_receptor_is_applied(tmp_path_factory, askew_deg, quarters, by_cosines):
    def ramp(place_mm):
        return 1 + 0.004 * place_mm.real + 0.002 * place_mm.imag

    angle_deg = round(90 * quarters + askew_deg, 4)
    turn, first = np.exp(1j * np.radians(angle_deg)), complex(-70, 40)
    rows, columns = np.indices((120, 100))
    in_gantry = (first + 2 * columns - 1j * rows) * turn + complex(12, -4)
    image = varian_image(ramp(in_gantry), shift_mm=(12, -4), ImagePlanePixelSpacing=[1, 2])
    if by_cosines:
        first *= turn
        image.RTImageOrientation = np.round([turn.real, turn.imag, 0, turn.imag, -turn.real, 0], 8).tolist()
    edited(image, RTImagePosition=np.round([first.real, first.imag], 6).tolist())
    edited(image, XRayImageReceptorAngle=0 if by_cosines else angle_deg)
    found = read_image(save(image, tmp_path_factory.getbasetemp() / "turned.dcm"))
    signal, centre = found.signal, in_gantry.mean()
    assert found.acquisition.panel_centre_mm == pytest.approx((centre.real, centre.imag), abs=1e-4)
    places_mm = signal.grid.x_mm + 1j * signal.grid.y_mm[:, None]
    # 1e-4 is 0.025 mm along the ramp.
    np.testing.assert_allclose(signal.values[12:-12, 12:-12], ramp(places_mm)[12:-12, 12:-12], atol=1e-4)
    on_receptor = (places_mm - centre) / turn
    off_panel_mm = np.maximum(np.abs(on_receptor.real) - 100, np.abs(on_receptor.imag) - 60)
    masked = np.zeros(signal.grid.shape, bool) if signal.masked is None else signal.masked
    assert masked[off_panel_mm > 0.01].all() and not masked[off_panel_mm < -0.01].any()


def test_a_turn_spreads_no_dead_column_into_the_measurement(read):
    image = varian_image(noisy(np.ones((100, 120))), XRayImageReceptorAngle=1)
    stored = image.pixel_array.copy()
    stored[:, :6] = 0
    signal = read(with_pixels(image, stored)).signal
    assert signal.values[~signal.masked].min() > 0.999 and 600 < signal.masked.sum() < 800


@pytest.mark.parametrize("dead", [0, 65535])
def test_dead_edge_columns_are_masked(read, dead):
    image = varian_image(noisy(L))
    clean, stored = read(image).signal, image.pixel_array.copy()
    stored[:, :6] = stored[:, -2:] = dead
    signal = read(with_pixels(image, stored)).signal
    assert signal.masked.sum() == 8 * 100
    np.testing.assert_array_equal(signal.values[:, 6:-2], clean.values[:, 6:-2])


def test_saturation_is_refused_but_hot_pixels_are_not(read):
    image = varian_image(noisy(L))
    stored = image.pixel_array.copy()
    for saturated in (np.minimum(stored, 45000), np.minimum(stored * 1.4, 65535).astype("<u2")):
        with pytest.raises(InputError, match="saturated"):
            read(with_pixels(image, saturated))
    stored[5:9, 5:9] = stored[:, 30] = 65535
    assert read(with_pixels(image, stored)).signal.values.max() > 1.3


@pytest.mark.parametrize(
    ("description", "word", "expected"),
    [
        (TRUEBEAM, None, BeamQuality(6, False)),
        (TRUEBEAM.replace("6x", "6xFFF"), BeamQuality(6, False), BeamQuality(6, True)),
        (C_SERIES, None, BeamQuality(6, None)),
        (..., None, BeamQuality(6, None)),
        (..., BeamQuality(6, True), BeamQuality(6, True)),
        (..., BeamQuality(10, True), BeamQuality(6, None)),
    ],
)
def test_quality_comes_from_the_description_or_the_user(read, description, word, expected):
    assert read(varian_image(L, RTImageDescription=description), quality=word).acquisition.quality == expected


def test_header_facts(read):
    image = varian_image(L, AcquisitionDate="20240506", AcquisitionTime="180000", GantryAngle=32)
    image.ImageType = [*image.ImageType, "SIMULATED"]
    facts = read(image).acquisition
    assert facts.taken_at == datetime(2024, 5, 6, 12)
    assert (facts.gantry_deg, facts.jaws_y_mm, facts.meterset_mu) == (32, (-50, 50), 100)
    assert facts.simulated and facts.meterset_trusted
    assert not read(edited(image, RTImageDescription=C_SERIES)).acquisition.meterset_trusted
    assert read(edited(image, ReportedValuesOrigin="PLAN")).acquisition.jaws_x_mm is None


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (frame_average(C_SERIES.replace("Averaged Frames 100", "")), "count of averaged frames"),
        (frame_average(C_SERIES.replace("Integrated", "Rad")), "imaging mode"),
        (elekta_image(L, tagged=False), r"\(0021,1002\).*--scale-factor"),
        (varian_image(L, RescaleType="Gy/MU"), "predicted"),
        (varian_image(L, ImageType=["DERIVED", "SECONDARY", "PORTAL", "CALCULATED_DOSE"]), "predicted"),
        (varian_image(L, NumberOfFrames=30), "30 frames"),
        (varian_image(L, Rows=60000), "Rows.*4096"),
        (varian_image(L, Rows=50), "do not fill"),
        (varian_image(L, RescaleSlope=-1), "negative"),
        (varian_image(L, XRayImageReceptorAngle=30), "multiples of 90"),
        (varian_image(L, sid_mm=1500, RTImageSID=1000), "disagree"),
        (varian_image(L, LossyImageCompression="01"), "lossy"),
    ],
)
def test_refusals_name_the_file_and_the_cause(read, image, cause):
    with pytest.raises(InputError, match=f"RI.dcm: .*{cause}"):
        read(image)


def field_of(signal):
    """The centre and the size of the rectangle at half the field's level."""
    lit = signal.values > np.percentile(signal.values, 99.9) / 2
    x, y = signal.grid.x_mm[lit.sum(axis=0) > 8], signal.grid.y_mm[lit.sum(axis=1) > 8]
    return (x[0] + x[-1]) / 2, (y[0] + y[-1]) / 2, np.ptp(x), np.ptp(y)


@pytest.mark.parametrize(
    ("name", "size_mm", "on_axis"),
    [
        ("as1000-open-100", (100, 100), 101),
        ("as1000-open-whole-panel", (393, 300), 117),
        ("as1000-arc/RI.1", (120, 200), 1.17),
        ("linearity/010mu", (100, 100), 0.1),
        ("linearity/200mu", (100, 100), 2.0),
        ("iviewgt-20x20mm", (20, 20), (65535 - 24169) / 0.055322),
        ("iviewgt-200x40mm", (200, 40), (65535 - 25524) / 0.0408082),
    ],
)
def test_real_fields_have_their_size_place_and_level(real_data, name, size_mm, on_axis):
    signal = read_image(real_data / "images" / f"{name}.dcm").signal
    x, y, width, height = field_of(signal)
    assert (x, y) == pytest.approx((0, 0), abs=3)
    assert (width, height) == pytest.approx(size_mm, abs=3)
    assert signal.values[signal.grid.ny // 2, signal.grid.nx // 2] == pytest.approx(on_axis, rel=0.02)


def test_a_real_panel_moved_sideways_shows_its_field_between_the_jaws(real_data):
    _, y, _, height = field_of(read_image(real_data / "images/shifted-panel/RI.dcm").signal)
    assert (y, height) == pytest.approx((0, 80), abs=3)


def test_the_real_slit_is_turned_counter_clockwise(real_data):
    signal = read_image(real_data / "images/slit-collimator-030.dcm").signal
    rows, columns = np.nonzero(signal.values > signal.values.max() / 2)
    slope = np.polyfit(signal.grid.x_mm[columns], signal.grid.y_mm[rows], 1)[0]
    assert np.degrees(np.arctan(slope)) == pytest.approx(30, abs=1.5)


REFUSED = {
    "as1000-imaging-mode": "imaging mode",
    "eclipse-predicted": "predicted",
    "iviewgt-fence": "0021,1002",
    "mosaiq-export": "0021,1002",
    "unity-open": "centre pixel",
}


def test_every_real_image_is_read_rising_with_dose_or_refused(real_data):
    paths = [path for path in (real_data / "images").rglob("*.dcm") if path.stem != "RP"]
    assert len(paths) == 22
    for path in paths:
        if path.stem in REFUSED:
            with pytest.raises(InputError, match=REFUSED[path.stem]):
                read_image(path)
        if path.stem not in ("as1000-imaging-mode", "eclipse-predicted"):
            values = read_image(
                path, ReadOptions(scale_factor=1, unity_centre_pixel=(512, 650))
            ).signal.values
            # Halcyon's image is lit in its corners, and dark between its narrow strips.
            dark = np.median(values if path.stem == "halcyon-fence" else values[:8, :8])
            assert 0 <= dark < values.mean(), path


def test_the_real_unity_border_is_masked_and_its_centre_is_the_users(real_data):
    path = real_data / "images/unity-open.dcm"
    signal = read_image(path, ReadOptions(unity_centre_pixel=(500, 600))).signal
    assert signal.masked.sum() == (pydicom.dcmread(path).pixel_array == 65535).sum()
    assert (signal.grid.x_mm[500], signal.grid.y_mm[1023 - 600]) == pytest.approx((0, 0), abs=1e-6)
    assert signal.grid.dx_mm == pytest.approx(0.4 * 1435 / 2657.36)


def test_the_real_c_series_meterset_is_not_trusted(real_data):
    facts = read_image(real_data / "images/as1000-arc/RI.0.dcm").acquisition
    assert (round(facts.meterset_mu), facts.meterset_trusted) == (286, False)
