"""The folder of reports, which runs may share. One report of a plan stands; the others are in `earlier/`."""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path

from epidverify.core.criteria import Verdict
from epidverify.core.errors import InputError
from epidverify.core.plan import Plan
from epidverify.formats.discovery import Inventory
from epidverify.report.precedence import Outline, Report, standing
from epidverify.report.text import UniqueNames, file_stem, fingerprint
from epidverify.report.verification import Pages
from epidverify.storage import clear_abandoned_stages, locked, scratch_folder
from epidverify.verify.result import PlanResult

_PREFIX = "report"
# A report is known by its JSON file, which therefore leaves the folder last and enters it first.
_SUFFIXES = (".html", ".pdf", ".json")
EARLIER = "earlier"
SUMMARY = f"{_PREFIX}-summary.csv"
LOCK = ".reports.lock"


def is_report(file: Path) -> bool:
    return file.name in (SUMMARY, LOCK) or (file.name.startswith(f"{_PREFIX}_") and file.suffix in _SUFFIXES)


def read_result(stored: Path) -> PlanResult | None:
    """None if the file is gone, or is no result of this version."""
    try:
        return PlanResult.model_validate_json(stored.read_bytes())
    except (OSError, ValueError):
        return None


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Keep other runs from moving the folder's reports during the block."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / LOCK):
            yield
    except OSError as error:
        raise InputError(f"{folder}: cannot write there: {error.strerror}") from error


@dataclass(frozen=True)
class PlanReport:
    """One plan's three files.

    `identity` is in the name of each report of the plan. `twins` are the stems of this run's other plans
    with that identity. `displaced` are the reports that stood until this run began.
    """

    folder: Path
    stem: str
    identity: str
    began_ns: int
    twins: tuple[str, ...] = ()
    displaced: tuple[Path, ...] = ()

    def publish(self, result: PlanResult, pages: Pages) -> PlanResult:
        """Write the files, and return the result with their paths: in `earlier/` if another report stands."""
        with scratch_folder(self.folder) as stage:
            html, pdf, stored = _files(stage, self.stem)
            html.write_bytes(pages.html)
            pdf.write_bytes(pages.pdf)
            own = Report(stored, self.began_ns, Outline.model_validate(result.model_dump()))
            with held(self.folder):
                first = self._make_way(own)
                place = self.folder if first is own else _place_in_earlier(self.folder, [html, pdf, stored])
                result = result.model_copy(update={"reports": tuple(map(str, _files(place, self.stem)))})
                stored.write_bytes((json.dumps(result.model_dump(mode="json"), indent=1) + "\n").encode())
                os.utime(stored, ns=(self.began_ns, self.began_ns))
                _move([stored, pdf, html], place)
        return result

    def bring_back(self, stored: Path, is_unchanged: Callable[[Path], bool]) -> PlanResult | None:
        """Let a report in `earlier/` stand as this run's own, unless another takes precedence."""
        with held(self.folder):
            if not (is_unchanged(stored) and (result := read_result(stored))):
                return None
            own = Report(stored, self.began_ns, Outline.model_validate(result.model_dump()))
            if self._make_way(own) is not own:
                return None
            _bring_back(self.folder, stored)
        return result.model_copy(update={"reports": tuple(map(str, _files(self.folder, self.stem)))})

    def standing_file(self) -> Path | None:
        """The JSON file of the plan's report that stands now, whichever run wrote it."""
        return next(iter(self._found(".json")), None)

    def _make_way(self, own: Report) -> Report:
        """Choose the report that stands, and put it there unless it is `own`."""
        files = [*self._found(".json"), *self._found(".json", f"{EARLIER}/*/")]
        # A pass that another run set aside stays there: that run may have found its plan damaged.
        others = [
            report
            for report in filter(None, map(Report.read, files))
            if report.file != own.file
            if report.file.parent == self.folder
            or report.file in self.displaced
            or report.outline.verdict != Verdict.PASS
        ]
        first = standing(own, others)
        if first.file.parent != self.folder:
            set_aside_summary(self.folder)
            for stem in {file.stem for file in self._found() if is_report(file)}:
                _set_aside(self.folder, stem)
            if first is not own:
                _bring_back(self.folder, first.file)
        return first

    def _found(self, suffix: str = "", under: str = "") -> list[Path]:
        files = self.folder.glob(f"{under}{_PREFIX}*_{self.identity}*{suffix}")
        return sorted(file for file in files if file.stem not in self.twins)


