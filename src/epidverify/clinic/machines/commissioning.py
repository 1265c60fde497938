"""Commissioning from uploaded files. It runs in the worker process, and gives a draft, never the machine."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import Field

from epidverify.clinic.store.folder import DataFolder, flush_all, retitled
from epidverify.clinic.store.records import StatedReading
from epidverify.clinic.store.remedies import for_pages
from epidverify.core.errors import EpidVerifyError
from epidverify.machine.folder import HISTORY, MACHINE_FILE, load_machine, save_machine

PAIRINGS = "pairings.csv"


class CommissionRequest(StatedReading):
    """`ssd_mm` and `depth_mm` are for a planning system's doses that state none."""

    machine: str
    reference_gy: float | None = Field(default=None, gt=0)
    reference_depth_mm: float = Field(default=50.0, ge=10, le=250)
    reference_ssd_mm: float | None = Field(default=None, ge=700, le=1200)
    scale_factor: float | None = Field(default=None, gt=0)
    ssd_mm: float | None = Field(default=None, ge=600, le=1500)
    depth_mm: float | None = Field(default=None, ge=10, le=300)
    same_linac: bool = False


def commission_draft(
    folder: DataFolder, files: Path, request: CommissionRequest, aliases: Sequence[str], out: Path
) -> dict[str, Any]:
    """Write the machine as it would become, with the new reports, into the folder `out / request.machine`.

    The outcome has `notes` to read, the `changes` beside the present model, and the hash of each fit that
    the draft `replaces`, which is empty for a new quality.
    """
    from epidverify.api.commission import CommissionOptions, commission
    from epidverify.commission.update import OtherLinac
    from epidverify.formats.beam_data import DoseSetup
    from epidverify.formats.inputs import read_pairings
    from epidverify.predict.dose import Phantom

    draft, live = out / request.machine, folder.machines / request.machine
    titles = {f"{files}{os.sep}": "", str(files): "the upload", str(draft): request.machine}

    def worded(message: str) -> str:
        message = message.replace("--pairings", f"a file {PAIRINGS}, with the columns file and beam")
        return for_pages(retitled(message, titles))

    try:
        before = load_machine(live).machine if (live / MACHINE_FILE).exists() else None
        if before:
            save_machine(before.model_copy(update={"other_names": (*before.other_names, *aliases)}), draft)
        options = CommissionOptions(
            read=replace(request.options(), scale_factor=request.scale_factor),
            pairings=read_pairings(files / PAIRINGS) if (files / PAIRINGS).exists() else {},
            reference_gy=request.reference_gy,
            phantom=Phantom(request.reference_depth_mm, request.reference_ssd_mm),
            dose_setup=DoseSetup(request.ssd_mm, request.depth_mm),
            # Beam data knows the linac at most by the planning system's name for it.
            same_linac=request.same_linac or bool(before and not before.panel),
            replace=True,
        )
        done = commission([files], draft, options)
    except OtherLinac as error:
        raise EpidVerifyError(
            f"{worded(str(error))}, or tick “Same linac” if only the name differs"
        ) from None
    except EpidVerifyError as error:
        raise EpidVerifyError(worded(str(error))) from None
    own_names = tuple(name for name in done.machine.other_names if name not in aliases)
    save_machine(done.machine.model_copy(update={"other_names": own_names}), draft)
    shutil.rmtree(draft / HISTORY)
    flush_all(out)

    fitted = ", ".join(
        map(
            str,
            dict.fromkeys(
                [*done.beam_data_fits, *done.image_fits, *(each.quality for each in done.slab_fits)]
            ),
        )
    )
    notes = [
        f"Fitted {fitted} for the linac {' or '.join((done.machine.name, *own_names))}. Read the report."
    ]
    notes += [f"Check {each.quality}, {text}" for each in done.replacements for text in each.objections]
    notes += [warning for fit in done.beam_data_fits.values() for warning in fit.warnings]
    notes += [f"{i.file}: {i.misfit}" for fit in done.image_fits.values() for i in fit.images if i.misfit]
    notes += [
        f"The slabs of {each.quality}, at {each.fit.distance_mm:.0f} mm, differ from their fit by up to "
        f"{each.fit.largest_residual_percent:.1f} %."
        for each in done.slab_fits
    ]
    notes += done.outdated_slab_fits
    notes += [f"Not used: {unused.file}: {unused.reason}" for unused in done.unused]
    stored = {key: model.whole_sha256 for key, model in before.qualities.items()} if before else {}
    return {
        "notes": [worded(note) for note in (*notes, *done.beam_data_notes)],
        "changes": [
            {"quality": str(r.quality), **asdict(row)} for r in done.replacements for row in r.changes
        ],
        "replaces": {
            q: stored.get(q, "")
            for q, new in done.machine.qualities.items()
            if new.whole_sha256 != stored.get(q)
        },
        "reports": [report.name for report in done.reports],
    }
