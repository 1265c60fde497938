"""The pages as people use them, in one real browser. The last test is the clinic's day, with real files."""

import os
import shutil
import subprocess
import sysconfig
from dataclasses import replace
from itertools import combinations

import pytest
from pypdf import PdfReader
from service.browser import CHROMIUM, browser_page, click_on_plot, log_in_at, served
from service.harness import PASSWORD, SQUARE, STRIP, WHY, Server
from service.ward import Ward

from epidverify.clinic.web.gate import COOKIE
from epidverify.core.plan import Patient

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")
# pynetdicom installs a storescu of its own beside Python.
_ELSEWHERE = [folder for folder in os.get_exec_path() if folder != sysconfig.get_path("scripts")]
STORESCU = shutil.which("storescu", path=os.pathsep.join(_ELSEWHERE))
_NO_PLOTS = "Plotly = { newPlot: () => new Promise(() => {}), purge() {} }"
# Keeps what a trend's chart is given, and draws nothing.
_KEPT_PLOTS = """Plotly = { purge() {}, newPlot(plot, [trace]) {
  Object.assign(plot, { trace, on(_, act) { plot.clicked = act; plot.dataset.plotted = ""; } });
  return plot.id?.startsWith("chart-") ? undefined : new Promise(() => {});
} }"""


@pytest.fixture(scope="module")
def browser():
    with browser_page() as opened:
        yield opened


@pytest.fixture
def page(browser):
    page, faults = browser
    yield page
    page.goto("about:blank")
    page.unroute_all()
    seen, faults[:] = list(faults), []
    assert seen == []


@pytest.fixture
def visit(desk, page):
    """Opens a page of the desk's service as the administrator. Plotly takes long to load, and is left out."""
    page.route("**/plotly.js*", lambda route: route.fulfill(body=_NO_PLOTS, content_type="text/javascript"))
    with served(desk.app) as url:
        page.context.add_cookies([{"name": COOKIE, "value": desk.boss.cookies[COOKIE], "url": url}])
        yield lambda path: page.goto(url + path)
        page.goto("about:blank")


def press(page, name, says=None):
    """Click the button, and wait for what the page says to it."""
    page.get_by_role("button", name=name, exact=True).click()
    if says:
        page.locator("output").get_by_text(says).last.wait_for()


def look(page):
    """What the page does by itself every two seconds."""
    page.evaluate("look()")


def test_a_treatment(desk, linac, approved, page, visit, tmp_path):
    ward = Ward(desk, linac, tmp_path, approved)
    ward.give(1)
    ward.give(2, output=0.93)
    page.route("**/timeline.png*", lambda route: route.abort())
    visit("/plans/1")
    press(page, "Yes, these were fractions")
    page.locator("#stage").wait_for()
    desk.work()
    visit("/courses")
    page.get_by_role("link", name="Fraction 2").click()
    page.get_by_label("Outcome of the review").select_option("setup")
    page.get_by_label("What you found").fill(WHY)
    press(page, "Mark as reviewed")
    page.locator("#decision q").get_by_text(WHY).wait_for()
    assert ward.states() == ["baseline", "fail"] and desk.state() == ("pass", "approved", 1)


