"""Adding, commissioning, restoring and retiring machines; criteria by technique; the panel's constancy."""

import shutil
from dataclasses import replace
from datetime import timedelta
from io import BytesIO

import pytest
from builders import make_beam
from clinic import MORNING, Clinic, check_of
from pypdf import PdfReader
from service.harness import SQUARE

from epidverify.clinic.machines.techniques import Rule, Technique, passed_over
from epidverify.clinic.store.tables import Case, Job
from epidverify.core.plan import Patient, Plan
from epidverify.core.source import SourceFile
from epidverify.formats.doses.write import write_dose
from epidverify.machine.folder import load_machine, save_machine
from epidverify.predict.dose import predict_dose

ROUTINE = Patient("PANEL-QA", "Routine")


def model_of(desk, key="one"):
    return load_machine(desk.store.folder.machines / key).machine.qualities["6x"]


def drafted_machine(desk, job):
    with desk.store.reading() as session:
        return load_machine(desk.store.folder.draft(session.get(Job, job).folder) / "one").machine


def test_a_plan_is_verified_once_its_machine_is_added(desk, linac, tmp_path):
    def add(key, settings=(linac.folder / "machine.toml").read_bytes()):  # noqa: B008
        return desk.client.post("/api/machines", data={"machine": key}, files={"file": settings}).status_code

    shutil.rmtree(desk.store.folder.machines / "one")
    linac.case(tmp_path / "in", [SQUARE])
    desk.upload(tmp_path / "in")
    desk.work()
    assert [add("../up"), add("NUL"), add("one", b"name = 1"), add("one"), add("two")] == [400] * 3 + [
        200,
        409,
    ]
    desk.work()
    assert desk.state() == ("pass", None, 1)


def test_a_draft_is_used_only_once_accepted_and_the_earlier_model_can_be_restored(
    desk, failed, tmp_path, quick_fits
):
    before, job = model_of(desk), desk.commission("ONE", tmp_path / "in")
    assert job["outcome"]["draft"] == "open" and model_of(desk) == before
    assert any(row["adverse"] and "dose ratio" in row["what"] for row in job["outcome"]["changes"])
    pdf = desk.client.get("/api/jobs/1/reports/commissioning-6x.pdf").raise_for_status().content
    assert all("DRAFT" in page.extract_text() for page in PdfReader(BytesIO(pdf)).pages)
    # A second draft of the same present model, without the cost of another fit.
    with desk.store.writing() as session:
        first = session.get(Job, 1)
        session.add(
            Job(
                kind=first.kind,
                user="kim",
                folder="second",
                options=first.options,
                outcome=first.outcome,
                status="done",
            )
        )
    draft = drafted_machine(desk, 1)
    other = {"6x": draft.qualities["6x"].model_copy(update={"software_version": "other"})}
    save_machine(draft.model_copy(update={"qualities": other}), desk.store.folder.draft("second") / "one")

    desk.do("machines/one/criteria", desk.boss, pass_percent=97)
    answers = [
        desk.post(f"jobs/{n}/draft", desk.boss, accept=a)
        for n, a in ((1, True), (1, True), (1, False), (2, True))
    ]
    assert [answer.status_code for answer in answers] == [204, 204, 409, 409]
    (machine,) = desk.get("machines")
    assert model_of(desk) == draft.qualities["6x"] and machine["machine"]["criteria"]["pass_percent"] == 97
    report = desk.client.get("/api/machines/one/reports/commissioning-6x.html").raise_for_status()
    assert "sandbox" in report.headers["content-security-policy"]

    (earlier,) = desk.get("machines/one/earlier-models")
    path, choice = (
        f"machines/one/restore?seen={machine['revisions']['models']}",
        {"quality": "6x", "version": earlier["version"]},
    )
    assert [desk.post(path, desk.boss, **choice).status_code for _ in range(2)] == [204, 409]
    assert model_of(desk) == before and len(desk.get("machines/one/earlier-models")) == 1


def test_a_linac_has_one_machine_until_that_is_retired(desk, passed, tmp_path, quick_fits):
    (tmp_path / "junk").mkdir(), (tmp_path / "junk/notes.txt").write_text("nothing")
    assert desk.commission("new", tmp_path / "junk")["status"] == "failed"
    assert desk.commission("two", tmp_path / "in")["status"] == "failed" and len(desk.get("machines")) == 1
    desk.do("machines/one/title", desk.boss, title="Old linac")
    desk.do("machines/one/retirement", desk.boss, retired=True)
    assert desk.post("plans/1/machine", machine="one").status_code == 400
    assert desk.commission("two", tmp_path / "in")["status"] == "done"
    assert desk.post("machines/one/retirement", desk.boss, retired=False).status_code == 409
    assert desk.post("machines/two/title", desk.boss, title="old LINAC").status_code == 409
    assert "Old linac, 6x" in desk.client.get("/trends").text
    desk.do("plans/1/analysis")
    assert desk.result(2).machine.folder == "machines/two"


