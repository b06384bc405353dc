"""One pass of an erasure over the server's stores, with the scan that checks it.

Each store erases in a transaction of its own, with its count. So a crash loses nothing, a store
that fails stops no other, and the record never claims what was not done.
"""

import logging
from collections.abc import Callable
from functools import partial

from covey.compliance.consent import decisions
from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import filing, records, subject_requests
from covey.compliance.requests.erasable import ErasableStore, ErasureTarget
from covey.compliance.requests.subject_requests import Request, StoreProgress
from covey.core.errors import InputError, RefusedError
from covey.core.system import temporary
from covey.server.clips import encrypted_objects
from covey.server.erasures import scanning
from covey.server.fleet import Fleet
from covey.server.rights import stores
from covey.server.storage import erasure_rules

_AT_A_TIME = 200  # items in one transaction, so that other writers are not kept waiting


def is_due(request: Request) -> bool:
    """The stores wait for no robot. They erase again when one answers, or a hold ends."""
    if not request.erases:
        return False
    return request.has_failing_store or not request.scan or bool(request.scan.found)


def erase(fleet: Fleet, name: str) -> None:
    with fleet.transaction() as ledger:
        request, target = _load(fleet, ledger, name)
        if _is_last_pass(request, target):
            history = decisions.history(ledger.connection, request.subject)
            if granted := history.grants(fleet.clock.now()):  # 0.1.0 took grants meanwhile
                decisions.withdraw(ledger, request.subject, *granted)
            # Before the stores erase, so that its ledger entry goes too.
            decisions.lift(ledger, request.subject, filing.reason(request))
    steps = {store.name: partial(_erase_store, fleet, name, store) for store in stores.every(fleet)}
    steps[erasure_rules.STRAYS] = partial(_erase_strays, fleet, name)
    steps[erasure_rules.BACKUP_KEYS] = partial(_erase_backups, fleet, name)
    failures = {store: failure_of(step) for store, step in steps.items()}
    if failure := failure_of(partial(_scan, fleet, name, failures)):
        with fleet.transaction() as ledger:
            request = subject_requests.find(ledger.connection, name).but(scan=None)
            _conclude(fleet, ledger, request, failures | {"the scan": failure})


def failure_of(work: Callable[[], object]) -> str | None:
    """Do one part of the sweep, and say why it failed, if it did."""
    try:
        work()
    except (InputError, RefusedError, OSError) as error:
        return str(error)
    except Exception as error:
        logging.getLogger(__name__).exception("a part of the sweep failed")
        return f"a fault in Covey ({type(error).__name__}); see the server's log"
    return None


def _load(fleet: Fleet, ledger: Ledger, name: str) -> tuple[Request, ErasureTarget]:
    request = subject_requests.find(ledger.connection, name)
    return request, ErasureTarget.of(fleet, ledger.connection, request)


def _scan(fleet: Fleet, name: str, failures: dict[str, str | None]) -> None:
    """The scan and the verdict share a transaction, so that nothing arrives between them."""
    survey = scanning.survey(fleet)
    with fleet.transaction() as ledger:
        request = subject_requests.find(ledger.connection, name)
        scan = scanning.scan(fleet, ledger.connection, request, survey)
        _conclude(fleet, ledger, request.but(scan=scan), failures)


def _is_last_pass(request: Request, target: ErasureTarget) -> bool:
    answered = all(robot.state in ("erased", "lost") for robot in request.robots.values())
    return bool(target.subject) and answered and not target.holds


def _erase_store(fleet: Fleet, name: str, store: ErasableStore) -> None:
    while True:
        with fleet.transaction() as ledger:
            request, target = _load(fleet, ledger, name)
            state = store.empty(ledger, target, _AT_A_TIME)
            _count(ledger, request, store.name, state)
        if state.erased < _AT_A_TIME:
            return


def _erase_strays(fleet: Fleet, name: str) -> None:
    temporary.clear(files := scanning.stray_files(fleet))
    if not ((survey := scanning.survey(fleet)).strays or survey.keys or files):
        return
    with fleet.transaction() as ledger:
        erased = len(files) + encrypted_objects.sweep(fleet, ledger.connection, survey.strays)
        request = subject_requests.find(ledger.connection, name)
        _count(ledger, request, erasure_rules.STRAYS, StoreProgress(erased=erased))


def _erase_backups(fleet: Fleet, name: str) -> None:
    with fleet.transaction() as ledger:
        request, target = _load(fleet, ledger, name)
        keys = scanning.backup_keys(fleet, ledger.connection, target)
        fleet.vault.destroy(*keys)
        _count(ledger, request, erasure_rules.BACKUP_KEYS, StoreProgress(erased=len(keys)))


def _count(ledger: Ledger, request: Request, store: str, new: StoreProgress) -> None:
    old = request.stores.get(store, StoreProgress())
    if new.erased:
        ledger.append("erasure.store_erased", request=request.id, store=store, items=new.erased)
    if new.erased or new.held != old.held:
        total = StoreProgress(erased=old.erased + new.erased, held=new.held)
        records.save(ledger, request.but(stores=request.stores | {store: total}))


def _conclude(
    fleet: Fleet, ledger: Ledger, request: Request, failures: dict[str, str | None]
) -> None:
    connection = ledger.connection
    target = ErasureTarget.of(fleet, connection, request)
    states = {
        store: request.stores.get(store, StoreProgress()).model_copy(update={"failure": cause})
        for store, cause in failures.items()
    }
    is_held = any(state.held for state in states.values()) or any(
        robot.state == "held" for robot in request.robots.values()
    )
    request = request.but(stores=states, holds=target.holds if is_held else ())
    restricted = filing.reason(request) in decisions.restricted(connection).get(request.subject, ())
    if not (request.obstacles or is_held):
        if restricted and _is_last_pass(request, target):  # a robot answered during this pass
            request = request.but(scan=None)
        else:
            request = request.but(completed=ledger.clock.now(), robots=request.robots_without_clips)
            ledger.append("erasure.completed", request=request.id)
    records.save(ledger, request)
    if request.completed:
        filing.enforce(fleet, ledger, request)
