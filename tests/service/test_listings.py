"""Searching and sorting the worklist, the log by name, and remedies in the pages' own words."""

import ast
import re
from datetime import date, datetime
from pathlib import Path

import pytest
from service.harness import SQUARE

import epidverify
from epidverify.clinic.store.case_files import search_text_of
from epidverify.clinic.store.remedies import for_pages
from epidverify.clinic.store.tables import Case

PEOPLE = [
    ("Smith^John", "12-345", "pass", 99.0),
    ("Müller^Jørn", "777", "fail", 80.0),
    ("O'Brien^王", "8", "waiting", None),
]


@pytest.fixture
def listed(desk):
    with desk.store.writing() as session:
        for day, (name, patient_id, status, rate) in enumerate(PEOPLE, 1):
            row = Case(plan_uid=f"1.2.840.99{day}", patient_key=patient_id, patient_name=name, status=status)
            row.search_text, row.lowest_pass_rate_percent = (
                search_text_of(patient_id, name, "Neck_VMAT"),
                rate,
            )
            row.last_file_at = datetime(2025, 1, day, 23, 59).timestamp()
            session.add(row)
    return lambda **wanted: [row["id"] for row in desk.get("plans", **wanted)["rows"]]


def test_a_search_goes_by_what_is_shown_however_it_is_typed(listed):
    found = {
        "Smith, John": [1],
        "john SMITH": [1],
        "muller": [2],
        "MÜLLER jorn": [2],
        "12345": [1],
        "12-345": [1],
    }
    found |= {
        "obrien": [3],
        "O’Brien": [3],
        "王": [3],
        "neck vmat": [3, 2, 1],
        "840": [],
        "1.2.840.992": [2],
        "%": [],
    }
    assert {text: listed(q=text) for text in found} == found


def test_the_worklist_sorts_and_filters_by_date(listed):
    orders = {"time": [3, 2, 1], "status": [2, 3, 1], "patient": [2, 3, 1], "rate": [2, 1, 3]}
    assert {key: listed(sort=key) for key in orders} == orders
    assert listed(sort="rate", reverse=True) == listed(reverse=True) == [1, 2, 3]
    assert listed(since="2025-01-02", until="2025-01-02") == [2] and listed(since="", until="2025-01-01") == [
        1
    ]


def test_the_log_names_person_patient_plan_and_file_and_filters(desk, passed):
    desk.do("files/1/aside", desk.kim, reason="4")
    desk.do("plans/1/reading", setup_beams=[5, 6])
    (row,) = desk.get("log", user="kim", action="set aside")["rows"]
    names = [row[key] for key in ("patient_id", "patient_name", "plan_label", "file_name", "detail")]
    assert names == ["P1", "Test^Phantom", "Plan", "1.dcm", "because: 4"]
    assert "the setup beams are 5, 6" in desk.client.get("/log").text
    assert desk.actions(q="1.dcm") == [("kim", "set aside"), ("pat", "received")]
    assert ("", "verified") in desk.actions(q="phantom, test", since=str(date.today()))
    assert desk.actions(q="nobody") == desk.actions(until="2020-01-01") == []


def test_a_plans_log_has_all_that_changed_its_verdict(desk, linac, tmp_path):
    linac.case(tmp_path / "in", [SQUARE])
    (image,) = desk.upload(linac.deliver(tmp_path / "stray.dcm", None, SQUARE, machine_name="Room 2"))
    desk.upload(tmp_path / "in/plan.dcm")
    desk.work()
    desk.do("machines/one/names", desk.kim, names=["Room 2"])
    desk.do("machines/one/criteria", desk.boss, pass_percent=97)
    desk.do(f"files/{image}/aside", reason="a test")
    desk.do("machines/one/criteria", desk.boss, pass_percent=98)
    assert [action for _, action in desk.actions(plan=1)][::-1] == [
        *["received"] * 2,
        *("set a machine's other names", "verified", "changed a machine's criteria", "set aside", "verified"),
    ]


def test_no_message_that_the_service_can_show_names_an_option_of_a_command():
    source, left = Path(epidverify.__file__).parent, set()
    for package in ("formats", "machine", "match", "verify", "commission", "patient", "diagnose", "predict"):
        for file in (source / package).rglob("*.py"):
            text = file.read_text("utf-8")
            tree = ast.parse(text) if re.search(r"[ \"(]--[a-z]", text) else ast.Module([], [])
            docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
            for node in ast.walk(tree):
                if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                    left |= set(re.findall(r" (--[a-z-]+)", for_pages(f"{node.value}1")))
    # These are for the commissioning plan and for arrays, which the service does not offer.
    assert left == {"--out", "--array-factor"}
