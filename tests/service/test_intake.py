"""The receiver, the watched folder and uploads."""

import errno
import os
import shutil
import socket
import ssl
import subprocess
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import httpx2
import pytest
from clinic import run
from service.harness import SQUARE, STRIP, association, overdose, send
from sqlalchemy import event

from epidverify.clinic.intake.receiver import THIS_COMPUTER, Sender, receiving
from epidverify.clinic.intake.watcher import Watcher
from epidverify.clinic.service import Settings, running
from epidverify.clinic.store.refusals import Refusals
from epidverify.core.errors import InputError


@pytest.fixture
def files(linac, tmp_path):
    linac.case(tmp_path / "in", [SQUARE, STRIP])
    return sorted((tmp_path / "in").iterdir())


@pytest.fixture
def port(desk):
    with receiving(desk.store, "127.0.0.1", 0, THIS_COMPUTER) as port:
        yield port


def test_four_senders_of_the_same_files_give_one_result(desk, port, files):
    with ThreadPoolExecutor(4) as senders:
        assert list(senders.map(send, [port] * 4, [files] * 4)) == [[0, 0, 0]] * 4
    desk.work()
    assert desk.state() == ("pass", None, 1) and desk.get("files", show="all")["total"] == 3


@pytest.mark.parametrize(
    ("allowed", "called", "admitted"),
    [
        ("127.0.0.1", "EPIDVERIFY", True),
        ("LINAC@127.0.0.0/8", "EPIDVERIFY", True),
        ("OTHER@127.0.0.1", "EPIDVERIFY", False),
        ("LINAC@127.0.0.2", "EPIDVERIFY", False),
        ("127.0.0.1", "ELSEWHERE", False),
    ],
)
def test_only_listed_senders_are_answered(desk, allowed, called, admitted):
    with (
        receiving(desk.store, "127.0.0.1", 0, [Sender.parse(allowed)]) as port,
        association(port, called=called) as link,
    ):
        assert link.is_established == admitted
        assert link.send_c_echo().Status == 0 if admitted else link.is_rejected


@pytest.fixture
def listen(desk):
    """Listens to the database's engine, which the tests share, until the end of this one."""
    with ExitStack() as stack:

        def add(name, listener):
            event.listen(desk.store.engine, name, listener)
            stack.callback(event.remove, desk.store.engine, name, listener)

        yield add


def test_a_file_is_flushed_before_it_is_recorded(desk, port, files, listen, monkeypatch):
    steps, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: (steps.append(os.fstat(descriptor).st_ino), fsync(descriptor))
    )
    listen("commit", lambda _: steps.append("commit"))
    assert send(port, files[:1]) == [0]
    (stored,) = desk.store.folder.root.glob("files/*/*")
    assert (steps[0], steps[-1]) == (stored.stat().st_ino, "commit")
    assert os.name != "posix" or stored.parent.stat().st_ino in steps
    with desk.store.engine.connect() as connection:
        assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2


