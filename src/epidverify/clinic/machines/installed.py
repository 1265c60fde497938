"""The service's machines: the folders under `machines/`, their names, and what an administrator sets."""

import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import Field
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from epidverify.clinic.errors import Conflict, NotAllowed, NotFound, check_seen, revision_of
from epidverify.clinic.machines.labels import changes_between, in_labels
from epidverify.clinic.store.case_files import IS_JUDGED, retry_waiting
from epidverify.clinic.store.database import Store, count
from epidverify.clinic.store.remedies import for_pages
from epidverify.clinic.store.tables import Alias, Case, LogEntry, MachineRow
from epidverify.core.criteria import Criteria, Record
from epidverify.core.errors import InputError, MachineError
from epidverify.core.structures import DEFAULT_TABLE, DensityTable
from epidverify.formats.patients.density_table import read_density_table
from epidverify.machine.folder import MACHINE_FILE, load_machine, locked, save_machine
from epidverify.machine.machine import Machine
from epidverify.match.belonging import patient_key


class Practice(Record):
    """How the department works with a machine. The limit of 2 % is AAPM TG-142's for monthly output."""

    second_person: bool = Field(default=False, title="A second person approves all but a clean pass")
    open_field_patient_id: str = Field(default="", max_length=64, title="Patient ID of routine open fields")
    open_field_days: int | None = Field(
        default=None, ge=1, le=3660, title="An open field is due every (days)"
    )
    constancy_percent: float = Field(
        default=2.0, gt=0, le=20, title="It may differ from commissioning by (%)"
    )
    density_table: str = Field(default="", max_length=2000, title="CT table, as in -1000 0; 0 1; 1500 1.8")

    def table(self) -> DensityTable:
        """The clinic's conversion of CT numbers to electron density, or the default."""
        if not self.density_table.strip():
            return DEFAULT_TABLE
        rows = ["\t".join(pair.split()) for pair in self.density_table.split(";")]
        with TemporaryDirectory() as folder:
            (path := Path(folder, "table")).write_text("\n".join(["hu\tdensity", *rows, ""]), "utf-8")
            try:
                return replace(read_density_table(path), name="the clinic's table")
            except InputError as error:
                raise InputError(str(error).replace(str(path), "the CT table")) from None


@dataclass(frozen=True)
class InstalledMachine:
    """`key` is the folder's name, which never changes. Pages show `title`.

    `machine` is None if it cannot be read, and `problem` says why. `revisions` has one for each form.
    """

    key: str
    title: str
    machine: Machine | None
    problem: str
    aliases: tuple[str, ...]
    reports: tuple[str, ...]
    retired: bool
    practice: Practice
    revisions: dict[str, str]

    @property
    def linac_names(self) -> tuple[str, ...]:
        return (*((self.machine.name, *self.machine.other_names) if self.machine else ()), *self.aliases)

    def is_called(self, name: str) -> bool:
        """A retired machine answers to no name."""
        return not self.retired and _plain(name) in map(_plain, self.linac_names)


def _plain(name: str) -> str:
    return name.strip().casefold()


@lru_cache(maxsize=256)
def _loaded(folder: Path, stamp: object) -> Machine:
    return load_machine(folder).machine


def machine_in(folder: Path) -> Machine:
    """Reading a machine takes longer than making a page, so it is read again only once it has changed."""
    status = (folder / MACHINE_FILE).stat()
    return _loaded(folder, (status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino))


def installed_machines(store: Store, session: Session) -> list[InstalledMachine]:
    aliases, machines = session.scalars(select(Alias).order_by(Alias.name)).all(), []
    rows = {row.key: row for row in session.scalars(select(MachineRow))}
    for file in sorted(store.folder.machines.glob(f"[!.]*/{MACHINE_FILE}")):
        folder, key, machine, problem = file.parent, file.parent.name, None, ""
        try:
            machine = machine_in(folder)
        except MachineError as error:
            problem = for_pages(str(error))
        row = rows.get(key) or MachineRow(title="", retired=False, practice={})
        names = tuple(alias.name for alias in aliases if alias.machine == key)
        reports = tuple(sorted(report.name for report in folder.glob("*.html")))
        title, practice = row.title or key, Practice.model_validate(row.practice)
        forms = {
            "names": names,
            "title": title,
            "practice": practice,
            "criteria": machine and machine.criteria,
        }
        forms["models"] = machine and [
            (quality, model.commissioned_at, [fit.commissioned_at for fit in model.slab_fits or ()])
            for quality, model in machine.qualities.items()
        ]
        revisions = {form: revision_of(state) for form, state in forms.items()}
        machines.append(
            InstalledMachine(key, title, machine, problem, names, reports, row.retired, practice, revisions)
        )
    return machines


def machine_by_key(machines: Iterable[InstalledMachine], key: str) -> InstalledMachine:
    for machine in machines:
        if machine.key == key:
            return machine
    raise NotFound(f"there is no machine {key}")


def machines_stamp(store: Store) -> list[tuple[str, int]]:
    """Changes whenever a machine does, by whatever hand."""
    files = store.folder.machines.glob(f"*/{MACHINE_FILE}")
    return sorted((file.parent.name, file.stat().st_mtime_ns) for file in files)


def _with_short_name(machines: Iterable[InstalledMachine], typed: str) -> InstalledMachine | None:
    return next((each for each in machines if _plain(typed) in (_plain(each.key), _plain(each.title))), None)


def key_for(machines: list[InstalledMachine], typed: str) -> str:
    """An existing machine's key, or one for a new folder that is safe on every file system."""
    key = typed.strip()
    if existing := _with_short_name(machines, key):
        if existing.retired:
            raise Conflict(f"the machine {existing.title} is retired: choose another short name")
        return existing.key
    if not re.fullmatch(r"(?i)(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9][a-z0-9_-]{0,39}", key, re.ASCII):
        raise InputError("a machine's short name has up to 40 plain letters, digits, - and _, as in linac-1")
    return key


