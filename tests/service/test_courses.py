"""Plans under treatment: what counts as a fraction, how it is judged, and what stays in sight."""

import re
from dataclasses import replace
from datetime import datetime, timedelta
from io import BytesIO

import pytest
from clinic import edit_dicom
from courses import placed
from log_samples import saved_log, sliding
from patients import cylinder_ct, plan_in_patient, write_patient
from pypdf import PdfReader
from service.harness import SQUARE, WHY, Desk, overdose
from service.ward import BEAMS, FIRST_DAY, Ward

from epidverify.api.transit import transit
from epidverify.clinic.analysis import tasks
from epidverify.clinic.analysis.analyst import Analyst
from epidverify.clinic.exchange.courier import Courier, Links
from epidverify.clinic.samples import fill
from epidverify.clinic.store.backup import back_up, restore
from epidverify.commission.slabs.plan import SLAB_PATIENT
from epidverify.core.plan import Patient
from epidverify.patient.prediction import PredictionFacts
from epidverify.verify.transit import predictions

APPROVED = ("pass", "approved", 1)


@pytest.fixture
def ward(desk, linac, approved, tmp_path):
    """The approved plan of one beam, before its treatment."""
    return Ward(desk, linac, tmp_path / "in", approved)


@pytest.fixture
def two_beams(desk, linac, tmp_path):
    """A plan under treatment that had no check."""
    plan = linac.plan(tmp_path / "two", BEAMS)
    desk.upload(tmp_path / "two")
    return Ward(desk, linac, tmp_path / "two", plan).begin()


def other_plan(ward, beams, label="Boost"):
    plan = ward.linac.plan(folder := ward.folder / label, beams, label)
    ward.desk.upload(folder)
    return Ward(ward.desk, ward.linac, folder, plan, 2)


def counted(desk):
    """The count beside Treatments in the navigation."""
    found = re.search(r'Treatments <span class="count">(\d+)', desk.client.get("/").text)
    return int(found[1]) if found else 0


def trended(desk):
    return sum(len(desk.get(f"trends/{series['id']}")["times"]) for series in desk.get("trends"))


def pdf_text(desk):
    pdf = desk.client.get("/api/courses/1/report.pdf").raise_for_status().content
    return " ".join(PdfReader(BytesIO(pdf)).pages[0].extract_text().split())


def test_fractions_are_judged_as_transit_does_and_leave_the_check_alone(desk, ward, linac, tmp_path):
    (reports := tmp_path / "reports").mkdir()
    courier = Courier(desk.store, Links(report_folder=reports))
    desk.decide(comment=WHY, by=desk.kim).raise_for_status()
    assert courier.step()
    ward.begin()
    assert ("pat", "began a treatment") in desk.actions(plan=1)
    given = []
    for day, output in enumerate((1.0, 1.01, 0.93), 1):
        given += (images := ward.images(day, output=output))
        desk.upload(*images)
        assert desk.state() == APPROVED and ward.course()["status"] == "queued"
        desk.work()
    assert ward.states() == ["baseline", "pass", "fail!"] and counted(desk) == 1
    for place, direct in enumerate(transit([ward.folder / "plan.dcm", *given], linac.folder)):
        served = ward.result(place)
        assert (served["verdict"], served["dose_ratio"]) == (direct.verdict, direct.dose_ratio)
    assert desk.state() == APPROVED and trended(desk) == 1 and not courier.step()
    assert desk.get("files")["total"] == 0 and desk.get("plans")["total"] == 0
    assert desk.post(f"files/{ward.fractions()[0]['files'][0]}/open-field", machine="one").status_code == 400

    pages = ["/courses", "/courses/1", "/courses/1?fraction=1", "/plans/1", "/api/courses/1/timeline.png"]
    assert all(desk.client.get(page).is_success for page in pages)
    assert desk.client.get("/api/fractions/3/versions/1/figures/1.png").is_success
    assert "Not yet reviewed Fraction 3" in pdf_text(desk)
    viewer = desk.account("vi", "viewer").get("/courses/1").raise_for_status().text
    assert 'method="post" action="/api/' not in viewer.replace("/api/logout", "")


