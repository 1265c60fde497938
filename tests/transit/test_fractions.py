"""Files become fractions, and no odd one among them passes or is lost."""

import json
import shutil
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest
from builders import l_shaped_beam, make_beam, times
from clinic import check_of, edit_dicom, new_uid, objections, run
from courses import MONDAY, Treatment, behind, codes, front, kinds, placed, side, verdicts
from hypothesis import given
from hypothesis import strategies as st
from log_samples import saved_log, sliding
from pydantic import ValidationError

from epidverify.api.transit import TransitOptions, baseline_images, transit
from epidverify.core.beams import between_mu
from epidverify.core.criteria import Criteria, TransitLimits
from epidverify.core.errors import InputError
from epidverify.core.plan import Patient
from epidverify.match.fractions import in_sessions
from epidverify.verify.result import PlanResult
from epidverify.verify.transit.result import FractionResult

NO_HEADER = dict.fromkeys(("plan_uid", "beam_number", "meterset_mu", "gantry_deg"), None)


@pytest.fixture
def course(tmp_path):
    return Treatment(tmp_path).give(1)


@given(st.lists(st.integers(0, 3000), max_size=12))
def test_a_session_ends_at_a_pause_and_nowhere_else(minutes):
    sessions = in_sessions(minutes, lambda minute: MONDAY + timedelta(minutes=minute), 2)
    assert [minute for session in sessions for minute in session] == sorted(minutes)
    starts = {minute for minute in minutes if not any(0 < minute - other <= 120 for other in minutes)}
    assert [session[0] for session in sessions] == sorted(starts)


def test_two_fractions_on_one_day_and_one_across_midnight(course):
    results = course.give(2, hours=14.99).give(1, hours=6).judge()
    assert verdicts(results) == ["baseline", "pass", "pass"]
    assert [result.fraction for result in results] == [1, 2, 3]
    assert results[2].started_at.date() < results[2].ended_at.date()
    assert results[1].beams[0].model.sha256 == course.clinic.machine.qualities["6x"].sha256
    assert results[0].verdict == "not_evaluated" and results[0].is_baseline
    assert {beam.baseline.fraction for beam in results[2].beams} == {1}


def test_a_fraction_that_lacks_a_beam_never_passes_and_is_not_completed_by_the_next(course):
    results = course.give(2, [front()]).give(3, [side()]).judge()
    assert verdicts(results) == ["baseline", "not_evaluated", "not_evaluated"]
    assert [beam.verdict for beam in results[1].beams] == ["pass", "not_evaluated"]


def test_each_fraction_group_is_due_alone(tmp_path):
    one, other = front(), replace(side(), fraction_group=2)
    course = Treatment(tmp_path, [one, other])
    course.give(1, [one]).give(2, [other]).give(3, [one])
    assert verdicts(course.judge()) == ["baseline", "baseline", "pass"]


@pytest.mark.parametrize("header", [{}, NO_HEADER], ids=["with MU", "without"])
def test_an_interrupted_beam_is_added_and_a_repeated_one_fails(tmp_path, header):
    beam = placed(sliding())
    course = Treatment(tmp_path, [beam]).give(1, **header)
    course.give(2, [between_mu(beam, 0, 15), between_mu(beam, 15, 40)], **header)
    course.give(3, [beam, beam], **header).give(4, [between_mu(beam, 0, 25)], **header)
    results = course.judge()
    assert verdicts(results)[:3] == ["baseline", "pass", "fail"] and results[3].needs_a_look
    assert len(results[1].beams[0].images) == 2 and results[1].dose_ratio == pytest.approx(1, abs=0.01)
    assert results[2].dose_ratio == pytest.approx(2, abs=0.01)
    assert kinds(results[2]) == [["delivery"]]
    if not header:
        assert "beam_repeated" in objections(results[2]) and "mu_differ" in objections(results[3])
        assert kinds(results[3]) == [["delivery"]]
    assert not any("again" in reason for result in results for reason in result.reasons)


