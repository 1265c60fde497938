"""All that commit 7ddfdef stored opens whole, and its verdicts are not taken for today's."""

import json
import shutil
import sqlite3
import tomllib
import zipfile
from base64 import b64decode
from contextlib import closing
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from builders import SIX_MV
from clinic import objections, run
from pypdf import PdfReader
from service.harness import Desk, log_in
from sqlalchemy import select

from epidverify.api.verify import VerifyOptions, verify
from epidverify.clinic.store.case_files import requeue
from epidverify.clinic.store.database import Store
from epidverify.clinic.store.records import Request
from epidverify.clinic.store.tables import Case, Table
from epidverify.core.criteria import Criteria
from epidverify.machine.folder import load_machine
from epidverify.machine.models import load_models
from epidverify.report.content import BEFORE_CHECKS
from epidverify.report.verification import pages_of
from epidverify.verify.result import PlanResult

MADE = Path(__file__).with_name("made-by-7ddfdef")
GANTRY_OFF, REPEATED, WAITING = 1, 2, 3


def assert_holds(opened, stored, where=""):
    """A later release may add fields, but must keep every stored value."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(opened[key], value, f"{where}.{key}")
    elif isinstance(stored, list):
        for index, pair in enumerate(zip(opened, stored, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert opened == stored, where


def assert_result_opens_whole(text):
    opened, stored = PlanResult.model_validate_json(text).model_dump(mode="json"), json.loads(text)
    assert_holds(opened, stored)
    assert opened["criteria"] == stored["criteria"], "it gained limits that were never applied"


def first_page(pdf):
    return " ".join(PdfReader(BytesIO(pdf)).pages[0].extract_text().split())


def test_the_machine_and_its_model_open_whole():
    folder = MADE / "machine"
    assert_holds(
        load_machine(folder).machine.model_dump(), tomllib.loads((folder / "machine.toml").read_text("utf-8"))
    )
    (model,) = load_models(folder, SIX_MV, "mlp")
    stored = {file.name: file.read_bytes() for file in (folder / "models/6x/mlp").iterdir()}
    assert_holds(model.record.model_dump(), tomllib.loads(stored.pop("model.toml").decode()))
    assert dict(model.files) == stored


@pytest.mark.parametrize("converter", ["analytic", "mlp"])
def test_the_machine_and_its_model_give_the_doses_that_they_gave(tmp_path, converter):
    machine = shutil.copytree(MADE / "machine", tmp_path / "machine")
    (result,) = verify([MADE / "delivery"], machine, None, VerifyOptions(converter=converter))
    (beam,) = result.beams
    assert beam.converter == converter
    then = json.loads((MADE / "doses.json").read_text())[converter]
    assert [beam.dose_ratio, beam.predicted_max_gy] == pytest.approx(then, rel=1e-3)


def test_the_result_opens_whole_and_its_reports_say_that_it_is_older():
    text = (MADE / "result.json").read_text("utf-8")
    assert_result_opens_whole(text)
    result = PlanResult.model_validate_json(text)
    assert (result.verdict, result.checks) == ("pass", ())
    assert not hasattr(result.criteria, "dose") and "gantry_deg" not in result.criteria.tolerances
    assert PlanResult.model_validate_json(result.model_dump_json()) == result
    pages = pages_of(result, {})
    assert BEFORE_CHECKS in pages.html.decode() and BEFORE_CHECKS in first_page(pages.pdf)


@pytest.fixture(params=["data-folder.zip", "backup.zip"])
def opened(request, tmp_path):
    """The data folder as today's code has opened or restored it, and an untouched copy of what was stored."""
    data, stored = tmp_path / "data", tmp_path / "stored"
    with zipfile.ZipFile(MADE / request.param) as packed:
        packed.extractall(stored)
    if request.param == "backup.zip":
        assert run("restore", MADE / request.param, "--data", data).exit_code == 0
    else:
        shutil.copytree(stored, data)
    with Store(data, create=False) as store:
        yield store, stored, request.param == "backup.zip"


def rows_of(database):
    with closing(sqlite3.connect(database)) as connection:
        connection.row_factory = sqlite3.Row
        names = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {
            name: [dict(row) for row in connection.execute(f"SELECT * FROM {name} ORDER BY id")]
            for (name,) in names
            if name != "alembic_version"
        }


