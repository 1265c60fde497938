"""Which reports of an earlier batch still stand."""

from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from epidverify.api.fingerprints import RECEIPT, file_sha256
from epidverify.core.criteria import Record, Verdict
from epidverify.core.errors import InputError
from epidverify.report.folder import EARLIER
from epidverify.storage import staged_folder
from epidverify.verify.result import PlanResult

_FOLDER = ".resume"


class _Receipt(Record):
    """The hashes of one plan's reports, by name. Its own file is named by the plan's key."""

    format_version: Literal[1]
    reports: dict[str, str]


class Receipts:
    """Every run first sets its plans' reports aside. One that resumes brings back those that still stand."""

    def __init__(self, out: Path) -> None:
        self._out = out

    def keep(self, key: str, result: PlanResult) -> None:
        """A beam that was not evaluated is always tried again: its cause may have been a passing one."""
        reports = {Path(report).name: file_sha256(Path(report)) for report in result.reports}
        if Verdict.NOT_EVALUATED not in (result.verdict, *(beam.verdict for beam in result.beams)):
            with staged_folder(self._out / _FOLDER) as stage:
                (stage / (key + RECEIPT)).write_bytes(
                    _Receipt(format_version=1, reports=reports).model_dump_json().encode()
                )

    def bring_back(self, key: str) -> PlanResult | None:
        """None unless all the reports that were written under this key are found unchanged."""
        try:
            receipt = _Receipt.model_validate_json((self._out / _FOLDER / (key + RECEIPT)).read_bytes())
            files = [
                next(file for file in self._set_aside[name] if file_sha256(file) == sha256)
                for name, sha256 in receipt.reports.items()
            ]
            stored = next(file for file in files if file.suffix == ".json")
            result = PlanResult.model_validate_json(stored.read_bytes())
            for file in files:
                file.replace(self._out / file.name)
        except (OSError, ValueError, StopIteration, InputError):
            return None
        for emptied in (stored.parent, self._out / EARLIER):
            with suppress(OSError):
                emptied.rmdir()
        return result

    @cached_property
    def _set_aside(self) -> dict[str, list[Path]]:
        """By name, the latest first."""
        files = defaultdict(list)
        for file in sorted((self._out / EARLIER).glob("*/*"), reverse=True):
            files[file.name].append(file)
        return files
