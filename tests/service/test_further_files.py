"""Logs, doses, structures and CT: taken in by every route, and handed to the same verification."""

import shutil
from dataclasses import replace

import numpy as np
from clinic import check_of
from patients import box, numbered, prism
from pydicom import uid
from service.harness import SQUARE, send

from epidverify.clinic.analysis.readiness import request_for
from epidverify.clinic.intake.receiver import THIS_COMPUTER, receiving
from epidverify.clinic.intake.watcher import Watcher
from epidverify.clinic.machines.installed import installed_machines
from epidverify.clinic.store.tables import Case
from epidverify.core.plan import Planning
from epidverify.core.structures import BodyOptions, DensityTable
from epidverify.core.volumes import CtVolume, DoseVolume, Voxels
from epidverify.formats.doses.write import write_dose_volume
from epidverify.formats.patients.write import write_ct, write_structures
from epidverify.formats.plans.write import write_plan


def test_real_logs_find_their_plan_by_name_or_by_content_in_any_order(
    desk, real_data, truebeam_machine, tmp_path
):
    shutil.copytree(truebeam_machine, desk.store.folder.machines / "truebeam")
    logs, delivery = real_data / "logs/truebeam", real_data / "truebeam/6x/verify/fence-with-offsets"
    (inbox := tmp_path / "inbox").mkdir()
    own = shutil.copy(next(logs.glob("*PF_error*")), inbox / "renamed")
    shutil.copy(real_data / "logs/elekta/vmat-2017.trf", inbox)
    watcher = Watcher(desk.store, inbox, settle_s=0)
    watcher.scan(), watcher.scan()
    desk.work()
    assert desk.get("files")["total"] == 2 and desk.notices() == []
    desk.upload(delivery)
    desk.work()
    (beam,) = desk.result().beams
    assert [file.file for file in beam.logs[0].files] == ["file 1 (renamed)"] and beam.logs[0].images
    assert desk.state() == ("pass", None, 1) and [file["id"] for file in desk.get("files")["rows"]] == [2]

    assert desk.client.get(f"/api/plans/1/versions/1/figures/log-{beam.number}.png").is_success
    assert f"figures/log-{beam.number}.png" in desk.client.get("/plans/1").text

    (cut := tmp_path / "QA_Fence_Arc_20181220133354.bin").write_bytes(own.read_bytes()[:5000])
    desk.upload(cut)
    desk.work()
    assert check_of(desk.result(2), "other_logs").values["file"] == f"file 5 ({cut.name})"


def test_a_dynalog_is_paired_whenever_its_second_file_comes(desk, real_data):
    for bank in "AB":
        desk.upload(real_data / f"logs/dynalog/{bank}_vmat.dlg")
        desk.work()
        rows = desk.get("files", show="all")["rows"]
        assert {"two files" in row["unplaced_reason"] for row in rows} == {bank == "A"}


def test_the_patients_files_come_by_dicom_and_give_what_verify_gives(desk, linac, tmp_path):
    beams = [
        replace(SQUARE, fractions=2, isocentre_mm=(0.0, 0.0, 0.0), couch_deg=0.0, patient_position="HFS")
    ]
    plan = replace(linac.case(folder := tmp_path / "in", beams), planning=Planning("1.2.3", "1.2.4"))
    write_plan(folder / "plan.dcm", plan)
    write_box(folder, plan)
    (other := tmp_path / "other").mkdir()
    write_box(other, replace(plan, uid="1.5", planning=Planning("1.2.5", "1.2.6")))
    classes = [
        uid.RTPlanStorage,
        uid.RTImageStorage,
        uid.RTDoseStorage,
        uid.RTStructureSetStorage,
        uid.CTImageStorage,
    ]
    with receiving(desk.store, "127.0.0.1", 0, THIS_COMPUTER) as port:
        assert set(send(port, sorted(folder.iterdir()), classes=classes)) == {0}
    assert desk.post("plans/1/patient", densities=["Box 0.5"]).status_code == 400
    assert desk.post("machines/one/practice", desk.boss, density_table="0 0; 1000 1").status_code == 400
    desk.post("machines/one/practice", desk.boss, density_table="-1000 0; 0 1,02; 900 1,5").raise_for_status()
    desk.do("plans/1/patient", densities=["Box = 0,9"])
    table = DensityTable((-1000, 0, 900), (0, 1.02, 1.5), "the clinic's table")
    served, direct = (
        desk.result().patient,
        linac.verify(folder, body=BodyOptions(None, {"Box": 0.9}, table)).patient,
    )
    assert served.has_ct and (served.structures, served.notes) == (direct.structures, direct.notes)
    files = {file["kind"]: file["id"] for file in desk.get("plans/1")["files"]}
    assert sorted(files) == ["ct", "dose", "image", "plan", "structures"] and desk.get("files")["total"] == 0
    assert (
        len(desk.actions(action="received")) == 5
        and "figures/patient.png" in desk.client.get("/plans/1").text
    )
    assert (
        desk.client.get("/api/plans/1/versions/1/figures/patient.png").is_success
        and "Prescription" in desk.pdf_text()
    )

    desk.upload(*other.glob("CT*"), other / "RS.dcm")
    assert desk.state()[0] != "queued" and desk.get("files")["total"] == 2
    desk.do(f"files/{files['ct']}/aside", reason="an older scan")
    assert not desk.result(2).patient.has_ct


def test_a_damaged_ct_slice_is_listed_by_itself_and_a_whole_copy_takes_its_place(desk, passed, tmp_path):
    (folder := tmp_path / "ct").mkdir()
    write_box(folder, replace(passed, planning=Planning("1.2.3", "1.2.4")))
    first, *others = sorted(folder.glob("CT*"))
    (cut := tmp_path / "cut.dcm").write_bytes(first.read_bytes()[:-20])

    def given():
        with desk.store.reading() as session:
            request = request_for(session, session.get_one(Case, 1), installed_machines(desk.store, session))
        return {each.title.partition(" (")[2][:-1] for each in request.inputs}

    desk.upload(cut, *others)
    assert "cut.dcm" in given()
    assert [bool(file["problem"]) for file in desk.get("plans/1")["files"] if file["kind"] == "ct"] == [
        True,
        False,
    ]
    desk.upload(first)
    assert given() == {"plan.dcm", "1.dcm", first.name, *(each.name for each in others)}


def write_box(folder, plan):
    """A small cube of water as CT, structures and dose."""
    mm = np.arange(-30.0, 31, 10)
    grid, frame = Voxels(mm, mm, mm), plan.planning.frame_of_reference
    write_ct(folder, CtVolume(grid, np.zeros(grid.shape, np.int16)), plan)
    shapes = [
        prism(name, kind, [box((-h, h), (-h, h))], mm)
        for name, kind, h in (("Skin", "EXTERNAL", 30), ("Box", "PTV", 10))
    ]
    write_structures(folder / "RS.dcm", numbered(*shapes), plan)
    write_dose_volume(folder / "RD.dcm", DoseVolume(grid, np.full(grid.shape, 2.0)), plan, frame, "", "A TPS")
