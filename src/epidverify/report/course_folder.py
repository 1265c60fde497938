"""A course's files in the folder of reports. Their names are their own, so no check's report is touched."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from epidverify.core.plan import Plan
from epidverify.patient.prediction import NO_CT
from epidverify.report.content import Fact
from epidverify.report.folder import EARLIER, held, set_aside_files
from epidverify.report.text import file_stem, fingerprint
from epidverify.storage import staged_folder
from epidverify.verify.maps import BeamMaps
from epidverify.verify.transit.result import PREDICTION_LOST, FractionResult

_PREFIX, _SUFFIXES = "transit", (".html", ".pdf", ".json")


class CourseReport:
    """Making one sets the plan's older report aside, so that it cannot outlive a run that stops."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self._folder, self._identity = folder, fingerprint(plan.patient.id, plan.uid)
        self._stem = file_stem(_PREFIX, plan.patient.id, plan.label, self._identity)
        self._pictures: dict[tuple[int | None, int], bytes] = {}
        if folder.is_dir():
            with held(folder):
                self._set_aside()

    def add_pictures(self, result: FractionResult, maps: Mapping[int, BeamMaps]) -> None:
        from epidverify.report.course_pages import beam_picture

        for beam in (beam for beam in result.beams if beam.number in maps):
            self._pictures[result.fraction, beam.number] = beam_picture(beam, maps[beam.number])

    def publish(
        self, results: Sequence[FractionResult], earlier: Sequence[FractionResult]
    ) -> list[FractionResult]:
        """Write the whole course, and return the new results with the files' paths."""
        from epidverify.report.course_pages import course_pages

        files = [self._folder / (self._stem + suffix) for suffix in _SUFFIXES]
        results = [result.model_copy(update={"reports": tuple(map(str, files))}) for result in results]
        course = sorted([*earlier, *results], key=lambda result: result.fraction or 0)
        stored = json.dumps([result.model_dump(mode="json") for result in course], indent=1) + "\n"
        with held(self._folder):
            self._set_aside()
            pages = course_pages(course, self._pictures, self._held_before(course))
            with staged_folder(self._folder) as stage:
                for file, data in zip(files, (pages.html, pages.pdf, stored.encode()), strict=True):
                    (stage / file.name).write_bytes(data)
        return results

    def predicted_beams(self) -> dict[int, bool]:
        """The beams that an older report held against their prediction, and whether that had a CT."""
        found: dict[int, bool] = {}
        for file in self._older():
            with suppress(OSError, ValueError, KeyError, TypeError):
                beams = (beam for result in json.loads(file.read_bytes()) for beam in result["beams"])
                for beam in (beam for beam in beams if beam["compared_with"] == "prediction"):
                    had_ct = found.setdefault(beam["number"], False)
                    found[beam["number"]] = had_ct or NO_CT not in beam["prediction"]["doubts"]
        return found

    def _older(self) -> list[Path]:
        return sorted(self._folder.glob(f"{EARLIER}/*/{_PREFIX}*_{self._identity}.json"))

    def _held_before(self, course: Sequence[FractionResult]) -> list[Fact]:
        """A run with fewer files, another baseline or wider limits must not make bad news vanish."""
        shown = {each.started_at for each in course if each.needs_a_look}
        lost: dict[datetime, str] = {}
        for file in self._older():
            with suppress(OSError, ValueError, KeyError, TypeError):
                for result in json.loads(file.read_bytes()):
                    is_held = any(
                        check["outcome"] in ("review", "failed") or check["code"] == PREDICTION_LOST
                        for check in result["checks"]
                    )
                    if is_held and result["started_at"]:
                        time = datetime.fromisoformat(result["started_at"])
                        lost[time] = f"{time:%Y-%m-%d %H:%M} (in {EARLIER}/{file.parent.name})"
        places = ", ".join(lost[time] for time in sorted(lost) if time not in shown)
        text = f"An earlier report held fractions that this one lacks or passes: {places}."
        return [Fact("Held before", text)] * bool(places)

    def _set_aside(self) -> None:
        """The label may have changed since the last run."""
        found = self._folder.glob(f"{_PREFIX}*_{self._identity}.*")
        set_aside_files(self._folder, sorted(file for file in found if file.suffix in _SUFFIXES))