def test_a_delivery_after_the_approval_waits_for_a_word_and_the_approval_comes_back(desk, ward, tmp_path):
    courier = Courier(desk.store, Links(report_folder=tmp_path))
    desk.decide(comment=WHY, by=desk.kim).raise_for_status()
    assert courier.step()
    files = ward.give(1, 2)
    assert desk.state() == ("waiting", None, 1) and trended(desk) == 1 and not courier.step()
    assert [row["in_question"] for row in desk.get("courses")["in_question"]] == [files] and counted(
        desk
    ) == 1
    # Beginning the treatment now does not answer for earlier days.
    ward.stage()
    assert desk.get("plans/1")["in_question"] == files
    start = re.search(r'type="hidden" name="treated_from" value="(.*?)"', desk.client.get("/plans/1").text)[1]
    desk.do("plans/1/stage", stage="under_treatment", treated_from=start)
    assert desk.state() == APPROVED and ward.states() == ["baseline", "pass"]
    assert not courier.step() and counted(desk) == 0


def test_an_image_without_a_reference_raises_the_question_only_for_the_plan_that_it_shows(
    desk, ward, monkeypatch
):
    # As with a panel that cannot move, behind which a patient may always lie.
    monkeypatch.setattr("epidverify.clinic.store.fraction_files.NEAREST_BEHIND_A_PATIENT_MM", 0)
    other_plan(ward, BEAMS[1:]).give(1, bare=True, plan_uid=None, beam_number=None)
    assert desk.state() == APPROVED and desk.state(2) == ("pass", None, 1)
    files = ward.give(2, bare=True, plan_uid=None, beam_number=None)
    assert desk.get("plans/1")["in_question"] == files


def test_a_repeat_with_the_panel_where_the_patient_would_lie_is_a_check_at_once(desk, ward):
    ward.give(1, bare=True)
    assert desk.state() == ("pass", None, 2)


def test_fractions_that_were_judged_as_a_check_can_be_taken_back(desk, ward):
    files = ward.give(1)
    ward.say(files, "check")
    assert desk.state()[1:] == (None, 2) and desk.state()[0] != "pass"
    assert desk.post("plans/1/purpose", files=files, purpose="fraction").status_code == 400
    ward.begin().say(files, "fraction")
    assert desk.state() == ("pass", "approved", 2) and ward.states() == ["baseline"] and trended(desk) == 1
    assert "then said to be fractions" in desk.client.get("/plans/1").text

    ward.say(files, "check")
    desk.decide(3, decision="rejected", comment="do not treat").raise_for_status()
    ward.say(files, "fraction")
    assert desk.state() == ("pass", None, 4) and desk.get("plans/1")["rejected_by"] == "pat"


def test_a_plan_whose_only_images_were_fractions_has_no_check(desk, two_beams):
    two_beams.stage("before_treatment").give(1)
    assert desk.state()[2] == 1 and "These were fractions" in desk.client.get("/plans/1").text
    two_beams.begin()
    assert desk.state() == ("waiting", None, 1) and trended(desk) == 0 and two_beams.states() == ["baseline"]


def test_an_image_goes_by_when_it_was_taken_but_an_approved_one_stays_a_check(desk, ward):
    ward.stage(treated_from=FIRST_DAY - timedelta(days=30))
    assert desk.state() == APPROVED and ward.states() == []
    ward.stage(treated_from=FIRST_DAY + timedelta(days=1)).give(2)
    ward.give(1, bare=True)
    assert desk.state() == ("pass", None, 2) and ward.states() == ["baseline"]


def test_a_check_during_the_course_is_held_until_someone_says_what_it_was(desk, ward):
    ward.begin().give(1, 3)
    (file,) = ward.give(2, bare=True)
    assert ward.states() == ["baseline", "not_evaluated!", "pass"] and desk.state() == APPROVED
    assert desk.post("plans/1/purpose", files=[file], purpose="check").status_code == 400
    ward.say([file], "check")
    assert ward.states() == ["baseline", "pass", "removed"] and desk.state() == ("pass", None, 2)
    assert [row["number"] for row in ward.fractions()[:2]] == [1, 2] and trended(desk) == 2
    edit_dicom(again := ward.folder / "1-2-9.0-1.dcm", lambda d: setattr(d, "SoftwareVersions", "other"))
    desk.upload(again)
    desk.work()
    assert ward.states() == ["baseline", "pass", "removed"]
    ward.say([file], "fraction")
    assert ward.states() == ["baseline", "not_evaluated!", "pass"] and desk.state() == ("pass", "approved", 2)


