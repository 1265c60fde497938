"""Running the study. Each result is kept as it ends, under a name that holds its settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from epidverify.api.train import gather_examples
from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.paper_unet import PaperUnetConverter
from epidverify.core.criteria import Record
from epidverify.core.errors import InputError
from epidverify.core.progress import Progress, silent
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.jobs.executor import Executor, JobError
from epidverify.learn.examples import TrainingRun
from epidverify.learn.paper.folds import FEWEST_PLANS, FOLDS, MOST_EPOCHS, split
from epidverify.learn.paper.references import DEFAULT_SPACING_MM
from epidverify.learn.scoring import Dropped, screen
from epidverify.machine.beam import BeamModel
from epidverify.machine.panel import PanelModel
from epidverify.report.page import png_of
from epidverify.storage import staged_folder
from epidverify.studies.linacs import commissioned
from epidverify.studies.unet import jobs, pictures, plots
from epidverify.studies.unet.cases import load_examples
from epidverify.studies.unet.own import sort_data
from epidverify.studies.unet.scores import ANALYTIC, MODULATED, PLAIN, FoldScores, ModelScores, scores_of
from epidverify.studies.unet.tables import Results, summary
from epidverify.studies.unet.virtual import deliver_data

Result = TypeVar("Result", bound=Record)
SUMMARY_FILE = "unet.md"


@dataclass(frozen=True)
class Training:
    spacing_mm: float = DEFAULT_SPACING_MM
    folds: int = FOLDS
    most_epochs: int = MOST_EPOCHS

    def fold_name(self, number: int) -> str:
        return f"fold-{number}-{self.spacing_mm:g}mm-{self.most_epochs}epochs"


@dataclass(frozen=True)
class OwnData:
    paths: Sequence[Path]
    machine: Path
    read: ReadOptions = NO_OPTIONS
    pairings: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Study:
    """Without `own` data, the virtual Elekta of this `seed` delivers the paper's."""

    out: Path
    seed: int = 3
    own: OwnData | None = None
    training: Training = Training()
    amounts: Training = Training(2.0, 2)
    amount_beams: Sequence[int] = ()
    default_model: bool = True

    def run(self, training: Training) -> TrainingRun:
        checkpoints = self.out.resolve() / "checkpoints"
        return TrainingRun(self.seed, training.spacing_mm, training.most_epochs, training.folds, checkpoints)

    @property
    def source(self) -> str:
        if self.own is None:
            return f"the virtual Elekta with seed {self.seed}"
        return f"{', '.join(str(path.resolve()) for path in self.own.paths)} with seed {self.seed}"


class _Prepared(Record):
    """Written once the data are whole. It holds the commissioning that made their targets."""

    format: Literal[2] = 2
    source: str
    beam: BeamModel
    panel: PanelModel
    dropped: tuple[Dropped, ...]


def run_study(study: Study, executor: Executor, progress: Progress = silent) -> str:
    """Writes the summary and its figures into the study's folder, and returns the summary."""
    prepared = _prepared(study, progress)
    data, run, scores = _data(study, prepared), study.run(study.training), study.out / "scores"
    analytic = data.analytic
    notes, (beams, plans, folds) = data.references(run).notes, _counted(data, run)

    def kept(
        work: Callable[..., Result], kind: type[Result], task: str, named: dict[str, Any]
    ) -> list[Result]:
        files = {scores / f"{name}.json": (data, *arguments) for name, arguments in named.items()}
        _run_missing(executor, work, files, task, progress)
        return [kind.model_validate_json(file.read_bytes()) for file in files]

    named: dict[str, Any] = {study.training.fold_name(n): (run, n) for n in range(1, folds + 1)}
    by_fold = kept(jobs.fold_job, FoldScores, "Training the folds", named)
    named = {
        f"amount-{amount:03d}-{study.amounts.fold_name(n)}": (study.run(study.amounts), amount, n)
        for n in range(1, study.amounts.folds + 1)
        for amount in jobs.amounts_of(beams, study.amount_beams)
        if amount >= FEWEST_PLANS
    }
    by_amount = kept(jobs.amount_job, FoldScores, "Training on less data", named)
    counts = sorted({beams, min(beams, jobs.FEW_BEAMS)}, reverse=True) if study.default_model else []
    named = {f"unet-{count:03d}": (TrainingRun(study.seed), count) for count in counts}
    default_models = kept(jobs.default_model_job, ModelScores, "Training unet", named)

    selected = min(by_fold, key=lambda fold: fold.mean_gamma)
    progress("Scoring the selected fold", 0, 1)
    trained = jobs.trained_fold(data, replace(run, progress=progress), selected.number)
    exported = PaperUnetConverter.from_files(trained.files(), analytic)
    control, squares = data.cases("control"), data.cases("squares")
    models = [
        ModelScores(model=name, control=scores_of(converter, control), squares=scores_of(converter, squares))
        for name, converter in ((PLAIN, trained.plain), (MODULATED, exported), (ANALYTIC, analytic))
    ] + default_models
    simulated = any(case.example.acquisition.simulated for case in control)
    figures = {
        "folds": plots.fold_boxes(by_fold, selected),
        "history": plots.history_curves(selected),
        "models": plots.model_boxes(models),
        "beams": pictures.example_beams(exported, control),
    }
    if by_amount:
        figures["amounts"] = plots.amount_boxes(by_amount)
    if squares:
        figures["squares"] = pictures.square_profiles(trained.plain, exported, squares)
    results = Results(simulated, plans, by_fold, selected, by_amount, models, prepared.dropped, notes)
    text = summary(results) + "".join(f"\n![{name}](unet-{name}.png)\n" for name in figures)
    with staged_folder(study.out) as stage:
        for name, figure in figures.items():
            figure.supxlabel(f"{'Simulated' if simulated else 'Real'} images", fontsize=8, color="0.4")
            (stage / f"unet-{name}.png").write_bytes(png_of(figure, dpi=100))
        (stage / scores.name).mkdir()
        for name, model in zip(("plain", "tdm", "analytic"), models, strict=False):
            (stage / scores.name / f"selected-{name}.json").write_text(model.model_dump_json(), "utf-8")
        (stage / SUMMARY_FILE).write_text(text, encoding="utf-8")
    return text


