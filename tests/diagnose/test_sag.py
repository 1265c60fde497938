from dataclasses import replace
from functools import partial

import numpy as np
from builders import make_beam
from hypothesis import given, settings
from hypothesis import strategies as st

from epidverify.core.grid import Grid
from epidverify.diagnose.causes import between_mu
from epidverify.diagnose.fit_data import Predictions
from epidverify.diagnose.sag import smear_of
from epidverify.machine.offset import PanelOffset, harmonics
from epidverify.predict.generic import generic_model

GRID = Grid.centred(50, 1.25)
SWEEP = make_beam(([[-35.0], [15]], [[-15.0], [35]]), jaws_x=(-40, 40), jaws_y=(-25, 25), collimator=30)
ARC = replace(SWEEP, gantry_deg=np.array([181.0, 500.0]))
MODEL = generic_model(ARC.quality, ARC.layers)


@settings(max_examples=3)
@given(st.floats(0.3, 0.8), st.floats(-0.8, -0.3))
def test_the_smear_equals_the_arc_recorded_part_by_part(x_mm, y_mm):
    offset = PanelOffset(x_mm=(1, 0, x_mm, 0, 0), y_mm=(-1, y_mm, 0.1, 0, 0))
    dose, shares = partial(Predictions().primary_gy, model=MODEL), np.linspace(0, 1, 25)
    terms = harmonics(np.interp((shares[:-1] + shares[1:]) / 2, [0, 1], ARC.gantry_deg))
    moves_mm = (terms - terms.mean(axis=0)) @ np.transpose([offset.x_mm, offset.y_mm])
    recorded = sum(
        dose(between_mu(ARC, first * ARC.meterset_mu, last * ARC.meterset_mu), grid=GRID.shifted(*-moved_mm))
        for first, last, moved_mm in zip(shares, shares[1:], moves_mm, strict=False)
    )
    true = recorded - dose(ARC, grid=GRID)
    smear = smear_of(ARC, offset, partial(dose, grid=GRID), GRID.dx_mm)
    assert np.linalg.norm(smear.gy - true) < 0.2 * np.linalg.norm(true)


def test_a_beam_at_one_angle_has_no_smear():
    assert smear_of(SWEEP, PanelOffset(x_mm=(0, 1, 1, 0, 0)), None, 1.25).gy == 0