def test_a_fraction_that_waits_for_a_beam_is_no_pass_and_no_finding(desk, two_beams):
    two_beams.give(1)
    two_beams.give(2, beams=BEAMS[:1])
    assert two_beams.states() == ["baseline", "incomplete!"]
    two_beams.give(2, beams=BEAMS[1:])
    assert two_beams.states() == ["baseline", "pass"]

    desk.upload(image := two_beams.folder / "1-2-9.0-2.dcm")
    edit_dicom(image, lambda dataset: setattr(dataset, "SoftwareVersions", "other"))
    desk.upload(image)
    desk.work()
    assert two_beams.states() == ["baseline", "pass"]
    two_beams.give(2, beams=BEAMS[1:], hours=9.5)
    assert two_beams.states() == ["baseline", "fail!"] and "beam_repeated" in two_beams.objections(1)


def test_a_held_fraction_stays_in_sight_until_it_is_reviewed(desk, ward):
    ward.begin().give(1)
    ward.give(2, 3, output=0.93)
    _, stale, third = ward.fractions()
    revision = ward.course()["revisions"]["baseline"]
    desk.do(
        f"courses/1/baseline?seen={revision}", fraction=third["id"], comment="the first was set up wrongly"
    )
    assert desk.post(f"courses/1/baseline?seen={revision}", fraction=1, comment=WHY).status_code == 409
    assert ward.states() == ["fail!", "pass!", "baseline!"]
    assert [beam["baseline"]["fraction"] for place in (0, 1) for beam in ward.result(place)["beams"]] == [
        3,
        3,
    ]
    assert ward.review(stale).status_code == 409

    first = ward.fractions()[0]
    assert ward.review(first, comment=".").status_code == 400
    assert [ward.review(first).status_code for _ in range(2)] == [204, 204]
    assert ward.review(first, desk.kim).status_code == 409 and len(ward.fractions()[0]["reviews"]) == 1
    desk.do("courses/1/analysis")
    assert ward.states() == ["fail", "pass!", "baseline!"] and WHY in pdf_text(desk)

    desk.do(f"files/{first['files'][0]}/aside", reason="another patient")
    assert "NEEDS A LOOK" in pdf_text(desk)
    ward.stage("before_treatment")
    assert ward.states() == ["removed", "removed!", "removed!"] and desk.get("courses")["total"] == 1
    for row in ward.fractions()[1:]:
        assert desk.client.get(f"/courses/1?fraction={row['id']}").is_success
        ward.review(row).raise_for_status()
    assert desk.get("courses")["total"] == 0


def test_the_course_does_not_depend_on_the_order_of_arrival_and_a_review_outlasts_new_numbers(desk, ward):
    ward.begin().give(1)
    ward.give(4, output=0.93)
    ward.review(ward.fractions()[1]).raise_for_status()
    ward.give(3)
    assert ward.states() == ["baseline", "pass", "fail"] and ward.fractions()[2]["number"] == 3
    desk.do("courses/1/baseline", fraction=ward.fractions()[1]["id"], comment=WHY)
    ward.give(2)
    assert [row["number"] for row in ward.fractions()] == [1, 2, 3, 4]
    assert [ward.result(place)["beams"][0]["baseline"]["fraction"] for place in (0, 1, 3)] == [3, 3, 3]
    desk.do(f"files/{ward.fractions()[2]['files'][0]}/aside", reason="the panel was wet")
    assert ward.course()["baseline"] is None and ward.states()[:2] == ["baseline", "pass"]


