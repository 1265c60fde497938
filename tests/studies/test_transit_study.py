"""The transit study's choice of cases and its scoring. Its courses take minutes, and are no test."""

import pytest

from epidverify.diagnose.changes import Change
from epidverify.studies.transit import EVERYDAY, OF_LEAVES, TransitTrial, cases_of
from epidverify.studies.transit_tables import answer_of, transit_tables


def trial(name, *findings, is_held=True):
    changes = [
        Change(kind=kind, value=1, sigma=None, unit="", text="", past_tolerance=True, values=values)
        for kind, values in findings
    ]
    return TransitTrial(
        case="a",
        basis="baseline",
        trial=name,
        is_held=is_held,
        codes=(),
        findings=changes,
        isocentre=None,
        true_isocentre_percent=0,
        true_shift_mm=(10, 0, 0),
    )


LESS, EITHER = ("tissue", {"tissue_mm": -20}), ("output_or_tissue", {"tissue_mm": -15})
LEFT, RIGHT = (("patient_shift", {"left_mm": mm, "posterior_mm": 1, "superior_mm": 0}) for mm in (8, -8))


@pytest.mark.parametrize(
    ("name", "findings", "answer"),
    [
        ("20 mm less tissue, all round", [LESS, EITHER], "right"),
        ("20 mm more tissue, all round", [LESS], "wrong"),
        ("7 % more output", [EITHER], "one of two"),
        ("7 % more output", [EITHER, LESS], "wrong"),
        ("a shift of 10 mm", [LEFT], "right"),
        ("a shift of 10 mm", [RIGHT], "wrong"),
        (OF_LEAVES, [LESS], "wrong"),
        ("no patient", [], "unexplained"),
    ],
)
def test_one_wrong_finding_makes_the_answer_wrong(name, findings, answer):
    assert answer_of(trial(name, *findings)) == answer


def test_the_table_counts_what_was_held():
    trials = [trial(EVERYDAY, is_held=False)] * 3 + [trial(EVERYDAY, LESS)]
    assert "| everyday | 4 | 1 (25 %) | 0 | 1 | 0 | 0 |" in transit_tables(trials)


def test_a_real_plan_keeps_its_own_body_and_gets_another_in_its_place(real_data):
    paths = [
        real_data / "patients/breast",
        real_data / "plans/xio-static.dcm",
        real_data / "plans/iplan-mlcy.dcm",
    ]
    (breast, static), left_out = cases_of(paths, 1)
    assert breast.own and not static.own and len(left_out) == 1
    assert {str(beam.quality) for beam in breast.plan.beams} == {"6x"}
    assert [beam.meterset_mu for beam in breast.wrong_beams] == [static.plan.beams[0].meterset_mu] * 2
