from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import SIX_MV
from hypothesis import given
from hypothesis import strategies as st
from paper_examples import PIXELS, modulated, small_clinic, square

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.paper_unet import SETTINGS_FILE, PaperUnetConverter, part_within
from epidverify.core.errors import InputError, MachineError
from epidverify.core.grid import Box, Grid
from epidverify.core.image import PortalImage
from epidverify.core.planes import Dose, Signal
from epidverify.core.readings import Readings
from epidverify.core.resample import area_average
from epidverify.learn.examples import TrainingRun
from epidverify.learn.pairs import example_of
from epidverify.learn.paper import step
from epidverify.learn.paper.folds import FIRST_STAGE, SECOND_STAGE, split, train_fold
from epidverify.learn.paper.network import PaperUnet
from epidverify.learn.paper.references import references_of, true_dose_modulation
from epidverify.learn.paper.samples import sample_of
from epidverify.learn.paper.training import fit
from epidverify.machine.trained import Epoch
from epidverify.predict.signal import predict_signal

CPU = torch.device("cpu")
QUICK = TrainingRun(spacing_mm=4, most_epochs=3, folds=1)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return small_clinic(tmp_path_factory.mktemp("linac"))


def example(clinic, plan, beam):
    facts = clinic.acquisition(None, beam)
    signal = predict_signal(beam, clinic.beam_model, clinic.panel_model, facts, PIXELS)
    return example_of(clinic.machine, SIX_MV, plan, beam, PortalImage(facts, signal))


@pytest.fixture(scope="module")
def squares(clinic):
    return [example(clinic, "open", square(mm)) for mm in (30, 80, 120)]


@pytest.fixture(scope="module")
def beams(clinic):
    return [example(clinic, f"plan {seed // 4}", modulated(seed)) for seed in range(16)]


@pytest.fixture(scope="module")
def references(clinic, squares):
    return references_of(squares, clinic.panel_model, 4.0)


def chambers_of(target):
    """A chequerboard of 5 mm chambers, some of which lie beyond the crop."""
    grid = Grid.centred(50, 10)
    readings = Readings(Dose(grid, np.zeros(grid.shape)), 5.0)
    empty = np.indices(grid.shape).sum(axis=0) % 2 == 1
    return Readings(Dose(grid, readings.read(target.dose.gy, target.dose.grid) * ~empty, empty), 5.0)


def test_the_network_has_the_papers_layers():
    assert sum(parameter.numel() for parameter in PaperUnet(0).parameters()) == 490_993


def test_the_quick_layers_of_training_are_the_papers():
    network, random = PaperUnet(0), torch.Generator().manual_seed(0)
    for name, parameter in network.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.05, generator=random)
    image = torch.rand(2, 1, 32, 48, generator=random)
    quick, plain = (
        (dose := network.train(mode)(image), *torch.autograd.grad(dose.square().sum(), network.parameters()))
        for mode in (True, False)
    )
    for ours, theirs in zip(quick, plain, strict=True):
        assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


def nearly_learned(clinic, beams, references):
    """A new network, which is proportional to its input, and a sample that it misses by 0.1 %."""
    network, sample = PaperUnet(0), sample_of(beams[0], references.settings, clinic.panel_model, CPU)
    return network, replace(
        sample, target=1.001 * torch.from_numpy(network.infer(sample.image[None].numpy()))
    )


def test_the_deepest_layer_learns_when_the_error_is_small(clinic, beams, references):
    network, sample = nearly_learned(clinic, beams, references)
    deepest = network.encoder[-1][0].weight
    before = deepest.detach().clone()
    step.learn(network, step.Step("", 1e-3, torch.ones(1), [sample], [sample], 0, 1, None, None, id))
    moves = (deepest - before).abs()
    assert moves[moves > 0].median() > 5e-5


def test_beams_are_shown_at_other_metersets_and_scored_at_their_own(clinic, beams, references):
    network, sample = nearly_learned(clinic, beams, references)
    peaks = []
    network.register_forward_pre_hook(lambda _, given: peaks.extend(given[0].amax((1, 2, 3)).tolist()))
    (epoch,) = step.learn(
        network, step.Step("", 0, torch.ones(1), [sample] * 12, [sample], 0, 1, None, None, id)
    )
    *training, validation = np.array(peaks) / sample.image.max().item()
    assert 1 / 4 <= min(training) < 1 / 2 and 2 < max(training) <= 4 and validation == 1
    assert epoch.training_loss == pytest.approx(epoch.validation_loss, rel=0.01)