def selected_converter(study: Study) -> PaperUnetConverter:
    """The model that a finished study selected, from its checkpoints."""
    data = _data(study, _prepared(study, silent))
    names = map(study.training.fold_name, range(1, study.training.folds + 1))
    files = (study.out / "scores" / f"{name}.json" for name in names)
    selected = min(
        (FoldScores.model_validate_json(f.read_bytes()) for f in files), key=lambda f: f.mean_gamma
    )
    trained = jobs.trained_fold(data, study.run(study.training), selected.number)
    return PaperUnetConverter.from_files(trained.files(), data.analytic)


def _data(study: Study, prepared: _Prepared) -> jobs.Data:
    analytic = AnalyticConverter(prepared.beam, prepared.panel)
    return jobs.Data(
        study.out.resolve() / "data", analytic, frozenset(each.name for each in prepared.dropped)
    )


def _counted(data: jobs.Data, run: TrainingRun) -> tuple[int, int, int]:
    """The training beams, their plans and the folds. Too few are refused before any training."""
    examples = data.examples("training")
    folds = len(split(examples, run))
    if not data.cases("control"):
        raise InputError("the screening left no control beam: try another seed")
    return len(examples), len({example.plan for example in examples}), folds


def _run_missing(
    executor: Executor, work: Callable[..., Record], files: Mapping[Path, Any], task: str, progress: Progress
) -> None:
    errors = []
    for job in executor.run(work, {f: own for f, own in files.items() if not f.exists()}, task, progress):
        if job.error:
            errors.append(f"{job.key.stem}: {job.error}")
            continue
        with staged_folder(job.key.parent) as stage:
            (stage / job.key.name).write_text(job.result().model_dump_json(), encoding="utf-8")
    if errors:
        raise JobError(f"{len(errors)} of {len(files)} trainings failed, the first being {errors[0]}")


def _prepared(study: Study, progress: Progress) -> _Prepared:
    data = study.out / "data"
    source, record = data / "source.txt", data / "prepared.json"
    if source.exists() and (earlier := source.read_text("utf-8")) != study.source:
        raise InputError(f"{study.out}: it holds a study of {earlier}: choose another folder")
    if record.exists():
        try:
            return _Prepared.model_validate_json(record.read_bytes())
        except ValidationError as error:
            raise InputError(
                f"{study.out}: it holds a study by another version of epidverify: choose another folder"
            ) from error
    unused: Sequence[Dropped] = ()
    if study.own is None:
        with staged_folder(data) as stage:
            (stage / source.name).write_text(study.source, encoding="utf-8")
        linac = commissioned("agility", study.seed, study.out / "machines", progress)
        deliver_data(linac, data, progress)
        facts, quality = load_examples(data, "squares")[0].acquisition, linac.linac.qualities[0]
        machine = linac.machine
        analytic = AnalyticConverter(
            machine.qualities[str(quality)].beam, machine.calibration(quality, facts).panel
        )
    else:
        own = study.own
        gathered = gather_examples(own.paths, own.machine, own.read, own.pairings, progress)
        with staged_folder(data) as stage:
            sort_data(gathered.examples, stage, study.seed)
            (stage / source.name).write_text(study.source, encoding="utf-8")
        analytic, unused = gathered.analytic, gathered.unused
    progress("Screening the pairs", 0, 1)
    dropped = [
        each
        for role in ("commissioning", "training", "control")
        for each in screen(load_examples(data, role), analytic)[1]
    ]
    prepared = _Prepared(
        source=study.source, beam=analytic.beam, panel=analytic.panel, dropped=(*dropped, *unused)
    )
    with staged_folder(data) as stage:
        (stage / record.name).write_text(prepared.model_dump_json(), encoding="utf-8")
    return prepared