def test_copies_are_not_added(course):
    first, second = sorted((course.give(2).folder / "day-2").iterdir())
    shutil.copy(first, course.folder / "copy.dcm")
    edit_dicom(
        shutil.copy(second, course.folder / "other.dcm"), lambda d: setattr(d, "SOPInstanceUID", new_uid())
    )
    results = course.judge()
    assert verdicts(results) == ["baseline", "pass"]
    assert [len(beam.images) for beam in results[1].beams] == [1, 1]


def test_images_without_a_time_are_compared_but_never_pass_or_become_the_baseline(tmp_path):
    results = Treatment(tmp_path).give(1, taken_at=None).give(2).give(3).judge()
    assert verdicts(results) == ["baseline", "pass", "review"]
    assert objections(results[2]) == {"no_time"} and results[2].beams[0].pass_rate_percent == 100


def test_patients_and_plans_in_one_folder_keep_apart(course, tmp_path):
    other = Treatment(tmp_path, [side()], course.clinic, label="B", patient=Patient("P2", "B"), name="b.dcm")
    boost = Treatment(tmp_path, [front()], course.clinic, label="Boost", name="boost.dcm")
    other.give(1, hours=0.2).give(2, hours=0.2, edit=behind(output=0.9))
    boost.give(2, hours=0.1)
    results = course.give(2).judge()
    assert list(zip((each.plan.label for each in results), verdicts(results), strict=True)) == [
        ("Plan", "baseline"),
        ("B", "baseline"),
        ("Plan", "pass"),
        ("Boost", "baseline"),
        ("B", "fail"),
    ]
    assert "several_plans" in codes(results[2]) and "several_plans" not in codes(results[4])


def test_a_wrong_plan_is_held_whatever_its_header_says(course):
    wrong = [make_beam((-10, 45), jaws_y=(-45, 5), gantry=0), side()]
    course.give(2, wrong, plan_uid="2.25.999").give(3, wrong).give(4, wrong, **NO_HEADER)
    course.give(5).give(5, wrong[:1], hours=0.2, plan_uid="2.25.999")
    _, other_uid, same_uid, silent, extra = course.judge()
    assert all(each.needs_a_look for each in (other_uid, same_uid, silent, extra))
    assert "image_of_other_plan" in objections(other_uid) & objections(extra)
    assert kinds(same_uid) == [["other_field"], []]


def test_files_without_their_plan_and_a_plan_without_files_are_not_evaluated(tmp_path):
    course = Treatment(tmp_path).give(1, [front()], patient=Patient("P9", "Other"), plan_uid="2.25.999")
    assert [(each.verdict, codes(each)) for each in course.judge()] == [
        ("not_evaluated", {"no_plan"}),
        ("not_evaluated", {"no_fraction"}),
    ]


def test_another_patients_image_of_this_plan_is_held(course):
    course.give(2, patient=Patient("P9", "Other"))
    *_, last = course.judge(only_plan=course.plan.uid)
    assert "image_of_other_patient" in objections(last) and not last.compared_with


def test_a_damaged_image_keeps_its_fraction_from_passing(course):
    image = min((course.give(2).give(2, [front()], hours=0.1).folder / "day-2").glob("*0.1*"))
    image.write_bytes(image.read_bytes()[:-5000])
    assert verdicts(course.judge()) == ["baseline", "not_evaluated"]


def test_content_finds_the_beam_behind_a_patient(tmp_path):
    beams = [front(), side(), placed(l_shaped_beam(200.0, number=3))]
    course = Treatment(tmp_path, beams).give(1, beams[::-1], **NO_HEADER)
    first, second = course.give(2, edit=behind(lambda x, y: 150 + 1.5 * x + 0 * y), **NO_HEADER).judge()
    assert [beam.images[0].file[-5] for beam in first.beams] == ["2", "1", "0"]
    assert [beam.images[0].file[-5] for beam in second.beams] == ["0", "1", "2"]


def test_beams_that_look_alike_share_the_images_and_say_so(tmp_path):
    beams = [front(), times(front(gantry=180, number=2), 0.8)]
    course = Treatment(tmp_path, beams).give(1, **NO_HEADER).give(2, **NO_HEADER)
    results = course.give(3, beams[:1] * 2, **NO_HEADER).give(4, beams[:1], **NO_HEADER).judge()
    assert verdicts(results) == ["baseline", "pass", "fail", "not_evaluated"]
    assert "beams_alike" in codes(results[1])


