"""The parts of the sensitivity study, the most telling first. Each resumes where it stopped."""

from collections.abc import Sequence
from functools import partial

from epidverify.core.errors import InputError
from epidverify.jobs.executor import Executor
from epidverify.machine.trained import MODEL_NAMES, ModelName
from epidverify.studies.errors import FURTHER, HEADLINE, UNMODELLED
from epidverify.studies.linacs import PANELS
from epidverify.studies.running import BeamStudy
from epidverify.studies.trials import ErrorTrial, GammaTrial, trials_of


def model_names(asked: Sequence[str]) -> list[ModelName]:
    """The learned ones among these converters. One that cannot be trained here is refused at once."""
    from epidverify.learn.validation import trainer_of

    if unknown := set(asked) - {"analytic", *MODEL_NAMES}:
        raise InputError(f"there is no converter '{min(unknown)}': choose from {', '.join(MODEL_NAMES)}")
    names = [name for name in MODEL_NAMES if name in asked]
    for name in names:
        trainer_of(name)
    return names


def trials(study: BeamStudy, beams: int, further_beams: int) -> list[ErrorTrial]:
    return [
        *study.run(partial(trials_of, HEADLINE), ErrorTrial, beams, "headline-errors"),
        *study.run(partial(trials_of, UNMODELLED), ErrorTrial, further_beams, "unknown-errors"),
        *study.run(partial(trials_of, FURTHER), ErrorTrial, further_beams, "further-errors"),
    ]


def learned_trials(study: BeamStudy, beams: int, names: Sequence[ModelName]) -> list[GammaTrial]:
    if not names:
        return []
    from epidverify.studies.learned import gamma_trials, train_converters

    out = study.out.resolve()
    with Executor(study.workers, study.scheduler) as executor:
        jobs = {linac: (names, linac, study.seed, out) for linac in reversed(PANELS)}
        for job in list(executor.run(train_converters, jobs, "Training the converters", study.progress)):
            job.result()
    return study.run(partial(gamma_trials, names, out), GammaTrial, beams, "+".join(names))
