"""Training beside other runs in one machine folder, and models that give no dose."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import SIX_MV, make_beam
from clinic import Clinic, run
from made_models import filter_files, install
from safetensors.numpy import load, save

from epidverify.api.train import TrainOptions, train
from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import clean
from epidverify.convert.learned import LearnedConverter
from epidverify.core.errors import MachineError
from epidverify.core.grid import Grid
from epidverify.formats.images.read import read_image
from epidverify.learn.checkpoints import restore_checkpoint, save_checkpoint
from epidverify.machine.folder import save_machine
from epidverify.machine.models import load_models

QUICK = TrainOptions(spacing_mm=2, most_epochs=1, folds=2)


@pytest.fixture
def clinic(tmp_path):
    return Clinic(tmp_path / "linac", pixels=Grid(-59.5, -59.5, 1, 1, 120, 120))


@pytest.fixture
def plans(clinic, tmp_path):
    for gap in (20, 30):
        beam = make_beam(([[-45], [45 - gap]], [[gap - 45], [45]]), jaws_x=(-45, 45), jaws_y=(-45, 45))
        clinic.case(tmp_path / f"plans/{gap}", [beam])
    return tmp_path / "plans"


def meanwhile(other_run):
    waiting = [other_run]
    return lambda task, done, total: task.startswith("Screening") and waiting and waiting.pop()()


def test_a_second_training_of_one_model_is_refused_and_another_model_is_kept(clinic, plans):
    def other_runs():
        second = run("train", plans, "--machine", clinic.folder, "--model", "mlp")
        assert second.exit_code == 3 and "another run is training mlp for 6x" in second.stderr
        install(clinic, filter_files())

    train([plans], clinic.folder, "mlp", QUICK, meanwhile(other_runs))
    assert [model.record.name for model in load_models(clinic.folder, SIX_MV)] == ["unet", "mlp"]


def test_a_model_is_not_saved_for_a_fit_that_was_replaced_meanwhile(clinic, plans):
    def recommission():
        again = clinic.machine.qualities["6x"].model_copy(update={"commissioned_at": datetime.now(UTC)})
        save_machine(clinic.machine.model_copy(update={"qualities": {"6x": again}}), clinic.folder)

    with pytest.raises(MachineError, match="commissioned again during the training"):
        train([plans], clinic.folder, "mlp", QUICK, meanwhile(recommission))
    assert load_models(clinic.folder, SIX_MV) == []


def test_a_cut_checkpoint_is_not_resumed(tmp_path):
    layer, file = torch.nn.Linear(2, 2), tmp_path / "state.safetensors"
    parts = {"layer": layer}, torch.optim.Adam(layer.parameters())
    save_checkpoint(file, *parts, {"epoch": 3})
    content = file.read_bytes()
    assert restore_checkpoint(file, *parts) == {"epoch": 3}
    for end in range(0, len(content), 7):
        file.write_bytes(content[:end])
        assert restore_checkpoint(file, *parts) is None


@pytest.mark.parametrize(("kernel", "gain"), [(np.nan, 1), (0, np.nan), (np.inf, 0), (1e30, 1e30), (1e25, 1)])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_model_that_gives_no_dose_judges_and_writes_nothing(clinic, plans, tmp_path, kernel, gain):
    install(clinic, filter_files([[kernel]], gain))
    for command in (["verify"], ["convert", "--out", tmp_path / "doses"]):
        done = run(*command, plans / "20", "--machine", clinic.folder)
        assert done.exit_code == 3
        assert " ".join(done.output.split()).count("unet gave values that are no dose") == 1
    assert list(tmp_path.glob("doses/*")) == []


@pytest.mark.parametrize(
    ("name", "file", "key", "value"),
    [("unet-paper", "tdm.safetensors", "tdm", np.nan), ("mlp", "mlp.safetensors", "output_bias", 1e30)],
)
def test_the_other_models_refuse_such_output_too(clinic, plans, name, file, key, value):
    (model,) = load_models(Path(__file__).parents[1] / "machine/models-1", SIX_MV, name)
    weights, image = load(model.files[file]), read_image(plans / "20/1.dcm")
    files = {**model.files, file: save(weights | {key: np.full_like(weights[key], value)})}
    converter = LearnedConverter.from_files(
        name, files, AnalyticConverter(clinic.beam_model, clinic.panel_model)
    )
    with pytest.raises(MachineError, match=f"{name} gave values that are no dose"):
        converter.dose_of(clean(image), image.acquisition)


def test_a_training_that_diverges_gives_one_message(clinic, plans, monkeypatch):
    monkeypatch.setattr("epidverify.learn.unet.model._GAIN_COST", np.nan)
    done = run("train", plans, "--machine", clinic.folder)
    assert done.exit_code == 3 and "the training of unet diverged" in done.stderr
    assert load_models(clinic.folder, SIX_MV) == []
