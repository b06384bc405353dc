"""Make erased rows leave the database's files. SQLite overwrites them as it deletes."""

import time

from sqlalchemy import text

from covey.core.errors import StorageError
from covey.server.fleet import Fleet
from covey.server.rights import records, rules

_PATIENCE_S = 10
_OLDER = text(
    "SELECT count(*) FROM pg_stat_activity WHERE pid <> pg_backend_pid()"
    " AND backend_type = 'client backend' AND (age(backend_xid) >= age(CAST(:last AS xid))"
    " OR datname = current_database() AND age(backend_xmin) >= age(CAST(:last AS xid)))"
)
_FILE = text("SELECT pg_relation_filenode(CAST(:name AS regclass))")


def rewrite(fleet: Fleet) -> None:
    """PostgreSQL only marks a deleted row, so each table that erasure touches is written anew."""
    with fleet.reading() as connection:
        if not records.marked(connection, "erased rows"):
            return
    if fleet.settings.database:
        with fleet.database.writing() as connection:
            last = connection.scalar(text("SELECT CAST(CAST(pg_current_xact_id() AS xid) AS text)"))
        with connection.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as alone:
            ends = time.monotonic() + _PATIENCE_S
            while alone.scalar(_OLDER, {"last": last}):  # it would copy what they can still see
                if time.monotonic() > ends:
                    raise StorageError("an older transaction can still see the erased rows")
                time.sleep(0.05)
            erased = rules.tables("own", "subject", "clip", "day", "robot", "parent")
            alone.detach()  # its timeout must not return to the pool
            alone.exec_driver_sql(f"SET lock_timeout = '{_PATIENCE_S}s'")
            for name in *(each.name for each in erased), "pg_statistic":
                before = alone.scalar(_FILE, {"name": name})
                alone.exec_driver_sql(f'VACUUM (FULL, ANALYZE) "{name}"')
                if alone.scalar(_FILE, {"name": name}) == before:
                    raise StorageError(f"{name} was not rewritten; Covey must own its database")
    with fleet.database.writing() as connection:
        records.mark(connection, "erased rows", None)
