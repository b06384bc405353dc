"""Encrypt what the first schema held in the clear, and leave none of it in the database's files."""

from collections.abc import Iterable, Mapping
from typing import Any

from alembic import op
from sqlalchemy import JSON, Column, Connection, MetaData, Table, bindparam, select, tuple_
from sqlalchemy.types import TypeDecorator

from covey.compliance.tables import sealed
from covey.compliance.tables.sealed import SealedBytes, SealedJSON, SealedName, SealedText, Under
from covey.core.system.files import scratch_writes, sync_everything

_Row = Mapping[Any, Any]
_AT_A_TIME = 2000
_FIGURES = "episodes", "successes", "falls", "interventions", "energy_j", "failures", "shadow"
_NAME, _TEXT, _JSON = SealedName(), SealedText(), SealedJSON()
_COLUMNS: dict[str, dict[str, TypeDecorator[Any]]] = {
    "ledger_entries": {
        "subject": _NAME,
        "salt": SealedBytes(public=True),
        "body": SealedText(public=True),
    },
    "consents": {"subject": _NAME},
    "consent_remarks": {"subject": _NAME, "by": _TEXT, "note": _TEXT},
    "requests": {"subject": _NAME, "record": _TEXT},
    "certificates": {"document": _TEXT},
    "holds": {"record": _TEXT},
    "shifts": {"subject": _NAME},
    "ties": {"name": _NAME},
    "invitations": {"placement": _JSON},
    "check_ins": {"ready_hours": _JSON},
    "health": {"figures": _JSON},
    "run_arrays": {"arrays": SealedBytes()},
}


def seal_everything() -> None:
    """Call it last, since the steps before it read plain values."""
    connection = op.get_bind()
    for name in sealed.NAMES, sealed.RECORDS, "fleet/policies":
        sealed.cipher_of(connection).keys.make_key(name)
    op.add_column("health", Column("figures", JSON))
    stored = MetaData()
    stored.reflect(connection, only=list(_COLUMNS))
    with scratch_writes():  # one wait for the disk, and not one for each new key
        filled = [name for name in _COLUMNS if _seal(connection, stored.tables[name])]
    for name in _FIGURES:
        op.drop_column("health", name)
    if filled:
        sync_everything()
        _rewrite(connection, filled)


def _seal(connection: Connection, table: Table) -> bool:
    """True if it has rows. They are read in parts, by their keys, unless a key changes."""
    types, keys = _COLUMNS[table.name], list(table.primary_key)
    change = table.update().where(*(key == bindparam(f"old_{key.name}") for key in keys))
    change = change.values({name: bindparam(f"new_{name}", type_=types[name]) for name in types})
    limit = None if any(key.name in types for key in keys) else _AT_A_TIME
    first = select(table).order_by(*keys).limit(limit)
    has_rows = bool(rows := connection.execute(first).mappings().all())
    while rows:
        changes = [
            {f"old_{key.name}": row[key.name] for key in keys}
            | {f"new_{name}": _plain(table.name, row, name) for name in types}
            for row in rows
        ]
        connection.execute(change, changes)
        later = first.where(tuple_(*keys) > tuple(rows[-1][key.name] for key in keys))
        rows = connection.execute(later).mappings().all() if len(rows) == limit else []
    return has_rows


def _plain(table: str, row: _Row, column: str) -> object:
    if table == "health":
        figures = {name: row[name] for name in _FIGURES}
        return Under(f"reports/{row['robot']}/{row['day']}", figures)
    is_erased = table in ("ledger_entries", "consent_remarks") and column != "subject"
    if is_erased and row["subject"] and row[column] is not None:
        return Under(sealed.subject_key(row["subject"]), row[column])
    return row[column]


def _rewrite(connection: Connection, names: Iterable[str]) -> None:
    """An update leaves old bytes in the pages. Emptying a table drops them, whoever is reading."""
    stored, wanted = MetaData(), set(names)
    stored.reflect(connection)
    tables: list[Table] = []
    for table in stored.sorted_tables:
        if table.name in wanted or any(key.column.table in tables for key in table.foreign_keys):
            tables.append(table)
    run = connection.exec_driver_sql
    for table in tables:
        run(f'CREATE TEMPORARY TABLE "copy_of_{table.name}" AS SELECT * FROM "{table.name}"')
    if connection.dialect.name == "postgresql":
        run("TRUNCATE " + ", ".join(f'"{table.name}"' for table in tables))
    else:
        for table in reversed(tables):
            run(f'DELETE FROM "{table.name}"')
            run(f'REINDEX "{table.name}"')
    for table in tables:
        run(f'INSERT INTO "{table.name}" SELECT * FROM "copy_of_{table.name}"')
        run(f'DROP TABLE "copy_of_{table.name}"')
