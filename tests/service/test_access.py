"""Who may do what, tested over the application's own table of routes."""

import csv
import re
import time
from dataclasses import replace
from io import StringIO
from pathlib import Path

import pytest
from clinic import run
from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient
from service.harness import PASSWORD, SQUARE, log_in
from service.ward import Ward

from epidverify.clinic.machines.labels import groups_of
from epidverify.clinic.store.database import Store
from epidverify.core.criteria import Criteria
from epidverify.core.plan import Patient
from epidverify.machine.seal import dotted_keys

WAYS_IN = {("GET", "/login"), ("GET", "/setup"), ("POST", "/api/login"), ("POST", "/api/setup")}
VALUES = {"machine": "one", "name": "pat", "report": "none.html"}


def routes(app):
    table = {(method, route.path) for route in iter_route_contexts(app.routes) for method in route.methods}
    assert len(table) > 40 and table > WAYS_IN
    return sorted(table - WAYS_IN)


def filled(path):
    return re.sub(
        r"\{(\w+)\}", lambda name: VALUES.get(name[1], "1"), path.replace("/static/{name}", "/static/maps.js")
    )


def changes(app):
    return [filled(path) for method, path in routes(app) if method not in ("GET", "HEAD")]


def test_every_route_refuses_whoever_is_not_logged_in(desk, approved):
    ended = desk.account("gone", "administrator")
    cookies = dict(ended.cookies)
    ended.post("/api/logout").raise_for_status()
    ended.cookies.update(cookies)
    for client in (desk.stranger(), ended):
        for method, path in routes(desk.app):
            answer = client.request(method, filled(path))
            redirected = answer.status_code == 303 and answer.headers["location"].startswith("/login")
            assert answer.status_code == 401 or redirected, path


def test_a_viewer_reads_and_changes_nothing(desk, passed):
    viewer = desk.account("vi", "viewer")
    for path in set(changes(desk.app)) - {"/api/logout", "/api/password"}:
        assert viewer.post(path, json={"decision": "approved"}).status_code == 403, path
    assert desk.state() == ("pass", None, 1)
    assert 'id="decide"' not in viewer.get("/plans/1").raise_for_status().text
    assert 'id="decide"' in desk.client.get("/plans/1").text


def test_a_physicist_cannot_do_an_administrators_work(desk):
    theirs = ["accounts", "accounts/pat", "techniques", "techniques/x/removal", "jobs/1/draft"]
    theirs += [f"machines/one/{form}" for form in ("criteria", "practice", "title", "retirement", "restore")]
    assert {desk.post(path).status_code for path in theirs} == {403}
    desk.do("machines/one/criteria", desk.boss, pass_percent=97)
    assert desk.get("machines")[0]["machine"]["criteria"]["pass_percent"] == 97
    assert desk.get("log")["rows"][0]["detail"] == "one: Pass from (% of points) from 95 to 97"


def test_every_change_needs_the_token_and_this_origin(desk):
    for path in changes(desk.app):
        for headers in ({"X-CSRF-Token": "wrong"}, {"Origin": "http://localhost:9"}, {"Origin": "null"}):
            assert desk.client.post(path, json={}, headers=headers).status_code == 403, path
    assert desk.stranger().post("/api/login", json={"name": "pat", "password": PASSWORD}).status_code == 403


def test_another_host_name_is_refused(desk):
    for path in ("/", "/login", "/api/plans"):
        assert desk.client.get(path, headers={"Host": "localhost.example.test"}).status_code == 400
    assert desk.client.get("/", headers={"Host": "127.0.0.1:8080"}).status_code == 200


def test_the_first_account_needs_the_code_and_is_made_once(desk, tmp_path, monkeypatch):
    with Store(tmp_path / "data") as desk.app.state.store:
        monkeypatch.setattr(desk.app.state, "setup_code", "printed")
        client = TestClient(desk.app, "http://localhost", headers={"X-CSRF-Token": "-"})

        def set_up(name, code, password=PASSWORD):
            return client.post("/api/setup", json={"name": name, "password": password, "code": code})

        assert "printed" not in client.get("/setup").text.replace("</code> printed", "")
        assert [set_up("boss", code).status_code for code in ("", "wrong", "é")] == [403] * 3
        assert set_up("boss", "printed", "short").status_code == 400
        answer = set_up("boss", "printed")
        assert answer.json()["role"] == "administrator"
        assert re.search("HttpOnly.*SameSite=strict", answer.headers["set-cookie"])
        assert set_up("second", "printed").status_code == 409


def test_wrong_passwords_pause_an_account_for_a_time(desk, monkeypatch):
    client = desk.stranger()
    assert [log_in(client, "PAT", "wrong").status_code for _ in range(6)] == [401] * 5 + [429]
    assert log_in(client, "pat").status_code == 429
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 16 * 60)
    assert log_in(client, "pat").status_code == 200


def test_sessions_can_be_revoked_and_expire(desk, monkeypatch):
    boss = desk.boss
    boss.post("/api/accounts/pat", json={}).raise_for_status()
    assert desk.client.get("/api/plans").status_code == 401
    boss.post("/api/accounts/pat", json={"enabled": False}).raise_for_status()
    assert log_in(desk.stranger(), "pat").status_code == 401
    assert boss.post("/api/accounts/boss", json={"role": "viewer"}).status_code == 409
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 13 * 3600)
    assert boss.get("/api/plans").status_code == 401