def test_it_learns_selects_a_fold_and_runs_without_torch(clinic, squares, beams, references, tmp_path):
    analytic = AnalyticConverter(clinic.beam_model, clinic.panel_model)
    run = replace(QUICK, most_epochs=14, folds=2, checkpoints=tmp_path)
    fitted = fit([*squares, *beams], analytic, run)

    assert list(dict.fromkeys(epoch.stage for epoch in fitted.history)) == [FIRST_STAGE, SECOND_STAGE]
    assert fitted.history[-1].validation_loss < fitted.history[0].validation_loss / 20
    assert [n for n, epoch in enumerate(fitted.history[:14], 1) if epoch.mean_gamma] == [5, 10]
    assert "no 260 mm square: the TDM comes from the 120 mm square" in fitted.notes[0]
    gammas = [float(note.split()[-1].rstrip(".")) for note in fitted.notes if "test beams" in note]
    assert fitted.notes[-1].startswith(f"Fold {np.argmin(gammas) + 1} ")

    kept = train_fold(split(beams, run)[np.argmin(gammas)], references, clinic.panel_model, run)
    exported = PaperUnetConverter.from_files(fitted.files, analytic)
    ours, theirs = (each.dose_of(beams[0].image, beams[0].acquisition) for each in (exported, kept.modulated))
    assert np.abs(ours.gy - theirs.gy).max() <= 1e-4 * theirs.gy.max()

    with pytest.raises(MachineError, match="train it again"):
        PaperUnetConverter.from_files({**fitted.files, SETTINGS_FILE: b'{"format": 2}'}, analytic)


@pytest.mark.parametrize("stage", [FIRST_STAGE, SECOND_STAGE])
def test_a_killed_training_resumes_to_the_same_weights(clinic, beams, references, tmp_path, stage):
    def killing(task, done, total):
        if task.endswith(stage) and done == 1:
            raise KeyboardInterrupt

    def trained(**changes):
        return train_fold(split(beams, QUICK)[0], references, clinic.panel_model, replace(QUICK, **changes))

    with pytest.raises(KeyboardInterrupt):
        trained(checkpoints=tmp_path, progress=killing)
    epochs = []
    resumed = trained(checkpoints=tmp_path, progress=lambda task, done, total: epochs.append(done))
    unbroken = trained()
    assert epochs == ([1, 2, 0, 1] if stage == FIRST_STAGE else [1])
    assert resumed.history == unbroken.history
    assert all(map(torch.equal, resumed.network.parameters(), unbroken.network.parameters()))


def test_a_checkpoint_of_other_data_or_more_epochs_is_not_resumed(clinic, beams, references, tmp_path):
    run, fold = replace(QUICK, most_epochs=1, checkpoints=tmp_path), split(beams, QUICK)[0]
    train_fold(fold, references, clinic.panel_model, replace(run, most_epochs=2))
    first, second = (
        train_fold(each, references, clinic.panel_model, run).history
        for each in (fold, replace(fold, training=fold.test))
    )
    assert first != second and len(first) == 2


def test_the_schedule_slows_after_four_epochs_stops_after_five_and_keeps_the_best(
    clinic, beams, references, monkeypatch
):
    losses, biases = iter([9, 5, 6, 6, 6, 6, 4, 5, 5, 5, 5, 5, 1]), []

    def scripted(network, own, number, rate, training_loss):
        biases.append(network.pointwise.bias.item())
        return Epoch(learning_rate=rate, training_loss=0, validation_loss=next(losses))

    monkeypatch.setattr(step, "_validated", scripted)
    samples, network = [sample_of(beams[0], references.settings, clinic.panel_model, CPU)], PaperUnet(0)
    history = step.learn(network, step.Step("", 1e-3, torch.ones(1), samples, [], 0, 99, None, None, id))
    assert [epoch.learning_rate for epoch in history] == pytest.approx([1e-3] * 6 + [8e-4] * 5 + [6.4e-4])
    assert network.pointwise.bias.item() == biases[6] != biases[-1]


def test_folds_share_no_plan_and_too_few_plans_are_refused(beams):
    folds = split(beams, TrainingRun())
    assert sorted(id(each) for fold in folds for each in fold.test) == sorted(map(id, beams))
    for fold in folds:
        plans = [{each.plan for each in part} for part in (fold.training, fold.validation, fold.test)]
        assert all(plans) and sum(map(len, plans)) == len(set.union(*plans)) == 4
    with pytest.raises(InputError, match="at least 3 plans"):
        split(beams[:8], TrainingRun())


def test_missing_squares_are_named(clinic, squares, beams):
    with pytest.raises(InputError, match="80 mm and 260 mm"):
        references_of(beams, clinic.panel_model, None)
    assert (
        "normalisation comes from the 30 mm" in references_of(squares[:1], clinic.panel_model, None).notes[0]
    )


