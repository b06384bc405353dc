"""Enter subjects' requests, and run the sweep that carries out erasures and applies retention.

Start at `sweep`. `erasing` is the server's part of an erasure, and `orders` the robots'.
"""

import secrets
from collections.abc import Callable
from datetime import date, timedelta
from functools import partial

from filelock import FileLock

from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import filing, holds, records, scope, subject_requests
from covey.compliance.requests.erasable import ErasureTarget
from covey.compliance.requests.subject_requests import Kind, Law, Request
from covey.core.errors import InputError, StorageError
from covey.core.protocol.gateway import Period
from covey.core.system import temporary
from covey.core.system.files import check
from covey.server import policies
from covey.server.clips import encrypted_objects
from covey.server.erasures import erasing, orders, retention, scanning, watchdog
from covey.server.fleet import Fleet
from covey.server.rights import certificates, duplicates, stores

_RETENTION_EVERY = timedelta(hours=1)
_MARK_EVERY = timedelta(minutes=1)
_OLDEST_REQUEST = timedelta(days=3650)


def request(
    fleet: Fleet,
    subject: str,
    law: Law = "gdpr",
    *,
    kind: Kind = "erasure",
    received: date | None = None,
    channel: str | None = None,
    verified: bool = True,
    identity: str | None = None,
    site: str | None = None,
    visit: Period = scope.ALWAYS,
) -> Request:
    """Enter a subject's request for erasure, access, portability or restriction, and return it.

    Its deadline follows from the `law` and the day it was `received` (by default today). `channel`
    says how it came, and `identity` how it was checked who is asking. Until it is `verified`, it
    only restricts the data. A visitor's request names a `site` and the time of the `visit`.
    Raises `InputError` for an unknown subject or site, or an impossible date, and `RefusedError`
    if the same erasure is open already.

        erasures.request(fleet, "ada", channel="email").due
    """
    now = fleet.clock.now()
    today = now.date()
    received = received or today
    if not today - _OLDEST_REQUEST <= received <= today + timedelta(days=1):  # east of UTC
        raise InputError(f"it cannot have been received on {received}; today is {today}")
    if identity is not None and not verified:
        raise InputError("an identity cannot be both checked and unverified; say one of them")
    checked = {"step": "identity checked", "day": max(received, today), "note": identity}
    with fleet.transaction() as ledger:
        subject, spans = filing.scope_of(ledger, subject, kind, site, visit)
        fields = {
            "id": secrets.token_hex(8),
            "kind": kind,
            "subject": subject,
            "law": law,
            "channel": channel,
            "received": received,
            "entered": now,
            "by": fleet.actor,
            "due": subject_requests.due_date(received, law),
            "verified": verified,
            "site": site,
            "spans": spans,
            "events": [] if identity is None else [checked | {"by": fleet.actor}],
        }
        return filing.enter(fleet, ledger, check(Request, fields, "the request"))


def run(fleet: Fleet) -> list[Request]:
    """Run the whole sweep now, as a running server does by itself, and return every request.

    An erasure stays pending until its robots have answered. A store that fails is noted in the
    request's `stores`. Raises `StorageError` at the end if another part, such as retention, failed.

        [request.status for request in erasures.run(fleet)]
    """
    sweep(fleet, expire=True)
    with fleet.reading() as connection:
        return subject_requests.listed(connection)


def sweep(fleet: Fleet, *, expire: bool = False) -> None:
    """With nothing to do it only reads. Retention has its turn every hour, or with `expire`."""
    with FileLock(fleet.path / "sweep.lock"):
        now = fleet.clock.now()
        failures = [erasing.failure_of(partial(orders.stop_waiting_for_dismissed, fleet))]
        with fleet.reading() as connection:
            due = list(filter(erasing.is_due, subject_requests.listed(connection, active=True)))
            swept, expired = (records.marked(connection, mark) for mark in ("swept", "expired"))
        parts: list[Callable[[Fleet], object]]
        parts = [*(partial(erasing.erase, name=erasure.id) for erasure in due), policies.seal_plain]
        if expire := expire or not expired or abs(now - expired) >= _RETENTION_EVERY:
            parts = [_mend_mirror, _clear_strays, *parts, *retention.parts(), duplicates.alert]
        parts += [certificates.issue_due, watchdog.warn_of_deadlines]
        failures += [erasing.failure_of(partial(part, fleet)) for part in parts]
        if causes := "; ".join(dict.fromkeys(filter(None, failures))):
            raise StorageError(f"the sweep did not finish: {causes}")
        if expire or not swept or abs(now - swept) >= _MARK_EVERY:
            with fleet.database.writing() as connection:
                records.mark(connection, "swept", fleet.clock.now())
                records.mark(connection, "expired", now if expire else expired)


def replay(fleet: Fleet, ledger: Ledger) -> list[str]:
    """Put back the requests and holds that the journal has, and erase again."""
    connection, gaps = ledger.connection, []
    old_holds = records.listed_holds(connection, released=True)
    new_holds = [
        records.save_hold(ledger, hold)
        for hold in fleet.journal.entries(records.HOLDS)
        if hold not in old_holds
    ]
    old = {record.id: record for record in subject_requests.listed(connection)}
    new = [
        records.save(ledger, recorded if recorded.completed else recorded.but(scan=None))
        for recorded in list(fleet.journal.entries(records.REQUESTS))
        if recorded != old.get(recorded.id) or recorded.erases
    ]
    records.replay_shifts(ledger)
    for hold in new_holds:
        holds.enforce(fleet, ledger, hold)
    for recovered in new:
        filing.enforce(fleet, ledger, recovered)
    for recovered in new:
        was_done = recovered.id in old and old[recovered.id].completed
        is_erasure = recovered.kind == "erasure" and recovered.verified
        if is_erasure and not (was_done or recovered.last("refused")):
            target = ErasureTarget.of(fleet, connection, recovered)
            count = sum(store.empty(ledger, target).erased for store in stores.every(fleet))
            gaps.append(
                f"erasure {recovered.id} is newer than the backup: {count} items went again"
            )
    fleet.restrict_clips(connection, (span.robot for record in new for span in record.spans))
    records.mark(connection, "expired", None)
    if new_holds:
        gaps.append(f"legal holds: {len(new_holds)} changed after the backup, and are as last set")
    return gaps


def _mend_mirror(fleet: Fleet) -> None:
    fleet.vault.mend_if_reached(fleet.transaction)


def _clear_strays(fleet: Fleet) -> None:
    """What a killed command or upload left, or a store failed to delete."""
    temporary.clear(scanning.stray_files(fleet))
    if (survey := scanning.survey(fleet)).strays or survey.keys:
        with fleet.transaction() as ledger:
            encrypted_objects.sweep(fleet, ledger.connection, survey.strays)