@pytest.mark.parametrize("has_images", [False, True])
def test_images_join_a_machine_that_knows_its_linac_by_another_name(
    desk, linac, passed, tmp_path, quick_fits, has_images
):
    machine = linac.machine.model_copy(update={"name": "As the TPS calls it"})
    if not has_images:
        beam_data_only = {"6x": machine.qualities["6x"].model_copy(update={"calibration": None})}
        machine = machine.model_copy(update={"panel": None, "qualities": beam_data_only})
    save_machine(machine, desk.store.folder.machines / "one")
    if has_images:
        assert "“Same linac”" in desk.commission("one", tmp_path / "in")["outcome"]["notes"][0]
        desk.commission("one", tmp_path / "in", same_linac="true")
        assert drafted_machine(desk, 2).other_names == ("Linac",)
        desk.do("machines/one/names", names=["Linac"])
    job = desk.commission("one", tmp_path / "in")
    assert (job["status"], job["outcome"].get("draft")) == ("done", "open" if has_images else None)
    assert (
        model_of(desk).calibration
        and desk.get("machines")[0]["machine"]["other_names"] == ["Linac"][has_images:]
    )


@pytest.mark.parametrize("path", ["machines/one/criteria", "techniques"])
@pytest.mark.parametrize(
    "limits", [{"pass_percent": 0.95, "fail_below_percent": 0.9}, {"fail_below_percent": 99}]
)
def test_criteria_that_cannot_be_used_are_refused_by_their_labels(desk, path, limits):
    error = desk.post(
        path, desk.boss, **({"name": "SRS", "criteria": limits} if path == "techniques" else limits)
    )
    assert error.status_code in (400, 422) and "“Pass from (% of points)”" in error.json()["error"]
    assert "_" not in error.json()["error"] and "Value error" not in error.json()["error"]
    assert not desk.get("machines")[0]["problem"] and desk.get("techniques") == []


@pytest.mark.parametrize(
    ("rule", "fractions", "admits"),
    [
        ({}, None, True),
        ({"label_words": ["srs", "sbrt"]}, None, True),
        ({"label_words": ["srs", "-"]}, None, False),
        ({"label_words": ["gsb"]}, None, False),
        ({"most_fractions": 5}, 5, True),
        ({"most_fractions": 5}, 6, False),
        ({"most_fractions": 5}, None, False),
        ({"least_mu": 200, "most_field_mm": 50}, 1, True),
        ({"least_mu": 201}, 1, False),
        ({"most_field_mm": 49}, 1, False),
    ],
)
def test_a_rule_needs_every_condition(rule, fractions, admits):
    beams = tuple(replace(b, fractions=fractions) for b in (SQUARE, make_beam(jaws_x=(0, 9), jaws_y=(-5, 5))))
    plan = Plan(SourceFile(""), "1", "Lung_SBRT", Patient(), "", beams)
    assert Rule(**rule).admits(plan) == admits
    doubts = [check.code for check in passed_over(plan, [Technique(name="SBRT", rule=rule)])]
    assert doubts == ["no_fractions"] * ("most_fractions" in rule and fractions is None)


def test_the_first_set_whose_rule_a_plan_meets_judges_it_and_is_recorded(desk, passed):
    desk.do("machines/one/criteria", desk.boss, collapsed_gantry_deg=0)
    desk.do("techniques", desk.boss, name="SRS", rule={"most_field_mm": 30}, criteria={"pass_percent": 99})
    desk.do("techniques", desk.boss, name="Conventional", order=3)
    tighter = {"gamma": {"distance_mm": "1"}}
    desk.do(
        "techniques?seen=new", desk.boss, name="SBRT", order=2, rule={"most_field_mm": 60}, criteria=tighter
    )
    assert desk.post("techniques?seen=new", desk.boss, name="sbrt").status_code == 409
    desk.do("plans/1/analysis")
    result = desk.result(2)
    assert (result.criteria_set, result.criteria.gamma.distance_mm, result.criteria.collapsed_gantry_deg) == (
        "SBRT",
        1,
        0,
    )
    assert result.machine_criteria.gamma.distance_mm == 2 and "“SBRT”" in desk.pdf_text(2)
    desk.do("techniques/sbrt/removal", desk.boss)
    desk.do("plans/1/analysis")
    assert [desk.result(version).criteria_set for version in (1, 2, 3)] == ["", "SBRT", "Conventional"]


