"""The fleet's database, on SQLite or PostgreSQL. It brings its schema up to date when opened."""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Table,
    create_engine,
    event,
    func,
    inspect,
    make_url,
    select,
)
from sqlalchemy.exc import ArgumentError, DatabaseError, OperationalError

from covey.compliance.tables import sealed
from covey.compliance.tables.ledger import entries
from covey.core.errors import InputError, StorageError
from covey.core.system import locks
from covey.server.storage import ledger_mirror
from covey.server.storage.vault import Vault

QUEUE = "writers.lock"
_WRITERS_LOCK = int.from_bytes(b"covey")


class Database:
    def __init__(self, place: Path | str, vault: Vault, revision: str | None = "head") -> None:
        """`place` is a SQLite file or a PostgreSQL URL. `vault` has the keys to its sealed columns.

        With no `revision`, the schema is left as it is.
        """
        self._embedded = isinstance(place, Path)
        self._engine = _sqlite(place) if isinstance(place, Path) else _postgresql(place)
        self._queue = place.with_name(QUEUE) if isinstance(place, Path) else None
        self._next, self._turn = threading.Lock(), threading.Lock()
        self._afterwards: list[Callable[[], object]] = []
        self._cipher = sealed.Cipher(vault)
        sealed.attach(self._engine, self._cipher)
        url = self._engine.url
        self.name = str(place if self._embedded else url.set(drivername="postgresql", query={}))
        config = Config()
        config.set_main_option("script_location", "covey.server.storage:migrations")
        with self.reading() as connection:  # which needs no lock, and no room on the disk
            current = MigrationContext.configure(connection).get_current_revision()
        if not revision or current == ScriptDirectory.from_config(config).get_current_head():
            return
        try:
            with self.writing() as connection:
                self._require_own(connection, vault)
                config.attributes["connection"] = connection
                command.upgrade(config, revision)
        except CommandError:
            raise InputError(f"{self.name}: written by a newer Covey; upgrade Covey") from None
        if current and not self._embedded:
            self._renew_statistics()

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """There is one writer at a time, so that two cannot fork the ledger.

        Every other writer waits meanwhile, so call no network and do long work in parts.
        """
        lock = f"SELECT pg_advisory_xact_lock({_WRITERS_LOCK})"
        with ExitStack() as held:
            with self._next_in_line():
                held.enter_context(self._turn)
                begun = self._begin("BEGIN IMMEDIATE" if self._embedded else lock)
                connection = held.enter_context(begun)
            self._afterwards = afterwards = list[Callable[[], object]]()
            yield connection
        for work in afterwards:
            work()

    def after_commit(self, work: Callable[[], object]) -> None:
        """Inside `writing`: do this once the transaction has committed and let the lock go."""
        self._afterwards.append(work)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        snapshot = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
        with self._begin("BEGIN" if self._embedded else snapshot) as connection:
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        """For a long read. SQLite's readers keep writers out, so it reads a copy with no name."""
        if not self._embedded:
            with self.reading() as connection:
                yield connection
            return
        with closing(sqlite3.connect("")) as copy:
            with self.reading() as connection:
                source: sqlite3.Connection = connection.connection.driver_connection  # type: ignore[assignment]
                source.backup(copy)
            engine = create_engine("sqlite://", creator=lambda: copy)
            sealed.attach(engine, self._cipher)
            with engine.connect() as connection:
                yield connection

    def close(self) -> None:
        self._engine.dispose()

    def _renew_statistics(self) -> None:
        """PostgreSQL's planner keeps samples of each column, which a migration may have encrypted.

        ANALYZE replaces the samples, and VACUUM FULL drops the pages that held the old ones.
        """
        with self._engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql("ANALYZE")
            connection.exec_driver_sql("VACUUM FULL pg_catalog.pg_statistic")

    def _require_own(self, connection: Connection, vault: Vault) -> None:
        """A migration encrypts, and under another fleet's keys that would lose the data."""
        first = next(ledger_mirror.read(vault.path, 0)) if ledger_mirror.count(vault.path) else None
        if first_leaf(connection) not in (None, first):
            raise InputError(
                f"{self.name}: holds a fleet whose vault is not {vault.path}; "
                "name an empty database, or put that fleet's vault there"
            )

    @contextmanager
    def _next_in_line(self) -> Iterator[None]:
        """Held while waiting for the lock, so that a writer that comes back cannot overtake.

        PostgreSQL has a queue of its own. SQLite makes writers poll, and some would starve.
        """
        with self._next, ExitStack() as held:
            if self._queue:
                try:
                    held.enter_context(locks.locked(self._queue, create=True))
                except OSError as error:
                    raise StorageError(f"{self._queue}: {error.strerror}") from None
            yield

    @contextmanager
    def _begin(self, first: str) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(first)
                yield connection
        except DatabaseError as error:
            if type(error) not in (DatabaseError, OperationalError):  # a fault in Covey
                raise
            cause = " ".join(str(error.orig).split())
            remedy = "; restore it from a backup" if type(error) is DatabaseError else ""
            raise StorageError(f"{self.name}: {cause}{remedy}") from None


def advance_sequence(connection: Connection, table: Table) -> None:
    """Call it after inserting rows with their own ids, which PostgreSQL would give out again."""
    column = table.autoincrement_column
    if connection.dialect.name == "postgresql" and column is not None:
        sequence = func.pg_get_serial_sequence(table.name, column.name)
        connection.execute(select(func.setval(sequence, func.max(column))))


def first_leaf(connection: Connection) -> str | None:
    """The ledger's, which tells one fleet from another. None if the database holds no fleet."""
    if not inspect(connection).has_table(entries.name):
        return None
    leaf: str | None = connection.scalar(select(entries.c.leaf).filter_by(position=0))
    return leaf


def _sqlite(path: Path) -> Engine:
    url = URL.create("sqlite", database=str(path))
    engine = create_engine(url, connect_args={"timeout": 30}, max_overflow=-1, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None
        # Erased rows are overwritten, and no write-ahead log keeps a copy of them. With a rollback
        # journal, only EXTRA keeps a commit across a power cut.
        pragmas = "secure_delete = ON", "journal_mode = DELETE", "synchronous = EXTRA"
        for pragma in *pragmas, "foreign_keys = ON":
            connection.execute(f"PRAGMA {pragma}")

    return engine


def _postgresql(text: str) -> Engine:
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        url = URL.create("unknown")
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise InputError("database: write postgresql://USER@HOST:PORT/NAME, or leave it out")
    if not find_spec("psycopg"):
        raise InputError("the PostgreSQL driver is not installed; install covey[postgres]")
    return create_engine(
        url.set(drivername="postgresql+psycopg"),
        connect_args={"connect_timeout": 10},
        isolation_level="READ COMMITTED",  # a writer must see what it waited for
        pool_pre_ping=True,
        hide_parameters=True,
    )
