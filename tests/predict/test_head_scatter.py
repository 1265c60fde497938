import numpy as np
import pytest
from builders import SIX_MV, make_beam

from epidverify.core.grid import Grid
from epidverify.predict.fluence import scattered_fluence
from epidverify.predict.generic import generic_model


def test_a_deep_jaw_hides_the_filter_from_outside_the_field_only():
    thin, along_y = generic_model(SIX_MV), Grid(0, 0, 1, 35, 1, 3)
    deep = thin.model_copy(update={"jaws_y": thin.jaws_y.model_copy(update={"depth_mm": 80.0})})
    ratio = np.divide(*(scattered_fluence(make_beam(), model, along_y).mu[:, 0] for model in (deep, thin)))
    assert ratio[:2] == pytest.approx(1, abs=1e-3)
    assert ratio[2] < 0.8
