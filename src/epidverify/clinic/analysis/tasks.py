"""The worker process's side of an analysis. It reads the data folder, and never touches the database."""

import shutil
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from epidverify.clinic.analysis.log_placing import named_copies
from epidverify.clinic.logs import keep_logs_private, log
from epidverify.clinic.machines.installed import machine_in
from epidverify.clinic.machines.techniques import Technique, passed_over, technique_of
from epidverify.clinic.store.folder import DataFolder, retitled, write_flushed
from epidverify.clinic.store.fraction_files import NEAREST_BEHIND_A_PATIENT_MM
from epidverify.clinic.store.records import Input, Request
from epidverify.clinic.store.remedies import for_pages, result_for_pages
from epidverify.core.checks import Check, CheckKind
from epidverify.core.criteria import Criteria
from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.core.structures import DEFAULT_TABLE, DensityTable
from epidverify.diagnose.changes import UNATTENUATED
from epidverify.verify.maps import BeamMaps
from epidverify.verify.result import BeamResult, PlanResult
from epidverify.verify.transit.result import FractionResult
from epidverify.verify.verdict import decide

if TYPE_CHECKING:
    from epidverify.api.verify import VerifyOptions

T = TypeVar("T")
R = TypeVar("R", bound=PlanResult)
_COPIES = "copies"
_STAGE = CheckKind("stage")


def prepare_worker() -> None:
    """A worker logs no patient data, and leaves Ctrl+C to the service."""
    keep_logs_private()
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def guarded(task: Callable[..., T], *arguments: object) -> T | OSError:
    """Keeps a task's failures from the executor's crash log, which would quote patient data.

    A bug is logged without its text, and becomes a message. A failing disk's error is returned.
    """
    try:
        return task(*arguments)
    except EpidVerifyError:
        raise
    except OSError as error:
        return error
    except Exception as error:
        log.exception("the worker failed")
        raise EpidVerifyError(
            f"epidverify itself failed ({type(error).__name__}): please report it"
        ) from None


