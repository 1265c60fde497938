"""Crashes, upgrades, backups and the log."""

import logging
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from clinic import edit_dicom, run
from service.harness import SQUARE, Desk, Server, log_in, send
from service.kills import survive_kills

from epidverify.clinic import samples
from epidverify.clinic.analysis import analyst
from epidverify.clinic.logs import PrivateFormatter
from epidverify.clinic.store import database
from epidverify.clinic.store.database import Store
from epidverify.clinic.store.tables import Table
from epidverify.core.errors import InputError
from epidverify.core.plan import Patient
from epidverify.jobs.executor import Executor, JobError


def test_kills_lose_nothing_and_double_nothing(tmp_path):
    counts = survive_kills(tmp_path, kills=2, seed=1)
    assert (counts["lost"], counts["doubled"], counts["results without maps"]) == (0, 0, 0)
    assert (counts["acknowledged"], counts["plans that passed"], counts["trend points"]) == (6, 2, 4)


def test_a_crash_just_before_the_commit_leaves_the_plan_queued(desk, linac, tmp_path, monkeypatch):
    linac.case(tmp_path / "in", [SQUARE])
    desk.upload(tmp_path / "in")

    def crash(*arguments, record=analyst.record_result):
        record(*arguments)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(analyst, "record_result", crash)
        desk.work()
    assert desk.state() == ("queued", None, 0)
    desk.work()
    assert desk.state() == ("pass", None, 1) and len(desk.get("trends/1")["plans"]) == 1


def test_a_worker_that_dies_gives_a_message_and_is_replaced():
    with Executor(1, supervision=replace(analyst.SUPERVISION, prepare=os.getpid)) as executor:
        with pytest.raises(JobError, match="died twice"):
            executor.call(os._exit, 1)
        assert executor.call(os.getpid) != os.getpid()


def test_a_failing_disk_during_the_analysis_leaves_the_plan_queued(desk, linac, tmp_path, monkeypatch):
    linac.case(tmp_path / "in", [SQUARE])
    desk.upload(tmp_path / "in")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("epidverify.api.verify.verify", Mock(side_effect=OSError(28, "No space")))
        desk.work()
    assert desk.state() == ("queued", None, 0)


def test_a_bug_in_the_analysis_holds_the_plan_in_view(desk, approved, monkeypatch):
    monkeypatch.setattr("epidverify.api.verify.verify", lambda *_: 1 / 0)
    desk.do("plans/1/analysis")
    assert desk.state() == ("waiting", None, 1) and "ZeroDivisionError" in desk.get("plans/1")["summary"]


def test_a_plan_that_cannot_be_recorded_does_not_block_the_others(desk, linac, tmp_path, monkeypatch):
    for name in ("first", "second"):
        linac.case(tmp_path / name, [SQUARE])
        desk.upload(tmp_path / name)

    def record(session, store, case, *rest, real=analyst.record_result):
        return 1 / 0 if case.id == 2 else real(session, store, case, *rest)

    monkeypatch.setattr(analyst, "record_result", record)
    desk.work()
    assert (desk.state(1), desk.state(2)) == (("pass", None, 1), ("waiting", None, 0))


def test_the_migrations_give_the_tables(desk):
    with desk.store.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Table.metadata) == []


def test_an_upgrade_is_backed_up_first_and_is_all_or_nothing(desk, tmp_path, monkeypatch):
    later, root = shutil.copytree(database.MIGRATIONS, tmp_path / "migrations"), desk.store.folder.root
    script = "from alembic import op\nrevision, down_revision = 'next', '0002'\ndef upgrade():\n"
    script += "    op.execute('DROP TABLE attempts')\n"
    with monkeypatch.context() as patch:
        patch.setattr(database, "MIGRATIONS", later)
        (later / "versions/next.py").write_text(script + "    op.execute('DROP TABLE missing')\n")
        with pytest.raises(InputError, match="cannot be opened"):
            Store(root)
        (later / "versions/next.py").write_text(script)
        with Store(root):
            pass
    with closing(sqlite3.connect(max(root.glob("before-upgrade/*.sqlite")))) as copy:
        assert copy.execute("SELECT name FROM accounts LEFT JOIN attempts ORDER BY 1").fetchall() == [
            ("boss",),
            ("kim",),
            ("pat",),
        ]
    with pytest.raises(InputError, match="later epidverify"):
        Store(root)


