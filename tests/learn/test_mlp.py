import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from builders import SIX_MV, l_shaped_beam
from clinic import Clinic
from hypothesis import given, settings
from hypothesis import strategies as st
from mlp_samples import ARRAY, FINE, array_example, array_readings, image_of, sliding_window, true_dose

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import clean
from epidverify.convert.mlp import SETTINGS_FILE, WEIGHTS_FILE, MlpConverter
from epidverify.convert.mlp_inputs import Intensities
from epidverify.core.errors import InputError, MachineError
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings
from epidverify.core.resample import interpolate
from epidverify.learn.examples import TrainingRun
from epidverify.learn.mlp.chambers import chambers_of
from epidverify.learn.mlp.training import fit
from epidverify.learn.pairs import example_of
from epidverify.learn.scoring import score
from epidverify.machine.curves import RadialCurve

RUN = TrainingRun(spacing_mm=1.0)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("linac"), offset_mm=(1.5, -2.0))


@pytest.fixture(scope="module")
def analytic(clinic):
    return AnalyticConverter(clinic.beam_model, clinic.panel_model)


@pytest.fixture(scope="module")
def examples(clinic):
    return [array_example(clinic, seed) for seed in range(6)]


@pytest.fixture(scope="module")
def fitted(examples, analytic):
    return fit(examples, analytic, RUN)


@pytest.fixture(scope="module")
def converter(fitted, analytic):
    return MlpConverter.from_files(fitted.files, analytic)


def converted_gy(clinic, converter, image):
    dose = converter.dose_of(clean(image), image.acquisition)
    return interpolate(dose.gy, dose.grid.shifted(-clinic.offset_mm[0], -clinic.offset_mm[1]), FINE)


def chambers(clinic, example):
    return chambers_of(example, clinic.panel_model, 1.0, np.random.default_rng(0))


def with_dose(example, **changes):
    return replace(example, target=replace(example.target, dose=replace(example.target.dose, **changes)))


@pytest.mark.parametrize("beam", [sliding_window(20), l_shaped_beam()])
def test_an_unseen_beam_converts_to_absolute_dose(clinic, converter, beam):
    dose = Dose(FINE, converted_gy(clinic, converter, image_of(clinic, beam)))
    found = score(dose, Readings(true_dose(clinic, beam), 1.0))
    assert found.pass_rate_percent > 99
    assert found.dose_ratio == pytest.approx(1, abs=0.01)
    true_gy = true_dose(clinic, beam).gy
    assert np.abs(dose.gy - true_gy)[true_gy < 0.02 * true_gy.max()].max() < 0.02 * true_gy.max()


@settings(max_examples=8)
@given(st.floats(0.01, 100))
def test_the_dose_is_proportional_to_the_signal(clinic, converter, examples, factor):
    image, facts = examples[0].image, examples[0].acquisition
    scaled = replace(
        image,
        signal=replace(image.signal, values=image.signal.values * factor),
        bands=tuple(factor * band for band in image.bands),
    )
    gy = converter.dose_of(image, facts).gy
    np.testing.assert_allclose(converter.dose_of(scaled, facts).gy / factor, gy, atol=1e-4 * gy.max())


def test_a_leaf_gap_error_arrives_at_its_size(clinic, converter):
    planned, faulty = sliding_window(21), sliding_window(21, gap_mm=1.0)
    expected = true_dose(clinic, faulty).gy - true_dose(clinic, planned).gy
    before, after = (converted_gy(clinic, converter, image_of(clinic, beam)) for beam in (planned, faulty))
    assert np.vdot(after - before, expected) / np.vdot(expected, expected) == pytest.approx(1, abs=0.05)


def test_the_scale_is_the_arrays_and_not_the_machines(clinic, examples, analytic, converter):
    hotter = [with_dose(example, gy=1.05 * example.target.dose.gy) for example in examples]
    misled = AnalyticConverter(
        clinic.beam_model.model_copy(update={"gy_per_fluence_mu": 1.0}),
        clinic.panel_model.model_copy(update={"signal_per_mu": 3.0}),
    )
    other, image = (
        MlpConverter.from_files(fit(hotter, misled, RUN).files, misled),
        image_of(clinic, l_shaped_beam()),
    )
    gy = converted_gy(clinic, converter, image)
    np.testing.assert_allclose(converted_gy(clinic, other, image), 1.05 * gy, atol=2e-3 * gy.max())


def test_a_moved_panel_reads_as_a_centred_one(tmp_path):
    clinic = Clinic(tmp_path)
    flood = RadialCurve(radii_mm=(0, 150), values=(1, 1.3))
    clinic.panel_model = clinic.panel_model.model_copy(update={"flood": flood})
    seen = []
    for pixels in (clinic.pixels, clinic.pixels.shifted(40, 20)):
        image = image_of(clinic, l_shaped_beam(), pixels)
        read = Intensities.of(clean(image), image.acquisition, clinic.panel_model, 1.0)
        seen.append(interpolate(read.sharp, read.grid, Grid.centred(95, 1.0)))
    np.testing.assert_allclose(*seen, atol=3e-3 * seen[0].max())


