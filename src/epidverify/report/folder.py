"""The folder of reports. A plan's report there is always of its latest run; older ones move to `earlier/`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from epidverify.core.errors import InputError
from epidverify.core.plan import Plan
from epidverify.report.text import UniqueNames, file_stem, fingerprint
from epidverify.storage import staged_folder
from epidverify.verify.maps import BeamMaps
from epidverify.verify.result import BeamResult, PlanResult

_PREFIX = "report"
_SUFFIXES = (".html", ".pdf", ".json")
EARLIER = "earlier"
SUMMARY = f"{_PREFIX}-summary.csv"


def is_report(file: Path) -> bool:
    return file.name == SUMMARY or (file.name.startswith(f"{_PREFIX}_") and file.suffix in _SUFFIXES)


class PlanReport:
    """One plan's three files. Each beam is drawn as it is judged, and only its picture is kept."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._folder, self._stem = folder, stem
        self._figures: dict[int, bytes] = {}

    def draw(self, beam: BeamResult, maps: BeamMaps) -> None:
        from epidverify.report.figure import beam_figure
        from epidverify.report.page import png_of

        self._figures[beam.number] = png_of(beam_figure(beam, maps))

    def finish(self, result: PlanResult) -> PlanResult:
        """Write the files, and return the result with their paths."""
        from epidverify.report import content, fit_facts, provenance
        from epidverify.report.page import render
        from epidverify.report.pdf import pdf_of

        names = [self._stem + suffix for suffix in _SUFFIXES]
        result = result.model_copy(update={"reports": tuple(str(self._folder / name) for name in names)})
        page = render(
            "verification.html",
            result=result,
            figures=self._figures,
            content=content,
            provenance=provenance,
            fit_facts=fit_facts,
        )
        stored = json.dumps(result.model_dump(mode="json"), indent=1) + "\n"
        files = (page.encode(), pdf_of(result, self._figures), stored.encode())
        with staged_folder(self._folder) as stage:
            for name, file in zip(names, files, strict=True):
                (stage / name).write_bytes(file)
        return result


class ReportFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stems: dict[Plan, str] = {}

    def reserve(self, plans: Sequence[Plan]) -> None:
        """Name the plans' reports and set their older ones aside, so that none outlives a run that stops."""
        names, present = UniqueNames(), {file.stem for file in self._path.glob(f"{_PREFIX}_*")}
        for plan in plans:
            identity = fingerprint(plan.patient.id, plan.uid)
            # The label may have changed since the last run.
            for older in [stem for stem in present if identity in stem]:
                self._set_aside(older)
            self._stems[plan] = names.take(file_stem(_PREFIX, plan.patient.id, plan.label, identity))

    def start(self, plan: Plan) -> PlanReport:
        return PlanReport(self._path, self._stems[plan])

    def set_aside_reports_from(self, paths: Sequence[Path]) -> None:
        """For a run that could not read its plans: the reports of whichever plans lay under these paths."""
        for file in list(self._path.glob(f"{_PREFIX}_*.json")) if paths else ():
            # What does not read as a result is the user's own file.
            with suppress(OSError, ValueError, LookupError, TypeError):
                plan = Path(json.loads(file.read_bytes())["plan"]["file"]).resolve()
                if any(plan.is_relative_to(path.resolve()) for path in paths):
                    self._set_aside(file.stem)

    def set_aside_summary(self) -> None:
        self._set_aside_files([SUMMARY])

    def _set_aside(self, stem: str) -> None:
        """A batch's summary goes too, as it may list this report."""
        self.set_aside_summary()
        self._set_aside_files([stem + suffix for suffix in _SUFFIXES])

    def _set_aside_files(self, file_names: Sequence[str]) -> None:
        files = [file for name in file_names if (file := self._path / name).is_file()]
        if not files:
            return
        try:
            written = datetime.fromtimestamp(files[0].stat().st_mtime)
            (self._path / EARLIER).mkdir(exist_ok=True)
            names = (self._path / EARLIER / f"{written:%Y%m%d-%H%M%S}-{index}" for index in count(1))
            target = next(name for name in names if not any((name / file.name).exists() for file in files))
            target.mkdir(exist_ok=True)
            for file in files:
                file.replace(target / file.name)
        except OSError as error:
            raise InputError(
                f"{files[0]} is of an earlier run, and cannot be moved aside ({error.strerror}): "
                "close it and any HTML or PDF of its name, or choose another --out"
            ) from error
