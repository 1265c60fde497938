from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from builders import l_shaped_beam, make_beam
from clinic import Clinic
from hypothesis import given, settings
from hypothesis import strategies as st

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.bad_pixels import repair_pixels
from epidverify.convert.bands import band_offsets
from epidverify.convert.cleaning import clean
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.image import PortalImage
from epidverify.core.planes import Signal
from epidverify.machine.curves import RadialCurve
from epidverify.predict.dose import predict_dose
from epidverify.predict.signal import predict_signal

PIXELS = Grid(-127.75, -127.75, 0.5, 0.5, 512, 512)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("linac"), pixels=PIXELS)


def image_of(clinic, beam, panel=None, **header):
    facts = clinic.acquisition(None, beam, **header)
    return PortalImage(
        facts, predict_signal(beam, clinic.beam_model, panel or clinic.panel_model, facts, PIXELS)
    )


def converted(clinic, image, values=None, panel=None):
    image = image if values is None else replace(image, signal=Signal(PIXELS, values))
    cleaned = clean(image)
    dose = AnalyticConverter(clinic.beam_model, panel or clinic.panel_model).dose_of(
        cleaned, image.acquisition
    )
    return SimpleNamespace(
        dose=dose, repaired_pixels=cleaned.repaired_pixels, masked_pixels=cleaned.masked_pixels
    )


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"flood": RadialCurve(radii_mm=(0, 150), values=(1, 1.3)), "tilt_per_100_mm": (0.03, -0.02)},
        {"rotation_deg": 0.8, "enlargement": 1.008},
        {"arm_backscatter": 0.1},
    ],
)
@pytest.mark.parametrize("sid_mm", [1000, 1500])
def test_it_undoes_the_panel(clinic, change, sid_mm):
    beam, panel = l_shaped_beam(), clinic.panel_model.model_copy(update=change)
    dose = converted(clinic, image_of(clinic, beam, panel, sid_mm=sid_mm), panel=panel).dose
    expected = predict_dose(beam, clinic.beam_model, dose.grid).gy
    assert np.abs(dose.gy - expected).max() < 0.02 * expected.max()
    assert dose.gy[expected > 0.5].mean() == pytest.approx(expected[expected > 0.5].mean(), rel=0.003)


@settings(max_examples=5)
@given(factor=st.floats(0.01, 100))
def test_dose_scales_with_signal(clinic, factor):
    image = image_of(clinic, make_beam())
    scaled, plain = converted(clinic, image, image.signal.values * factor), converted(clinic, image)
    assert np.abs(scaled.dose.gy / factor - plain.dose.gy).max() < 1e-3


def test_bad_pixels_and_lines_give_the_clean_dose(clinic):
    image = image_of(clinic, make_beam())
    values = image.signal.values.copy()
    values[250, 260], values[30, 40:42], values[200:203, 220:223] = 6, 4, 0
    values[:, 280], values[300:302], values[:, :6] = 0, 0, 0
    faulty, clean = converted(clinic, image, values), converted(clinic, image)
    assert np.abs(faulty.dose.gy - clean.dose.gy).max() < 0.005 * clean.dose.gy.max()
    assert (clean.repaired_pixels, clean.masked_pixels) == (0, 0)
    assert faulty.masked_pixels == 6 * 512
    assert faulty.repaired_pixels == 3 * 512 + 1 + 2 + 9


def test_a_real_slit_and_a_real_shadow_are_not_repaired(clinic):
    centres = np.arange(60) == 30
    for banks in ((0.0, 1.0), (np.where(centres, 40.0, -40.0), 40.0)):
        assert repair_pixels(image_of(clinic, make_beam(banks)).signal).repaired_pixels == 0


def test_read_out_bands_are_taken_out_of_a_faint_image(clinic):
    image = image_of(clinic, make_beam(([[-30], [30]], [[-29], [31]]), jaws_y=(-40, 40)))
    peak, random = image.signal.values.max(), np.random.default_rng(1)
    noisy = image.signal.values + random.normal(0, 0.002 * peak, PIXELS.shape)
    bands = np.repeat([0.0, 0.06, 0.0, 0.04], 128) * peak
    banded, clean = (converted(clinic, image, values).dose.gy for values in (noisy + bands, noisy))
    assert np.abs(banded - clean).max() < 0.006 * clean.max()


def test_a_half_blocked_field_is_not_taken_for_a_band(clinic):
    signal = image_of(clinic, make_beam(jaws_x=(0, 100))).signal
    assert np.ptp(band_offsets(signal, signal.values.max())) < 0.002 * signal.values.max()


def test_an_empty_image_is_refused(clinic):
    with pytest.raises(InputError, match="no signal"):
        converted(clinic, image_of(clinic, make_beam()), np.zeros(PIXELS.shape))