def test_a_steady_drift_is_listed_although_each_fraction_passes(desk, ward):
    ward.begin()
    desk.upload(*(path for day in range(5) for path in ward.images(day + 1, output=1 + 0.01 * day)))
    desk.work()
    (row,) = desk.get("courses")["rows"]
    assert row["drift"] and not row["to_look_at"] and "STEADY DRIFT" in desk.client.get("/courses/1").text


def test_the_wrong_plan_on_the_day_is_held(desk, ward, linac):
    ward.begin().give(1)
    unknown = Ward(desk, linac, ward.folder, linac.plan(ward.folder / "unsent", BEAMS[1:]), 9)
    unknown.give(2)
    boost = other_plan(ward, BEAMS[1:])
    files = boost.give(3)
    assert [state[-1] for state in ward.states()[1:]] == ["!", "!"] and desk.state() == APPROVED
    assert all("image_of_other_plan" in ward.objections(place) for place in (1, 2))
    assert (
        desk.get("plans/2")["in_question"] == files
        and "another plan was due" in desk.client.get("/plans/2").text
    )
    boost.say(files, "fraction")
    assert desk.get("plans/2")["in_question"] == [] and desk.state(2)[2] == 0 and counted(desk) == 2
    boost.say(files, "check", comment="")
    assert ward.states()[2] == "removed" and desk.state(2)[2] == 1

    boost.give(4, bare=True)
    assert len(ward.states()) == 3 and desk.state(2)[2] == 2
    ward.give(5, patient=Patient("P2", "Other^Person"))
    assert ward.states()[2].endswith("!")


def test_images_that_reference_no_plan_find_their_course(desk, two_beams):
    boost = other_plan(two_beams, [replace(BEAMS[0], jaws_x_mm=BEAMS[0].jaws_x_mm - 40)]).begin()
    for day, ward in enumerate((two_beams, boost, two_beams, boost), 1):
        ward.give(day, plan_uid=None, beam_number=None)
    assert two_beams.states() == boost.states() == ["baseline", "pass"] and desk.get("files")["total"] == 0


def test_an_ended_course_leaves_the_list_and_holds_a_further_fraction(desk, ward):
    revision = desk.get("plans/1")["revisions"]["treatment"]
    ward.begin().give(1)
    assert desk.post(f"plans/1/stage?seen={revision}", stage="ended").status_code == 409
    for time in ("2020-01-01T00:00", "2025-03-06T00:00Z"):
        assert desk.post("plans/1/stage", stage="ended", treated_until=time).is_client_error
    ward.stage("ended", treated_until=FIRST_DAY + timedelta(days=1))
    assert [
        desk.get("courses", **wanted)["total"] for wanted in ({}, {"show": "ended"}, {"q": "phantom"})
    ] == [0, 1, 1]
    ward.give(2)
    assert ward.objections(1) == {"after_the_end"} and desk.get("courses")["total"] == 1
    assert desk.state() == APPROVED


def test_a_course_that_cannot_be_judged_says_so_until_it_can(desk, ward):
    ward.begin().give(1)
    desk.do("machines/one/retirement", desk.boss, retired=True)
    ward.give(2)
    assert ward.course()["status"] == "waiting" and counted(desk) == 1 and "NOT ALL JUDGED" in pdf_text(desk)
    desk.do("machines/one/retirement", desk.boss, retired=False)
    desk.store.folder.file(ward.course()["files"][0]["sha256"]).unlink()
    ward.give(3)
    assert "send it again" in ward.course()["summary"]
    desk.upload(ward.folder / "1-1-9.0-1.dcm")
    desk.work()
    assert ward.states() == ["baseline", "pass", "pass"]

    (cut := ward.folder / "cut.dcm").write_bytes(ward.images(4)[0].read_bytes()[:-2000])
    desk.upload(cut)
    desk.work()
    assert ward.states()[3].endswith("!") and desk.state() == APPROVED


