"""What the worker process runs. It reads the data folder, and never touches the database."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import Field

from epidverify.clinic.folder import DataFolder, write_flushed
from epidverify.clinic.logs import keep_logs_private, log
from epidverify.clinic.request import Reading, Request
from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.verify.maps import BeamMaps
from epidverify.verify.result import BeamResult, PlanResult

T = TypeVar("T")


class CommissionRequest(Reading):
    machine: str
    reference_gy: float | None = Field(default=None, gt=0)
    reference_depth_mm: float = Field(default=50.0, ge=10, le=250)
    reference_ssd_mm: float | None = Field(default=None, ge=700, le=1200)
    same_linac: bool = False
    replace: bool = False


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


def analyse(
    folder: DataFolder,
    request: Request,
    pictures: Path,
    gamma: Mapping[str, float | bool],
    other_names: Sequence[str],
) -> PlanResult:
    """Verify the plan, and write each beam's maps and figure into the new folder `pictures`."""
    from epidverify.api.verify import CRASHED, VerifyOptions, verify

    inputs = {str(folder.file(given.sha256)): given for given in request.inputs}
    for given in request.inputs:
        if not folder.is_intact(given.sha256):
            raise InputError(f"{given.title} has been lost or changed on disk: send it again")
    factors = {path: given.scale_factor for path, given in inputs.items() if given.scale_factor}
    options = VerifyOptions(
        read=request.statements.reading.options(factors),
        gamma=gamma,
        pairings={path: given.beam for path, given in inputs.items() if given.beam is not None},
        only_plan=request.plan_uid,
        remarks=request.remarks,
        other_names=(*other_names, *request.statements.image_linacs),
        on_maps=lambda beam, maps: _save_pictures(pictures, beam, maps),
    )
    machine = folder.machines / request.machine
    titles = {path: given.title for path, given in inputs.items()}
    titles[str(machine)] = f"machines/{request.machine}"
    pictures.mkdir()
    log.info("analysing %d files", len(inputs))
    try:
        results = verify(list(map(Path, inputs)), machine, None, options)
    except EpidVerifyError as error:
        raise EpidVerifyError(_retitled(str(error), titles)) from None
    # There are several only where plans share the UID or cannot be read, and none of those is a pass.
    result = next((result for result in results if result.plan is None), results[0])
    if any(check.code == CRASHED for check in result.checks):
        raise EpidVerifyError(result.reasons[0])
    return PlanResult.model_validate(_retitled(result.model_dump(mode="json"), titles))


def _retitled(value: Any, titles: Mapping[str, str]) -> Any:
    """With each stored file's path replaced by what the pages call it."""
    if isinstance(value, dict):
        return {key: _retitled(part, titles) for key, part in value.items()}
    if isinstance(value, list):
        return [_retitled(part, titles) for part in value]
    for path, title in titles.items() if isinstance(value, str) else ():
        value = value.replace(path, title)
    return value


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


def commission_machine(folder: DataFolder, files: Path, request: CommissionRequest) -> list[str]:
    """What the physicist should read before using the machine."""
    from epidverify.api.commission import CommissionOptions, commission
    from epidverify.commission.replacement import NotReplaced
    from epidverify.commission.update import OtherLinac
    from epidverify.predict.dose import Phantom

    options = CommissionOptions(
        read=request.options(),
        reference_gy=request.reference_gy,
        phantom=Phantom(request.reference_depth_mm, request.reference_ssd_mm),
        same_linac=request.same_linac,
        replace=request.replace,
    )
    titles = {f"{files}{os.sep}": "", str(files): "the upload"}
    try:
        done = commission([files], folder.machines / request.machine, options)
    except NotReplaced as error:
        found = [f"{each.quality}, {text}" for each in error.replacements for text in each.objections]
        remedy = 'Upload all of its files again, or tick "Replace the stored fit" if the new one is right.'
        raise EpidVerifyError("\n".join([f"{error}:", *found, remedy])) from None
    except OtherLinac as error:
        remedy = 'or tick "Same linac" if only the name differs'
        raise EpidVerifyError(f"{_retitled(str(error), titles)}, {remedy}") from None
    except EpidVerifyError as error:
        raise EpidVerifyError(_retitled(str(error), titles)) from None
    fitted = ", ".join(map(str, dict.fromkeys([*done.beam_data_fits, *done.image_fits])))
    notes = [f"Fitted {fitted} for {done.machine.name}. Read the report before verifying with it."]
    for each in done.replacements:
        notes += [f"It replaced the stored fit of {each.quality}.", *each.objections]
    notes += [warning for fit in done.beam_data_fits.values() for warning in fit.warnings]
    notes += [f"{i.file}: {i.misfit}" for fit in done.image_fits.values() for i in fit.images if i.misfit]
    notes += [f"Not used: {unused.file}: {unused.reason}" for unused in done.unused]
    return [_retitled(note, titles) for note in (*notes, *done.beam_data_notes)]
