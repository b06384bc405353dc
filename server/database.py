"""Open the fleet's database, and bring its schema up to date."""

import sqlite3
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event
from sqlalchemy.exc import DatabaseError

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
    def begin(connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")  # two writers cannot fork the ledger

    config = Config()
    config.set_main_option("script_location", "covey.server:migrations")
    try:
        with engine.begin() as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except CommandError:
        raise InputError(f"{path}: written by a newer Covey; upgrade Covey") from None
    except DatabaseError as error:
        raise InputError(f"{path}: {error.orig}; restore it from a backup") from None
    return engine