def test_decisions(desk, linac, passed, page, visit, tmp_path):
    visit("/plans/1")
    # The page's own looks would warn of the other's decision before the click.
    page.evaluate("delete document.querySelector('main').dataset.live")
    desk.decide(decision="rejected", comment="do not treat", by=desk.kim).raise_for_status()
    press(page, "Approve", says="kim has rejected")
    press(page, "Show how it stands now")
    page.locator("#verdict.overruled").get_by_text("REJECTED").wait_for()

    desk.upload(linac.deliver(tmp_path / "again.dcm", passed, SQUARE))
    desk.work()
    desk.store.refusals.add("1.2.3", "LINAC", "the disk is full")
    page.get_by_text("This plan has changed").wait_for()
    press(page, "Show how it stands now")
    page.locator("#decision .rejection").get_by_text("do not treat").wait_for()
    assert page.locator("#decide :invalid").count() == 2  # the reason and the notice
    page.get_by_label("Reason to approve").select_option("repeated")
    page.get_by_label("notice above").check()
    page.get_by_label("Comment").fill(".")
    press(page, "Approve", says="in a few words")
    page.get_by_label("Comment").fill(WHY)
    page.get_by_role("button", name="Reject").dblclick()
    page.locator("#verdict.overruled").wait_for()
    assert [len(version["decisions"]) for version in desk.get("plans/1")["versions"]] == [1, 1]

    page.get_by_text("They will not come again").click()
    page.get_by_label("Why they are not needed").fill("test images")
    press(page, "Dismiss the warning")
    page.locator("[data-notice]").wait_for(state="detached")
    assert desk.notices() == []


def test_files(desk, linac, passed, page, visit, tmp_path):
    linac.plan(tmp_path, [SQUARE, STRIP], label="Boost")
    stray = linac.deliver(tmp_path / "stray.dcm", passed, STRIP, plan_uid="1.2.3")
    (tmp_path / "empty.dcm").touch(), (tmp_path / "notes.txt").write_text("hello")
    visit("/files")
    page.locator("input[type=file]").set_input_files(
        [tmp_path / name for name in ("plan.dcm", "empty.dcm", "notes.txt")] + [stray]
    )
    press(page, "Upload", says="3 stored, 0 already here, 1 not used")
    assert page.locator("[data-notice=nameless_file]").count() == 1 and "notes.txt" in page.inner_text(
        "#ignored"
    )
    page.locator("#files").get_by_text("stray.dcm").click()
    card = page.locator("label.card", has_text="Beam 2")
    assert "100.0 MU" in card.inner_text() and "Gantry 0.0°" in page.inner_text(".card.own")
    card.scroll_into_view_if_needed()
    assert (
        page.evaluate("Promise.all([...document.images].map((i) => i.decode())).then((all) => all.length)")
        == 4
    )
    card.click()
    desk.do("files/6/aside", desk.kim, reason="a test")
    press(page, "Match by hand", says="nothing was saved")
    assert desk.get("files", show="aside")["total"] == 1 and desk.state() == ("pass", None, 1)


def test_machines(desk, failed, page, visit, tmp_path, quick_fits):
    visit("/machines")
    page.locator("#commission [name=machine]").fill("one")
    page.locator("#commission input[type=file]").set_input_files(sorted((tmp_path / "in").iterdir()))
    page.get_by_text("Reference dose, and what the files lack").click()
    page.get_by_label("Setup beams").fill("5, 6")
    press(page, "Commission", says="Uploaded")
    # The commissioning ends while another is being typed and has its files chosen.
    page.locator("#commission [name=machine]").fill("half a na")
    page.locator("#commission input[type=file]").set_input_files(tmp_path / "in/1.dcm")
    desk.work()
    look(page)
    page.locator("#job-1 .badge.draft").wait_for()
    assert desk.get("jobs/1")["options"]["setup_beams"] == [5, 6]
    kept = "[...document.querySelectorAll('#commission input')].map((i) => i.files?.length ?? i.value)"
    assert page.evaluate(kept)[:2] == ["half a na", 1]

    visit("/machines/one")
    fail_under = page.get_by_role("group", name="Verdict and practice").get_by_label("Fail under")
    fail_under.fill("99")
    page.get_by_label("Other names").fill("Room 2")
    press(page, "Save the criteria", says="“Fail under (% of points)” is above “Pass from")
    fail_under.fill("-1")
    press(page, "Save the criteria", says="“Fail under (% of points)”: it must be above 0")
    fail_under.fill("85")
    press(page, "Accept the draft", says="Saved")
    press(page, "Save the criteria")
    page.locator("#criteria output").get_by_text("Saved").wait_for()
    assert page.get_by_label("Other names").input_value() == "Room 2"
    desk.do("machines/one/names", desk.kim, names=["Room 3"])
    press(page, "Save the names", says="nothing was saved")
    press(page, "Restore")
    page.locator("#earlier").get_by_text("portal image").wait_for()
    (machine,) = desk.get("machines")
    assert machine["machine"]["criteria"]["fail_below_percent"] == 85 and machine["aliases"] == ["Room 3"]
    assert [action for _, action in desk.actions(user="boss")[:3]] == [
        "restored an earlier model",
        "changed a machine's criteria",
        "accepted a draft",
    ]


