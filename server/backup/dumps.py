"""The tables as a backup holds them: JSON for any database, with personal rows under their keys."""

import base64
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime
from typing import Any, TypeAlias

from sqlalchemy import JSON, Connection, Date, DateTime, LargeBinary, MetaData, Table, func, select

from covey.compliance.tables.ledger import entries
from covey.compliance.tables.sealed import plain_name, subject_key
from covey.core.errors import StorageError
from covey.core.system.progress import Progress
from covey.server.storage.database import advance_sequence
from covey.server.storage.erasure_rules import day_keys
from covey.server.storage.schema import schema
from covey.server.storage.tables.clips import sources, stored_objects
from covey.server.storage.tables.public import public_episodes
from covey.server.storage.vault import ErasedError, Vault, alias, encrypt

_Row: TypeAlias = dict[str, Any]
_ROWS = 5000  # in a part
_BODY = "subject", "salt", "body"
_OF_OBJECTS = stored_objects, sources, public_episodes


def key_names(connection: Connection) -> set[str]:
    """The keys that a dump needs, but for those of objects, which have theirs already."""
    names: set[str | None] = set()
    for table in schema().sorted_tables:
        columns = [table.c[name] for name in ("subject", "robot", "day") if name in table.c]
        if columns and table not in _OF_OBJECTS and table.info["erasure"].startswith("erased"):
            rows = connection.execute(select(*columns).distinct()).mappings()
            names.update(key_of(table, dict(row)) for row in rows)
    return set(filter(None, names))


def dump(
    connection: Connection, vault: Vault, keys: Mapping[str, bytes], progress: Progress
) -> Iterator[tuple[str, bytes]]:
    """Parts of tables, each after those that it refers to.

    It makes no key, so it may run beside an erasure. `keys` are those of `key_names`.
    """
    rules = schema().tables
    for table in _as_stored(connection).sorted_tables:
        if table.name not in rules:  # another program's
            continue
        total, done = connection.scalars(select(func.count()).select_from(table)).one(), 0
        query = select(table).order_by(*table.primary_key).execution_options(yield_per=_ROWS)
        for part in connection.execute(query).mappings().partitions():
            by_key: dict[str | None, list[_Row]] = defaultdict(list)
            for row in map(dict, part):
                named = row | {"subject": plain_name(connection, row.get("subject"))}
                key = key_of(rules[table.name], named)
                by_key[key].append(row)
                if key and table.name == entries.name:  # the leaf outlives the body
                    by_key[None].append(row | dict.fromkeys(_BODY))
            plain = by_key.pop(None, [])
            sealed = {}
            for name in filter(None, by_key):
                with suppress(ErasedError):  # an object that has gone since
                    secret = keys.get(name) or vault.key(name)
                    sealed[alias(name)] = encrypt(secret, _json(by_key[name]), alias(name))
            yield table.name, zlib.compress(_json({"rows": plain, "sealed": sealed}), 1)
            done += len(part)
            progress(f"Reading {table.name}", done, total)


def load(connection: Connection, vault: Vault, parts: Iterable[tuple[str, bytes]]) -> None:
    """Rows whose key is gone are left out, and so are the rows that refer to them."""
    tables = _as_stored(connection).tables
    for name, data in parts:
        table, part = tables[name], json.loads(zlib.decompress(data))
        rows = part["rows"]
        for key, sealed in part["sealed"].items():
            with suppress(ErasedError, StorageError):  # a later key of that name opens nothing
                rows += json.loads(vault.unseal(key, base64.b64decode(sealed), is_alias=True))
        if name == entries.name:
            rows = {row["position"]: row for row in rows}.values()
        if typed := _with_parents(connection, table, [_typed(table, row) for row in rows]):
            connection.execute(table.insert(), typed)
    for table in tables.values():
        advance_sequence(connection, table)


def key_of(table: Table, row: _Row) -> str | None:
    """The key in the vault that erasing this row destroys."""
    if table in _OF_OBJECTS:
        return str(row["name" if table is stored_objects else "holding"])
    if not table.info["erasure"].startswith("erased"):
        return None
    if row.get("subject"):
        return subject_key(row["subject"])
    return day_keys(row["robot"], [row.get("day")])[0] if row.get("robot") else None


def _with_parents(connection: Connection, table: Table, rows: list[_Row]) -> list[_Row]:
    for link in table.foreign_key_constraints:
        own = [element.parent.name for element in link.elements]
        referenced = [element.column for element in link.elements]
        wanted = select(*referenced).where(referenced[0].in_({row[own[0]] for row in rows}))
        existing = {*map(tuple, connection.execute(wanted)), (None,) * len(own)}
        if link.referred_table is not table:
            rows = [row for row in rows if tuple(row[name] for name in own) in existing]
    return rows


def _as_stored(connection: Connection) -> MetaData:
    """A backup is loaded into the schema of its own day, and migrated after."""
    stored = MetaData()
    stored.reflect(connection, only=lambda name, _: name != "alembic_version")
    for table in stored.tables.values():
        for column in table.columns:
            if isinstance(column.type, JSON):
                column.type.none_as_null = bool(column.nullable)
    return stored


def _json(value: object) -> bytes:
    def text(item: bytes | date) -> str:
        return item.isoformat() if isinstance(item, date) else base64.b64encode(item).decode()

    return json.dumps(value, default=text).encode()


def _typed(table: Table, row: _Row) -> _Row:
    for name, value in row.items():
        if value is None:
            continue
        match table.c[name].type:
            case LargeBinary():
                row[name] = base64.b64decode(value)
            case DateTime():
                row[name] = datetime.fromisoformat(value)
            case Date():
                row[name] = date.fromisoformat(value)
    return row
