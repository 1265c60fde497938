"""The record-and-verify system, played by Orthanc from Debian on loopback, and the folder for reports."""

import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager, nullcontext
from io import BytesIO

import httpx2
import pytest
from pydicom import dcmread
from pypdf import PdfReader
from service.harness import SQUARE, overdose

from epidverify.clinic.exchange.courier import Courier, Links
from epidverify.clinic.exchange.peer import Peer, PeerFailed
from epidverify.clinic.intake.receiver import THIS_COMPUTER, TITLE, receiving
from epidverify.core.plan import Patient
from epidverify.formats.plans.write import item

ORTHANC = shutil.which("Orthanc") or shutil.which("Orthanc", path="/usr/sbin")
needs_orthanc = pytest.mark.skipif(not ORTHANC, reason="Orthanc is not installed")


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextmanager
def orthanc(folder, ports, service_port):
    """Its REST API. Orthanc cannot be bound to one address, so it answers only callers on this computer."""
    settings = {
        "StorageDirectory": str(folder / "orthanc"),
        "IndexDirectory": str(folder / "orthanc"),
        "DicomAet": "ARIA",
        "DicomPort": ports[0],
        "HttpPort": ports[1],
        "HttpThreadsCount": 2,
        "RemoteAccessAllowed": False,
        "DicomCheckModalityHost": True,
        "DicomAlwaysAllowEcho": False,
        "DicomAlwaysAllowStore": False,
        "DicomModalities": {"service": [TITLE, "127.0.0.1", service_port]},
    }
    (folder / "orthanc.json").write_text(json.dumps(settings))
    with subprocess.Popen([ORTHANC, folder / "orthanc.json"], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Orthanc has started" in line for line in process.stderr), "Orthanc did not start"
            with httpx2.Client(base_url=f"http://127.0.0.1:{ports[1]}", trust_env=False) as client:
                yield client
        finally:
            process.kill()


def drain(courier):
    while courier.step():
        pass


def transfers(desk):
    return [(row["status"], row["tries"]) for row in desk.get("transfers")["rows"]]


def test_nothing_is_fetched_or_sent_by_default(desk, approved):
    assert desk.post("transfers", patient_id="P1").status_code == 409 and transfers(desk) == []
    assert "/transfers" not in desk.client.get("/").text


@needs_orthanc
def test_a_patients_files_are_fetched_and_no_others(desk, linac, tmp_path):
    ports = free_ports(2)
    with (
        receiving(desk.store, "127.0.0.1", 0, THIS_COMPUTER) as port,
        orthanc(tmp_path, ports, port) as archive,
    ):
        for patient_id in ("P1", "P11"):
            linac.case(tmp_path / patient_id, [SQUARE], patient=Patient(patient_id, "Name"))
            for file in (tmp_path / patient_id).iterdir():
                archive.post("/instances", content=file.read_bytes()).raise_for_status()
        courier = Courier(desk.store, Links(archive=Peer("ARIA", "127.0.0.1", ports[0], TITLE)))
        asked = [
            desk.post("transfers", patient_id=each).status_code for each in ("P1*", "", "P1", " P1", "P2")
        ]
        assert asked == [400, 400, 202, 202, 202]
        drain(courier)
        assert transfers(desk) == [("done", 1)] * 2
        desk.post("transfers", patient_id="P11").raise_for_status()
        drain(Courier(desk.store, Links(archive=Peer("ARIA", "127.0.0.1", ports[0], "UNKNOWN"))))
        assert transfers(desk)[0] == ("queued", 1)
    desk.work()
    assert [file["patient_id"] for file in desk.get("files", show="all")["rows"]] == ["P1"] * 2
    assert desk.state() == ("pass", None, 1)


@needs_orthanc
def test_a_decided_report_is_sent_once_the_system_is_back_even_after_a_restart(desk, passed, tmp_path):
    ports = free_ports(3)
    links = Links(reports_to=Peer("ARIA", "127.0.0.1", ports[0], TITLE))
    courier = Courier(desk.store, links)
    desk.decide().raise_for_status()
    drain(courier)
    assert (
        transfers(desk) == [("queued", 1)] and 'href="/transfers">Transfers</a>.' in desk.client.get("/").text
    )
    with orthanc(tmp_path, ports, ports[2]) as archive:
        archive.post("/instances", content=(tmp_path / "in/plan.dcm").read_bytes()).raise_for_status()
        drain(Courier(desk.store, links))
        assert transfers(desk) == [("done", 2)] and len(archive.get("/studies").json()) == 1
        (instance,) = archive.post(
            "/tools/find", json={"Level": "Instance", "Query": {"Modality": "DOC"}}
        ).json()
        pdf = archive.get(f"/instances/{instance}/pdf").raise_for_status().content
        (sent := tmp_path / "sent.dcm").write_bytes(archive.get(f"/instances/{instance}/file").content)
    assert "Version 1: APPROVED" in PdfReader(BytesIO(pdf)).pages[0].extract_text()
    assert dcmread(sent).SourceInstanceSequence[0].ReferencedSOPInstanceUID == passed.uid
    if shutil.which("dciodvfy"):
        assert "Error" not in subprocess.run(["dciodvfy", sent], capture_output=True, text=True).stderr


def test_a_report_goes_to_the_folder_and_is_followed_by_word_that_it_is_out_of_date(
    desk, linac, passed, tmp_path
):
    courier = Courier(desk.store, Links(report_folder=(folder := tmp_path / "share")))
    desk.decide().raise_for_status()
    drain(courier)
    assert transfers(desk) == [("queued", 1)] and not folder.exists()
    folder.mkdir()
    desk.do("transfers/1/retry")
    drain(courier)
    desk.upload(linac.deliver(tmp_path / "again.dcm", passed, SQUARE, overdose))
    desk.work()
    drain(courier)
    names = sorted(file.name.rpartition("_")[0] for file in folder.iterdir())
    assert names == ["report_P1_Plan_version-1_APPROVED", "report_P1_Plan_version-1_OUT-OF-DATE"]
    assert (
        desk.actions(plan=1).count(("pat", "sent a report")) == 1 and desk.client.get("/transfers").is_success
    )


def test_an_approval_is_not_the_last_word_while_the_plan_has_no_verdict(desk, passed, tmp_path, monkeypatch):
    monkeypatch.setattr("epidverify.clinic.exchange.courier.pdf_report", lambda *_: b"%PDF")
    courier = Courier(desk.store, Links(report_folder=tmp_path))
    desk.decide().raise_for_status()
    drain(courier)
    (cut := tmp_path / "changed.dcm").write_bytes((tmp_path / "in/plan.dcm").read_bytes()[:-41])
    (number,) = desk.upload(cut)
    for _ in range(2):
        desk.do("machines/one/names", names=["Room 2"])  # It looks at the waiting plan again.
        drain(courier)
    assert desk.state()[0] == "waiting"
    desk.do(f"files/{number}/aside", reason="a failed copy")
    drain(courier)
    assert [row["note"].split(", ")[1] for row in desk.get("transfers")["rows"]] == [
        "out of date",
        "approved",
    ]


@pytest.mark.parametrize("lacking", ["StudyInstanceUID", "SeriesInstanceUID"])
def test_an_answer_without_its_uid_is_never_asked_for(monkeypatch, lacking):
    answer = item(PatientID="P1", StudyInstanceUID="1.2", SeriesInstanceUID="1.3", Modality="RTPLAN")
    setattr(answer, lacking, "")
    monkeypatch.setattr(Peer, "_association", lambda *_: nullcontext())
    monkeypatch.setattr(Peer, "_find", lambda *_, **__: [answer])
    monkeypatch.setattr(Peer, "_move", lambda *_, **__: 1)
    with pytest.raises(PeerFailed, match=lacking):
        Peer("ARIA", "127.0.0.1", 1, TITLE).fetch("P1", ["RTPLAN"])
