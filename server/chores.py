"""What the server does unasked. Each chore looks at what is stored, so none minds a restart."""

import logging
import time
from contextlib import suppress
from datetime import timedelta

from sqlalchemy import func, select

from covey.core.errors import RefusedError, StorageError
from covey.core.logs import facts
from covey.core.progress import Progress
from covey.server import (
    alerts,
    candidates,
    consent_memory,
    data_engine,
    erasures,
    forecast,
    refinement,
    releases,
    rollout,
    runs,
    uploads,
)
from covey.server.fleet import Fleet
from covey.server.robots import versions
from covey.server.runs import Run, State
from covey.server.signing import upkeep
from covey.server.tables.clips import clips, holdings

_log = logging.getLogger(__name__)
_EXAMINING_S = 5.0


def expire_uploads(fleet: Fleet) -> None:
    uploads.expire(fleet.path)


def examine_clips(fleet: Fleet) -> None:
    """For a few seconds at a time, so that the other chores have their turn."""
    held = select(func.count()).select_from(clips)
    examined = select(func.count()).where(holdings.c.name.startswith("findings/"))
    with fleet.reading() as connection:
        if connection.scalars(held).one() <= connection.scalars(examined).one():
            return
    ends_s = time.monotonic() + _EXAMINING_S

    def briefly(label: str, done: int, total: int) -> None:
        if time.monotonic() > ends_s:
            raise TimeoutError

    with suppress(TimeoutError):
        data_engine.fit_new_clips(fleet, briefly)


def judge_rollout(fleet: Fleet) -> None:
    rollout.advance(fleet)


def follow_schedule(fleet: Fleet) -> None:
    """Replay, train, refine, validate; then wait for a signature, or sign with a delegated key."""
    if (schedule := fleet.settings.schedule) is None or not _is_settled(fleet):
        return
    scheduled = [each for each in runs.listed(fleet) if each.scheduled]
    if last := next((each for each in reversed(scheduled) if each.start is None), None):
        refined = next((each for each in scheduled if each.start == last.id), None)
        if schedule.refine and not refined and _may_refine(fleet, last) and _refine(fleet, last.id):
            return
        if refined and refined.state is last.state is State.AWAITING:
            _note(fleet, last, State.FINISHED, f"set aside: run {refined.id} refined it")
        if any(_is_unfinished(fleet, each) for each in (refined, last) if each):
            return
        if fleet.clock.now() < last.created + timedelta(hours=schedule.every_hours):
            return
    if schedule.run is None:
        _refine(fleet, None)
        return
    run = forecast.read_run(fleet.path / schedule.run)
    if forecast.forecast(fleet, run).too_small is None:
        if fleet.settings.simulated_as:
            data_engine.fit_new_clips(fleet, _erasing(fleet))
        started = forecast.start(fleet, run, scheduled=True)
        _log.info("the schedule started a run", extra=facts(run=started.id))


def _may_refine(fleet: Fleet, run: Run) -> bool:
    """A federated candidate that has been through its gates, and is neither signed nor stale."""
    if run.is_refinement or run.validation is None or run.state in runs.ACTIVE:
        return False
    with fleet.reading() as connection:
        signed = releases.of_policy(connection, run.policy_sha256)
    set_aside = run.validation.passed and run.state is not State.AWAITING
    current = releases.production_version(fleet, run.selection) == run.parent
    return current and not (signed or set_aside)


def _refine(fleet: Fleet, start: int | None) -> bool:
    """Says whether there is now a refinement on record. Without a usable clip there is none."""
    try:
        made = refinement.refine(fleet, start=start, scheduled=True, progress=_erasing(fleet))
    except refinement.NoLessonsError:
        return False
    _log.info("the schedule refined a policy", extra=facts(run=made.run.id))
    return True


def _erasing(fleet: Fleet) -> Progress:
    """Chores share a thread, and erasure must not wait for long work."""

    def sweep(label: str, done: int, total: int) -> None:
        with suppress(StorageError):  # the sweep's own turn reports it
            erasures.sweep(fleet)

    return sweep


def _is_unfinished(fleet: Fleet, run: Run) -> bool:
    """Take its next step, if one is due. A new run would spend budgets while this one waits."""
    if run.policy_sha256 is None or run.state in runs.ACTIVE:
        return run.state in runs.ACTIVE
    with fleet.reading() as connection:
        signed = releases.usable(connection, run.policy_sha256)  # a shadow's does not count
        begun = {step.version for step in rollout.timeline(connection)}
    if (signed.version in begun) if signed else run.state is not State.AWAITING:
        return False
    if releases.production_version(fleet, run.selection) != run.parent:
        _note(fleet, run, State.FINISHED, "set aside: another release has reached production")
        return False
    if not signed and run.validation and releases.is_delegated(fleet):
        signed = candidates.release(fleet, run.id)
    try:
        if signed:
            rollout.start(fleet, signed.version)
    except RefusedError as error:
        _note(fleet, runs.find(fleet, run.id), State.FINISHED, f"signed, but {error}")
    return True


def _note(fleet: Fleet, run: Run, state: State, note: str) -> None:
    if (state, note) != (run.state, run.note):
        with fleet.transaction() as ledger:
            runs.update(ledger.connection, run.id, state=state, note=note)


def _is_settled(fleet: Fleet) -> bool:
    with fleet.reading() as connection:
        return rollout.current(connection) is None


ALL = (
    consent_memory.settle,
    erasures.sweep,
    expire_uploads,
    upkeep.renew_or_warn,
    versions.alert_if_outdated,
    judge_rollout,
    follow_schedule,
    alerts.deliver,
    examine_clips,
)
