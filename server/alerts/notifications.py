"""Alerts. Each is stored in the transaction that causes it, and delivered afterwards."""

import base64
import hmac
import json
from datetime import datetime, timedelta

from sqlalchemy import Connection, select

from covey.core.values import Value, sha256
from covey.server.alerts import webhook
from covey.server.fleet import Fleet
from covey.server.storage.tables.alerts import alerts

_FIRST_WAIT, _LONGEST_WAIT = timedelta(seconds=30), timedelta(hours=1)
_RETRY_PERIOD = timedelta(days=3)
_BATCH_SIZE = 20


class Alert(Value):
    id: int
    time: datetime
    kind: str
    text: str
    attempts: int
    delivered: datetime | None
    problem: str | None  # of the last attempt


def queue(
    fleet: Fleet, connection: Connection, kind: str, text: str, *, once: str | None = None
) -> bool:
    """Queue a message in the caller's writing transaction. It must name no person and no robot.

    Of the messages of one kind with the same `once`, only the first is queued. True if this was.
    """
    if once is not None and was_queued(connection, kind, once):
        return False
    now, key = fleet.clock.now(), None if once is None else _key(kind, once)
    row = {"time": now, "kind": kind, "text": text, "once": key, "due": now, "attempts": 0}
    connection.execute(alerts.insert(), row)
    return True


def queue_once(fleet: Fleet, kind: str, text: str, once: str) -> None:
    """Queue a message outside a transaction. It takes the writers' lock only for a new one."""
    with fleet.reading() as connection:
        if was_queued(connection, kind, once):
            return
    with fleet.transaction() as ledger:
        queue(fleet, ledger.connection, kind, text, once=once)


def was_queued(connection: Connection, kind: str, once: str) -> bool:
    return connection.scalar(select(alerts.c.id).filter_by(once=_key(kind, once))) is not None


def listed(connection: Connection, *, limit: int = 50) -> list[Alert]:
    """Newest first."""
    query = select(*(alerts.c[name] for name in Alert.model_fields))
    rows = connection.execute(query.order_by(alerts.c.id.desc()).limit(limit))
    return [Alert.model_validate(row._asdict()) for row in rows]


def deliver(fleet: Fleet) -> None:
    """Post each alert at least once. It stops at a failure, so as not to delay other tasks."""
    if (url := fleet.settings.webhook) is None:
        return
    now = fleet.clock.now()
    due = select(alerts).where(alerts.c.due <= now, alerts.c.time >= now - _RETRY_PERIOD)
    with fleet.reading() as connection:
        rows = connection.execute(due.order_by(alerts.c.due, alerts.c.id).limit(_BATCH_SIZE)).all()
    for row in rows:
        fields = {
            "format": 1,
            "fleet": fleet.settings.name,
            "time": row.time.isoformat(timespec="seconds"),
            "kind": row.kind,
            "text": row.text,
        }
        body = json.dumps(fields).encode()
        name = f"alert_{row.id}_{sha256(body)[:16]}"  # a restored database uses its ids again
        problem = webhook.post(url, _secret(fleet), name, body, fleet.clock.now())
        wait = min(_FIRST_WAIT * 2 ** min(row.attempts, 16), _LONGEST_WAIT)
        changes = {"due": now + wait} if problem else {"due": None, "delivered": now}
        with fleet.database.writing() as connection:
            update = alerts.update().filter_by(id=row.id).values(changes)
            connection.execute(update.values(attempts=row.attempts + 1, problem=problem))
        if problem:
            return


def secret(fleet: Fleet) -> str:
    """What the receiver checks signatures with."""
    return f"whsec_{base64.b64encode(_secret(fleet)).decode()}"


def _secret(fleet: Fleet) -> bytes:
    return hmac.digest(fleet.key("ledger").private_bytes_raw(), b"covey webhook 1", "sha256")


def _key(kind: str, once: str) -> str:
    return sha256(f"{kind}\n{once}".encode())