@pytest.mark.parametrize("spacing_mm", [0.1, 2.0])
def test_the_crop_is_kept_in_millimetres_and_filled_from_its_edge(clinic, squares, spacing_mm):
    settings = references_of(squares, clinic.panel_model, spacing_mm).settings
    grid, sample = settings.frame.grid, sample_of(squares[1], settings, clinic.panel_model, CPU)
    assert (grid == PIXELS) == (spacing_mm < 1)
    inside = np.flatnonzero(np.abs(grid.x_mm) <= 32)
    for values in (sample.image.numpy(), sample.target.numpy()):
        row = values[grid.ny // 2]
        assert row[grid.nx // 2] == pytest.approx(1, abs=1e-3)
        assert (row[: inside[0]] == row[inside[0]]).all() and row[inside[0]] != row[inside[1]]
        assert (row[inside[-1] :] == row[inside[-1]]).all()


def test_the_converter_keeps_places_and_undoes_the_distance(clinic, beams, references):
    settings, image, facts = references.settings, beams[0].image, beams[0].acquisition
    tdm = np.tile(1 + settings.frame.grid.x_mm / 100, (settings.frame.grid.ny, 1))
    converter = PaperUnetConverter(lambda channels: channels[0], tdm, settings, clinic.panel_model)
    dose = converter.dose_of(image, replace(facts, sid_mm=1.01 * facts.sid_mm))
    signal = area_average(image.signal.values, image.signal.grid, dose.grid) * 1.01**2
    expected = signal * settings.unit_gy / settings.unit_signal * (1 + dose.grid.x_mm / 100)
    assert dose.gy == pytest.approx(expected, abs=1e-5)

    moved = replace(image, signal=Signal(PIXELS.shifted(20, 0), image.signal.values))
    assert converter.dose_of(moved, facts).grid.x_mm[[0, -1]].tolist() == [-12, 32]
    with pytest.raises(InputError, match="not where"):
        converter.dose_of(replace(image, signal=Signal(PIXELS.shifted(70, 0), image.signal.values)), facts)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("index, reach_mm", [(2, 20), (0, 0)])
def test_the_tdm_is_the_ratio_within_the_square(squares, references, sparse, index, reach_mm):
    frame, own = references.settings.frame, squares[index]
    part = part_within(frame.grid, frame.kept)
    inferred = Dose(
        part, area_average(own.target.dose.gy, own.target.dose.grid, part) / (1.1 + part.x_mm / 1e3)
    )
    tdm = true_dose_modulation(
        replace(own, target=chambers_of(own.target)) if sparse else own, inferred, frame
    )
    near = np.abs(frame.grid.x_mm) <= reach_mm
    assert tdm[frame.grid.ny // 2, near] == pytest.approx(
        1.1 + frame.grid.x_mm[near] / 1e3, abs=0.011 if sparse else 1e-4
    )
    assert np.abs(tdm - 1.1).max() < (0.035 if reach_mm else 0.005)


def test_an_arrays_loss_is_taken_at_its_chambers_alone(clinic, squares, beams):
    settings = references_of(squares, clinic.panel_model, 1.0).settings
    dense = sample_of(beams[0], settings, clinic.panel_model, CPU)
    array = sample_of(
        replace(beams[0], target=chambers_of(beams[0].target)), settings, clinic.panel_model, CPU
    )
    assert array.squared_error(dense.target) < 1e-4
    assert array.squared_error(dense.target + 0.5).item() == pytest.approx(0.25, rel=0.02)
    x_mm, y_mm = PIXELS.x_mm, PIXELS.y_mm[:, None]
    unseen = (np.abs(x_mm - 10) < 6) & (np.abs(y_mm) < 6) | (np.abs(x_mm) > 33)
    assert array.squared_error(dense.target + torch.from_numpy(unseen)) == array.squared_error(dense.target)


@given(st.lists(st.integers(-60, 60), min_size=4, max_size=4))
def test_a_part_holds_the_pixels_whose_centres_are_in_the_box(edges):
    grid, box = Grid(-10.5, -4, 1.5, 2, 20, 9), Box(*(edge / 2 for edge in edges))
    x_mm = [x for x in grid.x_mm if box.x_min_mm <= x <= box.x_max_mm]
    y_mm = [y for y in grid.y_mm if box.y_min_mm <= y <= box.y_max_mm]
    part = part_within(grid, box)
    assert (part and (list(part.x_mm), list(part.y_mm))) == ((x_mm, y_mm) if x_mm and y_mm else None)