def test_every_row_and_file_comes_back(opened):
    store, stored, is_restored = opened
    rows = rows_of(stored / "clinic.sqlite")
    counts = {"cases": 3, "files": 7, "results": 3, "decisions": 2, "accounts": 3, "jobs": 1, "aliases": 1}
    assert {name: len(rows[name]) for name in counts} == counts and rows["logins"] and rows["trend_points"]
    for case in rows["cases"]:
        del case["search_text"]  # It is made from the rest, and is now without accents and UIDs.
    assert_holds(now := rows_of(store.folder.database), rows | ({"logins": []} if is_restored else {}))
    added = [(c["decided_by"], c["rejected_by"], c["is_older"], c["machine"]) for c in now["cases"]]
    assert added == [("", "", 1, "one"), ("pat", "pat", 1, "one"), ("", "", 0, "")]
    assert [(point["case_id"], point["version"]) for point in now["trend_points"]] == [(1, 1), (2, 1), (2, 2)]
    assert {entry["file_id"] for entry in now["log"]} == {None, *range(1, 8)}
    with store.reading() as session:
        for name in rows.keys() - {"logins"}:
            assert len(session.execute(select(Table.metadata.tables[name])).all()) == len(rows[name])
    for version in rows["results"]:
        assert_result_opens_whole(version["document"])
        read = Request.model_validate_json(version["request"]).model_dump(mode="json")
        assert_holds(read, json.loads(version["request"]))
    files = [file for file in stored.glob("*/**/*") if file.is_file()]
    assert len(files) == 7 + 4 * 2 + 1  # received files, maps and figures, and the machine
    for file in files:
        assert (store.folder.root / file.relative_to(stored)).read_bytes() == file.read_bytes()
    assert all(store.folder.is_intact(file["sha256"]) for file in rows["files"])


@pytest.fixture
def upgraded(desk, tmp_path):
    shutil.unpack_archive(MADE / "data-folder.zip", tmp_path / "data")
    desk = Desk(tmp_path / "data", name="new", app=desk.app)
    with desk.store:
        desk.work()
        yield desk


def test_the_service_shows_all_that_was_stored(upgraded):
    desk = upgraded
    states = [desk.state(plan) for plan in (GANTRY_OFF, REPEATED, WAITING)]
    assert states == [("pass", None, 1), ("pass", "approved", 2), ("waiting", None, 0)]
    decisions = [
        (version["version"], version["verdict"], each["user"], each["decision"], each["comment"])
        for version in desk.get(f"plans/{REPEATED}")["versions"]
        for each in version["decisions"]
    ]
    assert decisions == [
        (2, "pass", "pat", "approved", "repeated after recalibration"),
        (1, "fail", "pat", "rejected", "output is high"),
    ]
    assert [file["aside"] for file in desk.get("files", show="aside")["rows"]] == [
        "by pat: couch in the beam"
    ]
    assert [log_in(desk.stranger(), name).status_code for name in ("pat", "ann", "vic")] == [200, 200, 401]
    (machine,) = desk.get("machines")
    assert (machine["key"], machine["aliases"], machine["problem"]) == ("one", ["Room 2"], "")
    assert desk.get("jobs/1")["status"] == "done" and set(desk.get("trends/1")["plans"]) == {
        GANTRY_OFF,
        REPEATED,
    }

    def peak_gy(path):
        return np.nanmax(np.frombuffer(b64decode(desk.get(f"{path}/maps/1")["measured_gy"]), "<f4"))

    assert peak_gy("plans/2/versions/1") / peak_gy("plans/2/versions/2") == pytest.approx(1.15, abs=0.01)
    assert peak_gy("jobs/1") == pytest.approx(peak_gy("plans/2/versions/2"))
    for page in ("", "plans/2", "plans/2?version=1", "plans/3", "files", "machines/one", "trends", "log"):
        assert desk.client.get(f"/{page}").status_code == 200
    assert "100.0 MU" in desk.client.get("/files/1").text and desk.get("plans", q="second, p2")["total"] == 1
    # Looking at a decided plan again must not send it to a new analysis.
    with desk.store.writing() as session:
        requeue(session, Case.id == REPEATED)
    desk.work()
    assert desk.state(REPEATED) == ("pass", "approved", 2)


def test_an_older_pass_cannot_be_approved_and_a_new_analysis_finds_its_fault(upgraded):
    desk = upgraded
    page = desk.client.get(f"/plans/{GANTRY_OFF}").text
    assert BEFORE_CHECKS in page and 'value="approved"' not in page
    assert BEFORE_CHECKS in (first := desk.pdf_text()) and first.index("OUTDATED") < first.index("PASS")
    assert desk.get("plans/1")["state"] == "outdated" and "badge pass" not in desk.client.get("/").text
    assert [desk.decide(comment=comment).status_code for comment in ("", "looks fine")] == [409, 409]
    assert desk.state() == ("pass", None, 1)

    desk.do("plans/1/analysis")
    assert desk.state() == ("review", None, 2)
    result = PlanResult.model_validate(desk.get("plans/1/versions/2"))
    assert objections(result.beams[0]) == {"gantry_differs"} and result.criteria == Criteria()
    assert BEFORE_CHECKS not in desk.client.get("/plans/1").text
    assert desk.get("plans/1")["state"] == "review"
    assert desk.decide(2, comment="delivered at 30 degrees on purpose").status_code == 204


def test_an_older_approval_stays_and_can_be_withdrawn(upgraded):
    first = upgraded.pdf_text(2, REPEATED)
    assert "Version 2: APPROVED" in first and BEFORE_CHECKS in first
    upgraded.decide(2, REPEATED, "rejected", "the first delivery failed").raise_for_status()
    assert upgraded.state(REPEATED) == ("pass", "rejected", 2)