def test_a_crash_or_a_file_that_comes_meanwhile_loses_and_doubles_nothing(desk, two_beams, monkeypatch):
    two_beams.give(1)
    first, second = two_beams.images(2)
    events = [KeyboardInterrupt, second]

    def interrupted(*given, judge=tasks.judge_session):
        results = judge(*given)
        if events and (event := events.pop(0)) is KeyboardInterrupt:
            raise event
        desk.upload(second)
        return results

    monkeypatch.setattr(tasks, "judge_session", interrupted)
    desk.upload(first)
    with pytest.raises(KeyboardInterrupt):
        desk.work()
    Analyst(desk.store).drain()
    assert [(row["status"], row["version"]) for row in two_beams.fractions()] == [
        ("baseline", 1),
        ("pass", 1),
    ]


def test_the_samples_hold_a_plan_under_treatment(desk, linac, tmp_path):
    ward = Ward(desk, linac, tmp_path / "in", linac.plan(tmp_path / "in", BEAMS[:1]))
    ward.images(1)
    fill(tmp_path / "data", linac.folder, [], [ward.folder])
    desk.store.engine.dispose()
    ward.desk = Desk(tmp_path / "data", app=desk.app)
    assert ward.states() == ["baseline"]
    ward.desk.store.engine.dispose()


def test_the_machines_criteria_for_fractions_are_in_its_form_and_apply(desk, ward):
    assert 'name="transit.signal_percent"' in desk.boss.get("/machines/one").text
    desk.do("machines/one/criteria", desk.boss, transit={"signal_percent": 2})
    ward.begin().give(1)
    ward.give(2, output=1.03)
    assert ward.objections(1) == {"dose_differs"}


def test_a_fractions_log_joins_it_whenever_it_comes_and_leaves_the_check_alone(desk, linac, tmp_path):
    plan = linac.case(folder := tmp_path / "in", [beam := placed(sliding())])
    desk.upload(folder)
    desk.work()
    desk.decide(comment=WHY).raise_for_status()
    ward, checked = Ward(desk, linac, folder, plan), desk.state()

    def send_log(day):
        time = FIRST_DAY + timedelta(days=day - 1, hours=9, minutes=1)
        desk.upload(*saved_log(folder / "logs", beam, seed=day, plan_uid=plan.uid, started_at=time))
        desk.work()

    # The first log is of a minute before the treatment's start, which is its image's time.
    ward.stage(treated_from=FIRST_DAY + timedelta(hours=9, minutes=2)).give(1)
    send_log(1)
    send_log(2)
    assert ward.states() == ["baseline", "incomplete!"]
    ward.give(2)
    assert ward.states() == ["baseline", "pass"] and desk.state() == checked
    assert [len(ward.result(place)["beams"][0]["logs"]) for place in (0, 1)] == [1, 1]
    ward.stage("before_treatment")
    assert desk.state()[0] == "waiting" and len(desk.get("plans/1")["in_question"]) == 4


def test_a_prediction_is_made_once_and_a_backup_holds_the_course(desk, linac, tmp_path, monkeypatch):
    made = []

    def counting(*given, predict=predictions.predict_transit):
        made.append(given)
        return predict(*given)

    monkeypatch.setattr(predictions, "predict_transit", counting)
    plan = plan_in_patient(BEAMS[:1])
    desk.upload(write_patient(tmp_path / "in", plan))
    ward = Ward(desk, linac, tmp_path / "in", plan).begin()
    ward.give(1, output=1.6)
    ward.give(2, output=1.45)
    ward.review(ward.fractions()[1]).raise_for_status()
    before = ward.course()
    back_up(desk.store.folder.root, tmp_path / "backup.zip")
    restore(tmp_path / "backup.zip", tmp_path / "restored")

    ward.desk = restored = Desk(tmp_path / "restored", name="ann", app=desk.app)
    assert (
        ward.course() == before
        and restored.client.get("/api/fractions/2/versions/1/figures/1.png").is_success
    )
    ward.give(3, output=1.6)
    assert len(made) == 1 and ward.states()[2] == "pass"
    restored.store.engine.dispose()


def test_an_early_start_does_not_take_a_failed_repeat_from_the_check(desk, ward, linac):
    desk.upload(linac.deliver(ward.folder / "repeat.dcm", ward.plan, SQUARE, overdose, taken_at=FIRST_DAY))
    desk.work()
    assert "These were fractions" not in desk.client.get("/plans/1").text
    ward.begin()
    assert desk.state() == ("fail", None, 2) and ward.states() == []