def test_trends(desk, linac, failed, page, visit, tmp_path):
    desk.upload(linac.deliver(tmp_path / "again.dcm", failed, SQUARE))
    desk.work()
    page.route("**/plotly.js*", lambda route: route.fulfill(body=_KEPT_PLOTS, content_type="text/javascript"))
    visit("/trends")
    chart = page.locator("#chart-pass_rate_percent[data-plotted]")
    chart.wait_for(state="attached")
    trace = chart.evaluate("(plot) => plot.trace")
    assert trace["x"][0] < trace["x"][1] and trace["y"][0] < 90 < trace["y"][1]
    chart.evaluate("(plot) => plot.clicked({ points: [{ customdata: plot.trace.customdata[0] }] })")
    page.wait_for_url("**/plans/1?version=1")
    assert "FAIL" in page.inner_text("#verdict")

    desk.do("files/1/aside", reason="couch in the beam")
    visit("/plans/1")
    assert "Version 1 did not pass" in page.inner_text("#decision")
    assert page.get_by_label("Reason to approve").is_visible()
    visit("/trends")
    chart.wait_for(state="attached")
    assert chart.evaluate("(plot) => plot.trace.x") == trace["x"][1:]


def test_the_worklist_and_the_log(desk, linac, page, visit, tmp_path):
    shutil.move(desk.store.folder.machines / "one", tmp_path / "machine")
    visit("/")
    assert (
        page.get_by_role("link", name="Commission a machine").get_attribute("href") == "/machines#commission"
    )
    shutil.move(tmp_path / "machine", desk.store.folder.machines / "one")
    beam = replace(SQUARE, machine_name="A" * 16)
    linac.case(tmp_path / "in", [beam], patient=Patient("9" * 40, f"Müller^{'W' * 50}"), label="L" * 16)
    desk.upload(tmp_path / "in")
    desk.do("machines/one/names", names=[beam.machine_name])
    desk.decide(by=desk.kim).raise_for_status()
    page.set_viewport_size({"width": 960, "height": 700})
    look(page)
    page.get_by_label("Patient, ID or plan").fill("muller, w")
    press(page, "Search")
    cell = page.locator("td:has(.badge.approved)")
    assert "kim" in cell.inner_text() and sum(map(cell.bounding_box().get, ("x", "width"))) < 960 - 100
    page.set_viewport_size({"width": 1280, "height": 900})
    page.get_by_label("Patient, ID or plan").fill("nobody")
    press(page, "Search")
    page.locator("#no-match").wait_for()

    visit("/log")
    page.get_by_label("Who").select_option("kim")
    page.wait_for_url("**user=kim**")
    assert "Müller" in page.inner_text("tr:has-text('approved')") and page.locator(".log tr").count() == 3

    visit("/files?show=all")
    desk.boss.post("/api/accounts/boss", json={}).raise_for_status()
    page.wait_for_url("**/login**")
    log_in_at(page, "boss", PASSWORD)
    assert page.url.endswith("/files?show=all")


