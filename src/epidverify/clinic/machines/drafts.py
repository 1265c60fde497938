"""Putting a commissioned model into use, and bringing an earlier one back."""

from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from epidverify.clinic.errors import Conflict, NotFound, check_seen
from epidverify.clinic.machines.installed import (
    InstalledMachine,
    check_names_are_free,
    installed_machines,
    machine_by_key,
    machine_in,
    note_change,
)
from epidverify.clinic.store.database import Store, found
from epidverify.clinic.store.tables import Job
from epidverify.core.errors import MachineError
from epidverify.machine.folder import HISTORY, MACHINE_FILE, load_machine, locked, save_machine
from epidverify.machine.machine import Machine

OPEN, ACCEPTED, DISCARDED = "open", "accepted", "discarded"
_MOST_VERSIONS_READ = 30


def drafted_machine(store: Store, job: Job) -> Machine:
    return machine_in(store.folder.draft(job.folder) / job.options["machine"])


def open_drafts(session: Session) -> list[Job]:
    query = select(Job).where(Job.kind == "commissioning", Job.outcome["draft"].as_string() == OPEN)
    return list(session.scalars(query.order_by(Job.id)))


def offer(store: Store, session: Session, job: Job) -> None:
    """A draft that has just been fitted waits for an administrator if its machine can already judge plans."""
    key, draft = job.options["machine"], drafted_machine(store, job)
    machines = installed_machines(store, session)
    check_names_are_free(machines, key, (draft.name, *draft.other_names))
    present = next((each.machine for each in machines if each.key == key), None)
    if present and present.panel:
        job.outcome = job.outcome | {"draft": OPEN}
        note_change(session, key, job.user, "made a draft", f"{key}: {_qualities(job)}")
    else:
        _install(store, job, draft)
        note_change(session, key, job.user, "commissioned a machine", f"{key}: {_qualities(job)}")


def settle(store: Store, job_id: int, accept: bool, by: str) -> None:
    with store.writing() as session:
        job, state = found(session, Job, job_id), ACCEPTED if accept else DISCARDED
        if "draft" not in job.outcome:
            raise NotFound(f"job {job_id} gave no draft")
        if job.outcome["draft"] == state:
            return
        if job.outcome["draft"] != OPEN:
            raise Conflict(f"{job.outcome['settled_by']} has already {job.outcome['draft']} this draft")
        machine = machine_by_key(machines := installed_machines(store, session), job.options["machine"])
        if accept:
            draft = drafted_machine(store, job)
            check_names_are_free(machines, machine.key, draft.other_names)
            _install(store, job, draft)
        job.outcome = job.outcome | {"draft": state, "settled_by": by}
        detail = f"{machine.title}: {_qualities(job)}, commissioned by {job.user}"
        note_change(session, machine.key, by, f"{state} a draft", detail)


def _qualities(job: Job) -> str:
    return ", ".join(job.outcome["replaces"])


def _install(store: Store, job: Job, draft: Machine) -> None:
    """Only the draft's own fits go in, so that criteria and qualities that were saved meanwhile stay."""
    key, replaces = job.options["machine"], job.outcome["replaces"]
    with locked(folder := store.folder.machines / key):
        present = load_machine(folder).machine if (folder / MACHINE_FILE).exists() else None
        if present:
            now = {quality: model.whole_sha256 for quality, model in present.qualities.items()}
            # A crash may have come between saving the draft and recording that.
            is_same = all(
                now.get(q, "") in (then, draft.qualities[q].whole_sha256) for q, then in replaces.items()
            )
            if (
                not is_same
                or present.panel not in (None, draft.panel)
                or present.mlc not in (None, draft.mlc)
            ):
                raise Conflict(
                    "the machine has changed since this draft was compared with it: commission again"
                )
            kept = {
                "criteria": present.criteria,
                "other_names": tuple(dict.fromkeys((*present.other_names, *draft.other_names))),
                "qualities": present.qualities | {quality: draft.qualities[quality] for quality in replaces},
            }
            draft = draft.model_copy(update=kept)
        reports = store.folder.draft(job.folder) / key
        save_machine(draft, folder, {name: (reports / name).read_bytes() for name in job.outcome["reports"]})


@dataclass(frozen=True)
class EarlierModel:
    """A fit that the machine once had. `version` is its folder in the machine's history."""

    version: str
    quality: str
    commissioned_at: str
    rests_on: str


def earlier_models(store: Store, installed: InstalledMachine) -> list[EarlierModel]:
    """Each once, the latest first. Saving criteria adds to the history too, but no model."""
    known = (
        {model.whole_sha256 for model in installed.machine.qualities.values()} if installed.machine else set()
    )
    files = sorted((store.folder.machines / installed.key / HISTORY).glob(f"*/{MACHINE_FILE}"), reverse=True)
    # A commissioning or a restore leaves a report there as well, unless the machine came without any.
    files = [
        file for n, file in enumerate(files) if n < _MOST_VERSIONS_READ or any(file.parent.glob("*.html"))
    ]
    models = []
    for file in files:
        with suppress(MachineError):
            for quality, model in machine_in(file.parent).qualities.items():
                if (sha256 := model.whole_sha256) not in known:
                    known.add(sha256)
                    when = f"{model.commissioned_at:%Y-%m-%d %H:%M} UTC"
                    slabs = "".join(
                        f"; slabs of {f.commissioned_at:%Y-%m-%d %H:%M}" for f in model.slab_fits or ()
                    )
                    models.append(EarlierModel(file.parent.name, quality, when, model.beam.rests_on + slabs))
    return models


def restore(store: Store, key: str, version: str, quality: str, by: str, seen: str | None = None) -> None:
    """The fit that it replaces goes to the history in turn."""
    from epidverify.api.restore_machine import restore_machine
    from epidverify.core.quality import BeamQuality

    with store.writing() as session:
        machine = machine_by_key(installed_machines(store, session), key)
        check_seen(seen, machine.revisions["models"], "the machine's models")
        restored = restore_machine(store.folder.machines / key, version, BeamQuality.parse(quality))
        when = restored.machine.qualities[restored.qualities[0]].commissioned_at
        detail = f"{machine.title}: {', '.join(restored.qualities)}, commissioned {when:%Y-%m-%d %H:%M} UTC"
        note_change(session, key, by, "restored an earlier model", detail)