@pytest.mark.parametrize("how", [{"bare": True}, {"output": 2.4}])
def test_a_baseline_that_may_be_a_check_needs_a_look(ward, how):
    ward.begin().give(1, **how)
    assert ward.objections(0) == {"baseline_without_patient"} and ward.states()[0].endswith("!")


def test_a_delivery_after_the_approval_of_an_earlier_version_waits_for_a_word(desk, ward):
    hours = (datetime.now() - FIRST_DAY) / timedelta(hours=1)
    ward.give(1, hours=hours + 2, bare=True)
    files = ward.give(1, hours=hours + 3)
    assert desk.state() == ("waiting", None, 2) and desk.get("plans/1")["in_question"] == files


def test_a_fraction_without_a_reference_after_the_end_is_not_taken_for_a_check(desk, passed, linac, tmp_path):
    ward = Ward(desk, linac, tmp_path / "in", passed)
    ward.stage("ended", treated_from=FIRST_DAY, treated_until=FIRST_DAY + timedelta(days=1))
    files = ward.give(2, plan_uid=None, beam_number=None)
    assert desk.get("plans/1")["in_question"] == files
    assert 'id="began" method="post" action="/api/plans/1/purpose' in desk.client.get("/plans/1").text
    ward.say(files, "fraction")
    assert desk.state() == ("pass", None, 1) and ward.objections(0) == {"after_the_end"}


def test_an_image_under_the_slab_patient_does_not_take_a_plans_fractions_with_it(ward):
    ward.begin().give(1, patient=SLAB_PATIENT)
    ward.give(2)
    assert [state[-1] == "!" for state in ward.states()] == [True, False]


def test_each_held_version_is_shown_until_the_review(desk, ward):
    ward.begin().give(1)
    (cut := ward.folder / "cut.dcm").write_bytes(ward.images(2)[0].read_bytes()[:-2000])
    desk.do(f"files/{ward.give(2, output=0.9)[0]}/aside", reason=WHY)
    (damaged,) = desk.upload(cut)
    desk.work()
    ward.give(2)
    desk.do(f"files/{damaged}/aside", reason=WHY)
    assert ward.states() == ["baseline", "pass!"]
    page, pdf = desk.client.get("/courses/1").text, pdf_text(desk)
    assert all(f"Version {n}</a> was held" in page and f"in version {n}:" in pdf for n in (1, 2))


def test_a_course_whose_ct_is_set_aside_does_not_go_on_in_water(desk, linac, tmp_path, monkeypatch):
    monkeypatch.setattr(PredictionFacts, "can_pass", True)
    plan = plan_in_patient(BEAMS[:1])
    desk.upload(write_patient(tmp_path / "in", plan, ct=cylinder_ct()))
    ward = Ward(desk, linac, tmp_path / "in", plan).begin()
    ward.give(1)
    (ct,) = (file for file in desk.client.get("/api/plans/1").json()["files"] if file["kind"] == "ct")
    desk.do(f"files/{ct['id']}/aside", reason=WHY)
    ward.give(2)
    assert ward.course()["status"] == "waiting" and len(ward.fractions()) == 1


def test_a_course_that_loses_its_prediction_waits_for_it_or_for_a_baseline(
    desk, linac, tmp_path, monkeypatch
):
    monkeypatch.setattr(PredictionFacts, "can_pass", True)
    plan = plan_in_patient(BEAMS[:1])
    desk.upload(write_patient(tmp_path / "in", plan))
    ward = Ward(desk, linac, tmp_path / "in", plan).begin()
    ward.give(1)
    ward.review(ward.fractions()[0]).raise_for_status()
    assert ward.states() == ["fail"]
    # As after a commissioning of the bare panel, for which the slabs' fit no longer holds.
    monkeypatch.setattr(PredictionFacts, "can_pass", False)
    ward.give(2, output=1.6)
    assert ward.course()["status"] == "waiting" and len(ward.fractions()) == 1 and counted(desk) == 1
    desk.do("courses/1/baseline", fraction=ward.fractions()[0]["id"], comment=WHY)
    assert ward.states()[1] == "fail!"
