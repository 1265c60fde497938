"""Debian's Chromium, driven by Playwright, which is given no browser of its own."""

import shutil
import socket
import threading
from contextlib import contextmanager

import uvicorn
from playwright.sync_api import TimeoutError as PageTimeout
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-features=BackForwardCache,RenderDocument"]


@contextmanager
def browser_page(width=1280, height=900):
    """A page, and the list of its script errors and of its requests to any other address."""
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
        page, faults = browser.new_page(viewport={"width": width, "height": height}), []
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda note: "Content Security Policy" in note.text and faults.append(note.text))
        page.on(
            "request",
            lambda sent: (
                sent.url.startswith(("http://127.0.0.1:", "data:", "blob:")) or faults.append(sent.url)
            ),
        )
        yield page, faults
        browser.close()


@contextmanager
def served(app):
    """The application's address, on a free loopback port of this process."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def log_in_at(page, name, password):
    page.get_by_label("User name").fill(name)
    page.get_by_label("Password").fill(password)
    page.get_by_label("Password").press("Enter")
    page.get_by_role("button", name="Log out").wait_for()


def click_on_plot(page, plot, part, right_px=0, down_px=0):
    """Click near the middle of a part of a plot, once Plotly shows that the pointer is on a point.

    Plotly ignores a click before that, and the plot may still move while the others are drawn.
    """
    for tries_left in reversed(range(45)):
        part.scroll_into_view_if_needed()
        box = part.bounding_box()
        x, y = box["x"] + box["width"] / 2 + right_px, box["y"] + box["height"] / 2 + down_px
        page.mouse.move(x - 1, y)
        page.mouse.move(x, y)
        try:
            page.locator(f"{plot} .hovertext").first.wait_for(timeout=2000)
        except PageTimeout:
            if not tries_left:
                raise
        else:
            if part.bounding_box() == box:
                break
    page.mouse.click(x, y)
