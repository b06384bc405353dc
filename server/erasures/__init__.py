"""The sweep: carry out erasures, apply retention, issue certificates, and warn of deadlines.

Each store erases in a transaction of its own, with its count. So a crash loses nothing, a store
that fails stops no other, and the record never claims what was not done.
"""

import logging
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from filelock import FileLock

from covey.compliance.consent import decisions
from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import deadlines, filing, holds, records, scope, subject_requests
from covey.compliance.requests.filing import request
from covey.compliance.requests.records import Hold
from covey.compliance.requests.subject_requests import Request, StoreProgress
from covey.core.errors import InputError, RefusedError, StorageError
from covey.core.system import temporary
from covey.server import policies
from covey.server.clips import encrypted_objects
from covey.server.erasures import orders, retention, scanning
from covey.server.fleet import Fleet
from covey.server.rights import certificates, duplicates, stores
from covey.server.rights.stores import ErasableStore, ErasureTarget
from covey.server.storage import erasure_rules

__all__ = ["after_restore", "request", "run", "sweep"]

_log = logging.getLogger(__name__)
_RETENTION_EVERY = timedelta(hours=1)
_MARK_EVERY = timedelta(minutes=1)
_AT_A_TIME = 200  # items in one transaction, so that other writers are not kept waiting


def run(fleet: Fleet) -> list[Request]:
    """All of the sweep, now. Raises `StorageError` at its end if retention failed."""
    sweep(fleet, expire=True)
    with fleet.reading() as connection:
        return subject_requests.listed(connection)


def sweep(fleet: Fleet, *, expire: bool = False) -> None:
    """With nothing to do it only reads. Retention has its turn every hour, or with `expire`."""
    with FileLock(fleet.path / "sweep.lock"):
        now = fleet.clock.now()
        unanswered = _failure_of(partial(orders.stop_waiting_for_dismissed, fleet))
        with fleet.reading() as connection:
            due = list(filter(_is_due, subject_requests.listed(connection, active=True)))
            swept, expired = (records.marked(connection, mark) for mark in ("swept", "expired"))
        work: list[Callable[[], object]] = [partial(_erase, fleet, request.id) for request in due]
        work.append(partial(policies.seal_plain, fleet))
        if expire := expire or not expired or abs(now - expired) >= _RETENTION_EVERY:
            upkeep = [partial(part, fleet) for part in (_mend_mirror, _clear_strays)]
            work = [*upkeep, *work, *retention.parts(fleet)]
            work.append(partial(duplicates.alert, fleet))
        work += [partial(work, fleet) for work in (certificates.issue_due, deadlines.warn)]
        failures = list(filter(None, [unanswered, *map(_failure_of, work)]))
        if failures:
            raise StorageError(f"the sweep did not finish: {'; '.join(dict.fromkeys(failures))}")
        if expire or not swept or abs(now - swept) >= _MARK_EVERY:
            with fleet.database.writing() as connection:
                records.mark(connection, "swept", fleet.clock.now())
                records.mark(connection, "expired", now if expire else expired)


def after_restore(fleet: Fleet, ledger: Ledger) -> list[str]:
    """Put back the requests and holds that the vault remembers, and erase again."""
    connection, gaps = ledger.connection, []
    old_holds = records.listed_holds(connection, released=True)
    new_holds = [
        records.save_hold(fleet, ledger, hold)
        for hold in fleet.vault.remembered(records.HOLDS, Hold)
        if hold not in old_holds
    ]
    old = {request.id: request for request in subject_requests.listed(connection)}
    new = [
        records.save(
            fleet, ledger, remembered if remembered.completed else remembered.but(scan=None)
        )
        for remembered in list(fleet.vault.remembered(records.REQUESTS, Request))
        if remembered != old.get(remembered.id) or remembered.erases
    ]
    records.restore_shifts(fleet, connection)
    for hold in new_holds:
        holds.enforce(ledger, hold)
    for recovered in new:
        filing.enforce(ledger, recovered)
    for recovered in new:
        was_done = recovered.id in old and old[recovered.id].completed
        if (
            recovered.kind == "erasure"
            and recovered.verified
            and not (was_done or recovered.last("refused"))
        ):
            target = ErasureTarget.of(connection, recovered)
            count = sum(_empty(fleet, ledger, store, target).erased for store in stores.every())
            gaps.append(
                f"erasure {recovered.id} is newer than the backup: {count} items went again"
            )
    scope.restrict_clips(connection, [span for request in new for span in request.spans])
    records.mark(connection, "expired", None)
    if new_holds:
        gaps.append(f"legal holds: {len(new_holds)} changed after the backup, and are as last set")
    return gaps


def _mend_mirror(fleet: Fleet) -> None:
    fleet.vault.mend_if_reached(fleet.transaction)


def _clear_strays(fleet: Fleet) -> None:
    """What a killed command or upload left, or a store failed to delete."""
    temporary.clear(scanning.stray_files(fleet))
    if (seen := scanning.survey(fleet)).strays or seen.keys:
        with fleet.transaction() as ledger:
            encrypted_objects.sweep(fleet, ledger.connection, seen.strays)


def _is_due(request: Request) -> bool:
    """The stores wait for no robot. They erase again when one answers, or a hold ends."""
    if not request.erases:
        return False
    failed = any(store.failure for store in request.stores.values())
    return failed or not request.scan or bool(request.scan.found)


