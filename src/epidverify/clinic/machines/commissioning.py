"""Commissioning a machine from uploaded files. It runs in the worker process, as an analysis does."""

import os
from pathlib import Path

from pydantic import Field

from epidverify.clinic.store.folder import DataFolder, retitled
from epidverify.clinic.store.records import StatedReading
from epidverify.core.errors import EpidVerifyError


class CommissionRequest(StatedReading):
    machine: str
    reference_gy: float | None = Field(default=None, gt=0)
    reference_depth_mm: float = Field(default=50.0, ge=10, le=250)
    reference_ssd_mm: float | None = Field(default=None, ge=700, le=1200)
    same_linac: bool = False
    replace: bool = False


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
        raise EpidVerifyError(f"{retitled(str(error), titles)}, {remedy}") from None
    except EpidVerifyError as error:
        raise EpidVerifyError(retitled(str(error), titles)) from None
    fitted = ", ".join(map(str, dict.fromkeys([*done.beam_data_fits, *done.image_fits])))
    notes = [f"Fitted {fitted} for {done.machine.name}. Read the report before verifying with it."]
    for each in done.replacements:
        notes += [f"It replaced the stored fit of {each.quality}.", *each.objections]
    notes += [warning for fit in done.beam_data_fits.values() for warning in fit.warnings]
    notes += [f"{i.file}: {i.misfit}" for fit in done.image_fits.values() for i in fit.images if i.misfit]
    notes += [f"Not used: {unused.file}: {unused.reason}" for unused in done.unused]
    return [retitled(note, titles) for note in (*notes, *done.beam_data_notes)]
