"""Runs that share one `--out`, one after another, at once, or killed."""

import csv
import hashlib
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from threading import Barrier

import pytest
from builders import make_beam
from clinic import Clinic, run
from hypothesis import given
from hypothesis import strategies as st

from epidverify.api.batch import verify_batch
from epidverify.api.verify import VerifyOptions, read_inputs, verify_inputs
from epidverify.core.grid import Grid
from epidverify.core.plan import Patient
from epidverify.core.progress import silent
from epidverify.core.quality import BeamQuality
from epidverify.diagnose.diagnosis import Diagnosis
from epidverify.jobs.executor import Executor
from epidverify.report.folder import ReportFolder
from epidverify.report.precedence import Outline, Report, standing
from epidverify.report.verification import pages_of
from epidverify.storage import clear_abandoned_stages, staged_folder
from epidverify.verify import delivery as judging

BEAM = make_beam((-15, 15), jaws_x=(-40, 40), jaws_y=(-20, 20))
OUT = Path("out")


@pytest.fixture
def clinic(tmp_path, monkeypatch):
    """Without the diagnosis, the figures and the PDF's pages, which do not bear on where reports go."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(judging, "_fitted", lambda *_: (Diagnosis(), []))
    monkeypatch.setattr("epidverify.jobs.verification.picture_of", lambda *_: b"")
    monkeypatch.setattr("epidverify.report.pdf.pdf_of", lambda result, *_, **__: result.verdict.encode())
    return Clinic(Path("linac"), pixels=Grid(-59.5, -59.5, 1, 1, 120, 120))


class Started:
    """A run that has read its files, and has yet to write its reports."""

    def __init__(self, paths, machine, out, options, progress):
        self.folder, self.options = ReportFolder(out), options
        self.inputs = read_inputs(paths, machine, options, self.folder, progress)

    def in_turn(self, progress):
        return list(verify_inputs(self.inputs, self.options, self.folder, Executor(1), progress)[0].values())


def deliveries(clinic, *verdicts):
    """Folders 0, 1, ... with one plan and a delivery each, in order of time."""
    plan = clinic.plan(Path("0"), [BEAM])
    folders = [Path(str(index)) for index in range(len(verdicts))]
    for folder, verdict in zip(folders, verdicts, strict=True):
        edit = (lambda values, _: 0.8 * values) if verdict == "fail" else None
        clinic.deliver(folder / "1.dcm", plan, BEAM, edit)
        (folder / "plan.dcm").write_bytes(Path("0", "plan.dcm").read_bytes())
    return folders


def verdicts_in(pattern):
    """Of whole reports, whose three files agree."""
    found = {file: json.loads(file.read_text())["verdict"] for file in OUT.glob(f"{pattern}.json")}
    assert all(file.with_suffix(".pdf").read_text() == verdict for file, verdict in found.items())
    assert len(list(OUT.glob(f"{pattern}.html"))) == len(found)
    return sorted(found.values())


def state():
    return verdicts_in("*"), verdicts_in("earlier/*/*")


def summary_verdicts():
    text = (OUT / "report-summary.csv").read_text("utf-8-sig")
    return [row["verdict"] for row in csv.DictReader(text.splitlines())]


@pytest.mark.parametrize("verdicts", [("pass", "fail"), ("fail", "pass")])
@pytest.mark.parametrize("steps", ["0 1 1 0", "1 0 1 0", "0 1 0 1", "1 1 0 0", "0 0 1 1"])
def test_the_latest_delivery_stands_and_the_other_is_kept(clinic, verdicts, steps):
    """A run's first step reads its files, and its second writes its report."""
    deliveries(clinic, *verdicts)
    runs = {}
    for name in steps.split():
        if name not in runs:
            runs[name] = Started([Path(name)], clinic.folder, OUT, VerifyOptions(), silent)
            continue
        (result,) = runs[name].in_turn(silent)
        assert json.loads(Path(result.reports[-1]).read_text()) == result.model_dump(mode="json")
        assert result.verdict == verdicts[int(name)]
    assert state() == ([verdicts[1]], [verdicts[0]])


def with_unusable_repeat(clinic, how):
    """Folder 0 has a good delivery, and folder 1 a later one that gets no verdict."""
    plan = clinic.case(Path("0"), [BEAM])
    header = {
        "energy": {"quality": BeamQuality(10, False)},
        "distance": {"sid_mm": 1200},
        "unplaced": {"plan_uid": None, "beam_number": None},
    }
    image = clinic.deliver(Path("1", "2.dcm"), plan, BEAM, **header.get(how, {}))
    if how in ("cut", "unplaced"):
        image.write_bytes(image.read_bytes()[:-500])
    shutil.copy(Path("0", "plan.dcm"), "1")
    return image


