import csv
import json
import pickle
import shutil
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from batch_jobs import verify_or_die
from builders import make_beam
from clinic import Clinic, run

from epidverify.api.batch import verify_batch
from epidverify.api.predict import predict
from epidverify.api.verify import VerifyOptions, verify
from epidverify.core.criteria import Verdict
from epidverify.core.grid import Grid
from epidverify.core.plan import Patient
from epidverify.diagnose.diagnosis import Diagnosis
from epidverify.formats.options import ReadOptions
from epidverify.jobs import input_lists as inputs
from epidverify.jobs import verification
from epidverify.machine.folder import save_machine
from epidverify.verify import delivery as judging
from epidverify.verify.reference import ReferenceOptions

PIXELS = Grid(-59.5, -59.5, 1, 1, 120, 120)
NO_REFERENCES = {"plan_uid": None, "beam_number": None}


def field(width_mm, number=1):
    return replace(make_beam((-width_mm, width_mm), jaws_x=(-40, 40), jaws_y=(-20, 20)), number=number)


def comparable(results):
    return [result.model_dump(exclude={"verified_at", "reports"}) for result in results]


def verdicts(results):
    return {result.plan.label if result.plan else None: result.verdict.value for result in results}


@pytest.fixture
def clinic(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return Clinic(Path("linac"), pixels=PIXELS)


@pytest.fixture
def quick(monkeypatch):
    """Without the diagnosis and the figures, which batches do not touch. Only for work in this process."""
    monkeypatch.setattr(judging, "_fitted", lambda *_: (Diagnosis(), []))
    monkeypatch.setattr("epidverify.jobs.verification.picture_of", lambda *_: b"")


def two_plans(clinic, labels=("first", "second")):
    return [
        clinic.case(
            Path("archive", str(index)), [field(15 + 10 * index)], label=label, patient=Patient(f"P{index}")
        )
        for index, label in enumerate(labels)
    ]


def resumed(clinic, options=None, **how):
    return verify_batch([Path("archive")], clinic.folder, Path("out"), options, workers=1, resume=True, **how)


def test_a_tangled_archive_gives_the_results_of_a_plain_run(clinic, quick):
    root, beam = Path("archive"), field(20)
    repeated = clinic.case(root / "a", [beam], label="repeated", patient=Patient("A"))
    clinic.deliver(root / "elsewhere" / "later.dcm", repeated, beam, lambda values, _: 0.8 * values)
    for name in ("twin 1", "twin 2"):
        twin = clinic.plan(root / name, [beam], name, Patient("B"))
    clinic.deliver(root / "twin 2" / "1.dcm", twin, beam, **NO_REFERENCES)
    by_content = clinic.plan(root / "c", [field(10), field(30, 2)], "by content", Patient("C"))
    for each in by_content.beams:
        clinic.deliver(root / "images" / f"{each.number}.dcm", by_content, each, **NO_REFERENCES)
    claimed = clinic.case(root / "d", [beam], label="misfiled", patient=Patient("D"))
    clinic.deliver(root / "a" / "misfiled.dcm", claimed, beam, patient=Patient("a"))
    clinic.deliver(root / "orphan.dcm", None, beam, patient=Patient("nobody"))
    cut = clinic.case(root / "e", [beam], label="cut short", patient=Patient("E"))
    image = clinic.deliver(root / "a" / "cut.dcm", cut, beam)
    image.write_bytes(image.read_bytes()[:-5000])
    (root / "broken.dcm").write_bytes((root / "e" / "plan.dcm").read_bytes()[:-200])

    results = verify_batch([root], clinic.folder, workers=1).results
    assert comparable(results) == comparable(verify([root], clinic.folder))
    assert verdicts(results) == {
        "repeated": "fail",
        "twin 1": "not_evaluated",
        "twin 2": "not_evaluated",
        "by content": "pass",
        "misfiled": "review",
        "cut short": "not_evaluated",
        None: "not_evaluated",
    }


def test_workers_agree_with_a_plain_run_and_a_deadly_plan_stops_no_other(clinic, monkeypatch):
    two_plans(clinic, ("deadly", "sound"))
    with monkeypatch.context() as patched:
        patched.setattr(verification.PlanJob, "run", verify_or_die)
        answer = run("verify", "archive", "--machine", "linac", "--json", "--workers", 2)
    deadly, sound = map(json.loads, answer.stdout.splitlines())
    assert (answer.exit_code, deadly["verdict"], deadly["plan"]["label"]) == (3, "not_evaluated", "deadly")
    plain = verify([Path("archive", "1")], clinic.folder)[0].model_dump(mode="json")
    assert sound["verdict"] == "pass"
    assert sound["beams"] == plain["beams"]


def test_a_crash_in_matching_lets_no_look_alike_take_the_image(clinic, quick, monkeypatch):
    for number in (1, 2):
        plan = clinic.plan(Path("archive", str(number)), [field(20, number)], str(number))
    clinic.deliver(Path("archive", "image.dcm"), plan, plan.beams[0], **NO_REFERENCES)
    sound = verification.rough_prediction
    monkeypatch.setattr(
        verification, "rough_prediction", lambda beam, config: [sound(beam, config)][beam.number - 1]
    )
    results = verify_batch([Path("archive")], clinic.folder, workers=1).results
    assert [result.verdict for result in results] == [Verdict.NOT_EVALUATED] * 2
    assert "IndexError" in results[0].reasons[0]


def test_resuming_keeps_only_what_still_stands(clinic, quick):
    first, _ = two_plans(clinic)
    began = resumed(clinic)
    files = {file: file.read_bytes() for file in Path("out").glob("report_*")}
    again = resumed(clinic)
    assert (began.reused, again.reused, again.results) == (0, 2, began.results)
    assert files == {file: file.read_bytes() for file in Path("out").rglob("report_*")}

    clinic.case(Path("archive", "new"), [field(12)], label="new", patient=Patient("P9"))
    assert resumed(clinic).reused == 2
    clinic.deliver(Path("archive", "new", "late.dcm"), first, first.beams[0], lambda values, _: 0.8 * values)
    later = resumed(clinic)
    assert (later.reused, verdicts(later.results)) == (2, {"first": "fail", "second": "pass", "new": "pass"})

    stored = Path(later.results[0].reports[-1])
    stored.write_text(stored.read_text().replace('"fail"', '"pass"'))
    assert verdicts(resumed(clinic).results)["first"] == "fail"
    assert verify_batch([Path("archive")], clinic.folder, Path("out"), workers=1).reused == 0


def test_a_mistyped_run_in_between_costs_no_work(clinic, quick):
    two_plans(clinic)
    resumed(clinic)
    assert run("verify", "archive", "--machine", "wrong", "--out", "out", "--resume").exit_code == 3
    assert not list(Path("out").glob("report*"))
    assert resumed(clinic).reused == 2


@dataclass(frozen=True)
class FutureOptions(VerifyOptions):
    setting: int = 1


@pytest.mark.parametrize("change", ["criteria", "reading", "machine", "model", "software", "future option"])
def test_any_change_of_the_settings_verifies_again(clinic, quick, monkeypatch, change):
    clinic.case(Path("archive"), [field(15)])
    options = FutureOptions()
    assert [resumed(clinic, options).reused for _ in range(2)] == [0, 1]
    if change == "criteria":
        options = replace(options, gamma={"local": True})
    elif change == "reading":
        options = replace(options, read=ReadOptions(setup_beams=(5,)))
    elif change == "machine":
        save_machine(clinic.machine.model_copy(update={"name": "Other"}), clinic.folder)
    elif change == "model":
        (clinic.folder / "models").mkdir()
        (clinic.folder / "models" / "weights").write_text("new")
    elif change == "software":
        monkeypatch.setattr(inputs, "software", lambda: "another")
    else:
        options = replace(options, setting=2)
    assert resumed(clinic, options).reused == 0


def test_reference_doses_reach_the_jobs_and_the_key(clinic, quick):
    model = clinic.machine.qualities["6x"]
    model = model.model_copy(update={"beam": model.beam.model_copy(update={"dose_is_nominal": False})})
    save_machine(clinic.machine.model_copy(update={"qualities": {"6x": model}}), clinic.folder)
    two_plans(clinic)
    for name in "01":
        predict(Path("archive", name, "plan.dcm"), Path("doses", name), clinic.folder)
    options = VerifyOptions(reference=ReferenceOptions([Path("doses")]))
    results = resumed(clinic, options).results
    assert comparable(results) == comparable(verify([Path("archive")], clinic.folder, None, options))
    assert all(result.beams[0].reference for result in results)
    assert resumed(clinic, options).reused == 2
    shutil.rmtree(Path("doses", "1"))
    assert verdicts(resumed(clinic, options).results)["second"] == "not_evaluated"


def test_a_worker_with_other_software_verifies_nothing(clinic, monkeypatch):
    two_plans(clinic)
    versions = iter(range(9))
    monkeypatch.setattr(inputs, "software", lambda: next(versions))
    results = resumed(clinic).results
    assert [result.verdict for result in results] == ["not_evaluated"] * 2
    assert all("the software is not as when the batch began" in result.reasons[0] for result in results)


def test_the_summary_has_the_worst_first_and_keeps_text_as_text(clinic, quick):
    two_plans(clinic, ("=1+1", 'Zoë;@"x",'))
    Path("archive", "1", "1.dcm").unlink()
    answer = run("verify", "archive", "--machine", "linac", "--out", "out")
    summary = Path("out", "report-summary.csv")
    assert answer.exit_code == 3 and str(summary) in answer.stdout
    rows = list(csv.DictReader(summary.read_text("utf-8-sig").splitlines()))
    assert [(row["verdict"], row["plan"]) for row in rows] == [
        ("not_evaluated", 'Zoë,@"x",'),
        ("pass", "'=1+1"),
    ]
    assert all(Path("out", row["report"]).is_file() for row in rows)
    run("verify", Path("archive", "0"), "--machine", "linac", "--out", "out")
    assert not summary.exists()


def test_resume_without_a_folder_is_a_wrong_command_line():
    assert run("verify", "archive", "--machine", "linac", "--resume").exit_code == 2


def test_workers_get_references_and_drift_and_find_relative_paths_from_anywhere(clinic, monkeypatch):
    model = clinic.machine.qualities["6x"]
    model = model.model_copy(update={"beam": model.beam.model_copy(update={"dose_is_nominal": False})})
    save_machine(clinic.machine.model_copy(update={"qualities": {"6x": model}}), clinic.folder)
    clinic.case(Path("archive"), [field(15)])
    clinic.deliver(Path("daily", "open.dcm"), None, make_beam(jaws_x=(-30, 30), jaws_y=(-30, 30)))
    predict(Path("archive", "plan.dcm"), Path("doses"), clinic.folder)
    options = VerifyOptions(reference=ReferenceOptions([Path("doses")]), reference_images=[Path("daily")])

    run_here = verification.PlanJob.run

    def sent_elsewhere(job):
        with chdir("doses"):
            return run_here(pickle.loads(pickle.dumps(job)))

    monkeypatch.setattr(verification.PlanJob, "run", sent_elsewhere)
    (beam,) = clinic.verify(Path("archive"), **vars(options)).beams
    assert (beam.verdict, beam.images[0].file) == ("pass", str(Path("archive", "1.dcm")))
    assert beam.reference and beam.drift