def check_names_are_free(machines: Iterable[InstalledMachine], key: str, names: Iterable[str]) -> None:
    """Two machines for one linac would hold up its plans, and offer a choice of criteria."""
    others = [machine for machine in machines if machine.key != key]
    for name in names:
        if taken := next((other for other in others if other.is_called(name)), None):
            raise Conflict(f"the linac {name} already has the machine {taken.title}: use that one")


def note_change(session: Session, key: str, by: str, action: str, detail: str) -> None:
    """Log a change to a machine, and look again at the plans that may have waited for it."""
    session.add(LogEntry(user=by, action=action, machine=key, detail=detail))
    retry_waiting(session)


def read_back(store: Store, settings: bytes | Machine) -> Machine:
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
        if isinstance(settings, Machine):
            raise InputError(in_labels(str(error).removeprefix(f"{scratch / MACHINE_FILE}: "))) from error
        raise InputError(str(error).replace(str(scratch / MACHINE_FILE), MACHINE_FILE)) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def add_machine(store: Store, typed_key: str, settings: bytes, by: str, may_set_criteria: bool) -> str:
    """Add a machine from the `machine.toml` that `commission` wrote."""
    machine = read_back(store, settings)
    if machine.criteria != Criteria() and not may_set_criteria:
        raise NotAllowed(f"this {MACHINE_FILE} has criteria of its own: ask an administrator to add it")
    with store.writing() as session:
        machines = installed_machines(store, session)
        key = key_for(machines, typed_key)
        check_names_are_free(machines, key, (machine.name, *machine.other_names))
        with locked(folder := store.folder.machines / key):
            if (folder / MACHINE_FILE).exists():
                raise Conflict(f"there is already a machine {typed_key.strip()}")
            save_machine(machine, folder)
        note_change(session, key, by, "added a machine", f"{key}, for the linac {machine.name}")
    return key


def _to_change(
    store: Store, session: Session, key: str, form: str, seen: str | None
) -> tuple[InstalledMachine, list[InstalledMachine]]:
    machine = machine_by_key(machines := installed_machines(store, session), key)
    check_seen(seen, machine.revisions[form], f"the machine's {form}")
    return machine, machines


def _row(session: Session, key: str) -> MachineRow:
    session.add(row := session.scalar(select(MachineRow).filter_by(key=key)) or MachineRow(key=key))
    return row


def set_aliases(store: Store, key: str, names: list[str], by: str, seen: str | None = None) -> None:
    """The user's word that files with these linac names are of this machine's linac and panel."""
    names = list({_plain(name): name.strip() for name in names if name.strip()}.values())
    with store.writing() as session:
        machine, machines = _to_change(store, session, key, "names", seen)
        if machine.retired:
            raise Conflict(f"the machine {machine.title} is retired")
        check_names_are_free(machines, key, names)
        session.execute(delete(Alias).where((Alias.machine == key) | Alias.name.in_(names)))
        session.add_all(Alias(name=name, machine=key) for name in names)
        note_change(
            session, key, by, "set a machine's other names", f"{machine.title}: {', '.join(names) or 'none'}"
        )


def rename(store: Store, key: str, title: str, by: str, seen: str | None = None) -> None:
    """Results and trends stay with the machine, as they know it by its key."""
    if not (title := " ".join(title.split())):
        raise InputError("give the machine a name")
    with store.writing() as session:
        machine, machines = _to_change(store, session, key, "title", seen)
        if _with_short_name((other for other in machines if other.key != key), title):
            raise Conflict(f"there is already a machine {title}")
        _row(session, key).title = title
        note_change(session, key, by, "renamed a machine", f"{machine.title} to {title}")


def set_retired(store: Store, key: str, retired: bool, by: str) -> None:
    """A retired machine judges no more plans, and frees its linac's names. Its results and trends stay."""
    with store.writing() as session:
        machine = machine_by_key(machines := installed_machines(store, session), key)
        if retired != machine.retired:
            check_names_are_free(machines, key, () if retired else machine.linac_names)
            _row(session, key).retired = retired
            note_change(
                session, key, by, f"{'retired' if retired else 'brought back'} a machine", machine.title
            )


def save_practice(store: Store, key: str, practice: Practice, by: str, seen: str | None = None) -> None:
    practice.table()  # refuses one that cannot be right
    with store.writing() as session:
        machine, _ = _to_change(store, session, key, "practice", seen)
        typed = practice.open_field_patient_id.strip()
        practice = practice.model_copy(update={"open_field_patient_id": typed})
        judged = (Case.patient_key == patient_key(typed), IS_JUDGED)
        if typed and typed != machine.practice.open_field_patient_id and count(session, Case, *judged):
            raise InputError(
                f"{typed} has plans with a verdict, whose repeats would go unseen: use another ID"
            )
        _row(session, key).practice = practice.model_dump()
        detail = f"{machine.title}: {changes_between(machine.practice, practice)}"
        note_change(session, key, by, "changed a machine's practice", detail)


def save_criteria(store: Store, key: str, criteria: Criteria, by: str, seen: str | None = None) -> None:
    """Stored results keep the criteria that they were judged by."""
    with store.writing() as session:
        installed, _ = _to_change(store, session, key, "criteria", seen)
        with locked(folder := store.folder.machines / key):
            machine = load_machine(folder).machine
            save_machine(read_back(store, machine.model_copy(update={"criteria": criteria})), folder)
        detail = f"{installed.title}: {changes_between(machine.criteria, criteria)}"
        note_change(session, key, by, "changed a machine's criteria", detail)
