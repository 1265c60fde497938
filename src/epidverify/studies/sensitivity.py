"""How often gamma and the fit catch each error, from the study's trials."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from epidverify.core.arrays import Floats
from epidverify.core.criteria import Criteria, Verdict
from epidverify.studies.errors import CONDITIONS, NO_ERROR
from epidverify.studies.tables import markdown_table
from epidverify.studies.trials import Trial

_PASS_PERCENT = Criteria().pass_percent
# For each test: a score that rises with suspicion, and the score above which it raises the alarm.
_TESTS: dict[str, tuple[Callable[[Trial], float], float]] = {
    "3 %/2 mm": (lambda trial: -trial.pass_rates_percent[0], -_PASS_PERCENT),
    "2 %/2 mm": (lambda trial: -trial.pass_rates_percent[1], -_PASS_PERCENT),
    "fit": (lambda trial: trial.fit_score, 1.0),
}


def area_under_curve(faultless: Floats, faulty: Floats) -> float:
    """The chance that a faulty beam scores above a faultless one, with ties counted half."""
    return float(np.mean(np.sign(faulty[:, None] - faultless)) + 1) / 2


def sensitivity_tables(trials: Sequence[Trial]) -> str:
    heads = (
        "Error",
        "Beams",
        *(f"AUC, {test}" for test in _TESTS),
        *(f"Caught by {test}, %" for test in _TESTS),
        "Right cause first, %",
        "Verdict not `pass`, %",
    )
    coverage = markdown_table(
        ("Value", "Readings", "Within two sigma of the truth, %"), _coverage_rows(trials)
    )
    return f"{markdown_table(heads, _detection_rows(trials))}\n{coverage}"


def roc_figure(trials: Sequence[Trial]) -> Figure:
    figure = Figure(figsize=(11, 6.8), layout="constrained")
    faults = [(name, own) for name, own in _by_condition(trials) if name != str(NO_ERROR)]
    for place, (name, own) in enumerate(faults, start=1):
        axes = figure.add_subplot(3, 5, place, title=name, xlim=(-0.03, 1), ylim=(0, 1.03))
        for test in _TESTS:
            faultless, faulty = _scores(_faultless(trials), test), _scores(own, test)
            levels = np.append(np.unique([*faultless, *faulty]), np.inf)[:, None]
            axes.plot((faultless >= levels).mean(axis=1), (faulty >= levels).mean(axis=1), label=test)
    figure.legend(*axes.get_legend_handles_labels(), loc="lower right", bbox_to_anchor=(0.97, 0.12))
    figure.suptitle("Simulated images, analytic converter")
    figure.supxlabel("Share of faultless beams flagged")
    figure.supylabel("Share of faulty beams flagged")
    return figure


def _by_condition(trials: Sequence[Trial]) -> Iterator[tuple[str, list[Trial]]]:
    for name in map(str, CONDITIONS):
        if own := [trial for trial in trials if trial.condition == name]:
            yield name, own


def _faultless(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.condition == str(NO_ERROR)]


def _scores(trials: Sequence[Trial], test: str) -> Floats:
    return np.array([_TESTS[test][0](trial) for trial in trials])


def _percent(outcomes: Iterable[bool]) -> str:
    return f"{100 * np.mean(list(outcomes)):.0f}"


def _detection_rows(trials: Sequence[Trial]) -> Iterator[Sequence[str]]:
    faultless = _faultless(trials)
    for name, own in _by_condition(trials):
        is_fault = name != str(NO_ERROR)
        areas = (area_under_curve(_scores(faultless, test), _scores(own, test)) for test in _TESTS)
        yield (
            name,
            str(len(own)),
            *(f"{area:.3f}" if is_fault else "" for area in areas),
            *(_percent(_scores(own, test) > alarm) for test, (_, alarm) in _TESTS.items()),
            _percent(trial.right_cause_first for trial in own) if is_fault else "",
            _percent(trial.verdict != Verdict.PASS for trial in own),
        )


def _coverage_rows(trials: Sequence[Trial]) -> Iterator[Sequence[str]]:
    kinds = {
        kind: [t.misses[kind] for t in trials if kind in t.misses]
        for kind in ("output", "leaf_gap", "leaf", "collimator")
    }
    kinds["all"] = [miss for misses in kinds.values() for miss in misses]
    for kind, misses in kinds.items():
        if misses:
            yield kind, str(len(misses)), f"{100 * np.mean(np.abs(misses) <= 2):.1f}"
