"""The worker process's side of an analysis. It reads the data folder, and never touches the database."""

import signal
from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import TypeVar

import numpy as np

from epidverify.clinic.logs import keep_logs_private, log
from epidverify.clinic.store.folder import DataFolder, retitled, write_flushed
from epidverify.clinic.store.records import Request
from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.verify.maps import BeamMaps
from epidverify.verify.result import BeamResult, PlanResult

T = TypeVar("T")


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
        raise EpidVerifyError(retitled(str(error), titles)) from None
    # There are several only where plans share the UID or cannot be read, and none of those is a pass.
    result = next((result for result in results if result.plan is None), results[0])
    if any(check.code == CRASHED for check in result.checks):
        raise EpidVerifyError(result.reasons[0])
    return PlanResult.model_validate(retitled(result.model_dump(mode="json"), titles))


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
