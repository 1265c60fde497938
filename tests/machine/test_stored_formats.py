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
from epidverify.machine.folder import load_machine, save_machine
from epidverify.machine.models import load_models
from epidverify.machine.trained import commissioning_sha256
from epidverify.machine.water import WaterModel
from epidverify.predict.dose import axis_dose_gy
from epidverify.verify.result import PlanResult

FORMAT_1 = Path(__file__).parent / "format-1"


def holds(opened, stored):
    """Later releases may add fields, but must keep every stored value."""
    if isinstance(stored, dict):
        return all(holds(opened[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored))
    return opened == stored


def unsealed(file):
    return {key: value for key, value in tomllib.loads(file.read_text("utf-8")).items() if key != "seal"}


def hill_on(grid, facts):
    hill = np.exp(-(((grid.x_mm**2 + grid.y_mm[:, None] ** 2) / 40**2) ** 2)).astype(np.float32)
    return clean(PortalImage(facts, Signal(grid, hill)))


@pytest.mark.parametrize("sample", ["format-1", "commissioned-1", "format-2"])
def test_a_machine_opens_whole(sample):
    folder = FORMAT_1.with_name(sample)
    assert holds(load_machine(folder).machine.model_dump(), unsealed(folder / "machine.toml"))


@pytest.mark.parametrize(
    ("sample", "known_to_models_as"),
    [
        ("commissioned-1", "0a41e8f08fe7c197a67b007e849cc5172ad0e58fe74742e4f9ec7e1f8b181b66"),
        ("format-2", "f9376d02821688878719b452bc1b5457e769173202bb90192c6a3f481fb54046"),
    ],
)
def test_a_machine_that_is_saved_again_keeps_its_doses_and_its_models(tmp_path, sample, known_to_models_as):
    save_machine(load_machine(FORMAT_1.with_name(sample)).machine, tmp_path / "again")
    machine = load_machine(tmp_path / "again").machine
    model = machine.qualities["6x"]
    assert (machine.format_version, commissioning_sha256(model)) == (2, known_to_models_as)
    sweep = make_beam(
        ([[-50], [40]], [[-40], [50]]), 100, (-40, 40), (-30, 30), boundaries=range(-60, 61, 10)
    )
    assert axis_dose_gy(sweep, model.beam) == pytest.approx(0.12520, rel=1e-3)
    facts, pixels = Clinic(tmp_path).acquisition(None, sweep), Grid(-74.5, -74.5, 1, 1, 150, 150)
    dose = AnalyticConverter(model.beam, model.calibration.panel).dose_of(hill_on(pixels, facts), facts)
    assert dose.gy.max() == pytest.approx(0.88596, rel=1e-3)


def test_a_stored_result_still_knows_its_model_by_the_hash():
    model = load_machine(FORMAT_1.with_name("commissioned-1")).machine.qualities["6x"]
    assert model.sha256 == "b2a32f8db2d367d8022f0825a6373e2f09c35a94e21698163512d94cbb85631c"


def test_a_result_opens_whole():
    text = (FORMAT_1 / "result.json").read_text(encoding="utf-8")
    assert holds(PlanResult.model_validate_json(text).model_dump(mode="json"), json.loads(text))


@pytest.mark.parametrize(
    ("version", "name", "gy"),
    [(1, "unet", 0.7466), (1, "unet-paper", 0.6835), (1, "mlp", 0.7168), (2, "unet", 0.7466)],
)
def test_a_model_opens_whole_and_gives_the_same_dose(tmp_path, version, name, gy):
    folder = FORMAT_1.with_name(f"models-{version}")
    (model,) = load_models(folder, SIX_MV, name)
    assert holds(model.record.model_dump(), unsealed(folder / "models/6x" / name / "model.toml"))
    clinic = Clinic(tmp_path)
    grid, facts = clinic.pixels, clinic.acquisition(None, make_beam())
    # The kernel that the generic model had when these models were stored.
    scales = {"primary_range_scale": 1.17916, "scatter_weight_scale": 0.97578, "scatter_range_scale": 1.07866}
    water = WaterModel(tpr_20_10=0.67781, **scales)
    beam = clinic.beam_model.model_copy(update={"water": water, "gy_per_fluence_mu": 0.0105285})
    converter = LearnedConverter.from_files(name, model.files, AnalyticConverter(beam, clinic.panel_model))
    dose = converter.dose_of(hill_on(grid, facts), facts)
    assert interpolate(dose.gy, dose.grid, Grid(25, 10, 1, 1, 1, 1)).item() == pytest.approx(gy, rel=2e-3)


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "machine.toml").write_text("format_version = 3\n")
    with pytest.raises(MachineError, match="later epidverify"):
        load_machine(tmp_path)
