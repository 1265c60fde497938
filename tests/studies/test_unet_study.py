import numpy as np
import pytest
from clinic import run
from paper_examples import modulated, small_clinic, square

from epidverify.core.planes import Dose
from epidverify.core.readings import Readings
from epidverify.studies.unet import jobs
from epidverify.studies.unet.cases import StudyImage, cases_file, load_cases, load_examples, save_cases
from epidverify.studies.unet.scores import FoldScores, ModelScores, scores_of, values
from epidverify.studies.unet.tables import paired_p

QUICK = "--spacing 4 --folds 2 --epochs 5 --amount-spacing 4 --amount-folds 1 --amount-epochs 1 --workers 1"


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    """The study's folder, the command that made it, and what that printed."""
    folder = tmp_path_factory.mktemp("study")
    clinic = small_clinic(folder / "linac")
    clinic.case(folder / "in" / "open", [square(mm, number=n) for n, mm in enumerate((50, 80, 120), 1)])
    for seed in range(5):
        plan = clinic.case(folder / "in" / str(seed), [modulated(seed)])
    plan = clinic.plan(folder / "in" / "faulty", [modulated(9)])
    clinic.deliver(folder / "in" / "faulty" / "hot.dcm", plan, plan.beams[0], lambda values, _: 1.1 * values)
    command = ["study", "unet", folder / "in", "--machine", clinic.folder, "--out", folder / "out"]
    command += [*QUICK.split(), "--amount-beams", 99, "--no-default-model"]
    return folder / "out", command, run(*command)


def test_it_runs_on_a_folder_of_plans_and_images(studied):
    out, _, result = studied
    assert result.exit_code == 0, result.output
    text = (out / "unet.md").read_text("utf-8")
    assert text.startswith("Simulated images")
    assert "hot.dcm" in text and "best first: Analytic" in text and "true dose" not in text
    assert {path.stem for path in out.glob("*.png")} == {
        f"unet-{name}" for name in ("folds", "history", "models", "beams", "amounts", "squares")
    }


def test_every_fold_is_scored_on_the_control_beams_and_selected_on_its_own(studied):
    scores = studied[0] / "scores"
    folds = [FoldScores.model_validate_json(path.read_bytes()) for path in scores.glob("fold-*")]
    assert [(len(fold.control), len(fold.squares)) for fold in folds] == [(1, 2)] * 2
    best = min(folds, key=lambda fold: np.mean(values(fold.test, "mean_gamma")))
    selected = ModelScores.model_validate_json((scores / "selected-tdm.json").read_bytes())
    errors = (values(each.control, "absolute_error_cgy") for each in (best, selected))
    assert next(errors) == pytest.approx(next(errors), rel=1e-3)


def test_control_plans_and_squares_stay_out_of_training(studied):
    training, control, squares, commissioning = (
        load_examples(studied[0] / "data", role)
        for role in ("training", "control", "squares", "commissioning")
    )
    assert control and not {each.plan for each in control} & {each.plan for each in training}
    assert sorted(each.square_mm for each in squares) == [50, 80]
    assert [each.square_mm for each in (*commissioning, *training) if each.square_mm] == [120]


def test_a_second_run_trains_nothing_again(studied, monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(jobs, "fold_job", None)
    monkeypatch.setattr(jobs, "amount_job", None)
    monkeypatch.setattr(jobs, "trained_fold", stop)
    assert run(*studied[1]).exit_code == 130


def test_wrong_use_is_refused(studied, tmp_path):
    out, command, _ = studied
    other = run(*command, "--seed", 4)
    assert other.exit_code == 3 and "choose another folder" in other.output
    assert run("study", "unet", out, "--out", out).exit_code == 2
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "prepared.json").write_text('{"format": 1}')
    older = run("study", "unet", "--out", tmp_path, "--workers", 1)
    assert older.exit_code == 3 and "another version" in older.output


def test_scores_of_a_stored_case_with_a_known_error(studied, tmp_path):
    example = next(each for each in load_examples(studied[0] / "data", "squares") if each.square_mm == 80)
    dose = example.target.dose
    high = Dose(dose.grid, 1.01 * dose.gy)
    save_cases(cases_file(tmp_path, "squares", 0), [StudyImage(example, Readings(high, 0.5))])
    (case,) = load_cases(tmp_path, "squares")
    assert np.array_equal(case.example.image.signal.values, example.image.signal.values)
    assert case.example.acquisition == example.acquisition

    class OnePercentHigh:
        def dose_of(self, cleaned, acquisition):
            return high

    (scored,) = scores_of(OnePercentHigh(), [case])
    assert scored.predicted.centre_error_percent == pytest.approx(1, abs=1e-3)
    assert scored.predicted.relative_error_percent == pytest.approx(1, abs=0.03)
    assert scored.predicted.absolute_error_cgy == pytest.approx(dose.gy.max(), rel=0.03)
    assert scored.predicted.mean_gamma == pytest.approx(0.5, abs=0.04)
    assert scored.true.mean_gamma < 1e-3 and scored.true.absolute_error_cgy < 1e-3


def test_the_sizes_are_the_papers_and_the_test_is_paired():
    assert tuple(jobs.amounts_of(186)) == jobs.PAPER_AMOUNTS
    assert jobs.amounts_of(40, [99, 18, 50]) == [18, 40]
    spread = np.arange(10.0)
    assert paired_p(spread, spread + np.linspace(0.01, 0.02, 10)) == pytest.approx(2 / 2**10)
    assert paired_p(spread, spread) == 1
