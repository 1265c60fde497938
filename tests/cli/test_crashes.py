"""Bugs and odd surroundings never end a command with the code of a judged plan."""

import json
import os
import subprocess
import sys

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from epidverify.cli.main import app
from epidverify.core.compiled import compiled
from epidverify.core.threads import thread_count


@pytest.fixture(autouse=True)
def log_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def failing(monkeypatch, target, error, words):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(target, fail)
    return CliRunner().invoke(app, words.split(), catch_exceptions=False)


@pytest.mark.parametrize("error", [RecursionError("a\nb"), EOFError(), SystemExit(0)])
@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("epidverify.cli.options.gamma_changes", "verify secret --machine m --json"),
        ("epidverify.api.batch.verify_batch", "verify secret --machine m --json"),
        ("epidverify.api.inspect.inspect", "inspect secret"),
        ("epidverify.clinic.store.database.Store.__init__", "accounts list --data secret"),
    ],
)
def test_a_bug_is_one_line_that_names_its_log(monkeypatch, tmp_path, target, words, error):
    monkeypatch.chdir(tmp_path)
    for count in (1, 2):
        outcome = failing(monkeypatch, target, error, words)
        logs = {str(log): log.read_text() for log in tmp_path.rglob("*.log")}
        (line,) = outcome.stderr.splitlines()
        said, log = line.split(": the details are in ")
        assert (outcome.exit_code, len(logs)) == (3, count)
        assert said == f"error: epidverify itself failed ({type(error).__name__})"
        assert "raise error" in logs[log] and "secret" not in logs[log]
        verdicts = [json.loads(line)["verdict"] for line in outcome.stdout.splitlines()]
        assert verdicts == ["not_evaluated"] * ("--json" in words)


def test_a_log_that_cannot_be_written_is_no_second_crash(monkeypatch, tmp_path):
    (tmp_path / "state").touch()
    outcome = failing(monkeypatch, "epidverify.api.inspect.inspect", KeyError(), "inspect .")
    assert outcome.exit_code == 3 and "the details could not be saved" in outcome.stderr


def test_a_prompt_that_is_broken_off_is_no_failed_plan(monkeypatch):
    assert failing(monkeypatch, "epidverify.api.inspect.inspect", typer.Abort(), "inspect .").exit_code == 130


def test_an_error_cannot_steer_the_terminal():
    outcome = CliRunner().invoke(app, ["inspect", "a\x1b[2J\u202e\nb"])
    assert outcome.stderr == "error: a\ufffd[2J\ufffd b: there is no such file or folder\n"


@pytest.mark.parametrize("words", [[], ["--json"]])
def test_a_closed_output_is_no_failed_plan(tmp_path, words):
    (tmp_path / "notes.txt").write_text("hello")
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-c", "from epidverify.cli.main import app; app()", "inspect", tmp_path]
    done = subprocess.run([*command, *words], stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert done.returncode == 3
    assert done.stderr.endswith("error: the output was closed before all of it was written\n")


def test_odd_thread_settings_are_made_plain_before_the_libraries_read_them():
    script = (
        "import os, epidverify.cli.main, numba; "
        "print(os.environ['OMP_NUM_THREADS'], os.environ.get('MKL_NUM_THREADS'), numba.get_num_threads())"
    )
    odd = {"OMP_NUM_THREADS": "2,1", "MKL_NUM_THREADS": "0", "NUMBA_NUM_THREADS": " 1,4"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | odd, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("2 None 1\n", "")


@given(st.integers(-5, 2000), st.text("0123456789, x"))
def test_a_thread_count_is_the_first_of_its_list_or_none(count, rest):
    assert thread_count(f"{count},{rest}") == (count if 0 < count < 1000 else None)
    assert thread_count(f"x{rest}") is None


@pytest.mark.parametrize("writable", [True, False])
def test_loops_run_with_or_without_a_folder_for_their_cache(tmp_path, monkeypatch, writable):
    def double(value):
        return 2 * value

    def refuse(_):
        raise PermissionError

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    if not writable:
        monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    assert compiled(double)(21) == 42
    assert len(list(tmp_path.rglob("*.nbi"))) == writable