def test_a_beam_that_was_cut_short_is_no_baseline(tmp_path):
    course = Treatment(tmp_path).give(1, [times(front(), 0.9), side()]).give(2).give(3)
    results = course.judge()
    assert verdicts(results) == ["not_evaluated", "baseline", "pass"]
    assert [beam.baseline.fraction for beam in results[2].beams] == [2, 1]
    chosen = course.judge(baseline=1)
    assert verdicts(chosen) == ["not_evaluated"] * 3 and "baseline_unusable" in codes(chosen[2])


def test_the_user_chooses_the_baseline_by_number_day_or_folder(course):
    course.give(2, edit=behind(output=0.9)).give(3, edit=behind(output=0.9))
    for choice in (2, date(2025, 3, 4), course.folder / "day-2"):
        assert verdicts(course.judge(baseline=choice)) == ["fail", "baseline", "pass"]
    for choice in (4, date(2025, 4, 4), course.folder):
        with pytest.raises(InputError, match="baseline"):
            course.judge(baseline=choice)


def test_a_baseline_without_the_patient_is_named(tmp_path):
    first, second = Treatment(tmp_path).give(1, edit=lambda values, _: values).give(2).judge()
    assert "unattenuated" in codes(first) and second.verdict == "fail"
    assert kinds(second) == [["baseline_without_patient"]] * 2


def test_another_distance_is_not_compared_and_a_missed_part_counts(course):
    course.give(2, sid_mm=1100.0, sad_mm=1000.0)
    course.give(3, [side()], hours=0.1).give(3, [front()], pixels=course.clinic.pixels.shifted(45, 0))
    _, further, moved = course.judge()
    assert further.verdict == "not_evaluated" and not further.compared_with
    assert "field_not_covered" in objections(moved)


def test_the_log_tells_the_linacs_part_from_the_patients(tmp_path):
    beam = placed(sliding())
    course = Treatment(tmp_path, [beam]).give(1)
    wider = replace(beam, layers=tuple(replace(m, bank2_mm=m.bank2_mm + 3) for m in beam.layers))
    for day, given_beam, edit in ((2, wider, None), (3, beam, behind(output=1.08)), (4, None, None)):
        course.give(day, [given_beam] * bool(given_beam), edit)
        started_at = MONDAY + timedelta(days=day - 1, seconds=-30)
        saved_log(
            course.folder, given_beam or beam, plan_uid=course.plan.uid, started_at=started_at, seed=day
        )
    _, leaves, output, unimaged = course.judge()
    assert kinds(leaves) == [["delivery"]] and "not_in_log" not in codes(leaves)
    assert kinds(output) == [["output_or_tissue"]] and "not_in_log" in objections(output)
    assert unimaged.verdict == "not_evaluated" and len(unimaged.beams[0].logs) == 1


def test_one_more_fraction_is_judged_as_in_the_whole_course(course):
    for day in range(2, 6):
        course.give(day, edit=behind(output=1 + 0.01 * (day - 1)))
    *earlier, last = course.judge()
    earlier = [FractionResult.model_validate_json(each.model_dump_json()) for each in earlier]
    files = [course.folder / "plan.dcm", course.folder / "day-5"]
    needed = [course.folder / image.file for image in baseline_images(earlier)]
    (again,) = transit(files + needed, course.clinic.folder, options=TransitOptions(earlier=earlier))
    assert again.model_dump(exclude={"verified_at"}) == last.model_dump(exclude={"verified_at"})
    assert (
        last.verdict == "pass" and last.drift.percent == pytest.approx(4, abs=0.1) and not earlier[-1].drift
    )
    (alone,) = transit(files, course.clinic.folder, options=TransitOptions(earlier=earlier))
    assert "baseline_missing" in codes(alone) and not alone.is_baseline