@dataclass(frozen=True)
class Judging:
    """The state of the service that an analysis uses, beside its request.

    `plan_sha256` is the file by which one of the `techniques` is chosen. A trial gives `criteria` instead.
    """

    other_names: Sequence[str] = ()
    techniques: Sequence[Technique] = ()
    plan_sha256: str = ""
    density_table: DensityTable = DEFAULT_TABLE
    criteria: Criteria | None = None
    gamma: Mapping[str, float | bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Analysis:
    """`trended` are the result's beams, unless a file that cannot be used kept their deliveries from it."""

    result: PlanResult
    trended: tuple[BeamResult, ...]


def analyse(folder: DataFolder, request: Request, pictures: Path, judging: Judging) -> Analysis:
    """Verify the plan, and write each beam's maps and figure into the new folder `pictures`."""
    with _laid_out(folder, request, pictures) as (inputs, titles):
        name, criteria, choice = _criteria_for(folder, request, judging)
        options = replace(_options(folder, request, judging, pictures), criteria=criteria)
        result = _verified(folder, request, inputs, _saving(options, pictures))
        trended, unused = result.beams, {file.file for file in result.unused_files}
        usable = {path: each for path, each in inputs.items() if str(path) not in unused}
        if len(usable) < len(inputs) and any(beam.unjudged_images and not beam.images for beam in trended):
            trended = _verified(folder, request, usable, options).beams
    return Analysis(_completed(result, (*request.checks, *choice), name, titles), trended)


@dataclass(frozen=True)
class CourseSoFar:
    """What a session is judged beside: the `earlier` results, and their `images` by hash.

    `baseline` is the number that the chosen fraction has, or will get.
    """

    earlier: Sequence[FractionResult]
    images: Mapping[str, Input]
    baseline: int | None


def judge_session(
    folder: DataFolder, request: Request, pictures: Path, judging: Judging, course: CourseSoFar
) -> list[FractionResult]:
    """The plan's fractions among one session's files. Each beam's figure goes to `pictures`/fraction."""
    from epidverify.api.transit import TransitOptions, baseline_images, transit
    from epidverify.report.course_pages import beam_picture

    def save(result: FractionResult, maps: Mapping[int, BeamMaps]) -> None:
        (own := pictures / str(result.fraction)).mkdir(exist_ok=True)
        for beam in (beam for beam in result.beams if beam.number in maps):
            write_flushed(own / f"{beam.number}.png", beam_picture(beam, maps[beam.number]))

    needed = (course.images[image.sha256] for image in baseline_images(course.earlier, course.baseline))
    # A pairing is of a file that is being matched, which these are not.
    unpaired = tuple(each.model_copy(update={"beam": None}) for each in needed)
    request = request.model_copy(update={"inputs": (*request.inputs, *unpaired)})
    with _laid_out(folder, request, pictures) as (inputs, titles):
        name, criteria, choice = _criteria_for(folder, request, judging)
        shared = _reading(folder, request, inputs, _options(folder, request, judging, pictures))
        options = TransitOptions(
            shared.read,
            pairings=shared.pairings,
            baseline=course.baseline,
            predictions=folder.predictions,
            earlier=course.earlier,
            only_plan=request.plan_uid,
            other_names=shared.other_names,
            remarks=shared.remarks,
            criteria=criteria,
            body=shared.body,
            on_maps=save,
        )
        results = transit(list(inputs), folder.machines / request.machine, None, options)
    own = (*request.checks, *choice)
    return [_completed(r, (*own, *_lack_of_patient(r)), name, titles) for r in results if r.fraction]


def _lack_of_patient(result: FractionResult) -> Iterator[Check]:
    """A plan's stage is all that says there was a patient, so a check may have become the baseline."""
    beams = [beam for beam in result.beams if beam.is_baseline and not beam.compared_with]
    if beams and all(beam.images[-1].distance_mm < NEAREST_BEHIND_A_PATIENT_MM for beam in beams):
        sign = "the panel left no room for a patient"
    elif beams and all((beam.transmission or 0) >= UNATTENUATED for beam in beams):
        sign = "it is as strong as an image of the bare panel"
    else:
        return
    step = "if so, choose “It was a check, without the patient”"
    yield _STAGE.review("baseline_without_patient", f"the baseline may be a check, as {sign}", step)


@contextmanager
def _laid_out(
    folder: DataFolder, request: Request, pictures: Path
) -> Iterator[tuple[dict[Path, Input], dict[str, str]]]:
    """The inputs by their paths, and what the pages call each path. An error is worded for the pages."""
    given = (*request.inputs, *request.references, *request.open_fields)
    for each in given:
        if not folder.is_intact(each.sha256):
            raise InputError(f"{each.title} has been lost or changed on disk: send it again")
    pictures.mkdir()
    inputs = {
        path: each for each in request.inputs for path in named_copies(folder, each, pictures / _COPIES)
    }
    titles = {str(folder.file(each.sha256)): each.title for each in given}
    titles |= {str(path): each.title for path, each in inputs.items()}
    titles[str(folder.machines / request.machine)] = f"machines/{request.machine}"
    log.info("analysing %d files", len(given))
    try:
        yield inputs, titles
    except EpidVerifyError as error:
        raise EpidVerifyError(for_pages(retitled(str(error), titles))) from None
    shutil.rmtree(pictures / _COPIES, ignore_errors=True)


def _completed(result: R, own: Sequence[Check], criteria_set: str, titles: Mapping[str, str]) -> R:
    """With the service's own checks, and in the pages' words."""
    verdict, reasons = decide(checks := (*result.checks, *own))
    result = result.model_copy(
        update={"verdict": verdict, "reasons": reasons, "checks": checks, "criteria_set": criteria_set}
    )
    return type(result).model_validate(result_for_pages(retitled(result.model_dump(mode="json"), titles)))


def _criteria_for(
    folder: DataFolder, request: Request, judging: Judging
) -> tuple[str, Criteria | None, tuple[Check, ...]]:
    """The set's name and criteria, and any doubt about its choice."""
    from epidverify.formats.plans.read import read_plan

    if not judging.techniques:
        return "", judging.criteria, ()
    plan = read_plan(folder.file(judging.plan_sha256), request.statements.reading.options())
    doubt = passed_over(plan, judging.techniques)
    if technique := technique_of(plan, judging.techniques):
        return (
            technique.name,
            technique.applied_to(machine_in(folder.machines / request.machine).criteria),
            doubt,
        )
    return "", judging.criteria, doubt


def _options(folder: DataFolder, request: Request, judging: Judging, scratch: Path) -> "VerifyOptions":
    from epidverify.api.verify import VerifyOptions
    from epidverify.verify.reference import ReferenceOptions

    reference = None
    if stated := request.statements.reference:
        table = scratch / "references.csv"
        rows = [
            f"{each.sha256}.dcm,{request.plan_uid},{each.beam}"
            for each in request.references
            if each.beam is not None
        ]
        if rows:
            write_flushed(table, "\n".join(["file,plan,beam", *rows, ""]).encode())
        paths = [folder.file(each.sha256) for each in request.references]
        reference = ReferenceOptions(paths, stated.ssd_mm, stated.depth_mm, table if rows else None)
    return VerifyOptions(
        gamma=judging.gamma,
        reference_images=[folder.file(each.sha256) for each in request.open_fields],
        only_plan=request.plan_uid,
        reference=reference,
        other_names=(*judging.other_names, *request.statements.image_linacs),
        remarks=request.remarks,
        body=request.statements.patient.options(judging.density_table),
    )


def _reading(
    folder: DataFolder, request: Request, inputs: Mapping[Path, Input], options: "VerifyOptions"
) -> "VerifyOptions":
    """With what was said of these files."""
    scaled = (each for each in (*inputs.values(), *request.open_fields) if each.scale_factor)
    return replace(
        options,
        read=request.statements.reading.options(
            {str(folder.file(e.sha256)): e.scale_factor or 1 for e in scaled}
        ),
        pairings={str(path): each.beam for path, each in inputs.items() if each.beam is not None},
    )


def _verified(
    folder: DataFolder, request: Request, inputs: Mapping[Path, Input], options: "VerifyOptions"
) -> PlanResult:
    from epidverify.api.verify import CRASHED, verify

    options = _reading(folder, request, inputs, options)
    results = verify(list(inputs), folder.machines / request.machine, None, options)
    # There are several only where plans share the UID or cannot be read, and none of those is a pass.
    result = next((result for result in results if result.plan is None), results[0])
    if any(check.code == CRASHED for check in result.checks):
        raise EpidVerifyError(result.reasons[0])
    return result


def _saving(options: "VerifyOptions", pictures: Path) -> "VerifyOptions":
    from epidverify.report.verification import patient_picture_of

    def save_logs(figures: Mapping[int, bytes]) -> None:
        for number, png in figures.items():
            write_flushed(pictures / f"log-{number}.png", png)

    return replace(
        options,
        on_maps=partial(_save_pictures, pictures),
        on_log_pictures=save_logs,
        on_patient_maps=lambda *dose: write_flushed(pictures / "patient.png", patient_picture_of(*dose)),
    )


def _save_pictures(pictures: Path, beam: BeamResult, maps: BeamMaps) -> None:
    from epidverify.report.figure import beam_figure
    from epidverify.report.page import png_of

    grid, arrays = maps.grid, BytesIO()
    np.savez_compressed(
        arrays,
        format_version=1,
        grid_mm=[grid.x0_mm, grid.y0_mm, grid.dx_mm, grid.dy_mm],
        predicted_gy=maps.predicted_gy.astype("<f4"),
        measured_gy=maps.measured_gy.astype("<f4"),
        gamma=maps.gamma.astype("<f4"),
    )
    write_flushed(pictures / f"{beam.number}.npz", arrays.getvalue())
    write_flushed(pictures / f"{beam.number}.png", png_of(beam_figure(beam, maps)))