def _erase(fleet: Fleet, name: str) -> None:
    with fleet.transaction() as ledger:
        found = subject_requests.find(ledger.connection, name)
        if _is_last_pass(found, ErasureTarget.of(ledger.connection, found)):
            if standing := decisions.history(ledger.connection, found.subject).grants(
                fleet.clock.now()
            ):
                decisions.withdraw(ledger, found.subject, *standing)  # 0.1.0 took grants meanwhile
            decisions.lift(
                ledger, found.subject, filing.reason(found)
            )  # its entry must be erased too
    steps = {store.name: partial(_erase_store, fleet, name, store) for store in stores.every()}
    steps[erasure_rules.STRAYS] = partial(_erase_strays, fleet, name)
    steps[erasure_rules.BACKUP_KEYS] = partial(_erase_backups, fleet, name)
    failures = {store: _failure_of(step) for store, step in steps.items()}
    if failure := _failure_of(partial(_scan, fleet, name, failures)):
        with fleet.transaction() as ledger:
            found = subject_requests.find(ledger.connection, name).but(scan=None)
            _conclude(fleet, ledger, found, failures | {"the scan": failure})


def _scan(fleet: Fleet, name: str, failures: dict[str, str | None]) -> None:
    """The scan and the verdict share a transaction, so that nothing arrives between them."""
    seen = scanning.survey(fleet)
    with fleet.transaction() as ledger:
        found = subject_requests.find(ledger.connection, name)
        scan = scanning.scan(fleet, ledger.connection, found, seen)
        _conclude(fleet, ledger, found.but(scan=scan), failures)


def _is_last_pass(request: Request, target: ErasureTarget) -> bool:
    answered = all(robot.state in ("erased", "lost") for robot in request.robots.values())
    return bool(target.subject) and answered and not target.holds


def _erase_store(fleet: Fleet, name: str, store: ErasableStore) -> None:
    while True:
        with fleet.transaction() as ledger:
            found = subject_requests.find(ledger.connection, name)
            state = _empty(
                fleet, ledger, store, ErasureTarget.of(ledger.connection, found), _AT_A_TIME
            )
            _count(fleet, ledger, found, store.name, state)
        if state.erased < _AT_A_TIME:
            return


def _empty(
    fleet: Fleet,
    ledger: Ledger,
    store: ErasableStore,
    target: ErasureTarget,
    most: int | None = None,
) -> StoreProgress:
    """What counts as erased is what was there before, and is not there afterwards."""
    before = after = store.find(fleet, ledger.connection, target)
    if before.going:
        store.erase(fleet, ledger, target, before.going[:most])
        after = store.find(fleet, ledger.connection, target)
    return StoreProgress(erased=max(len(before.going) - len(after.going), 0), held=after.held)


def _erase_strays(fleet: Fleet, name: str) -> None:
    temporary.clear(files := scanning.stray_files(fleet))
    if not ((seen := scanning.survey(fleet)).strays or seen.keys or files):
        return
    with fleet.transaction() as ledger:
        state = StoreProgress(
            erased=len(files) + encrypted_objects.sweep(fleet, ledger.connection, seen.strays)
        )
        found = subject_requests.find(ledger.connection, name)
        _count(fleet, ledger, found, erasure_rules.STRAYS, state)


def _erase_backups(fleet: Fleet, name: str) -> None:
    with fleet.transaction() as ledger:
        found = subject_requests.find(ledger.connection, name)
        target = ErasureTarget.of(ledger.connection, found)
        keys = scanning.backup_keys(fleet, ledger.connection, target)
        fleet.vault.destroy(*keys)
        _count(fleet, ledger, found, erasure_rules.BACKUP_KEYS, StoreProgress(erased=len(keys)))


def _count(fleet: Fleet, ledger: Ledger, request: Request, store: str, new: StoreProgress) -> None:
    old = request.stores.get(store, StoreProgress())
    if new.erased:
        ledger.append("erasure.store_erased", request=request.id, store=store, items=new.erased)
    if new.erased or new.held != old.held:
        total = StoreProgress(erased=old.erased + new.erased, held=new.held)
        records.save(fleet, ledger, request.but(stores=request.stores | {store: total}))


def _conclude(
    fleet: Fleet, ledger: Ledger, request: Request, failures: dict[str, str | None]
) -> None:
    connection = ledger.connection
    target = ErasureTarget.of(connection, request)
    states = {
        store: request.stores.get(store, StoreProgress()).model_copy(update={"failure": cause})
        for store, cause in failures.items()
    }
    keeps = any(state.held for state in states.values()) or any(
        robot.state == "held" for robot in request.robots.values()
    )
    request = request.but(stores=states, holds=target.holds if keeps else ())
    restricted = filing.reason(request) in decisions.restricted(connection).get(request.subject, ())
    if not (request.obstacles or keeps):
        if restricted and _is_last_pass(request, target):  # a robot answered during this pass
            request = request.but(scan=None)
        else:
            robots = {
                at: progress.model_copy(update={"clips": ()})
                for at, progress in request.robots.items()
            }
            request = request.but(completed=ledger.clock.now(), robots=robots)
            ledger.append("erasure.completed", request=request.id)
    records.save(fleet, ledger, request)
    if request.completed:
        filing.enforce(ledger, request)


def _failure_of(work: Callable[[], object]) -> str | None:
    try:
        work()
    except (InputError, RefusedError, OSError) as error:
        return str(error)
    except Exception as error:
        _log.exception("a part of the sweep failed")
        return f"a fault in Covey ({type(error).__name__}); see the server's log"
    return None
