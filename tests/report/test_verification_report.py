import json
import re
from pathlib import Path

import pytest
from builders import l_shaped_beam, make_beam
from clinic import Clinic, edit_dicom, run
from hypothesis import given
from hypothesis import strategies as st
from pypdf import PdfReader

from epidverify.core.plan import Patient
from epidverify.report.text import UniqueNames, file_stem, printable
from epidverify.verify.result import PlanResult

AWKWARD = "<b>&$x^$ ../é"


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("linac"))


def verdicts_in(folder):
    return sorted(json.loads(path.read_text())["verdict"] for path in folder.glob("*.json"))


def test_all_three_files_say_the_same_and_names_stay_text(clinic, tmp_path):
    case, out = tmp_path / "case", tmp_path / "out"
    beams = [l_shaped_beam(), make_beam(number=2)]
    plan = clinic.plan(case, beams, label=AWKWARD, patient=Patient("../..", "Ωμέγα^Zoë"))
    clinic.deliver(case / "1.dcm", plan, beams[0])
    edit_dicom(case / "plan.dcm", lambda plan: setattr(plan.BeamSequence[0], "BeamName", AWKWARD))
    daily = clinic.deliver(tmp_path / "daily.dcm", None, make_beam(), lambda values, grid: values * 1.01)
    result = clinic.verify(case, out, gamma={"distance_mm": 3}, reference_images=[daily])

    html, pdf, stored = map(Path, result.reports)
    assert sorted(out.iterdir()) == sorted([html, pdf, stored])
    assert PlanResult.model_validate_json(stored.read_text()) == result
    page, pages = html.read_text(encoding="utf-8"), PdfReader(pdf).pages
    assert AWKWARD not in page and "&lt;b&gt;&amp;$x^$ ../é" in page
    assert [link[:5] for link in re.findall(r'(?:src|href)="([^"]*)', page)] == ["#beam", "#beam", "data:"]
    first = " ".join(pages[0].extract_text().split())
    assert AWKWARD in first and len(pages) == 2 and len(pages[1].images) == 1
    for said in (
        "NOT EVALUATED",
        "beam 2: no image",
        "Ωμέγα Zoë",
        "Simulated images",
        "Nominal Gy",
        "Changed criteria",
        f"multiplied by {result.beams[0].drift.factor:.4f}",
        "Not a certified medical device",
        result.plan.sha256,
    ):
        assert said in page and said in first


def test_plans_with_one_label_keep_their_own_reports(clinic, tmp_path):
    for name in ("a", "b"):
        clinic.plan(tmp_path / name, [make_beam()], label="Same")
        clinic.verify(tmp_path / name, tmp_path / "out")
    assert len(verdicts_in(tmp_path / "out")) == 2


@pytest.mark.parametrize(
    "mishap", ["no image", "damaged plan", "emptied plan", "no plan", "no machine", "no table"]
)
def test_an_earlier_pass_never_outlives_a_later_run(clinic, tmp_path, mishap):
    case, other, out = tmp_path / "case", tmp_path / "other", tmp_path / "out"
    clinic.case(case, [make_beam()])
    clinic.plan(other, [make_beam()])
    kept, passed = clinic.verify(other, out), clinic.verify(case, out)
    assert passed.verdict == "pass"
    if mishap == "damaged plan":
        edit_dicom(case / "plan.dcm", lambda plan: delattr(plan, "BeamSequence"))
    elif mishap == "emptied plan":
        (case / "plan.dcm").write_bytes(b"")
        clinic.plan(case, [make_beam()], name="second.dcm")
    elif mishap in ("no image", "no plan"):
        (case / ("1.dcm" if mishap == "no image" else "plan.dcm")).unlink()
    words = ["--machine", tmp_path if mishap == "no machine" else clinic.folder]
    words += ["--pairings", tmp_path / "absent.csv"] if mishap == "no table" else []
    assert run("verify", case, "--out", out, *words).exit_code == 3
    assert set(verdicts_in(out)) == {"not_evaluated"}
    assert len(list(out.glob("*.pdf"))) == len(list(out.glob("*.html"))) == len(verdicts_in(out))
    assert all(Path(report).is_file() for report in kept.reports)
    assert len(list(out.glob("earlier/*/*"))) == 3


@given(st.text(), st.text())
def test_any_text_makes_a_safe_name(first, second):
    assert re.fullmatch(r"report[A-Za-z0-9_-]{0,66}", file_stem("report", first, second))
    assert re.sub("[\u200c\u200d]", "", printable(first)).isprintable()


def test_names_that_differ_only_in_case_are_told_apart():
    names = UniqueNames()
    assert [names.take(stem) for stem in ("a_2", "a", "A")] == ["a_2", "a", "A_3"]