@pytest.mark.parametrize("how", ["energy", "distance", "cut", "unplaced"])
def test_an_older_pass_does_not_displace_a_later_delivery_that_was_not_evaluated(clinic, how):
    image = with_unusable_repeat(clinic, how)
    (unjudged,) = clinic.verify(Path("1"), OUT).beams[0].unjudged_images
    assert unjudged.sha256 == hashlib.sha256(image.read_bytes()).hexdigest()
    clinic.verify(Path("0"), OUT)
    assert state() == (["not_evaluated"], ["pass"])


@pytest.mark.parametrize(("how", "stands"), [("unplaced", "pass"), ("energy", "not_evaluated")])
def test_removing_a_file_settles_a_doubt_but_does_not_undo_a_delivery(clinic, how, stands):
    image = with_unusable_repeat(clinic, how).rename("0/2.dcm")
    clinic.verify(Path("0"), OUT)
    image.unlink()
    clinic.verify(Path("0"), OUT)
    assert verdicts_in("*") == [stands]


def test_a_damaged_image_that_is_exported_again_lets_its_pass_stand(clinic):
    (folder,) = deliveries(clinic, "pass")
    whole = (folder / "1.dcm").read_bytes()
    for content in (whole[:-500], whole):
        (folder / "1.dcm").write_bytes(content)
        clinic.verify(folder, OUT)
    assert state() == (["pass"], ["not_evaluated"])


@pytest.mark.parametrize("images_stay", [True, False])
@pytest.mark.parametrize(
    ("name", "content"), [("RP.1.2.3", b""), ("RP.1.2.3", b"error"), ("new.dcm", b"error")]
)
def test_a_patient_whose_plan_is_lost_does_not_hide_behind_another(clinic, name, content, images_stay):
    for patient in ("P1", "P2"):
        clinic.case(Path("inbox", patient), [BEAM], patient=Patient(patient))
    assert run("verify", "inbox", "--machine", "linac", "--out", OUT).exit_code == 0
    for lost in ("plan.dcm",) if images_stay else ("plan.dcm", "1.dcm"):
        Path("inbox", "P1", lost).unlink()
    Path("inbox", "P1", name).write_bytes(content)
    assert run("verify", "inbox", "--machine", "linac", "--out", OUT).exit_code == 3
    assert not list(OUT.glob("report_P1*"))
    assert not images_stay or run("verify", "inbox", "--machine", "linac").exit_code == 3


def test_runs_that_end_at_once_lose_nothing(clinic):
    folders = deliveries(clinic, "pass", "pass", "pass", "fail")
    results = {folder: clinic.verify(folder) for folder in folders}
    runs = {folder: Started([folder], clinic.folder, OUT, VerifyOptions(), silent) for folder in folders}
    together = Barrier(len(folders))

    def finish(folder):
        together.wait()
        report = runs[folder].folder.report_of(runs[folder].inputs.inventory.plans[0])
        report.publish(results[folder], pages_of(results[folder], {}))

    with ThreadPoolExecutor(len(folders)) as pool:
        list(pool.map(finish, folders))
    assert state() == (["fail"], ["pass"] * 3)
    assert not list(Path().rglob(".*"))


def test_of_one_delivery_the_run_that_began_later_stands(clinic):
    (folder,) = deliveries(clinic, "fail")
    lenient = Started([folder], clinic.folder, OUT, VerifyOptions(gamma={"dose_percent": 50}), silent)
    clinic.verify(folder, OUT)
    assert lenient.in_turn(silent)[0].verdict == "review"
    assert state() == (["fail"], ["review"])


def test_an_older_pass_does_not_stand_after_the_fail_was_set_aside(clinic):
    older, newer = deliveries(clinic, "pass", "fail")
    clinic.verify(newer, OUT)
    assert run("verify", newer, "--machine", "mistyped", "--out", OUT).exit_code == 3
    clinic.verify(older, OUT)
    assert state() == (["fail"], ["pass"])


