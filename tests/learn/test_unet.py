"""The default model, and the tests that `train` puts every model through."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import SIX_MV, make_beam
from clinic import Clinic, run
from hypothesis import given
from hypothesis import strategies as st
from made_models import filter_files, smoothing
from scipy import ndimage

from epidverify.api.train import gather_examples
from epidverify.convert.runtime import Network
from epidverify.convert.unet import Region, UnetConverter
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings
from epidverify.learn.acceptance import is_accepted, summarised, transfers_on
from epidverify.learn.examples import TrainingRun
from epidverify.learn.export import onnx_of
from epidverify.learn.splits import folds_by_plan
from epidverify.learn.unet.model import Model
from epidverify.learn.unet.network import new_corrector
from epidverify.learn.unet.samples import sample_of
from epidverify.learn.unet.training import optimise
from epidverify.machine.models import load_models

PIXELS = Grid(-69.5, -69.5, 1, 1, 140, 140)


def two_segments(seed, number=1):
    random = np.random.default_rng(seed)
    banks = [
        np.repeat(sign * ndimage.gaussian_filter1d(random.uniform(0, 40, (2, 60)), 1.5), 2, 0)
        for sign in (-1, 1)
    ]
    return make_beam(banks, [0, 60, 60, 100], (-35, 35), (-25, 25), number=number)


def unmodelled_glare(values, _):
    return values + 0.012 * ndimage.gaussian_filter(values, 5)


def deliver_case(clinic, folder, seed, beams=2):
    beams = [two_segments((seed, number), number) for number in range(1, beams + 1)]
    plan = clinic.plan(folder, beams)
    for beam in beams:
        clinic.deliver(folder / f"{beam.number}.dcm", plan, beam, unmodelled_glare)
    return plan


@pytest.fixture
def clinic(tmp_path):
    return Clinic(tmp_path / "linac", offset_mm=(0.3, 1.2), pixels=PIXELS)


@pytest.fixture
def gathered(clinic, tmp_path):
    deliver_case(clinic, tmp_path / "plans", 0)
    return gather_examples([tmp_path / "plans"], clinic.folder)


def new_model():
    return Model(new_corrector(0))


def test_train_learns_and_verify_uses_what_it_learned(clinic, tmp_path):
    for seed in range(2):
        plan = deliver_case(clinic, tmp_path / f"plans/{seed}", seed, 3)
    faulty = plan.beams[0]
    clinic.deliver(tmp_path / "plans/faulty.dcm", plan, faulty, lambda values, _: 1.08 * values)
    done = run("train", tmp_path / "plans", "--machine", clinic.folder, "--epochs", 25, "--folds", 2)
    assert done.exit_code == 0
    assert "unet is now the default converter for 6x" in done.output
    assert "faulty.dcm: " in done.output
    (model,) = load_models(clinic.folder, SIX_MV)
    assert model.record.held_out_beams == len(model.record.image_sha256) == 6
    assert model.record.held_out.mean_gamma < 0.6 * model.record.held_out_analytic.mean_gamma
    assert "Acceptance test" in (clinic.folder / "models/6x/unet/card.html").read_text("utf-8")
    assert not list(clinic.folder.rglob("unet.safetensors"))

    deliver_case(clinic, tmp_path / "new", 9, 1)
    (learned,), (plain,) = (
        clinic.verify(tmp_path / "new", converter=name).beams for name in (None, "analytic")
    )
    assert (learned.converter, learned.verdict) == ("unet", "pass")
    assert learned.mean_gamma < 0.6 * plain.mean_gamma


def test_nominal_gy_take_no_measured_targets(clinic, tmp_path):
    deliver_case(clinic, tmp_path / "plans", 0)
    done = run("train", tmp_path / "plans", "--machine", clinic.folder, "--targets", tmp_path / "plans")
    assert done.exit_code == 3
    assert "--reference-dose" in done.output


def test_one_plan_cannot_be_validated(clinic, tmp_path):
    deliver_case(clinic, tmp_path / "plans", 0)
    done = run("train", tmp_path / "plans", "--machine", clinic.folder)
    assert done.exit_code == 3
    assert "at least two plans" in done.output
    assert not (clinic.folder / "models").exists()


@pytest.mark.parametrize(
    ("kernel", "accepted"), [([[0.01]], True), (smoothing(21), False), ([[-0.15]], False)]
)
def test_acceptance_tells_a_model_that_hides_errors(gathered, kernel, accepted):
    converter = UnetConverter.from_files(filter_files(kernel), gathered.analytic)
    transfers = summarised(list(transfers_on(gathered.examples[0], [converter], gathered.analytic, 1)))
    assert len(transfers) == 4
    assert is_accepted(transfers) == accepted
    assert not is_accepted(transfers[:3])


def test_a_killed_run_resumes_to_the_same_weights(gathered, tmp_path):
    samples = [sample_of(each, gathered.analytic, 0, torch.device("cpu")) for each in gathered.examples]

    def trained(run):
        model = new_model()
        return optimise(model, samples, 4, run), model.state_dict()

    def kill(task, done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(TrainingRun(checkpoints=tmp_path / "kept", progress=kill))
    epochs = []
    history, resumed = trained(
        TrainingRun(checkpoints=tmp_path / "kept", progress=lambda _, done, __: epochs.append(done))
    )
    whole_history, whole = trained(TrainingRun())
    assert (epochs, history) == ([2, 3], whole_history)
    assert all(torch.equal(resumed[name], whole[name]) for name in whole)


def test_only_the_detectors_count_in_the_loss(gathered):
    example = gathered.examples[0]
    dose = gathered.analytic.dose_of(example.image, example.acquisition)
    grid, gaps = Grid.centred(30, 5), np.indices((13, 13)).sum(axis=0) % 2 == 1
    gy = Readings(Dose(grid, np.zeros(grid.shape)), 4.4).read(dose.gy, dose.grid)

    def loss(values):
        target = Readings(Dose(grid, values, gaps), 4.4)
        sample = sample_of(replace(example, target=target), gathered.analytic, 0, torch.device("cpu"))
        return new_model().loss(sample, np.random.default_rng(0)).item()

    assert loss(np.where(gaps, 9, gy)) < 1e-6
    assert loss(1.03 * gy) > 0.1


@given(st.floats(1e-3, 1e3), st.integers(0, 99))
def test_the_correction_scales_exactly_with_the_dose(factor, seed):
    torch.manual_seed(seed)
    corrector, dose = new_corrector(0), torch.rand(1, 1, 32, 48)
    torch.nn.init.normal_(corrector.head.weight)
    with torch.no_grad():
        once, scaled = corrector(dose), corrector(factor * dose) / factor
    assert 0 < once.abs().max() > 1e4 * (scaled - once).abs().max()


@given(st.integers(5, 200), st.integers(5, 200), st.floats(0, 0.999), st.floats(0, 0.999))
def test_the_region_holds_the_field_in_whole_strides(rows, columns, y, x):
    gy = np.zeros((rows, columns), np.float32)
    gy[int(y * rows), int(x * columns)] = 1
    part = Region.around_field(gy).cut(gy)
    assert part.max() == 1
    assert all(side >= 32 and side % 16 == 0 for side in part.shape)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40), st.integers(2, 5), st.integers(0, 9))
def test_no_plan_lies_in_two_folds(plans, folds, seed):
    examples = [type("Example", (), {"plan": str(plan)})() for plan in plans]
    parts = folds_by_plan(examples, folds, seed)
    assert sorted(map(id, examples)) == sorted(id(example) for part in parts for example in part)
    assert all(parts)
    assert sum(len({example.plan for example in part}) for part in parts) == len(set(plans))


def test_each_export_holds_its_own_weights():
    image = torch.rand(1, 1, 32, 48, generator=torch.Generator().manual_seed(0))
    for size in (1, -2):
        corrector = new_corrector(0)
        torch.nn.init.constant_(corrector.head.weight, size)
        expected = corrector(image)[0, 0].detach().numpy()
        assert Network(onnx_of(corrector, 1))(image[0].numpy()) == pytest.approx(expected, abs=1e-4)
