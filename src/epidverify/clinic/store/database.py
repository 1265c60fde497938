"""The open data folder: its database, brought up to date, and its transactions."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Self, TypeVar

from sqlalchemy import URL, ColumnElement, Connection, create_engine, event, func, select
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session, sessionmaker

from epidverify.clinic.errors import NotFound
from epidverify.clinic.store.folder import DATABASE, DataFolder
from epidverify.clinic.store.refusals import Refusals
from epidverify.clinic.store.tables import Table
from epidverify.core.errors import InputError

MIGRATIONS = Path(__file__).with_name("migrations")
# What a full or failing disk raises.
DISK_ERRORS = (OSError, DatabaseError)
Row = TypeVar("Row", bound=Table)


class Store:
    """`troubles` holds what every page must warn of while it lasts, by its source.

    `destinations` are the kinds of transfer by which a decided report is sent, and `can_fetch` says whether
    there is a system to fetch files from.
    """

    def __init__(self, root: Path, create: bool = True) -> None:
        self.folder = DataFolder(root.resolve())
        self.troubles: dict[str, str] = {}
        self.refusals = Refusals(self.folder.refusals)
        self.destinations: tuple[str, ...] = ()
        self.can_fetch = False
        if not create and not self.folder.database.is_file():
            raise InputError(f"{root}: not a data folder, as it has no {DATABASE}: check --data")
        url = URL.create("sqlite", database=str(self.folder.database))
        self.engine = create_engine(url, hide_parameters=True, connect_args={"timeout": 30}, max_overflow=-1)
        event.listen(self.engine, "connect", _configure)
        event.listen(self.engine, "begin", _begin)
        self._writer = self.engine.execution_options(writes=True)
        try:
            self.folder.create()
            self._migrate()
        except DISK_ERRORS as error:
            raise InputError(f"{root}: the data folder cannot be opened: {cause_of(error)}") from error

    def reading(self) -> Session:
        """One consistent view, which no writer waits for."""
        return Session(self.engine)

    def writing(self) -> AbstractContextManager[Session]:
        """Writers take turns from their first read, and a block is on disk when it ends."""
        return sessionmaker(self._writer, expire_on_commit=False).begin()

    def copy_database(self, target: Path) -> None:
        with closing(sqlite3.connect(self.folder.database)) as live, closing(sqlite3.connect(target)) as copy:
            live.backup(copy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.dispose()

    def _migrate(self) -> None:
        # Imported here, as the worker needs none of it.
        from alembic import command
        from alembic.config import Config
        from alembic.runtime.migration import MigrationContext
        from alembic.script import ScriptDirectory

        config = Config()
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
        with self.engine.connect() as connection:
            current = MigrationContext.configure(connection).get_current_revision()
        if current and current not in known:
            raise InputError(
                f"{self.folder.root}: its database is from a later epidverify: upgrade to open it"
            )
        for revision in reversed(known[: known.index(current)] if current else known):
            if current:
                backups = self.folder.root / "before-upgrade"
                backups.mkdir(exist_ok=True)
                self.copy_database(backups / f"{datetime.now(UTC):%Y%m%dT%H%M%S}-schema-{current}.sqlite")
            with self._writer.begin() as config.attributes["connection"]:
                command.upgrade(config, revision)
            current = revision


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None
    for setting in ("journal_mode=WAL", "synchronous=FULL", "fullfsync=ON", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {setting}")


def _begin(connection: Connection) -> None:
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")


def cause_of(error: Exception) -> str:
    """The system's words for one of DISK_ERRORS, which name no file and quote no data."""
    return (
        str(error.orig) if isinstance(error, DatabaseError) else getattr(error, "strerror", None) or "failed"
    )


@contextmanager
def disk_errors_as(what: str) -> Iterator[None]:
    try:
        yield
    except DISK_ERRORS as error:
        raise InputError(f"{what}: {cause_of(error)}") from error


def count(session: Session, table: type[Table], *conditions: ColumnElement[bool]) -> int:
    return session.scalars(select(func.count()).select_from(table).where(*conditions)).one()


def found(session: Session, table: type[Row], number: int) -> Row:
    row = session.get(table, number) if 0 < number < 2**63 else None
    if row is None:
        raise NotFound(f"there is no {table.__name__.lower()} {number}")
    return row