def test_a_full_disk_gives_the_sender_a_failure(desk, port, files, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert send(port, files[:1]) == [0xA700]
        assert (
            desk.client.post("/api/files", files={"files": ("1.dcm", files[0].read_bytes())}).status_code
            == 507
        )
    assert desk.get("files", show="all")["total"] == 0 and not list(desk.store.folder.unfinished.iterdir())
    assert "No space left" in desk.client.get("/").text
    assert send(port, files[1:]) == [0, 0] and desk.notices() == ["refused"]
    assert send(port, files[:1]) == [0] and desk.notices() == []


def test_a_full_database_gives_the_sender_a_failure(desk, port, linac, listen, tmp_path):
    desk.store.engine.dispose()
    listen("connect", lambda database, _: database.execute("PRAGMA max_page_count=1"))
    statuses = []
    while 0xA700 not in statuses and len(statuses) < 60:
        linac.plan(tmp_path, [replace(SQUARE, number=number, name="N" * 60) for number in range(9)])
        statuses += send(port, [tmp_path / "plan.dcm"])
    assert statuses[-1] == 0xA700 and desk.get("files", show="all")["total"] == statuses.count(0)
    assert desk.notices() == ["refused"]


def test_an_archive_is_unpacked_and_other_files_are_ignored(desk, files, tmp_path):
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.writestr("notes.txt", "not DICOM")
        for file in files:
            archive.write(file, f"../{file.name}")
    assert desk.upload(tmp_path / "export.zip") == [1, 2, 3, None]


def test_an_ignored_file_stays_listed_once_with_its_cause(desk, tmp_path):
    (inbox := tmp_path / "inbox").mkdir()
    (inbox / "notes.txt").write_text("not DICOM")
    (table := tmp_path / "scale-factors.csv").write_text("file,scale_factor")
    assert desk.upload(table, table) == [None, None]
    watcher = Watcher(desk.store, inbox, settle_s=0)
    watcher.scan(), watcher.scan()
    rows = desk.get("files", show="ignored")["rows"]
    assert [(row["name"], row["source"]) for row in rows] == [
        ("notes.txt", "the watched folder"),
        ("scale-factors.csv", "an upload by pat"),
    ]
    assert len({row["problem"] for row in rows} - {""}) == 2 and desk.notices() == []
    assert "notes.txt" in desk.client.get("/files").text and desk.client.get("/files/1").is_success
    assert run("backup", tmp_path / "backup.zip", "--data", desk.store.folder.root).exit_code == 0


def test_a_later_delivery_in_a_tar_is_judged(desk, approved, linac, tmp_path):
    later = linac.deliver(tmp_path / "later/1.dcm", approved, SQUARE, overdose)
    desk.upload(Path(shutil.make_archive(tmp_path / "export", "gztar", later.parent)))
    desk.work()
    assert desk.state() == ("fail", None, 2)


@pytest.mark.parametrize(
    ("name", "content", "cause", "may_be_delivery"),
    [
        ("export", b"7z\xbc\xaf\x27\x1c", "7z archives", True),
        ("export.zip", b"", "damaged", True),
        ("export.zip", b"PK\x05\x06" + bytes(18), "holds no files", False),
        ("RI.dcm", b"export failed", "holds text", False),
        ("RI.1.2.3.4", b"\x01\x02 garbled", "DICOM", True),
    ],
    ids=["7z", "no bytes", "no files", "text", "garbled"],
)
def test_a_failed_export_is_listed_with_its_cause(desk, approved, name, content, cause, may_be_delivery):
    (receipt,) = desk.client.post("/api/files", files={"files": (name, content)}).json()
    desk.work()
    assert (receipt["name"], receipt["outcome"], desk.state()) == (name, "stored", ("pass", "approved", 1))
    assert desk.notices() == ["nameless_file"] * may_be_delivery
    assert cause in receipt["problem"] and cause in desk.client.get("/files").text


def test_the_watched_folder_is_read_once_and_left_as_it_is(desk, files, tmp_path):
    whole = files[0].read_bytes()
    files[0].write_bytes(whole[:100])
    watcher = Watcher(desk.store, tmp_path / "in", settle_s=0)
    watcher.scan()
    assert desk.get("files", show="all")["total"] == 0
    watcher.scan()
    desk.work()
    assert desk.state() == ("waiting", None, 0)
    files[0].write_bytes(whole)
    for each in (watcher, watcher, restarted := Watcher(desk.store, tmp_path / "in", settle_s=0), restarted):
        each.scan()
    desk.work()
    assert desk.state() == ("pass", None, 1)
    assert desk.get("files", show="all")["total"] == 4 and all(file.exists() for file in files)
    shutil.rmtree(tmp_path / "in")
    watcher.scan()
    assert desk.notices() == ["held_up"]


def test_one_empty_file_being_finished_does_not_excuse_another(desk, files, tmp_path):
    whole, watcher = files[0].read_bytes(), Watcher(desk.store, tmp_path / "in", settle_s=0)
    (tmp_path / "in/failed.dcm").touch()
    for content in (b"", whole):
        files[0].write_bytes(content)
        watcher.scan()
        watcher.scan()
    desk.work()
    assert desk.state() == ("pass", None, 1) and desk.notices() == ["nameless_file"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "need TLS"),
        ({"dicom_host": "0.0.0.0"}, "--allow-sender"),
        ({"dicom_host": "0.0.0.0", "senders": ["127.0.0.1"]}, "needs TLS"),
        ({"senders": ["linac"]}, "not a sender"),
        ({"fetch_from": "127.0.0.1:104"}, "TITLE@HOST:PORT"),
    ],
)
def test_unsafe_settings_are_refused_before_anything_is_made(tmp_path, options, message):
    with pytest.raises(InputError, match=message), running(Settings(tmp_path / "data", **options)):
        pass
    assert not (tmp_path / "data").exists()


