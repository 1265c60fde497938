"""The manual's examples and links."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from builders import make_beam
from clinic import Clinic, run
from typer.main import get_command

import epidverify
from epidverify.cli.main import app

ROOT = Path(__file__).resolve().parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"))
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


def commands(page):
    """The words after `epidverify`, and the exit code that a remark states."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        for step in line.split("&&"):
            if step.split()[:1] == ["epidverify"]:
                code = re.search(r"# exits (\d)", step)
                yield shlex.split(step, comments=True)[1:], int(code[1]) if code else 0


def test_every_command_line_is_understood():
    lines = [words for page in PAGES for words, _ in commands(page)]
    assert len(lines) > 20
    for words in lines:
        command = get_command(app)
        while hasattr(command, "commands"):
            command, words = command.commands[words[0]], words[1:]
        command.make_context(command.name, words)


def test_every_command_is_in_the_reference():
    assert [name for name in get_command(app).commands if f"`{name}`" not in PAGES["docs/commands.md"]] == []


def test_every_name_of_the_library_is_in_the_reference():
    assert sorted(re.findall(r"\.\. auto\w+:: (\w+)", PAGES["docs/python.md"])) == epidverify.__all__


def test_the_tutorial_runs(demo_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (first, _), *steps = commands("docs/tutorial.md")
    assert first[0] == "demo"
    shutil.copytree(demo_folder, first[1])
    assert [(words, run(*words).exit_code) for words, _ in steps] == steps


# The example of the service's API needs a running service and a typed password.
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") and p != "docs/service-api.md"])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    Clinic(tmp_path / "linac").case(tmp_path / "export", [make_beam((-20, 20))])
    shutil.copytree(tmp_path / "export", tmp_path / "archive")
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")


def test_the_code_that_contributors_are_shown_exists():
    page, package = PAGES["docs/contributing.md"], ROOT / "src/epidverify"
    files = re.findall(r"`((?!tests/)\w+/[\w/]+\.py)`", page)
    assert [file for file in files if not (package / file).is_file()] == []
    functions = re.findall(r"`(\w+)`\s+in\s+`([\w/]+\.py)`", page)
    assert len(functions) > 8
    assert [
        (name, file) for name, file in functions if f"def {name}(" not in (package / file).read_text("utf-8")
    ] == []


def anchors(text):
    titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere_and_every_page_is_linked():
    reached, broken = {"README.md", "docs/index.md"}, []
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = ((ROOT / page).parent / file).resolve() if file else ROOT / page
            name = target.relative_to(ROOT).as_posix()
            reached.add(name)
            if not target.exists() or (anchor and anchor not in anchors(PAGES[name])):
                broken.append((page, file, anchor))
    assert broken == []
    assert set(PAGES) <= reached
