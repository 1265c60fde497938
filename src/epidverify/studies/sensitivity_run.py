"""The parts of the sensitivity study, the most telling first. Each resumes where it stopped."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from epidverify.api.executor import Executor
from epidverify.core.errors import InputError
from epidverify.core.progress import Progress
from epidverify.machine.trained import MODEL_NAMES, ModelName
from epidverify.studies.bench import PANELS
from epidverify.studies.errors import FURTHER, HEADLINE
from epidverify.studies.running import Row, Work, run_on_beams
from epidverify.studies.trials import GammaTrial, Trial, trials_of


def model_names(asked: Sequence[str]) -> list[ModelName]:
    """The learned ones among these converters. One that cannot be trained here is refused at once."""
    from epidverify.learn.validation import trainer_of

    if unknown := set(asked) - {"analytic", *MODEL_NAMES}:
        raise InputError(f"there is no converter '{min(unknown)}': choose from {', '.join(MODEL_NAMES)}")
    names = [name for name in MODEL_NAMES if name in asked]
    for name in names:
        trainer_of(name)
    return names


@dataclass(frozen=True)
class SensitivityRun:
    out: Path
    seed: int
    progress: Progress
    workers: int | None = None
    scheduler: str | None = None

    def headline(self, beams: int) -> list[Trial]:
        return self._run(partial(trials_of, HEADLINE), Trial, beams, "headline")

    def further(self, beams: int) -> list[Trial]:
        return self._run(partial(trials_of, FURTHER), Trial, beams, "further")

    def learned(self, beams: int, names: Sequence[ModelName]) -> list[GammaTrial]:
        if not names:
            return []
        from epidverify.studies.learned import gamma_trials, train_converters

        out = self.out.resolve()
        with Executor(self.workers, self.scheduler) as executor:
            jobs = {linac: (names, linac, self.seed, out) for linac in reversed(PANELS)}
            for job in list(executor.run(train_converters, jobs, "Training the converters", self.progress)):
                job.result()
        return self._run(partial(gamma_trials, names, out), GammaTrial, beams, "+".join(names))

    def _run(self, work: Work[Row], row: type[Row], beams: int, part: str) -> list[Row]:
        return run_on_beams(
            work, row, self.out, beams, self.seed, self.progress, self.workers, self.scheduler, part
        )
