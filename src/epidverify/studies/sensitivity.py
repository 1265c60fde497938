"""How often gamma and the fit catch each error, from the study's trials."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from epidverify.convert.choice import ANALYTIC
from epidverify.core.arrays import Floats
from epidverify.core.criteria import Criteria, Verdict
from epidverify.studies.errors import CONDITIONS, NO_ERROR, UNMODELLED
from epidverify.studies.tables import markdown_table
from epidverify.studies.trials import ErrorTrial, GammaTrial

_GAMMA_NAMES = ("3 %/2 mm", "2 %/2 mm")
_NONE = str(NO_ERROR)
_UNKNOWN_HEADS = (
    "Unknown fault",
    "Deliveries",
    "Dose moved by 3 %",
    "Of those, pass",
    "Any cause named",
    "Wrong cause named",
)


@dataclass(frozen=True)
class _Test:
    """Scores by condition. They rise with suspicion, and raise the alarm above `alarm`."""

    name: str
    scores: dict[str, Floats]
    alarm: float

    def area(self, condition: str) -> str:
        return (
            ""
            if condition == _NONE
            else f"{area_under_curve(self.scores[_NONE], self.scores[condition]):.3f}"
        )

    def caught(self, condition: str) -> str:
        return _percent(self.scores[condition] > self.alarm)


def area_under_curve(faultless: Floats, faulty: Floats) -> float:
    """The chance that a faulty beam scores above a faultless one, with ties counted half."""
    return float(np.mean(np.sign(faulty[:, None] - faultless)) + 1) / 2


def sensitivity_tables(trials: Sequence[ErrorTrial], learned: Sequence[GammaTrial] = ()) -> str:
    """Fields that run off the panel never pass, so the shares of verdicts leave them out."""
    tests, covered = [*_gamma_tests(trials), _fit_test(trials)], [t for t in trials if t.outcome.is_covered]
    heads = ("Error", "Beams", *_test_heads(tests), "Right cause first, %", "Verdict not `pass`, %")
    tables = [
        markdown_table(heads, _detection_rows(trials, tests)),
        markdown_table(("Value", "Readings", "Within two sigma of the truth, %"), _coverage_rows(trials)),
        markdown_table(("True dose off by over", "Deliveries", "Pass"), _dose_rows(covered)),
        markdown_table(_UNKNOWN_HEADS, _unknown_rows(covered)),
    ]
    if learned:
        heads = ("Converter", "Error", "Beams", *_test_heads(_gamma_tests(learned)))
        tables.append(markdown_table(heads, _converter_rows(learned)))
    return "\n".join(tables)


def roc_figure(trials: Sequence[ErrorTrial], learned: Sequence[GammaTrial] = ()) -> Figure:
    figure, fit = Figure(figsize=(13, 6.8), layout="constrained"), _fit_test(trials)
    curves = [(fit, "fit", "black", "-")]
    for place, (converter, own) in enumerate({ANALYTIC: trials, **_by_converter(learned)}.items()):
        for test, style in zip(_gamma_tests(own), ("-", "--"), strict=True):
            curves.append((test, f"{test.name}, {converter}", f"C{place}", style))
    for place, condition in enumerate((name for name in fit.scores if name != _NONE), start=1):
        axes = figure.add_subplot(3, 6, place, title=condition, xlim=(-0.03, 1), ylim=(0, 1.03))
        for test, label, colour, style in curves:
            if condition in test.scores:
                faultless, faulty = test.scores[_NONE], test.scores[condition]
                levels = np.append(np.unique([*faultless, *faulty]), np.inf)[:, None]
                flagged = (faultless >= levels).mean(axis=1), (faulty >= levels).mean(axis=1)
                axes.plot(*flagged, style, color=colour, label=label, linewidth=1.2)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="lower right", bbox_to_anchor=(0.99, 0.07))
    figure.suptitle("Simulated images")
    figure.supxlabel("Share of faultless beams flagged")
    figure.supylabel("Share of faulty beams flagged")
    return figure


def _by_condition(trials: Sequence[GammaTrial], scores: Iterable[float]) -> dict[str, Floats]:
    conditions, values = np.array([trial.condition for trial in trials]), np.array(list(scores))
    return {name: values[conditions == name] for name in map(str, CONDITIONS) if name in conditions}


def _by_converter(trials: Sequence[GammaTrial]) -> dict[str, Sequence[GammaTrial]]:
    names = dict.fromkeys(trial.converter for trial in trials)
    return {name: [trial for trial in trials if trial.converter == name] for name in names}


def _gamma_tests(trials: Sequence[GammaTrial]) -> list[_Test]:
    return [
        _Test(
            name,
            _by_condition(trials, (-t.pass_rates_percent[place] for t in trials)),
            -Criteria().pass_percent,
        )
        for place, name in enumerate(_GAMMA_NAMES)
    ]


def _fit_test(trials: Sequence[ErrorTrial]) -> _Test:
    return _Test("fit", _by_condition(trials, (trial.fit_score for trial in trials)), 1.0)


def _percent(outcomes: Iterable[bool]) -> str:
    return f"{100 * np.mean(each):.0f}" if (each := list(outcomes)) else ""


def _test_heads(tests: Sequence[_Test]) -> list[str]:
    return [*(f"AUC, {test.name}" for test in tests), *(f"Caught by {test.name}, %" for test in tests)]


def _test_cells(tests: Sequence[_Test], condition: str) -> list[str]:
    beams = str(len(tests[0].scores[condition]))
    return [condition, beams, *(t.area(condition) for t in tests), *(t.caught(condition) for t in tests)]


def _detection_rows(trials: Sequence[ErrorTrial], tests: Sequence[_Test]) -> Iterator[Sequence[str]]:
    for condition in tests[0].scores:
        own = [trial for trial in trials if trial.condition == condition]
        right = "" if condition == _NONE else _percent(trial.right_cause_first for trial in own)
        yield (
            *_test_cells(tests, condition),
            right,
            _percent(t.outcome.verdict != Verdict.PASS for t in own if t.outcome.is_covered),
        )


def _passes(trials: Iterable[ErrorTrial]) -> str:
    return str(sum(trial.outcome.verdict == Verdict.PASS for trial in trials))


def _dose_rows(trials: Sequence[ErrorTrial]) -> Iterator[Sequence[str]]:
    for percent in (3.5, 5):
        off = [trial for trial in trials if trial.dose_change_percent > percent]
        yield f"{percent:g} %", str(len(off)), _passes(off)


def _unknown_rows(trials: Sequence[ErrorTrial]) -> Iterator[Sequence[str]]:
    groups = {str(kind): [t for t in trials if t.condition == str(kind)] for kind in UNMODELLED}
    for name, own in (groups | {"all": [trial for kind in groups.values() for trial in kind]}).items():
        moved = [t for t in own if max(t.dose_change_percent, t.point_change_percent) >= 3]
        named, wrong = sum(bool(t.outcome.causes) for t in own), sum(t.has_wrong_cause for t in own)
        if own:
            yield name, str(len(own)), str(len(moved)), _passes(moved), str(named), str(wrong)


def _converter_rows(learned: Sequence[GammaTrial]) -> Iterator[Sequence[str]]:
    for converter, own in _by_converter(learned).items():
        tests = _gamma_tests(own)
        for condition in tests[0].scores:
            yield converter, *_test_cells(tests, condition)


def _coverage_rows(trials: Sequence[ErrorTrial]) -> Iterator[Sequence[str]]:
    kinds = {
        kind: [t.misses[kind] for t in trials if kind in t.misses]
        for kind in ("output", "leaf_gap", "leaf", "collimator")
    }
    kinds["all"] = [miss for misses in kinds.values() for miss in misses]
    for kind, misses in kinds.items():
        if misses:
            yield kind, str(len(misses)), f"{100 * np.mean(np.abs(misses) <= 2):.1f}"
