"""The service's machines: the folders under `machines/`, and the names by which files know them."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from epidverify.clinic.errors import Conflict, NotAllowed, NotFound
from epidverify.clinic.store.case_files import requeue
from epidverify.clinic.store.database import Store
from epidverify.clinic.store.tables import QUEUED, WAITING, Alias, Case, Job, LogEntry
from epidverify.core.criteria import Criteria, Record
from epidverify.core.errors import InputError, MachineError
from epidverify.machine.folder import MACHINE_FILE, load_machine, locked, save_machine
from epidverify.machine.machine import Machine


@dataclass(frozen=True)
class InstalledMachine:
    """`key` is the folder's name. `machine` is None if it cannot be read, and `problem` says why."""

    key: str
    machine: Machine | None
    problem: str
    aliases: tuple[str, ...]
    reports: tuple[str, ...]

    def is_called(self, name: str) -> bool:
        own = (self.machine.name, *self.machine.other_names) if self.machine else ()
        return _plain(name) in map(_plain, (*own, *self.aliases))


def _plain(name: str) -> str:
    return name.strip().casefold()


def installed_machines(store: Store, session: Session) -> list[InstalledMachine]:
    aliases, machines = session.scalars(select(Alias).order_by(Alias.name)).all(), []
    for file in sorted(store.folder.machines.glob(f"[!.]*/{MACHINE_FILE}")):
        folder, machine, problem = file.parent, None, ""
        try:
            machine = load_machine(folder).machine
        except MachineError as error:
            problem = str(error)
        names = tuple(alias.name for alias in aliases if alias.machine == folder.name)
        reports = tuple(sorted(report.name for report in folder.glob("*.html")))
        machines.append(InstalledMachine(folder.name, machine, problem, names, reports))
    return machines


def machine_by_key(machines: list[InstalledMachine], key: str) -> InstalledMachine:
    for machine in machines:
        if machine.key == key:
            return machine
    raise NotFound(f"there is no machine {key}")


def machines_stamp(store: Store) -> list[tuple[str, int]]:
    """Changes whenever a machine does, by whatever hand."""
    files = store.folder.machines.glob(f"*/{MACHINE_FILE}")
    return sorted((file.parent.name, file.stat().st_mtime_ns) for file in files)


def key_for(machines: list[InstalledMachine], typed: str) -> str:
    """An existing machine's key, or one for a new folder that is safe on every file system."""
    key = typed.strip()
    for machine in machines:
        if _plain(machine.key) == _plain(key):
            return machine.key
    if not re.fullmatch(r"(?i)(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9][a-z0-9_-]{0,39}", key, re.ASCII):
        raise InputError("a machine's short name has up to 40 plain letters, digits, - and _, as in linac-1")
    return key


def _read_back(store: Store, settings: bytes | Machine) -> Machine:
    """A machine that cannot be loaded could not be mended from the pages, so none is ever installed."""
    scratch = store.folder.scratch()
    try:
        scratch.mkdir()
        if isinstance(settings, Machine):
            save_machine(settings, scratch)
        else:
            (scratch / MACHINE_FILE).write_bytes(settings)
        return load_machine(scratch).machine
    except MachineError as error:
        raise InputError(str(error).replace(str(scratch / MACHINE_FILE), MACHINE_FILE)) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def add_machine(store: Store, typed_key: str, settings: bytes, by: str, may_set_criteria: bool) -> str:
    """Add a machine from the `machine.toml` that `commission` wrote."""
    machine = _read_back(store, settings)
    if machine.criteria != Criteria() and not may_set_criteria:
        raise NotAllowed(f"this {MACHINE_FILE} has criteria of its own: ask an administrator to add it")
    with store.writing() as session:
        machines = installed_machines(store, session)
        key = key_for(machines, typed_key)
        names = (machine.name, *machine.other_names)
        if taken := [other.key for other in machines if other.key == key or any(map(other.is_called, names))]:
            raise Conflict(f"the machine {taken[0]} already has that name or that linac")
        with locked(folder := store.folder.machines / key):
            if (folder / MACHINE_FILE).exists():
                raise Conflict(f"the machine {key} has just been commissioned")
            save_machine(machine, folder)
        session.add(LogEntry(user=by, action="added a machine", detail=f"{key}, for {machine.name}"))
        requeue(session, Case.status == WAITING)
    return key


def set_aliases(store: Store, key: str, names: list[str], by: str) -> None:
    """The user's word that files with these linac names are of this machine's linac and panel."""
    names = list({_plain(name): name.strip() for name in names if name.strip()}.values())
    with store.writing() as session:
        machines = installed_machines(store, session)
        machine_by_key(machines, key)
        for name in names:
            if others := [other.key for other in machines if other.key != key and other.is_called(name)]:
                raise Conflict(f"{name} is already a name of the machine {others[0]}")
        session.execute(delete(Alias).where((Alias.machine == key) | Alias.name.in_(names)))
        session.add_all(Alias(name=name, machine=key) for name in names)
        detail = f"{key}: {', '.join(names) or 'none'}"
        session.add(LogEntry(user=by, action="set a machine's other names", detail=detail))
        requeue(session, Case.status == WAITING)


def _changes(old: Record, new: Record) -> Iterator[str]:
    for (name, before), (_, after) in zip(old, new, strict=True):
        if isinstance(before, Record):
            yield from _changes(before, after)
        elif before != after:
            yield f"{name} from {before} to {after}"


def save_criteria(store: Store, key: str, criteria: Criteria, by: str) -> None:
    """Stored results keep the criteria that they were judged by."""
    with store.writing() as session:
        folder = store.folder.machines / machine_by_key(installed_machines(store, session), key).key
        commissionings = session.scalars(select(Job).filter_by(kind="commissioning", status=QUEUED))
        if any(job.options["machine"] == key for job in commissionings):
            raise Conflict(f"the machine {key} is being commissioned: set its criteria afterwards")
        with locked(folder):
            machine = load_machine(folder).machine
            save_machine(_read_back(store, machine.model_copy(update={"criteria": criteria})), folder)
        detail = f"{key}: {', '.join(_changes(machine.criteria, criteria)) or 'no change'}"
        session.add(LogEntry(user=by, action="changed a machine's criteria", detail=detail))
