"""The clinic's day, with another maker's DICOM sender, real files and a real browser."""

import os
import shutil
import subprocess
import sysconfig

import pytest
from pypdf import PdfReader
from service.browser import CHROMIUM, browser_page, log_in_at
from service.harness import PASSWORD, Server

# pynetdicom installs a storescu of its own beside Python.
_ELSEWHERE = [folder for folder in os.get_exec_path() if folder != sysconfig.get_path("scripts")]
STORESCU = shutil.which("storescu", path=os.pathsep.join(_ELSEWHERE))


@pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")
@pytest.mark.skipif(not STORESCU, reason="DCMTK's storescu is not installed")
def test_a_real_plan_is_sent_reviewed_approved_and_printed(real_data, truebeam_machine, tmp_path):
    assert "dcmtk" in subprocess.run([STORESCU, "--version"], capture_output=True, text=True).stdout
    shutil.copytree(truebeam_machine, tmp_path / "data/machines/truebeam")
    verified = real_data / "truebeam/6x/verify"
    with Server(tmp_path / "data") as server, browser_page() as (page, faults):

        def store(folder):
            address = ["-aec", "EPIDVERIFY", "127.0.0.1", str(server.dicom_port)]
            subprocess.run([STORESCU, *address, *sorted(folder.iterdir())], check=True, timeout=120)

        store(verified / "dose-rate-2018-10-05")
        page.goto(server.printed(r"First account: +(\S+)")[1])
        log_in_at(page, "boss", PASSWORD)
        page.get_by_role("button", name="Log out").click()
        page.wait_for_url("**/login")
        log_in_at(page, "boss", PASSWORD)

        server.printed("case 1: pass")
        page.locator("tr:has(.badge.pass) a").click()
        page.locator("#viewer[data-shown]").wait_for()
        check_the_maps(page)
        page.get_by_role("button", name="Approve").click()
        page.locator("#decision .approved").wait_for()
        with page.expect_download() as download:
            page.get_by_role("link", name="Download PDF").click()
        pdf = PdfReader(download.value.path())
        assert all(words in pdf.pages[0].extract_text() for words in ("APPROVED", "by boss", "PASS"))
        assert [len(sheet.images) for sheet in pdf.pages[-2:]] == [1, 1]

        store(verified / "dose-rate-2018-10-12")
        page.get_by_text("This plan has changed").wait_for()
        assert faults == []


def check_the_maps(page):
    def layout(plot, expression):
        return page.evaluate(f"(({{ layout }}) => {expression})(document.getElementById('{plot}'))")

    def spans():
        return layout("maps", "['', 2, 3, 4].map((n) => layout['xaxis' + n].range.reduce((a, b) => b - a))")

    page.locator("#maps").scroll_into_view_if_needed()
    box, whole = page.locator("#maps .nsewdrag").last.bounding_box(), spans()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    before = layout("profiles", "layout.xaxis2.title.text")
    page.mouse.click(x - 30, y + 30, delay=50)
    page.locator("#profiles").get_by_text(before).wait_for(state="detached")
    assert "at x = -" in layout("profiles", "layout.xaxis2.title.text")
    page.mouse.move(x - 40, y - 40)
    page.mouse.down()
    page.mouse.move(x + 40, y + 40, steps=3)
    page.mouse.up()
    zoomed = spans()
    assert zoomed == pytest.approx([zoomed[0]] * 4) and zoomed[0] < whole[0] / 2
