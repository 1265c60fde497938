"""Made-up sliding windows on the quick test linac, with their doses as an array reads them."""

import numpy as np
from builders import SIX_MV, make_beam

from epidverify.core.grid import Grid
from epidverify.core.image import PortalImage
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings
from epidverify.learn.pairs import example_of
from epidverify.predict.dose import predict_dose
from epidverify.predict.signal import predict_signal

ARRAY = Grid(-130.0, -130.0, 10.0, 10.0, 27, 27)
FINE = Grid.centred(135, 1.0)


def sliding_window(seed, gap_mm=0.0):
    random = np.random.default_rng(seed)
    half_mm = random.uniform(35, 65)
    middle_mm = np.linspace(-half_mm, half_mm, 8)[:, None] + random.uniform(-15, 15)
    wave = np.sin(np.arange(60) / 3 + random.uniform(0, 6, (8, 1)))
    open_mm = 12 + 5 * wave + gap_mm / 2
    banks = (middle_mm - open_mm, middle_mm + open_mm)
    jaws_y = (-random.uniform(30, 70), random.uniform(30, 70))
    return make_beam(banks, mu=random.uniform(80, 250), jaws_x=(-95, 95), jaws_y=jaws_y, number=seed + 1)


def image_of(clinic, beam, pixels=None, **header):
    facts, pixels = clinic.acquisition(None, beam, **header), pixels or clinic.pixels
    signal = predict_signal(beam, clinic.beam_model, clinic.panel_model, facts, pixels, clinic.offset_mm)
    return PortalImage(facts, signal)


def true_dose(clinic, beam):
    return predict_dose(beam, clinic.beam_model, FINE)


def array_readings(dose, factor=1.0):
    empty = Readings(Dose(ARRAY, np.zeros(ARRAY.shape)), 5.0)
    return Readings(Dose(ARRAY, factor * empty.read(dose.gy, dose.grid)), 5.0)


def array_example(clinic, seed):
    beam = sliding_window(seed)
    target = array_readings(true_dose(clinic, beam))
    return example_of(clinic.machine, SIX_MV, f"plan {seed}", beam, image_of(clinic, beam), target)
