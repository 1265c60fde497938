"""What each format version stored must open whole in every later release. Never regenerate these files."""

import json
import tomllib
from pathlib import Path

import pytest

from epidverify.core.errors import MachineError
from epidverify.machine.folder import load_machine
from epidverify.verify.result import PlanResult

FORMAT_1 = Path(__file__).parent / "format-1"


def holds(opened, stored):
    """Later releases may add fields, but must keep every stored value."""
    if isinstance(stored, dict):
        return all(holds(opened[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored))
    return opened == stored


def test_a_machine_opens_whole():
    stored = tomllib.loads((FORMAT_1 / "machine.toml").read_text(encoding="utf-8"))
    assert holds(load_machine(FORMAT_1).machine.model_dump(), stored)


def test_a_result_opens_whole():
    text = (FORMAT_1 / "result.json").read_text(encoding="utf-8")
    assert holds(PlanResult.model_validate_json(text).model_dump(mode="json"), json.loads(text))


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "machine.toml").write_text("format_version = 2\n")
    with pytest.raises(MachineError, match="later epidverify"):
        load_machine(tmp_path)