def test_accounts_from_the_command_line(desk):
    from typer.testing import CliRunner

    from epidverify.cli.main import app

    data = ["--data", str(desk.store.folder.root)]
    added = CliRunner().invoke(app, ["accounts", "add", "Ann", "--role", "viewer", *data], f"{PASSWORD}\n")
    assert added.exit_code == 0 and log_in(ann := desk.stranger(), "ann").is_success
    assert run("accounts", "change", "ann", "--disable", *data).exit_code == 0
    assert ann.get("/api/plans").status_code == 401
    assert "ann: viewer, disabled" in run("accounts", "list", *data).output


@pytest.mark.filterwarnings("ignore:The number of PN components")
def test_markup_and_formulas_stay_text(desk, linac, tmp_path):
    markup, formula = "<img src=x onerror=alert(1)>\"'{{7*7}}", "=1+1;=<i>2"
    beam = replace(SQUARE, name=markup)
    plan = linac.case(tmp_path / "in", [beam], patient=Patient(markup, f"{formula}{markup}"), label=formula)
    linac.deliver(tmp_path / "in/stray.dcm", plan, beam, plan_uid="1.2.3")
    desk.upload(tmp_path / "in")
    desk.work()
    desk.decide(comment=markup).raise_for_status()
    ward = Ward(desk, linac, tmp_path / "in", plan).begin()
    ward.give(1, plan_uid="1.2.3")
    ward.review(ward.fractions()[0], comment=markup).raise_for_status()
    desk.do("machines/one/names", names=[markup])
    desk.do("machines/one/title", desk.boss, title=markup[:40])
    desk.do("techniques", desk.boss, name="T", rule={"label_words": [markup]})
    pages = [filled(path) for _, path in routes(desk.app) if not path.startswith(("/api", "/static"))]
    texts = {page: desk.client.get(page, params={"q": markup}).raise_for_status().text for page in pages}
    for page, text in texts.items():
        assert not re.search(r"<img src=x|<i>|(src|href)=\"(https?:)?//", text), page
    for page in ("/", "/plans/1", "/files", "/files/1", "/log", "/machines", "/techniques", "/courses/1"):
        assert "&lt;img src=x onerror=alert(1)&gt;&#34;&#39;{{7*7}}" in texts[page], page
    table = desk.client.get("/api/trends/1/beams.csv").content.decode("utf-8-sig")
    (row,) = csv.DictReader(StringIO(table))
    assert row["label"] == "'=1+1,=<i>2" and "img" not in table
    assert desk.get("plans", q="%")["total"] == 0 and desk.get("plans", q="ONERROR =1+1")["total"] == 1


@pytest.mark.parametrize(
    "path",
    ["/plans/9", f"/plans/{10**30}", "/api/plans/1/versions/1", "/courses/1", "/machines/x", "/static/x"],
)
def test_what_does_not_exist_gets_a_message(desk, path):
    answer = desk.client.get(path)
    assert answer.status_code == 404 and "here is no" in answer.text


def test_every_route_of_the_api_is_documented(desk):
    manual = (Path(__file__).parents[2] / "docs/service-api.md").read_text(encoding="utf-8")
    for path, methods in desk.get("openapi.json")["paths"].items():
        for method in methods:
            assert f"`{method.upper()} {path.removeprefix('/api')}`" in manual


def test_a_physicist_cannot_bring_criteria_in_with_a_machine(desk, linac):
    settings = (linac.folder / "machine.toml").read_text(encoding="utf-8").replace('"Linac"', '"Other"')
    loose = settings.replace("dose_percent = 3.0", "dose_percent = 30.0").encode()
    form = {"data": {"machine": "two"}, "files": {"file": loose}}
    assert desk.client.post("/api/machines", **form).status_code == 403
    assert desk.boss.post("/api/machines", **form).status_code == 200


def test_every_limit_is_shown_to_all_and_is_in_the_administrators_form(desk):
    limits = set(dotted_keys(Criteria().model_dump()))
    for client, may_set in ((desk.client, False), (desk.boss, True)):
        form = client.get("/machines/one").text.partition('id="criteria"')[2].partition("</section>")[0]
        assert set(re.findall(r' name="([\w.]+)"', form)) == limits
        assert ('method="post"' in form, " disabled" in form) == (may_set, not may_set)


def test_every_limit_has_a_label():
    limits = [limit for group in groups_of(Criteria()) for limit in group.fields]
    assert [limit.name for limit in limits if limit.name.endswith(limit.label)] == []


@pytest.mark.parametrize(
    ("path", "change", "again"),
    [
        ("accounts/kim", {"enabled": False}, {"role": "viewer", "enabled": True}),
        ("machines/one/criteria", {"pass_percent": 97}, {"coverage_percent": 98}),
        ("machines/one/practice", {"second_person": True}, {}),
        ("machines/one/names", {"names": ["A"]}, {"names": ["B"]}),
        ("machines/one/title", {"title": "A"}, {"title": "B"}),
        ("files/1/aside", {"reason": "couch"}, {"reason": "other"}),
        ("plans/1/reading", {"quality": "6x"}, {}),
        ("plans/1/machine", {"machine": "one"}, {}),
        ("plans/1/comparison", {"correct_drift": True}, {}),
        ("trends/1/baseline", {"start": "2025-01-01"}, {}),
    ],
)
def test_a_form_that_another_has_saved_since_is_refused(desk, passed, path, change, again):
    page = {"files": "plans/1", "machines": "machines/one", "plans": "plans/1"}.get(
        kind := path.split("/")[0], kind
    )
    (shown,) = re.findall(rf'action="/api/({path}\?seen=\w+)"', desk.boss.get(f"/{page}").text)
    assert [desk.post(shown, desk.boss, **body).status_code for body in (change, again)] == [204, 409]
