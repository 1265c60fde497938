"""Which reports of an earlier batch still stand."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from epidverify.core.criteria import Record, Verdict
from epidverify.core.errors import InputError
from epidverify.core.plan import Plan
from epidverify.core.progress import Progress
from epidverify.jobs.input_lists import RECEIPT, file_sha256
from epidverify.report.folder import EARLIER, PlanReport, ReportFolder, held, read_result
from epidverify.storage import staged_folder
from epidverify.verify.result import PlanResult

_FOLDER = ".resume"


class _Receipt(Record):
    """The hashes of one plan's reports, by name. Its own file is named by the plan's key."""

    format_version: Literal[1]
    reports: dict[str, str]


class EarlierReports:
    """Every run first sets its plans' reports aside. One that resumes brings back those that still stand."""

    def __init__(self, out: Path, resume: bool) -> None:
        self._out, self._resume = out, resume

    def still_standing(
        self, keys: Mapping[Plan, str], folder: ReportFolder, progress: Progress
    ) -> dict[Plan, PlanResult]:
        """The results of the plans whose reports came back. There are none unless the run resumes."""
        results = {}
        for done, (plan, key) in enumerate(keys.items() if self._resume else ()):
            progress("Checking earlier reports", done, len(keys))
            if result := self._bring_back(key, folder.report_of(plan)):
                results[plan] = result
        return results

    def keep(self, key: str, result: PlanResult) -> None:
        """A beam that was not evaluated is always tried again: its cause may have been a passing one."""
        if Verdict.NOT_EVALUATED in (result.verdict, *(beam.verdict for beam in result.beams)):
            return
        files = [Path(report) for report in result.reports]
        with held(self._out):
            # Another run may have put its own reports in their place by now.
            if read_result(files[-1]) != result or not all(file.is_file() for file in files):
                return
            receipt = _Receipt(format_version=1, reports={file.name: file_sha256(file) for file in files})
        with staged_folder(self._out / _FOLDER) as stage:
            (stage / (key + RECEIPT)).write_bytes(receipt.model_dump_json().encode())

    def _bring_back(self, key: str, report: PlanReport) -> PlanResult | None:
        """None unless the reports that were written under this key are found unchanged, and may stand."""
        try:
            receipt = _Receipt.model_validate_json((self._out / _FOLDER / (key + RECEIPT)).read_bytes())
            name = next(name for name in receipt.reports if name.endswith(".json"))
        except (OSError, ValueError, StopIteration):
            return None

        def is_unchanged(stored: Path) -> bool:
            with suppress(InputError):
                return {
                    each: file_sha256(stored.with_name(each)) for each in receipt.reports
                } == receipt.reports
            return False

        for stored in self._set_aside[name]:
            if result := report.bring_back(stored, is_unchanged):
                return result
        return None

    @cached_property
    def _set_aside(self) -> dict[str, list[Path]]:
        """By name, the latest first."""
        files = defaultdict(list)
        for file in sorted((self._out / EARLIER).glob("*/*"), reverse=True):
            files[file.name].append(file)
        return files
