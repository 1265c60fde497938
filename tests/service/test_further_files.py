"""Logs, doses, structures and CT: taken in by every route, and handed to the same verification."""

import shutil

from clinic import check_of

from epidverify.clinic.intake.watcher import Watcher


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
