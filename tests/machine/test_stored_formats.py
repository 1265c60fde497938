"""What each format version stored must open whole in every later release. Never regenerate these files."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from builders import SIX_MV, make_beam
from clinic import Clinic

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import clean
from epidverify.convert.learned import LearnedConverter
from epidverify.core.errors import MachineError
from epidverify.core.grid import Grid
from epidverify.core.image import PortalImage
from epidverify.core.planes import Signal
from epidverify.core.resample import interpolate
from epidverify.machine.folder import load_machine
from epidverify.machine.models import load_models
from epidverify.verify.result import PlanResult

FORMAT_1 = Path(__file__).parent / "format-1"
MODELS_1 = Path(__file__).parent / "models-1"


def holds(opened, stored):
    """Later releases may add fields, but must keep every stored value."""
    if isinstance(stored, dict):
        return all(holds(opened[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored))
    return opened == stored


def test_a_machine_opens_whole():
    stored = tomllib.loads((FORMAT_1 / "machine.toml").read_text(encoding="utf-8"))
    assert holds(load_machine(FORMAT_1).machine.model_dump(), stored)


def test_a_result_opens_whole():
    text = (FORMAT_1 / "result.json").read_text(encoding="utf-8")
    assert holds(PlanResult.model_validate_json(text).model_dump(mode="json"), json.loads(text))


@pytest.mark.parametrize(("name", "gy"), [("unet", 0.7466), ("unet-paper", 0.6835), ("mlp", 0.7168)])
def test_a_model_opens_whole_and_gives_the_same_dose(tmp_path, name, gy):
    (model,) = load_models(MODELS_1, SIX_MV, name)
    stored = tomllib.loads((MODELS_1 / "models/6x" / name / "model.toml").read_text(encoding="utf-8"))
    assert holds(model.record.model_dump(), stored)
    clinic = Clinic(tmp_path)
    grid, facts = clinic.pixels, clinic.acquisition(None, make_beam())
    hill = np.exp(-(((grid.x_mm**2 + grid.y_mm[:, None] ** 2) / 40**2) ** 2)).astype(np.float32)
    converter = LearnedConverter.from_files(
        name, model.files, AnalyticConverter(clinic.beam_model, clinic.panel_model)
    )
    dose = converter.dose_of(clean(PortalImage(facts, Signal(grid, hill))), facts)
    assert interpolate(dose.gy, dose.grid, Grid(25, 10, 1, 1, 1, 1)).item() == pytest.approx(gy, rel=2e-3)


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "machine.toml").write_text("format_version = 2\n")
    with pytest.raises(MachineError, match="later epidverify"):
        load_machine(tmp_path)