@pytest.mark.skipif(not STORESCU, reason="DCMTK's storescu is not installed")
def test_a_real_plan_is_sent_rejected_repeated_approved_and_trended(
    real_data, truebeam_machine, page, tmp_path
):
    assert "dcmtk" in subprocess.run([STORESCU, "--version"], capture_output=True, text=True).stdout
    shutil.copytree(truebeam_machine, tmp_path / "data/machines/truebeam")
    verified = real_data / "truebeam/6x/verify"
    with Server(tmp_path / "data") as server:

        def store(*files):
            address = ["-aec", "EPIDVERIFY", "127.0.0.1", str(server.dicom_port)]
            subprocess.run([STORESCU, *address, *files], check=True, timeout=120)

        page.goto(server.printed(r"First account: +(\S+)")[1])
        log_in_at(page, "boss", PASSWORD)
        assert all(
            words in page.inner_text("#start") for words in ("EPIDVERIFY", str(server.dicom_port), "inbox")
        )
        store(*sorted((verified / "arc-fence-2018-10-05").iterdir()))
        server.printed("case 1: pass")
        page.locator("tr:has(.badge.pass) a").click()
        page.locator("#viewer[data-shown]").wait_for()
        check_the_maps(page)
        page.get_by_label("Comment").fill("do not treat")
        press(page, "Reject", says="Saved")

        store(*(verified / "arc-fence-2018-10-12").glob("RI*"))
        server.printed("(?s)case 1: pass.*case 1: pass")
        press(page, "Show how it stands now")
        page.get_by_label("Reason to approve").select_option("repeated")
        page.get_by_label("Comment").fill(WHY)
        press(page, "Approve")
        page.locator("#decision .approved").wait_for()
        with page.expect_download() as download:
            page.get_by_role("link", name="Download PDF").click()
        first, last = PdfReader(download.value.path()).pages
        wanted = ("Version 2: APPROVED", "by boss", "PASS", "do not treat", "Signature", "Page 1 of 2")
        assert all(words in first.extract_text() for words in wanted) and len(last.images) == 1

        page.get_by_role("link", name="Trends").click()
        points = page.locator("#chart-pass_rate_percent .point")
        points.first.wait_for()
        assert points.count() == 2
        page.route(
            "**/plotly.js*", lambda route: route.fulfill(body=_NO_PLOTS, content_type="text/javascript")
        )
        click_on_plot(page, "#chart-pass_rate_percent", points.first)
        page.wait_for_url("**/plans/1?version=1")
        assert "OUT OF DATE" in page.inner_text("#verdict")
        page.goto("about:blank")


def check_the_maps(page):
    def layout(plot, expression):
        return page.evaluate(f"(({{ layout }}) => {expression})(document.getElementById('{plot}'))")

    def spans():
        return layout("maps", "['', 2, 3, 4].map((n) => layout['xaxis' + n].range.reduce((a, b) => b - a))")

    page.locator("#maps").scroll_into_view_if_needed()
    box, whole = page.locator("#maps .nsewdrag").last.bounding_box(), spans()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    before = layout("profiles", "layout.xaxis2.title.text")
    click_on_plot(page, "#maps", page.locator("#maps .nsewdrag").last, -30, 30)
    page.locator("#profiles").get_by_text(before).wait_for(state="detached")
    assert "at x = -" in layout("profiles", "layout.xaxis2.title.text")
    page.mouse.move(x - 40, y - 40)
    page.mouse.down()
    page.mouse.move(x + 40, y + 40, steps=3)
    page.mouse.up()
    zoomed = spans()
    assert zoomed == pytest.approx([zoomed[0]] * 4) and zoomed[0] < whole[0] / 2
    assert page.evaluate("byId('histogram').data[0].y.reduce((a, b) => a + b)") == pytest.approx(100)
    page.get_by_role("button", name="Gamma").click()
    page.locator("#maps.large .nsewdrag").wait_for()
    assert (
        page.locator("#maps .nsewdrag").count() == 1
        and page.locator("#maps").bounding_box()["height"] > 2 * box["height"]
    )
    labels = page.evaluate("labelOffsets(Array(12).fill([0, 0]), 1)")
    assert min(abs(complex(*a) - complex(*b)) for a, b in combinations(labels, 2)) > 20
