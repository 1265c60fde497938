"""The text of `machine.toml`: writing it sealed, and reading it with every sign of damage checked."""

import re
import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import tomli_w
from pydantic import ValidationError

from epidverify.core.errors import InputError
from epidverify.machine.format_1 import check_whole
from epidverify.machine.machine import FORMAT_VERSION, Machine, Mlc
from epidverify.machine.seal import SEAL, Damaged, check_last_number, check_seal, dotted_keys, seal_of

_SEALED_KEYS = ("format_version", "panel", "mlc", "qualities")
_HEADING = "# You may edit name, other_names and the values under [criteria]. Everything else is sealed.\n"
_END = "end-of-the-file"


def settings_text(machine: Machine) -> str:
    """The machine in the present format. The seal names the criteria's keys, so that a lost one is missed."""
    settings = machine.model_dump(exclude_none=True)
    settings["format_version"] = FORMAT_VERSION
    seal = {"criteria_keys": list(dotted_keys(settings["criteria"]))}
    return _HEADING + tomli_w.dumps(settings | {SEAL: seal | {"sha256": seal_of(_sealed(settings, seal))}})


def read_settings(text: str, reports: Collection[str]) -> Machine:
    """The machine in the text, or InputError. `reports` are the names of the reports in its folder."""
    settings = _parsed(text)
    version = settings.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"format {version} is from a later epidverify: upgrade to read it")
    if version == 1 and SEAL not in settings:
        machine = _validated(settings, sealed=False)
        check_whole(machine, settings, text, reports)
        return machine
    seal = stored if isinstance(stored := settings.pop(SEAL, None), dict) else {}
    sha256 = seal.pop("sha256", None)
    check_seal(_sealed(settings, seal), sha256)
    machine = _validated(settings, sealed=True)
    _check_criteria_kept(settings.get("criteria", {}), seal["criteria_keys"], text)
    return machine


def _sealed(settings: Mapping[str, Any], seal: Mapping[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in _SEALED_KEYS if key in settings} | {SEAL: seal}


def _parsed(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError("its brackets are nested too deeply") from None
    except ValueError as error:
        if "at end of document" in str(error):
            raise Damaged("it ends in the middle of a value or a name") from error
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].strip()[:60] if place else ""
        if "\0" in line or (place and int(place[1]) > text.count("\n")):
            raise Damaged(f"it breaks off at {line[:30]!r}") from error
        raise InputError(
            f"{error}{f' in {line!r}' if line else ''}: write numbers with a decimal point and no unit, "
            "true and false in lower case, text in straight quotes, and # before a remark"
        ) from error


def _validated(settings: Mapping[str, Any], sealed: bool) -> Machine:
    _check_leaves(settings.get("mlc"))
    try:
        machine = Machine.model_validate(settings)
    except ValidationError as error:
        lost = not sealed and any(
            problem["type"] == "missing" or problem["loc"][:1] == ("qualities",) for problem in error.errors()
        )
        raise (Damaged if lost else InputError)(_explained(error)) from error
    _check_limits(machine)
    return machine


def _check_criteria_kept(criteria: Mapping[str, Any], written: Collection[str], text: str) -> None:
    """Refuse missing criteria wherever a cut could be the cause.

    The criteria are written above the sealed values, which a cut takes first. But a user may move them down.
    """
    kept = set(dotted_keys(criteria))
    # A key that is added to the text lands in its last table.
    last = next(key for key in dotted_keys(_parsed(f"{text}\n{_END} = 0")) if key.endswith(_END))
    stand_last = last.startswith("criteria.")
    tables = {key.rpartition(".")[0] for key in kept}
    for key in written:
        if key not in kept and (stand_last or key.rpartition(".")[0] not in tables):
            raise Damaged(f"criteria.{key} is missing. If you deleted it, write it back")
    if stand_last:
        check_last_number(text)


def _check_leaves(table: object) -> None:
    # What is wrong with the table's keys and types is told with the rest of the file's faults.
    with suppress(ValidationError):
        layers = Mlc.model_validate(table).boundaries_mm
        if not layers or any(len(mm) < 2 or list(mm) != sorted(set(mm)) for mm in layers):
            raise InputError("mlc.boundaries_mm needs one ascending list of leaf boundaries for each layer")


def _check_limits(machine: Machine) -> None:
    """A limit typed as a fraction, 0.95 for 95, would pass every delivery."""
    for key in ("pass_percent", "fail_below_percent", "coverage_percent"):
        if (value := getattr(machine.criteria, key)) <= 1:
            raise InputError(f"criteria.{key} is {value:g}: write it as a percentage, as in 95")


def _explained(error: ValidationError) -> str:
    problems = []
    for problem in error.errors()[:3]:
        key = ".".join(map(str, problem["loc"]))
        unknown = problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        problems.append(f"unknown key {key}" if unknown else f"{key}: {problem['msg']}".lstrip(": "))
    return "; ".join(problems)