def open_field(linac, path, ratio, days):
    when = MORNING + timedelta(days)
    return linac.deliver(path, None, SQUARE, lambda values, _: values * ratio, patient=ROUTINE, taken_at=when)


def test_an_overdue_or_drifted_panel_shows_in_results(desk, linac, passed, tmp_path):
    def latest():
        result = desk.result(desk.state()[2])
        return result.verdict, check_of(result, "constancy").code

    desk.do("machines/one/practice", desk.boss, open_field_patient_id="panel-qa", open_field_days=30)
    desk.do("plans/1/analysis")
    assert latest() == ("review", "panel_overdue")
    with desk.store.writing() as session:
        session.get_one(Case, 1).last_file_at -= 5 * 24 * 3600  # The field is sent days after the plan.
    desk.upload(open_field(linac, tmp_path / "a.dcm", 1.04, -2))
    desk.work()
    assert latest() == ("review", "panel_drifted") and desk.get("files")["total"] == 0
    desk.upload(
        open_field(linac, tmp_path / "b.dcm", 1.005, -1), open_field(linac, tmp_path / "c.dcm", 1.1, 5)
    )
    desk.work()
    assert latest() == ("pass", "constant") and desk.get("plans", show="all")["total"] == 1
    assert [row["percent"] for row in desk.get("machines/one/open-fields")] == pytest.approx(
        [4, 0.5, 10], abs=0.1
    )
    (broken,) = desk.upload(
        linac.deliver(tmp_path / "d.dcm", None, SQUARE, lambda v, _: v * (v.cumsum(1) < 20), patient=ROUTINE)
    )
    desk.work()
    assert latest() == ("review", "open_field_unusable")
    desk.do(f"files/{broken}/aside", reason="the couch was in the beam")
    assert latest() == ("pass", "constant")


def test_drift_is_corrected_on_request_by_the_days_open_field(desk, linac, tmp_path):
    plan = linac.plan(tmp_path / "in", [SQUARE])
    linac.deliver(tmp_path / "in/1.dcm", plan, SQUARE, lambda values, _: values * 1.015)
    desk.upload(tmp_path / "in")
    desk.do("plans/1/comparison", correct_drift=True)
    assert desk.state() == ("waiting", None, 0)
    desk.upload(open_field(linac, tmp_path / "open.dcm", 1.015, 0), open_field_of="one")
    desk.work()
    (beam,) = desk.result().beams
    assert (beam.drift.reference.file, beam.verdict) == ("file 3 (open.dcm)", "pass")
    assert beam.drift.percent == pytest.approx(1.5, abs=0.05) and beam.dose_ratio == pytest.approx(
        1, abs=0.001
    )


def test_gamma_is_taken_against_the_planning_systems_dose_on_request(desk, linac, passed, tmp_path):
    measured = linac.beam_model.model_copy(update={"dose_is_nominal": False})
    Clinic(desk.store.folder.machines / "one", beam_model=measured)
    desk.do("plans/1/comparison", against="reference")
    assert desk.state() == ("waiting", None, 1)
    dose = predict_dose(SQUARE, measured)
    names = {
        "patient": passed.patient,
        "study_uid": passed.study_uid,
        "plan_uid": passed.uid,
        "beam_number": 1,
    }
    write_dose(tmp_path / "RD.dcm", replace(dose, gy=dose.gy * 1.01), **names, comment="From the TPS")
    (file,) = desk.upload(tmp_path / "RD.dcm")
    desk.do("plans/1/comparison", against="reference", ssd_mm=950, depth_mm=50)
    desk.do(f"files/{file}/pairing", plan=1, beam=1)
    for version, paired_by in ((2, "references"), (3, "table")):
        (beam,) = desk.result(version).beams
        assert (beam.reference.file, beam.reference.paired_by) == ("file 3 (RD.dcm)", paired_by)
        assert beam.dose_ratio == pytest.approx(1 / 1.01, abs=0.002)


def test_a_plans_delivery_cannot_be_hidden_as_an_open_field(desk, linac, approved, tmp_path):
    assert desk.post("files/1/open-field", machine="one").status_code == 400
    assert desk.post("machines/one/practice", desk.boss, open_field_patient_id="p1").status_code == 400
    desk.upload(linac.deliver(tmp_path / "again.dcm", approved, SQUARE), open_field_of="one")
    assert desk.state() == ("queued", None, 1) and desk.get("machines/one/open-fields") == []