class ReportFolder:
    """One run's use of the folder. Make it before the run reads its files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._began_ns = time.time_ns()
        self._reports: dict[Plan, PlanReport] = {}
        clear_abandoned_stages(path)

    def reserve(self, plans: Sequence[Plan]) -> None:
        """Name the plans' reports and set their older ones aside, so that none outlives a run that stops."""
        names = UniqueNames()
        by_identity: dict[str, dict[Plan, str]] = {}
        for plan in plans:
            identity = fingerprint(plan.patient.id, plan.uid)
            stem = names.take(file_stem(_PREFIX, plan.patient.id, plan.label, identity))
            by_identity.setdefault(identity, {})[plan] = stem
        with self._standing_stems() as present:
            for identity, stems in by_identity.items():
                # The label may have changed since the last run.
                moved = [_set_aside(self.path, older) for older in present if identity in older]
                for plan, stem in stems.items():
                    twins = tuple(other for other in stems.values() if other != stem)
                    self._reports[plan] = PlanReport(
                        self.path, stem, identity, self._began_ns, twins, tuple(filter(None, moved))
                    )

    def report_of(self, plan: Plan) -> PlanReport:
        return self._reports[plan]

    def set_aside_unread(self, paths: Sequence[Path], inventory: Inventory | None = None) -> bool:
        """Set aside the reports of plans that this run may have been meant to judge, but could not read.

        Without an `inventory`, or with no plan in it, those are all that lay under the paths. Else there
        must be a damaged file that may be a plan, whatever its name. Returns whether any report moved.
        """
        found = inventory or Inventory()
        damaged = [problem for problem in found.problems if problem.kind in ("plan", "unknown")]
        places = [Path(problem.name) for problem in found.problems]
        images = set()
        if damaged or not found.plans:
            places += paths
            images = {image.acquisition.source.sha256 for image in found.images}
        places = [place.resolve() for place in places]
        uids = {problem.plan_uid for problem in damaged}
        beside_damaged = {Path(problem.name).resolve().parent for problem in damaged}

        def is_unread(outline: Outline) -> bool:
            plan = Path(outline.plan.file).resolve()
            return (
                any(plan.is_relative_to(place) for place in places)
                or outline.plan.uid in uids
                or any(image.sha256 in images for image in outline.images)
                or (plan.parent in beside_damaged and not plan.exists())
            )

        with self._standing_stems() as present:
            reports = (Report.read(self.path / f"{stem}.json") for stem in present if places)
            unread = [report for report in reports if report and is_unread(report.outline)]
            for report in unread:
                _set_aside(self.path, report.file.stem)
        return bool(unread)

    def set_aside_summary(self) -> None:
        if (self.path / SUMMARY).is_file():
            with held(self.path):
                set_aside_summary(self.path)

    @contextmanager
    def _standing_stems(self) -> Iterator[list[str]]:
        """Holds the folder, unless there is none yet: a run that writes no report makes none."""
        if not self.path.is_dir():
            yield []
            return
        with held(self.path):
            yield sorted({file.stem for file in self.path.glob(f"{_PREFIX}_*") if is_report(file)})


def set_aside_summary(folder: Path) -> None:
    """The caller holds the folder."""
    set_aside_files(folder, [folder / SUMMARY])


def _files(folder: Path, stem: str) -> list[Path]:
    return [folder / (stem + suffix) for suffix in _SUFFIXES]


def _set_aside(folder: Path, stem: str) -> Path | None:
    """Returns where the report's JSON file went. A batch's summary goes too, as it may list this report."""
    set_aside_summary(folder)
    place = set_aside_files(folder, _files(folder, stem))
    return place and place / f"{stem}.json"


def set_aside_files(folder: Path, named: Sequence[Path]) -> Path | None:
    files = [file for file in named if file.is_file()]
    if not files:
        return None
    try:
        place = _place_in_earlier(folder, named)
        _move(files, place)
    except OSError as error:
        raise InputError(
            f"{files[0]} is of an earlier run, and cannot be moved aside ({error.strerror}): "
            "close it and any HTML or PDF of its name, or choose another --out"
        ) from error
    return place


def _place_in_earlier(folder: Path, files: Sequence[Path]) -> Path:
    """A folder that is named by when the files were written, and that holds none of their names."""
    written = datetime.fromtimestamp(next(file for file in files if file.exists()).stat().st_mtime)
    places = (folder / EARLIER / f"{written:%Y%m%d-%H%M%S}-{index}" for index in count(1))
    place = next(place for place in places if not any((place / file.name).exists() for file in files))
    place.mkdir(parents=True, exist_ok=True)
    return place


def _bring_back(folder: Path, stored: Path) -> None:
    _move([file for file in reversed(_files(stored.parent, stored.stem)) if file.is_file()], folder)
    for emptied in (stored.parent, folder / EARLIER):
        with suppress(OSError):
            emptied.rmdir()


def _move(files: Iterable[Path], folder: Path) -> None:
    for file in files:
        file.replace(folder / file.name)