def test_a_backup_restores_everything_but_sessions(desk, approved, tmp_path):
    archive, root = tmp_path / "backup.zip", desk.store.folder.root
    assert run("backup", archive, "--data", root).exit_code == 0
    assert "exists already" in run("backup", archive, "--data", root).output
    assert "not empty" in run("restore", archive, "--data", root).output
    assert run("restore", archive, "--data", tmp_path / "again").exit_code == 0
    original = desk.get("plans/1"), desk.get("plans/1/versions/1/maps/1")
    restored = Desk(tmp_path / "again", name="ann", app=desk.app)
    with restored.store:
        restored.client.cookies = dict(desk.client.cookies)
        assert restored.client.get("/api/plans").status_code == 401
        log_in(restored.client, "pat")
        restored.do("plans/1/analysis")
        assert (restored.get("plans/1"), restored.get("plans/1/versions/1/maps/1")) == original
    content = bytearray(archive.read_bytes())
    content[len(content) // 2] ^= 0xFF
    archive.write_bytes(content)
    assert "damaged" in run("restore", archive, "--data", tmp_path / "third").output
    assert not (tmp_path / "third").exists()
    next(root.glob("files/*/*")).unlink()
    second = run("backup", tmp_path / "second.zip", "--data", root)
    assert second.exit_code == 3 and "lost or changed" in second.output and (tmp_path / "second.zip").exists()


def test_a_folder_of_other_files_is_not_taken_over(tmp_path):
    (tmp_path / "thesis.txt").touch()
    with pytest.raises(InputError, match="holds other files"):
        Store(tmp_path)


def test_samples_fill_a_new_folder_only(desk, linac, tmp_path):
    linac.case(tmp_path / "in", [SQUARE])
    samples.fill(tmp_path / "data", linac.folder, [tmp_path / "in"])
    desk = Desk(tmp_path / "data", app=desk.app)
    with desk.store:
        assert desk.state() == ("pass", None, 1)
    assert "not empty" in run("demo", tmp_path / "demo", "--data", tmp_path / "data").output


@pytest.mark.parametrize("logger", ["pydicom", "pynetdicom.dimse", "uvicorn.error", "py.warnings"])
def test_a_librarys_words_are_withheld(logger):
    error = ValueError("Zebulon")
    record = logging.LogRecord(
        logger, logging.ERROR, "x.py", 7, "bad %s", ("Zebulon",), (ValueError, error, None)
    )
    line = PrivateFormatter().format(record)
    assert "Zebulon" not in line and logger in line and "ValueError" in line


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_real_service_names_no_patient_and_recovers_from_a_full_disk(desk, linac, tmp_path):
    root, patient = desk.store.folder.root, Patient("Zebulon1", "Zebulon^Quist")
    linac.case(tmp_path / "in", [SQUARE], patient=patient, label="Zebulon", name="Zebulon.dcm")
    # pydicom quotes a character set that it does not know.
    edit_dicom(tmp_path / "in/1.dcm", lambda dataset: setattr(dataset, "SpecificCharacterSet", "Zebulon"))
    (watched := tmp_path / "watched").mkdir()
    shutil.move(tmp_path / "in/Zebulon.dcm", watched)
    with Server(root, "--watch", watched) as server, server.client("pat") as client:
        server.printed("case 1: waiting")
        if sys.platform == "linux":  # which can limit another process's files
            import resource

            before = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
            # The image does not fit. A plan does, but its entry in the database does not.
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (20_000, before[1]))
            linac.plan(tmp_path / "other", [SQUARE])
            assert (
                send(server.dicom_port, [tmp_path / "in/1.dcm", tmp_path / "other/plan.dcm"]) == [0xA700] * 2
            )
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, before)
            assert desk.get("files", show="all")["total"] == 1 and len(desk.store.refusals.standing()) == 2
        assert send(server.dicom_port, [tmp_path / "in/1.dcm"]) == [0]
        server.printed("case 1: pass")
        assert "Quist" in client.get("/?q=Zebulon").text
        assert client.get("/plans/Zebulon").status_code == 422
        assert log_in(client, "Zebulon").status_code == 401
        server.process.terminate()
        server.wait_for_end()
    written = (root / "service.log").read_text()
    assert "pydicom at" in written and (os.name != "posix" or server.process.returncode == 0)
    assert "zebulon" not in "".join([*server.lines, written, *map(str, root.rglob("*"))]).lower()
    assert os.name != "posix" or root.stat().st_mode & 0o077 == 0


@pytest.mark.skipif(os.name != "posix", reason="a link needs a privilege on Windows")
def test_a_backup_holds_a_linked_machine_and_a_restore_is_flushed(desk, tmp_path, monkeypatch):
    link, flushed = desk.store.folder.machines / "one", set()
    link.symlink_to(shutil.move(link, tmp_path / "elsewhere"))
    assert run("backup", tmp_path / "backup.zip", "--data", desk.store.folder.root).exit_code == 0
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    assert run("restore", tmp_path / "backup.zip", "--data", tmp_path / "again").exit_code == 0
    assert (tmp_path / "again/machines/one/machine.toml").is_file()
    assert {path.stat().st_ino for path in (tmp_path / "again").rglob("*")} <= flushed