# pynetdicom complains if it is shut down while the silent caller is still connected.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the test's certificate")
def test_pages_and_dicom_over_tls(tmp_path, files):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=certificate)
    settings = Settings(tmp_path / "data", port=0, dicom_port=0, certificate=certificate, key=key)
    with running(settings) as service:
        (pages := threading.Thread(target=service.serve_pages)).start()
        try:
            first = {"name": "boss", "password": "x" * 12, "code": service.setup_url.partition("#")[2]}
            with httpx2.Client(
                verify=trust, trust_env=False, headers={"X-CSRF-Token": "-"}, timeout=60
            ) as client:
                assert "Secure" in client.post(f"{service.url}/api/setup", json=first).headers["set-cookie"]
        finally:
            service.stop()
            pages.join()
        with pytest.raises(InputError, match="already running"), running(settings):
            pass
        (identity := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)).load_cert_chain(certificate, key)
        with receiving(service.store, "127.0.0.1", 0, THIS_COMPUTER, identity) as port:
            silent = socket.create_connection(("127.0.0.1", port))
            with silent:
                assert send(port, files[:1], tls_args=(trust, "127.0.0.1")) == [0]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), ZeroDivisionError()])
def test_the_api_and_the_pdf_warn_of_a_refused_file(desk, approved, port, tmp_path, monkeypatch, error):
    def warned():
        lists = desk.get("plans")["warnings"], desk.get("plans/1")["warnings"]
        return {*map(bool, lists), "latest delivery" in desk.pdf_text()}

    with monkeypatch.context() as patch:
        patch.setattr("epidverify.clinic.intake.receiver.take", Mock(side_effect=error))
        assert send(port, [tmp_path / "in/1.dcm"]) != [0]
    assert warned() == {True}
    assert send(port, [tmp_path / "in/1.dcm"]) == [0] and warned() == {False}
    assert {("", "received a refused file"), ("", "refused a file")} <= set(desk.actions())


@pytest.mark.parametrize("failing", ["write_text", "touch"])
def test_a_refusal_outlasts_a_restart_until_it_is_dismissed(desk, failing, monkeypatch):
    refusals = desk.store.refusals
    with monkeypatch.context() as patch:
        patch.setattr(Path, failing, Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        refusals.add("1.2.3", "LINAC", "full")
        (first,) = desk.get("plans")["notices"]
        assert len(Refusals(desk.store.folder.refusals).standing()) == (failing == "write_text")
    refusals.add("1.2.4", "LINAC", "full")
    monkeypatch.setattr(desk.store, "refusals", Refusals(desk.store.folder.refusals))
    assert len(desk.store.refusals.standing()) == 2
    (both,) = desk.get("plans")["notices"]
    tries = [(first, "they were test images"), (both, " "), (both, "they were test images")]
    answers = [desk.post(f"notices/{notice['key']}/dismissal", reason=reason) for notice, reason in tries]
    assert [answer.status_code for answer in answers] == [409, 400, 204]
    assert desk.notices() == [] and desk.actions()[0] == ("pat", "dismissed a warning")