def test_the_limits_are_the_users(course):
    course.give(2, edit=behind(output=1.04))
    strict = Criteria(transit=TransitLimits(signal_percent=3), collapsed_gantry_deg=0)
    result = course.judge(criteria=strict)[1]
    assert check_of(result.beams[0], "dose").values["limit_percent"] == 3 and result.verdict == "review"
    assert result.criteria.collapsed_gantry_deg is None
    assert course.judge(gamma={"dose_percent": 1, "distance_mm": 0.5})[1].verdict == "fail"


def test_the_command_shares_a_folder_with_the_check_before_treatment(course, tmp_path):
    out, machine = tmp_path / "out", course.clinic.folder
    words = ("transit", course.give(2).folder, "--machine", machine, "--out", out)
    assert run("verify", course.folder / "plan.dcm", course.folder / "day-1", *words[2:]).exit_code == 1
    before = {file: file.read_bytes() for file in out.glob("report_*")}
    whole, latest = run(*words, "--json"), run(*words, "--latest")
    assert (whole.exit_code, latest.exit_code) == (3, 0)
    first, second = map(json.loads, whole.stdout.splitlines())
    assert set(PlanResult.model_fields) < set(second) and second["verdict"] == "pass"
    with pytest.raises(ValidationError):
        PlanResult.model_validate(second)
    assert len(before) == 3 and {file: file.read_bytes() for file in out.glob("report_*")} == before
    assert sorted(map(str, out.glob("transit_*"))) == sorted(first["reports"])
    assert len(list(out.glob("earlier/*/transit_*"))) == 3
    assert run(*words, "--baseline", "yesterday").exit_code == 2


def test_a_report_shows_a_held_fraction_and_keeps_names_as_text(tmp_path):
    course = Treatment(tmp_path, [front()], patient=Patient("<b>1", "<script>^x"))
    (*_, held) = course.give(1).give(2, edit=behind(output=0.9)).judge(tmp_path / "out")
    page = (tmp_path / held.reports[0]).read_text("utf-8")
    assert "<script>" not in page and page.count("<img") == 2
    assert held.beams[0].findings[0].text in page and "Held before" not in page
    shutil.rmtree(course.folder / "day-2")
    course.judge(tmp_path / "out")
    assert "2025-03-04 09:00 (in earlier/" in (tmp_path / held.reports[0]).read_text("utf-8")


def cut(image):
    image.write_bytes(image.read_bytes()[:-5000])


def test_a_damaged_image_of_another_plan_holds_the_fraction(tmp_path):
    course = Treatment(tmp_path, [front()]).give(1).give(2).give(2, hours=0.1, plan_uid="2.25.999")
    cut(min(course.folder.glob("day-2/*0.1*")))
    assert objections(course.judge()[1]) == {"image_of_other_plan"}


def test_a_damaged_image_of_another_fraction_group_holds_the_fraction(tmp_path):
    beams = [front(), replace(side(), fraction_group=2)]
    course = Treatment(tmp_path, beams).give(1, beams[:1]).give(2)
    cut(max(course.folder.glob("day-2/*")))
    assert verdicts(course.judge()) == ["baseline", "not_evaluated"]


def test_a_beam_that_is_repeated_after_its_fraction_was_judged_is_no_new_fraction(tmp_path):
    course = Treatment(tmp_path, [front()]).give(1).give(2)
    earlier = course.judge()
    repeat, next_day = course.give(2, hours=0.2).give(3).judge(earlier=earlier)
    assert "session_judged" in objections(repeat) and next_day.verdict == "pass"


def test_a_tangent_is_judged_by_its_part_behind_the_patient(tmp_path):
    def tangent(lower_mm=0, upper_mm=0):
        return behind(
            lambda x, y: (x < 25) * (230 + np.where(y > 14, upper_mm, np.where(y < -14, lower_mm, 0)))
        )

    course = Treatment(tmp_path, [front()])
    for day, changes in enumerate([(0, 0), (5, 5), (0, 28), (-22, 22)], 1):
        course.give(day, edit=tangent(*changes))
    results = course.judge()
    assert verdicts(results) == ["baseline", "pass", "review", "review"]
    for result in results[2:]:
        assert [check.name for check in result.beams[0].checks if check.is_objection] == ["behind_patient"]
