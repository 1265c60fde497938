import json

import pytest
from clinic import run

from epidverify.api import demo as api
from epidverify.core.errors import InputError


def test_one_plan_passes_and_one_does_not_and_no_file_is_touched(demo_folder):
    printed = (demo_folder.parent / "printed.txt").read_text("utf-8")
    assert "simulated" in printed
    assert (demo_folder.parent / "machine").read_text() == "the user's own"
    reports = sorted((demo_folder / "reports").glob("*.json"))
    results = {result["verdict"]: result for result in (json.loads(file.read_text()) for file in reports)}
    assert sorted(results) == ["fail", "pass"]
    assert [beam["verdict"] for beam in results["fail"]["beams"]] == ["pass", "fail", "pass"]
    checks = [check for result in results.values() for beam in result["beams"] for check in beam["checks"]]
    assert {check["code"] for check in checks if check["name"] == "commissioning"} == {"sound"}
    assert all(result["simulated"] for result in results.values())
    assert all(str(file.with_suffix(".html")) in printed for file in reports)


def test_the_course_shows_its_loss_of_tissue(demo_folder):
    (report,) = (demo_folder / "course").glob("*.json")
    *others, last = json.loads(report.read_text())
    assert [each["verdict"] for each in others] == ["not_evaluated", "pass", "pass"]
    findings = [finding for beam in last["beams"] for finding in beam["findings"]]
    assert last["verdict"] in ("review", "fail") and "tissue" in {finding["kind"] for finding in findings}
    assert all(finding["values"]["tissue_mm"] < 0 for finding in findings)


def test_a_demo_that_stops_leaves_nothing_and_a_file_is_no_folder(tmp_path, monkeypatch):
    def stopped(folder, progress):
        folder.mkdir()
        raise KeyboardInterrupt

    (tmp_path / "file").touch()
    refused = run("demo", tmp_path / "file")
    assert refused.exit_code == 3 and "name another folder" in refused.stderr
    with pytest.raises(InputError, match="holds files"):
        api.write_samples(tmp_path)
    (tmp_path / "file").unlink()
    monkeypatch.setattr(api, "write_samples", stopped)
    with pytest.raises(KeyboardInterrupt):
        api.demo(tmp_path)
    assert not any(tmp_path.iterdir())