@pytest.mark.parametrize("doubt", ["withdrawn", "damaged plan"])
def test_a_pass_in_doubt_is_not_brought_back(clinic, doubt):
    older, newer = deliveries(clinic, "fail", "pass")
    clinic.verify(newer, OUT)
    if doubt == "withdrawn":
        shutil.rmtree(newer)
    else:
        (newer / "plan.dcm").write_bytes(b"")
        run("verify", newer, "--machine", "linac", "--out", OUT)
    clinic.verify(older, OUT)
    assert state() == (["fail"], ["pass"])


def test_a_slower_batch_lists_and_resumes_nothing_stale(clinic):
    older, newer = deliveries(clinic, "pass", "fail")

    def batch(folder, progress=silent):
        return verify_batch([folder], clinic.folder, OUT, None, progress, workers=1, resume=True)

    def overtake(task, done, total):
        if task == "Verifying plans":
            batch(newer)

    assert batch(older, overtake).results[0].verdict == "pass"
    assert (state(), summary_verdicts()) == ((["fail"], ["pass"]), ["fail"])
    assert len(list(OUT.glob("earlier/*/*.csv"))) == 1
    assert batch(older).results[0].verdict == "pass"
    assert (verdicts_in("*"), summary_verdicts()) == (["fail"], ["fail"])
    assert (batch(newer).reused, verdicts_in("*")) == (1, ["fail"])


@pytest.mark.parametrize("named", ["folder", "files", "moved"])
@pytest.mark.parametrize("kept_bytes", [0, 200, -200])
def test_a_plan_replaced_by_a_damaged_file_of_another_name_loses_its_pass(clinic, named, kept_bytes):
    case = Path("case")
    clinic.case(case, [BEAM])
    clinic.plan(Path("other"), [BEAM], patient=Patient("P2"))
    clinic.verify(case, OUT), clinic.verify(Path("other"), OUT)
    (case / "new.dcm").write_bytes((case / "plan.dcm").read_bytes()[:kept_bytes])
    (case / "plan.dcm").unlink()
    paths = {"folder": [case], "files": [case / "new.dcm"], "moved": [Path("moved")]}[named]
    if named == "moved":
        case.rename("moved")
    assert run("verify", *paths, "--machine", "linac", "--out", OUT).exit_code == 3
    assert state() == (["not_evaluated"], ["pass"])


def test_reports_of_plans_that_left_a_sound_folder_stay(clinic):
    for patient in ("P1", "P2"):
        clinic.case(Path("inbox"), [BEAM], patient=Patient(patient))
        clinic.verify(Path("inbox"), OUT)
    assert state() == (["pass", "pass"], [])


@pytest.mark.parametrize("out_existed", [True, False])
def test_a_killed_runs_stage_is_cleared_and_a_live_ones_is_not(tmp_path, out_existed):
    out = tmp_path / "new" / "out"
    if out_existed:
        out.mkdir(parents=True)
    script = (
        "import pathlib, sys; from epidverify.storage import staged_folder\n"
        "with staged_folder(pathlib.Path(sys.argv[1])) as stage:\n"
        "    (stage / 'patient').touch(); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, out], **pipes) as writer:
        writer.stdout.readline()
        out.mkdir(parents=True, exist_ok=True)
        ReportFolder(out)
        assert len(list(tmp_path.rglob("patient"))) == 1
        writer.kill()
    ReportFolder(out)
    assert sorted(tmp_path.rglob("*")) == [out.parent, out]


def test_clearing_spares_this_processs_stage_and_the_users_files(tmp_path):
    (tmp_path / ".epidverify-notes").mkdir()
    (tmp_path / f".epidverify-{'0' * 32}").mkdir()
    with staged_folder(tmp_path) as stage:
        (stage / "file").touch()
        clear_abandoned_stages(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".epidverify-notes", "file"]


@given(st.data(), st.lists(st.sampled_from(["pass", "review", "fail"]), min_size=2, max_size=6))
def test_in_any_order_of_starts_and_ends_the_latest_delivery_stands(data, verdicts):
    def report(day, began_ns):
        # Each has its own name for something that exists.
        image = {"file": "./" * (day + 1), "sha256": str(day)}
        beam = {
            "number": 1,
            "verdict": verdicts[day],
            "images": [image | {"taken_at": datetime(2025, 1, day + 1)}],
        }
        outline = Outline(verdict=verdicts[day], plan={"file": "", "sha256": "", "uid": ""}, beams=[beam])
        return Report(Path(str(day)), began_ns, outline)

    starts = data.draw(st.permutations(range(len(verdicts))))
    own, *others = data.draw(st.permutations([report(*each) for each in enumerate(starts)]))
    assert standing(own, others).file.name == str(len(verdicts) - 1)
