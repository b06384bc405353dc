"""Open the fleet's database, and bring its schema up to date."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event
from sqlalchemy.exc import DatabaseError, OperationalError

from covey.core.errors import InputError


def open_database(path: Path) -> Engine:
    url = URL.create("sqlite", database=str(path))
    engine = create_engine(url, connect_args={"timeout": 30}, poolclass=NullPool)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None
        # Erased rows are overwritten, and no write-ahead log keeps a copy of them.
        for pragma in "secure_delete = ON", "foreign_keys = ON", "journal_mode = DELETE":
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def lock(connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")  # two writers cannot fork the ledger

    config = Config()
    config.set_main_option("script_location", "covey.server:migrations")
    try:
        with begin(engine) as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except CommandError:
        raise InputError(f"{path}: written by a newer Covey; upgrade Covey") from None
    return engine


@contextmanager
def begin(engine: Engine) -> Iterator[Connection]:
    try:
        with engine.begin() as connection:
            yield connection
    except DatabaseError as error:
        if type(error) not in (DatabaseError, OperationalError):  # a fault in Covey, not the file
            raise
        raise InputError(
            f"{engine.url.database}: {error.orig}; if it is damaged, restore it from a backup"
        ) from None
