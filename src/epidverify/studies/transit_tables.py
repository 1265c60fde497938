"""The transit study's summary: how often a fraction is held, and how often the cause is right."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from epidverify.diagnose.changes import Change
from epidverify.studies.tables import markdown_table
from epidverify.studies.transit import EVERYDAY, OF_LEAVES, TRIALS, WRONG_PLAN, TransitTrial

_ANSWERS = ("right", "one of two", "unexplained", "wrong")
# A shift is named rightly if the named one is closer to the true one than this share of its size.
_SHIFT_SHARE = 0.6
# The everyday set-up alone moves the dose at the isocentre by about this much.
_SLACK_PERCENT = 1.0


def answer_of(trial: TransitTrial) -> str:
    """One wrong finding makes the answer wrong. Otherwise the best counts."""
    answers = {_answer(trial, finding) for finding in trial.findings if finding.past_tolerance}
    if trial.trial == WRONG_PLAN and {"image_of_no_beam", "other_field"} & set(trial.codes):
        answers.add("right")
    return "wrong" if "wrong" in answers else min(answers, key=_ANSWERS.index, default="unexplained")


def _answer(trial: TransitTrial, finding: Change) -> str:
    percent, change = TRIALS.get(trial.trial, (0, None))
    kind, _, size = (change or "").partition(",")[0].partition("=")
    if finding.kind == "unexplained":
        return "unexplained"
    if trial.trial == OF_LEAVES:
        return {"other_field": "right", "output_or_tissue": "one of two"}.get(finding.kind, "wrong")
    if finding.kind == "patient_shift":
        error_mm = np.linalg.norm(np.subtract(list(finding.values.values()), trial.true_shift_mm))
        is_right = error_mm < _SHIFT_SHARE * np.linalg.norm(trial.true_shift_mm)
        return "wrong" if not is_right else "right" if kind in ("shift", "") and not percent else "one of two"
    if finding.kind in ("tissue", "output_or_tissue"):
        # A patient who lies elsewhere does put more or less tissue into a beam.
        if kind == "shift" or trial.trial == EVERYDAY:
            return "one of two"
        gain = percent or {"gas": 1, "no_bolus": 1, "tissue": -float(size or 0)}.get(kind, 0)
        if gain * finding.values["tissue_mm"] >= 0 or (percent and finding.kind == "tissue"):
            return "wrong"
        return "right" if finding.kind == "tissue" else "one of two"
    is_right = {
        "output": percent * finding.value > 0,
        "no_patient": kind == "no_patient",
        "other_field": trial.trial == WRONG_PLAN,
    }
    return "right" if is_right.get(finding.kind) else "wrong"


def transit_tables(trials: Sequence[TransitTrial]) -> str:
    parts = []
    for basis in ("baseline", "prediction"):
        own, rows = [trial for trial in trials if trial.basis == basis], []
        for name in (EVERYDAY, *TRIALS):
            if given := [trial for trial in own if trial.trial == name]:
                answers = Counter(answer_of(trial) for trial in given if trial.is_held)
                held = f"{answers.total()} ({100 * answers.total() / len(given):.0f} %)"
                rows.append([name, str(len(given)), held, *(str(answers[each]) for each in _ANSWERS)])
        heads = ["Fraction", "Given", "Held", *(f"Cause {each}" for each in _ANSWERS)]
        parts.append(f"Against the {basis}:\n\n{markdown_table(heads, rows)}\n{_isocentre_text(own)}\n")
    rows = []
    for case in dict.fromkeys(trial.case for trial in trials):
        everyday = [trial for trial in trials if (trial.case, trial.trial) == (case, EVERYDAY)]
        by_basis = ([t.is_held for t in everyday if t.basis == basis] for basis in ("baseline", "prediction"))
        rows.append([case, *(f"{sum(each)} of {len(each)}" for each in by_basis)])
    heads = ["Everyday fractions held", "Against the baseline", "Against the prediction"]
    return "\n".join([*parts, markdown_table(heads, rows)])


def _isocentre_text(trials: Sequence[TransitTrial]) -> str:
    held = [trial for trial in trials if trial.is_held and trial.trial != EVERYDAY]
    inside = [
        dose.low_percent - _SLACK_PERCENT
        <= trial.true_isocentre_percent
        <= dose.high_percent + _SLACK_PERCENT
        for trial in held
        if (dose := trial.isocentre)
    ]
    return (
        f"Of {len(held)} faulty fractions that were held, {len(inside)} have a range for the dose at the "
        f"isocentre. The true change lay within {_SLACK_PERCENT:g} % of it in {sum(inside)}."
    )
