from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from builders import l_shaped_beam, make_beam
from clinic import Clinic
from pydantic import ValidationError

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import clean
from epidverify.core.grid import Grid
from epidverify.core.image import PortalImage
from epidverify.core.planes import Fluence
from epidverify.machine.folder import load_machine
from epidverify.machine.panel import PanelLayout
from epidverify.predict.dose import predict_dose
from epidverify.predict.signal import predict_signal, spread_in_panel

PIXELS = Grid(-159.5, -119.5, 1, 1, 320, 240)
ARM = PanelLayout(arm_along=(0, 0, 0.2, 1, 0.8), arm_across=(1, 0.7, 0.2))


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("linac"), pixels=PIXELS)


def panel_with(clinic, layout):
    glare = {"kernel_sigmas_mm": (2.0, 30.0, 90.0), "kernel_weights": (0.1, 0.1, 0.1)}
    return clinic.panel_model.model_copy(update=glare | {"arm_backscatter": 0.08, "layout": layout})


def test_the_flood_field_comes_out_as_the_radial_curve_alone(clinic):
    facts, even = clinic.acquisition(None, make_beam()), Fluence(PIXELS, np.ones(PIXELS.shape, np.float32))
    panel, bare = panel_with(clinic, ARM), panel_with(clinic, None)
    spread = spread_in_panel(even, panel, facts, PIXELS)
    calibrated = spread * panel.response(PIXELS, facts, PIXELS) / bare.response(PIXELS, facts, PIXELS)
    assert np.ptp(spread[10:-10, 10:-10]) > 0.05
    assert np.ptp(calibrated[10:-10, 10:-10]) < 0.003


def test_the_converter_undoes_the_layout(clinic):
    beam = l_shaped_beam()
    panel = panel_with(clinic, ARM.model_copy(update={"block_gains": ((1.0, 1.0), (1.03, 0.97))}))
    facts = clinic.acquisition(None, beam)
    cleaned = clean(PortalImage(facts, predict_signal(beam, clinic.beam_model, panel, facts, PIXELS)))
    dose = AnalyticConverter(clinic.beam_model, panel).dose_of(cleaned, facts)
    expected = predict_dose(beam, clinic.beam_model, dose.grid).gy
    lit = expected > 0.9 * expected.max()
    assert np.quantile(np.abs(dose.gy[lit] / expected[lit] - 1), 0.8) < 0.01


def test_blocks_count_from_minus_x_and_minus_y_and_move_with_the_panel():
    layout, moved = PanelLayout(block_gains=((1, 2), (3, 4))), replace(PIXELS, x0_mm=-109.5)
    assert layout.block_gain(Grid(40, -1, 20, 2, 2, 2), moved).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(ValidationError, match="one length"):
        PanelLayout(block_gains=((1, 2), (3,)))


def test_a_stored_model_may_lack_a_layout():
    model = load_machine(Path(__file__).parent / "format-1").machine.qualities["6x"]
    assert model.calibration.panel.layout is None
