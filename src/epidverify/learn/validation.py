"""Training a model, and trying it on plans that it was not trained on."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from statistics import fmean

from epidverify import __version__
from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.learned import LearnedConverter
from epidverify.convert.validity import disagreement
from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.learn.acceptance import Passed, summarised, transfers_on
from epidverify.learn.examples import Example, Fitted, TrainingRun, modulated_beams
from epidverify.learn.scoring import analytic_with_plan, score
from epidverify.learn.splits import folds_by_plan, without
from epidverify.machine.trained import Disagreement, ModelName, Score, Transfer

Fit = Callable[[Sequence[Example], AnalyticConverter, TrainingRun], Fitted]

_PACKAGES = {"unet": "unet", "unet-paper": "paper", "mlp": "mlp"}
_QUICK_FOLDS, _SLOW_PARTS = 3, 5
_MOST_ERROR_TESTS = 12
# A few beams never show the worst case, and a model that equals the analytic one needs some room too.
_DISAGREEMENT_FACTOR, _LEAST_DISAGREEMENT = 1.5, Disagreement(rms_percent=0.5, peak_percent=1.0)


@dataclass(frozen=True)
class HeldOut:
    """The comparison `is_fair` if the analytic converter was not fitted to this beam either."""

    name: str
    model: Score
    analytic: Score
    is_fair: bool


@dataclass(frozen=True)
class Validated:
    """`trained_on` is what the `fitted` model saw."""

    fitted: Fitted
    trained_on: tuple[Example, ...]
    held_out: tuple[HeldOut, ...]
    transfers: tuple[Transfer, ...]
    most_disagreement: Disagreement

    @property
    def is_fair(self) -> bool:
        return any(each.is_fair for each in self.held_out)

    @property
    def compared(self) -> list[HeldOut]:
        """The beams that neither converter has seen or, where there are none, all."""
        return [each for each in self.held_out if each.is_fair or not self.is_fair]


def trainer_of(name: ModelName) -> Fit:
    try:
        fit: Fit = import_module(f"epidverify.learn.{_PACKAGES[name]}.training").fit
    except ModuleNotFoundError as error:
        raise EpidVerifyError(
            f'training {name} needs {error.name}: in the folder of epidverify, run pip install ".[train]"'
        ) from error
    return fit


def validate(
    name: ModelName, examples: Sequence[Example], analytic: AnalyticConverter, run: TrainingRun
) -> Validated:
    """A quick model is cross-validated and then trained on everything. `unet-paper` is trained once.

    Open fields are never held out: the models are normalised by them.
    """
    fit, is_quick = trainer_of(name), name != "unet-paper"
    modulated = modulated_beams(examples)
    folds = folds_by_plan(modulated, (run.folds or _QUICK_FOLDS) if is_quick else _SLOW_PARTS, run.seed)
    if len(folds) < 2:
        raise InputError(
            "training needs modulated beams of at least two plans, so that one can be held out, "
            f"and has them of {len(folds)}"
        )

    def trained(left_out: Sequence[Example], stage: str) -> tuple[Fitted, LearnedConverter]:
        kept = without(examples, left_out)
        own = replace(
            run,
            checkpoints=run.checkpoints and run.checkpoints / _fingerprint(kept, analytic, run),
            progress=lambda task, done, total: run.progress(
                f"{stage}: {task[:1].lower()}{task[1:]}", done, total
            ),
        )
        fitted = fit(kept, analytic, own)
        return fitted, LearnedConverter.from_files(name, fitted.files, analytic)

    never_seen = [] if is_quick else folds[0]
    fitted, final = trained(never_seen, "The model")
    strangers = dict.fromkeys(never_seen, final)
    for number, fold in enumerate(folds if is_quick else (), 1):
        strangers |= dict.fromkeys(fold, trained(fold, f"Fold {number} of {len(folds)}")[1])

    held_out, passed, apart = [], list[Passed](), []
    error_tested = list(strangers)[:: -(-len(strangers) // _MOST_ERROR_TESTS)]
    for done, example in enumerate(examples):
        run.progress("Testing the model", done, len(examples))
        converters = list(dict.fromkeys([strangers.get(example, final), final]))
        plain = analytic.dose_of(example.image, example.acquisition)
        doses = [each.dose_of(example.image, example.acquisition) for each in converters]
        apart += [disagreement(dose, plain) for dose in doses]
        if example in strangers:
            own, rival = (
                Score.model_validate(score(dose, example.target), from_attributes=True)
                for dose in (doses[0], analytic_with_plan(example, analytic))
            )
            held_out.append(HeldOut(example.name, own, rival, not example.in_commissioning))
        if example in error_tested:
            passed += transfers_on(example, converters, analytic, (-1) ** error_tested.index(example))
    return Validated(
        fitted, tuple(without(examples, never_seen)), tuple(held_out), summarised(passed), _limit(apart)
    )


def mean_score(scores: Sequence[Score]) -> Score:
    return Score(
        mean_gamma=fmean(each.mean_gamma for each in scores),
        pass_rate_percent=fmean(each.pass_rate_percent for each in scores),
    )


def _limit(seen: Sequence[Disagreement]) -> Disagreement:
    most = {key: max(getattr(each, key) for each in seen) for key in Disagreement.model_fields}
    return Disagreement(
        **{key: round(max(_DISAGREEMENT_FACTOR * most[key], least), 2) for key, least in _LEAST_DISAGREEMENT}
    )


def _fingerprint(examples: Sequence[Example], analytic: AnalyticConverter, run: TrainingRun) -> str:
    """A checkpoint is resumed only by a run with the same images, targets, commissioning and settings."""
    settings = (__version__, run.seed, run.spacing_mm, run.most_epochs, run.folds)
    digest = hashlib.sha256(repr((settings, analytic.beam, analytic.panel)).encode())
    for example in examples:
        target = example.target
        digest.update(
            repr(
                (
                    example.acquisition.uid,
                    example.acquisition.source.sha256,
                    example.plan,
                    example.image.peak,
                    target.dose.grid,
                    target.detector_mm,
                )
            ).encode()
        )
        digest.update(target.dose.gy.tobytes())
    return digest.hexdigest()[:16]
