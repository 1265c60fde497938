"""Each way in which an old or borrowed pass could stand for a plan."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import pytest
from builders import make_beam
from clinic import MORNING, Clinic, edit_dicom
from courses import behind
from made_models import filter_files, install
from service.harness import SQUARE, STRIP, overdose
from service.ward import Ward

from epidverify.clinic.analysis import tasks
from epidverify.core.plan import Patient
from epidverify.formats.plans.write import write_plan
from epidverify.machine.folder import save_machine


def test_files_may_come_in_any_order_and_twice(desk, linac, tmp_path):
    linac.case(folder := tmp_path / "in", [SQUARE, STRIP])
    desk.upload(folder / "2.dcm")
    desk.work()
    assert desk.get("plans")["total"] == 0 and desk.get("files")["total"] == 1
    desk.upload(folder / "plan.dcm", folder / "2.dcm")
    desk.work()
    assert desk.state() == ("waiting", None, 0) and desk.get("files")["total"] == 0
    desk.upload(folder / "1.dcm")
    desk.work()
    assert desk.state() == ("pass", None, 1)
    served, direct = desk.get("plans/1/versions/1"), linac.verify(folder)
    assert [beam["mean_gamma"] for beam in served["beams"]] == [beam.mean_gamma for beam in direct.beams]


def test_a_repeat_of_one_beam_does_not_stand_for_another(desk, linac, tmp_path):
    plan = linac.plan(folder := tmp_path / "in", [SQUARE, STRIP])
    for name in ("a.dcm", "b.dcm"):
        linac.deliver(folder / name, plan, SQUARE)
    desk.upload(folder)
    desk.work()
    assert desk.state() == ("waiting", None, 0)
    desk.do("plans/1/analysis")
    assert desk.state() == ("not_evaluated", None, 1)


def test_a_second_export_keeps_the_version_and_its_approval(desk, approved, tmp_path):
    for file in (tmp_path / "in").iterdir():
        edit_dicom(file, lambda dataset: setattr(dataset, "InstanceCreationDate", "20300101"))
    assert desk.upload(tmp_path / "in") == [3, 4]
    desk.work()
    assert desk.state() == ("pass", "approved", 1) and desk.get("files")["total"] == 0
    assert "Version 1: APPROVED" in desk.pdf_text() and "by pat" in desk.pdf_text()


def test_a_later_delivery_takes_the_approval_away_at_once(desk, linac, approved, tmp_path):
    (bad,) = desk.upload(linac.deliver(tmp_path / "again.dcm", approved, SQUARE, overdose))
    assert desk.state() == ("queued", None, 1)
    assert desk.decide(comment="in haste").status_code == 409
    assert "OUT OF DATE" in desk.pdf_text()
    assert 'id="verdict"' not in desk.client.get("/plans/1").text
    desk.work()
    assert desk.state() == ("fail", None, 2)
    assert "Changed since approval" in desk.client.get("/").text
    assert desk.decide(comment="in haste").status_code == 409
    assert "out of date" in desk.client.get("/plans/1?version=1").text
    assert desk.decide(2).status_code == desk.decide(2, comment=" \n").status_code == 400
    desk.decide(2, decision="rejected", comment="too hot").raise_for_status()
    assert "REJECTED" in desk.pdf_text(2) and "too hot" in desk.pdf_text(2)
    assert len(desk.get("trends/1")["plans"]) == 2
    # Hiding the failure gives a version that says so, and that nobody has approved.
    desk.do(f"files/{bad}/aside", reason="couch in the beam")
    assert desk.state() == ("pass", None, 3)
    assert "set aside by pat: couch in the beam" in desk.pdf_text(3)


def test_a_file_that_comes_during_the_analysis_voids_it(desk, linac, tmp_path, monkeypatch):
    plan = linac.case(tmp_path / "in", [SQUARE])
    desk.upload(tmp_path / "in")

    def interrupted(*arguments, analyse=tasks.analyse):
        result = analyse(*arguments)
        desk.upload(linac.deliver(tmp_path / "again.dcm", plan, SQUARE, overdose))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(tasks, "analyse", interrupted)
        desk.analyst.step()
    assert desk.state() == ("queued", None, 0)
    desk.work()
    assert desk.state() == ("fail", None, 1)


def test_a_changed_plan_with_the_same_uid_is_not_evaluated(desk, approved, tmp_path):
    hotter = make_beam(jaws_x=(-25, 25), jaws_y=(-25, 25), mu=130)
    write_plan(tmp_path / "changed.dcm", replace(approved, beams=(hotter,)))
    desk.upload(tmp_path / "changed.dcm")
    desk.work()
    assert desk.state() == ("not_evaluated", None, 2)
    desk.do("files/2/aside", reason="the older export")
    assert desk.state() == ("fail", None, 3)


@pytest.mark.parametrize(
    ("kind", "state"), [("image", ("not_evaluated", None, 2)), ("plan", ("waiting", None, 1))]
)
def test_a_late_unreadable_file_reopens_its_plan(desk, linac, approved, tmp_path, kind, state):
    file = (
        tmp_path / "in/plan.dcm" if kind == "plan" else linac.deliver(tmp_path / "late.dcm", approved, SQUARE)
    )
    file.write_bytes(file.read_bytes()[:-41])
    desk.upload(file)
    desk.work()
    assert desk.state() == state
    assert desk.get("files")["total"] == 1


@pytest.mark.parametrize(("name", "content"), [("late.dcm", b""), ("late.zip", b"PK\x03\x04 and no more")])
def test_a_file_that_names_no_patient_leaves_verdicts_and_raises_a_notice(
    desk, approved, tmp_path, name, content
):
    (tmp_path / name).write_bytes(content)
    for _ in range(2):
        (number,) = desk.upload(tmp_path / name)
        assert desk.state() == ("pass", "approved", 1) and desk.notices() == ["nameless_file"]
        assert [file["id"] for file in desk.get("files")["rows"]] == [number]
        desk.do(f"files/{number}/aside", reason="a failed copy")
        assert desk.state() == ("pass", "approved", 1) and desk.notices() == []


def test_another_patients_files_leave_a_plan_alone(desk, linac, approved, tmp_path):
    linac.case(tmp_path / "other", [SQUARE], patient=Patient("P2", "Other"))
    image, _ = desk.upload(tmp_path / "other")
    assert desk.state() == ("pass", "approved", 1)
    assert desk.post(f"files/{image}/pairing", plan=1, beam=1).status_code == 400


def test_a_looser_trial_never_stands(desk, failed):
    before = desk.get("plans/1/versions/1"), desk.get("trends/1"), desk.get("plans/1")
    desk.do("plans/1/versions/1/trials", dose_percent=20, distance_mm=3)
    trial = desk.get("jobs/1")
    assert trial["outcome"]["beams"][0]["pass_rate_percent"] == 100 and "verdict" not in str(trial)
    assert desk.get("jobs/1/maps/1")["gamma"] != desk.get("plans/1/versions/1/maps/1")["gamma"]
    assert (desk.get("plans/1/versions/1"), desk.get("trends/1"), desk.get("plans/1")) == before
    assert desk.state() == ("fail", None, 1) and desk.decide().status_code == 400


def test_a_new_model_has_its_own_trend_and_no_trial_of_an_older_version(desk, linac, passed, tmp_path):
    install(trained := Clinic(tmp_path / "trained"), filter_files())
    shutil.copytree(trained.folder / "models", desk.store.folder.machines / "one/models")
    desk.do("plans/1/versions/1/trials", dose_percent=2, distance_mm=2)
    assert desk.get("jobs/1")["status"] == "failed"
    linac.case(tmp_path / "next", [SQUARE], patient=Patient("P2", "Other"))
    desk.upload(tmp_path / "next")
    desk.work()
    assert sorted(each["criteria"].endswith(", unet") for each in desk.get("trends")) == [False, True]


def test_an_unknown_linac_waits_in_view(desk, linac, tmp_path):
    linac.case(tmp_path / "in", [replace(SQUARE, machine_name="Elsewhere")])
    desk.upload(tmp_path / "in")
    desk.work()
    assert desk.state() == ("waiting", None, 0)
    assert "Elsewhere" in desk.get("plans/1")["summary"]
    desk.do("machines/one/names", names=["ELSEWHERE"])
    assert desk.state() == ("pass", None, 1)


def test_images_from_another_linac_need_its_machine(desk, linac, approved, tmp_path):
    save_machine(linac.machine.model_copy(update={"name": "Twin"}), desk.store.folder.machines / "two")
    desk.upload(linac.deliver(tmp_path / "twin.dcm", approved, SQUARE, machine_name="Twin"))
    desk.do("plans/1/machine", machine="one")
    assert desk.state() == ("waiting", None, 1)
    desk.do("plans/1/machine", machine="two")
    # The first delivery was on the other linac, which this machine cannot judge.
    assert desk.state() == ("review", None, 2)
    latest = desk.get("plans/1/versions/2")["beams"][0]
    assert [check["code"] for check in latest["checks"] if check["outcome"] == "review"] == ["did_not_pass"]
    assert "the machine two was chosen by pat" in desk.get("plans/1/versions/2")["stated_by_user"]
    desk.upload(linac.deliver(tmp_path / "third.dcm", approved, SQUARE, machine_name="Third"))
    desk.work()
    assert desk.state() == ("waiting", None, 2)


def test_two_machines_of_one_name_are_never_guessed_between(desk, linac, tmp_path):
    shutil.copytree(linac.folder, desk.store.folder.machines / "two")
    linac.case(tmp_path / "in", [SQUARE])
    desk.upload(tmp_path / "in")
    desk.work()
    assert desk.state() == ("waiting", None, 0)


@pytest.fixture
def elekta(desk, tmp_path):
    return Clinic(desk.store.folder.machines / "one", elekta=True), desk


def test_an_image_without_references_serves_one_plan_only(elekta, tmp_path):
    clinic, desk = elekta
    clinic.case(tmp_path / "first", [SQUARE])
    image, _ = desk.upload(tmp_path / "first")
    desk.work()
    desk.decide().raise_for_status()
    assert desk.get("plans/1/versions/1")["beams"][0]["match_method"] == "content"
    clinic.plan(tmp_path / "boost", [replace(STRIP, number=1)])
    desk.upload(tmp_path / "boost")
    desk.work()
    assert (desk.state(1), desk.state(2)) == (("pass", "approved", 1), ("waiting", None, 0))
    # A copy of the first plan was never delivered, and must not pass on the first plan's image.
    clinic.plan(tmp_path / "copy", [SQUARE])
    desk.upload(tmp_path / "copy")
    desk.work()
    assert desk.state(1)[0] == desk.state(3)[0] == "not_evaluated"
    desk.do(f"files/{image}/pairing", plan=1, beam=1)
    assert (desk.state(1), desk.state(3)[0]) == (("pass", None, 3), "not_evaluated")
    result = desk.get("plans/1/versions/3")
    assert result["beams"][0]["match_method"] == "user"
    assert "file 1 (1.dcm) was matched to beam 1 by pat" in result["stated_by_user"]


def test_a_hand_match_names_its_plan_among_the_patients_others(elekta, tmp_path):
    clinic, desk = elekta
    clinic.plan(tmp_path / "other", [replace(STRIP, number=1, cumulative_mu=STRIP.cumulative_mu * 3)])
    clinic.case(tmp_path / "in", [SQUARE, STRIP])
    _, first, _, _ = desk.upload(tmp_path / "other", tmp_path / "in")
    desk.do(f"files/{first}/pairing", plan=2, beam=1)
    assert [beam["match_method"] for beam in desk.get("plans/2/versions/1")["beams"]] == ["user", "content"]
    assert (desk.state(2), desk.state(1)) == (("pass", None, 1), ("waiting", None, 0))


def test_a_second_export_cannot_undo_a_hand_match(elekta, tmp_path):
    clinic, desk = elekta
    clinic.plan(tmp_path / "meant", [replace(STRIP, number=1)])
    clinic.case(tmp_path / "alike", [SQUARE])
    _, image, _ = desk.upload(tmp_path / "meant", tmp_path / "alike")
    desk.do(f"files/{image}/pairing", plan=1, beam=1)
    edit_dicom(tmp_path / "alike/1.dcm", lambda dataset: setattr(dataset, "InstanceCreationDate", "20300101"))
    assert desk.upload(tmp_path / "alike/1.dcm") == [4]
    desk.work()
    assert (desk.state(1), desk.state(2)) == (("fail", None, 1), ("waiting", None, 0))


def test_an_image_without_its_scale_factor_waits_for_it(elekta, tmp_path):
    clinic, desk = elekta
    clinic.case(tmp_path / "in", [SQUARE])
    factors = []
    edit_dicom(tmp_path / "in/1.dcm", lambda dataset: factors.append(float(dataset.pop(0x00211002).value)))
    image, _ = desk.upload(tmp_path / "in")
    desk.work()
    assert desk.state()[0] == "not_evaluated" and desk.get("files")["total"] == 1
    for page in ("/plans/1", f"/files/{image}"):
        text = desk.client.get(page).text
        assert "“Scale factor”" in text and 'name="scale_factor"' in text and "--scale" not in text
    desk.do(f"files/{image}/scale-factor", scale_factor=factors[0])
    assert desk.state()[0] == "pass" and desk.get("files")["total"] == 0


def test_the_scale_factors_of_fractions_reach_the_course_and_never_the_check(elekta, tmp_path):
    clinic, desk = elekta
    plan = clinic.case(tmp_path / "in", [SQUARE])
    desk.upload(tmp_path / "in")
    desk.work()
    desk.decide().raise_for_status()
    factors, paths = [], [tmp_path / f"{day}.dcm" for day in (1, 2)]
    for day, path in enumerate(paths, 1):
        clinic.deliver(path, plan, SQUARE, behind(), taken_at=MORNING + timedelta(days=day))
        edit_dicom(path, lambda dataset: factors.append(float(dataset.pop(0x00211002).value)))
    images = desk.upload(*paths)
    for image, factor in zip(images, factors, strict=True):
        desk.work()
        assert desk.state() == ("waiting", None, 1) and desk.get("plans/1")["in_question"] == images
        desk.do(f"files/{image}/scale-factor", scale_factor=factor)
    ward = Ward(desk, clinic, tmp_path, plan).begin()
    assert desk.state() == ("pass", "approved", 1) and ward.states() == ["baseline", "pass"]
    desk.do(f"files/{images[0]}/scale-factor", scale_factor=1.1 * factors[0])
    assert ward.states() == ["baseline", "fail!"]


def test_a_file_changed_on_disk_gives_no_verdict_until_it_comes_again(desk, approved, tmp_path):
    (image,) = [file for file in desk.get("plans/1")["files"] if file["kind"] == "image"]
    stored = desk.store.folder.file(image["sha256"])
    stored.write_bytes(stored.read_bytes()[:-1] + b"\x01")
    desk.do("plans/1/analysis")
    assert desk.state() == ("waiting", None, 1) and "changed on disk" in desk.get("plans/1")["summary"]
    desk.upload(tmp_path / "in")
    desk.work()
    assert desk.state() == ("pass", "approved", 1)


def test_results_decisions_and_the_log_cannot_be_changed(desk, approved):
    assert desk.actions()[:2] == [("pat", "approved"), ("", "verified")]
    with closing(sqlite3.connect(desk.store.folder.database)) as database:
        for table in ("results", "decisions", "log"):
            for statement in (f"UPDATE {table} SET at = 0", f"DELETE FROM {table}"):
                with pytest.raises(sqlite3.IntegrityError, match="append-only"):
                    database.execute(statement)


def test_a_repeat_of_a_hand_matched_delivery_takes_the_approval_away(desk, linac, tmp_path):
    plan = linac.plan(tmp_path / "in", [SQUARE])
    first = linac.deliver(tmp_path / "in/1.dcm", plan, SQUARE, plan_uid="1.2.3")
    image, _ = desk.upload(tmp_path / "in")
    desk.do(f"files/{image}/pairing", plan=1, beam=1)
    desk.decide().raise_for_status()
    edit_dicom(first, lambda dataset: setattr(dataset, "InstanceCreationDate", "20300101"))
    desk.upload(first)
    desk.work()
    assert desk.state() == ("pass", "approved", 1)
    (again,) = desk.upload(linac.deliver(tmp_path / "again.dcm", plan, SQUARE, overdose, plan_uid="1.2.3"))
    assert desk.state() == ("queued", None, 1)
    desk.work()
    assert desk.state() == ("waiting", None, 1)
    desk.do(f"files/{again}/pairing", plan=1, beam=1)
    assert desk.state() == ("fail", None, 2)
