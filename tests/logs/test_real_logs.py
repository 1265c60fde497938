"""The real logs. benchmarks/logs.py compares every sample of them with pylinac and pymedphys."""

import random

import pytest

from epidverify.api.logs import check_logs, judge_inventory
from epidverify.core.criteria import Criteria
from epidverify.formats.discovery import discover
from epidverify.formats.logs.marks import name_hints
from epidverify.match import match_images
from epidverify.match.logs import with_logs

FOLDERS = ("6x/commission", "6x/hard", "6x/verify/dose-rate", "6x/verify/fence-with-offsets")
FOLDERS += ("6x/verify/arc-fence-2018-10-12", "6fff/commission", "6fff/verify/dose-rate")


def test_renamed_logs_find_their_plan_beam_and_image(real_data, tmp_path):
    files = sorted((real_data / "logs" / "truebeam").iterdir())
    # Each takes the name of another, with its wrong beam and time.
    names = random.Random(0).sample([file.name for file in files], len(files))
    own_time = {}
    for file, name in zip(files, names, strict=True):
        (tmp_path / name).write_bytes(file.read_bytes())
        own_time[str(tmp_path / name)] = name_hints(file.name)[1]
    found = discover([tmp_path, *(real_data / "truebeam" / folder for folder in FOLDERS)])
    matching = with_logs(match_images(found.plans, found.images), found.logs, found.problems, 2)
    apart_s = [
        (delivery.taken_at - own_time[logged.facts.name]).total_seconds()
        for plan in matching.plans
        for beam in plan.beams
        for delivery in (*beam.earlier, beam.latest)
        for logged in delivery.logs
    ]
    assert len(apart_s) == 17 and 23 < min(apart_s) < max(apart_s) < 74
    results = [each.result for each in judge_inventory(found, Criteria())]
    assert [(result.verdict, result.findings) for result in results] == [("pass", ())] * 17
    assert max(result.leaf_max_mm for result in results) < 0.11


def test_the_stopped_log_is_not_of_another_days_stop(real_data):
    paths = [real_data / "logs" / "truebeam-stopped", real_data / "truebeam/6x/faults/interrupted"]
    result, _other_beam = check_logs(paths)
    assert (result.verdict, round(result.delivered_mu, 2), result.planned_mu) == ("review", 111.83, 120)
    found = discover(paths)
    beam = with_logs(match_images(found.plans, found.images), found.logs, (), 2).plans[0].beams[0]
    assert (beam.latest.logs, len(beam.other_logs)) == ((), 1)


def test_the_log_names_the_three_leaves_with_offsets(real_data):
    (log,) = (real_data / "logs" / "truebeam").glob("*PF_error*")
    (result,) = check_logs([log, real_data / "truebeam/6x/faults/leaf-offsets"])
    found = {(finding.side, finding.leaf_pair): finding.value for finding in result.findings}
    assert found == pytest.approx({("X1", 30): -0.5, ("X2", 30): -0.5, ("X1", 35): -0.5}, abs=0.01)


def test_a_trf_finds_its_three_beams(real_data):
    results = check_logs(
        [real_data / "logs/elekta/three-fields.trf", real_data / "plans/monaco-fraction-groups.dcm"]
    )
    assert [(result.number, result.delivered_mu, result.verdict) for result in results] == [
        (4, 185.3, "pass"),
        (5, 170.6, "pass"),
        (6, 119.6, "pass"),
    ]


def test_the_logs_without_plans_pass(real_data):
    results = check_logs([real_data / "logs" / name for name in ("dynalog", "elekta", "other-varian")])
    assert [result.verdict for result in results] == ["pass"] * 9