def test_cells_are_means_over_the_chamber_and_neighbours_lie_around_it(clinic):
    beam = l_shaped_beam()
    target = array_readings(true_dose(clinic, beam))
    example = example_of(clinic.machine, SIX_MV, "plan", beam, image_of(clinic, beam), target)
    image, found = (
        Intensities.of(example.image, example.acquisition, clinic.panel_model, 1.0),
        chambers(clinic, example),
    )
    x_mm, y_mm = image.grid.x_mm, image.grid.y_mm[:, None]
    assert len(found.gy) == np.count_nonzero(target.dose.gy > 0.05 * target.dose.gy.max())
    for index, (x, y) in enumerate(zip(found.x_mm, found.y_mm, strict=True)):
        overlap = np.clip(3 - np.abs(x_mm - x), 0, 1) * np.clip(3 - np.abs(y_mm - y), 0, 1)
        assert found.sharp[:, index].mean() == pytest.approx((overlap * image.sharp).sum() / 25, rel=1e-4)
        for side, (dx, dy) in enumerate([(-25, 0), (25, 0), (0, -25), (0, 25)]):
            weights = np.exp(-((x_mm - x - dx) ** 2 + (y_mm - y - dy) ** 2) / (2 * 15**2))
            expected = (weights * image.sharp).sum() / weights.sum()
            assert found.neighbours[side, index] == pytest.approx(
                expected, abs=0.01 * float(image.sharp.max())
            )


def test_readings_that_are_masked_or_under_five_percent_teach_nothing(examples, analytic):
    chequer = np.indices(ARRAY.shape).sum(axis=0) % 2 == 1

    def trained(unread_gy, low_share):
        changed = []
        for example in examples:
            gy = example.target.dose.gy
            low = gy <= 0.05 * gy[~chequer].max()
            gy = np.where(chequer, unread_gy, np.where(low, low_share * gy, gy))
            changed.append(with_dose(example, gy=gy, masked=chequer))
        return fit(changed, analytic, replace(RUN, most_epochs=2)).files

    assert trained(0.0, 1.0) == trained(50.0, 0.0)


def test_masked_pixels_are_not_trained_on_and_stay_masked(clinic, examples, converter):
    example = examples[0]
    masked = np.broadcast_to(example.image.signal.grid.x_mm > 10, example.image.signal.grid.shape)
    image = replace(example.image, signal=replace(example.image.signal, masked=masked))
    assert chambers(clinic, replace(example, image=image)).x_mm.max() == pytest.approx(1.5)
    dose = converter.dose_of(image, example.acquisition)
    assert dose.masked[:, dose.grid.x_mm > 11].all()
    assert not dose.masked[:, dose.grid.x_mm < 9].any()


def test_a_calculated_dose_serves_as_the_target(clinic, examples, analytic):
    dense = [
        replace(each, target=Readings(true_dose(clinic, each.beam), 1.0).shifted(*clinic.offset_mm))
        for each in examples[:2]
    ]
    fitted = fit(dense, analytic, RUN)
    dose = MlpConverter.from_files(fitted.files, analytic).dose_of(examples[3].image, examples[3].acquisition)
    assert score(dose, examples[3].target).pass_rate_percent > 99
    assert {epoch.validation_loss for epoch in fitted.history} == {None}


def test_the_epoch_that_validates_best_is_kept(examples, analytic, fitted):
    best = int(np.argmin([epoch.validation_loss for epoch in fitted.history])) + 1
    assert 1 < best <= len(fitted.history) <= 70
    assert fit(examples, analytic, replace(RUN, most_epochs=best)).files == fitted.files
    assert fit(examples, analytic, replace(RUN, most_epochs=best - 1)).files != fitted.files


def test_training_refuses_what_it_cannot_learn_from(examples, analytic):
    with pytest.raises(InputError, match="needs 180: add beams"):
        fit([], analytic, RUN)
    with pytest.raises(InputError, match="no reading of its target"):
        fit([replace(examples[0], target=examples[0].target.shifted(400, 0))], analytic, RUN)
    with pytest.raises(InputError, match="no reading of its target"):
        fit([with_dose(examples[0], gy=np.zeros(ARRAY.shape))], analytic, RUN)
    with pytest.raises(InputError, match="not 5 mm"):
        fit(examples, analytic, TrainingRun(spacing_mm=5))


def test_damaged_or_later_files_are_refused(fitted, analytic):
    later = json.dumps(json.loads(fitted.files[SETTINGS_FILE]) | {"format_version": 2}).encode()
    weights = fitted.files[WEIGHTS_FILE]
    for files in (
        {WEIGHTS_FILE: weights},
        {**fitted.files, SETTINGS_FILE: later},
        {**fitted.files, WEIGHTS_FILE: weights[:-9]},
        {**fitted.files, WEIGHTS_FILE: weights[:-8] + np.float64("nan").tobytes()},
    ):
        with pytest.raises(MachineError, match="train the mlp again"):
            MlpConverter.from_files(files, analytic)


def test_it_needs_no_torch():
    code = "import sys, epidverify.learn.mlp.training; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
