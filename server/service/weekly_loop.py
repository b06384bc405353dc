"""The weekly loop: replay, train, refine, shadow, validate, sign and roll out.

Each turn takes the next step that is due, from what is stored. Where that step needs a person, it
sends an alert, and again in each period for as long as it waits.
"""

import logging
from contextlib import suppress
from datetime import timedelta

from covey.core.errors import InputError, RefusedError, StorageError
from covey.core.system.progress import Progress
from covey.core.system.service_log import facts
from covey.server import (
    candidates,
    dossiers,
    erasures,
    forecast,
    refinement,
    releases,
    rollout,
    runs,
)
from covey.server.alerts import notifications
from covey.server.clips import data_engine
from covey.server.fleet import Fleet
from covey.server.runs import Run, RunState
from covey.server.settings import Schedule
from covey.server.settings.rollout import Stage
from covey.server.signing import catalogue, upkeep
from covey.server.staging import production, record

_log = logging.getLogger(__name__)
_LONG_WAIT = timedelta(days=2)  # for robots, after which a person should look
_MOST_SHADOWS = 3  # of one candidate, to gather enough reports


def follow(fleet: Fleet) -> None:
    """Take the schedule's next step. While a release is on trial, the rollout has the turn."""
    if (schedule := fleet.settings.schedule) is None or not _is_settled(fleet):
        return
    scheduled = [run for run in runs.listed(fleet) if run.scheduled]
    if last := next((run for run in reversed(scheduled) if run.start is None), None):
        refined = next((run for run in scheduled if run.start == last.id), None)
        if schedule.refine and not refined and _may_refine(fleet, last) and _refine(fleet, last.id):
            return
        if refined and refined.state is last.state is RunState.AWAITING:
            _note(fleet, last, RunState.FINISHED, f"set aside: run {refined.id} refined it")
        if any(_is_unfinished(fleet, schedule, run) for run in (refined, last) if run):
            return
        _alert_of_failure(fleet, refined or last)
        if fleet.clock.now() < last.created + timedelta(hours=schedule.every_hours):
            return
    if schedule.run is None:
        _refine(fleet, None)
    else:
        _train(fleet, schedule, schedule.run)


def _train(fleet: Fleet, schedule: Schedule, run_file: str) -> None:
    """An alert names no site, and so leaves the reason to `covey doctor`."""
    try:
        run = forecast.read_run(fleet.path / run_file)
        forecast.forecast(fleet, run).require_enough()
    except (InputError, RefusedError, FileNotFoundError):
        _wait(fleet, schedule, "start", "The schedule cannot start its run; see `covey doctor`")
        return
    if fleet.settings.simulated_as:
        data_engine.fit_new_clips(fleet, _erasing(fleet))
    started = forecast.start(fleet, run, scheduled=True)
    _log.info("the schedule started a run", extra=facts(run=started.id))


def _is_unfinished(fleet: Fleet, schedule: Schedule, run: Run) -> bool:
    """Take its next step, if one is due. A new run would spend budgets while this one waits."""
    if run.state in runs.ACTIVE:
        if fleet.clock.now() > run.created + _LONG_WAIT:
            text = f"Scheduled run {run.id} is still {run.state}; see `covey train show {run.id}`"
            _wait(fleet, schedule, f"robots {run.id}", text)
        return True
    if run.policy_sha256 is None:
        return False
    with fleet.reading() as connection:
        signed = catalogue.usable(connection, run.policy_sha256)  # a shadow's does not count
        verdict = dossiers.latest(connection, run.policy_sha256, run.selection) or run.validation
        begun = {step.version for step in record.timeline(connection)}
    if (signed.version in begun) if signed else run.state is not RunState.AWAITING:
        return False
    if production.production_version(fleet, run.selection) != run.parent:
        _note(fleet, run, RunState.FINISHED, "set aside: another release has reached production")
        return False
    if not signed and not (verdict and verdict.passed):
        return _shadow(fleet, schedule, run)
    if not signed and upkeep.status(fleet).delegated:
        signed = candidates.release(fleet, run.id)
    if signed:
        _roll_out(fleet, schedule, run, signed.version, RunState.FINISHED)
    else:
        text = f"Run {run.id} passed its gates, and awaits `covey release create {run.id}`"
        _wait(fleet, schedule, f"signature {run.id}", text)
    return True


def _shadow(fleet: Fleet, schedule: Schedule, run: Run) -> bool:
    """Have robots shadow a candidate whose gates lack only that, and then validate it again."""
    with fleet.reading() as connection:
        listed, barred = catalogue.listed(connection), catalogue.revoked(connection)
        steps = record.timeline(connection)
    own = [manifest.version for manifest in listed if manifest.policy_sha256 == run.policy_sha256]
    version = max((number for number in own if number not in barred), default=None)
    stages = [step.stage for step in steps if step.version == version]
    if Stage.ROLLED_BACK in stages or (own and version is None):
        _note(fleet, run, RunState.FINISHED, "failed its gates: its shadow was withdrawn")
        return False
    if Stage.SHADOWED in stages:
        verdict = candidates.validate(fleet, run.id)
        if not candidates.lacks_only_shadow(verdict):
            return True
        if stages.count(Stage.SHADOWED) >= _MOST_SHADOWS:
            _note(fleet, run, RunState.FINISHED, "failed its gates: too few robots shadowed it")
            return False
    if version is None and upkeep.status(fleet).delegated:
        onnx = runs.candidate(fleet, run)
        version = releases.create(
            fleet, onnx, None, selection=run.selection, shadow_only=True
        ).version
    if version is None:
        text = f"Run {run.id} awaits `covey release create {run.id} --shadow-only`, to be shadowed"
        _wait(fleet, schedule, f"shadow {run.id}", text)
    else:
        _roll_out(fleet, schedule, run, version, RunState.AWAITING)
    return True


def _roll_out(fleet: Fleet, schedule: Schedule, run: Run, version: int, state: RunState) -> None:
    try:
        rollout.start(fleet, version)
    except RefusedError as error:
        _note(fleet, runs.find(fleet, run.id), state, f"signed, but {error}")
        text = f"Release {version} is signed, and cannot roll out; see `covey train show {run.id}`"
        _wait(fleet, schedule, f"rollout {version}", text)


def _wait(fleet: Fleet, schedule: Schedule, what: str, text: str) -> None:
    period = int(fleet.clock.now().timestamp() // (3600 * max(schedule.every_hours, 24)))
    notifications.queue_once(fleet, "schedule.waiting", text, f"{what} {period}")


def _alert_of_failure(fleet: Fleet, run: Run) -> None:
    if run.state is RunState.FAILED or run.note.startswith("failed its gates"):
        text = f"Scheduled run {run.id} gave no release; see `covey train show {run.id}`"
        notifications.queue_once(fleet, "schedule.failed", text, str(run.id))


def _may_refine(fleet: Fleet, run: Run) -> bool:
    """A federated candidate that has been through its gates, and is neither signed nor stale."""
    if run.is_refinement or run.validation is None or run.state in runs.ACTIVE:
        return False
    with fleet.reading() as connection:
        signed = catalogue.of_policy(connection, run.policy_sha256)
    set_aside = run.validation.passed and run.state is not RunState.AWAITING
    current = production.production_version(fleet, run.selection) == run.parent
    return current and not (signed or set_aside)


def _refine(fleet: Fleet, start: int | None) -> bool:
    """Says whether there is now a refinement on record. Without a usable clip there is none."""
    try:
        result = refinement.refine(fleet, start=start, scheduled=True, progress=_erasing(fleet))
    except refinement.NoUsableClipsError:
        return False
    except InputError:
        _log.warning("the schedule cannot refine this policy; `covey refine` says why")
        return False
    _log.info("the schedule refined a policy", extra=facts(run=result.run.id))
    return True


def _erasing(fleet: Fleet) -> Progress:
    """Scheduled tasks share a thread, and erasure must not wait for long work."""

    def sweep(label: str, done: int, total: int) -> None:
        with suppress(StorageError):  # the sweep's own turn reports it
            erasures.sweep(fleet)

    return sweep


def _note(fleet: Fleet, run: Run, state: RunState, note: str) -> None:
    if (state, note) != (run.state, run.note):
        with fleet.transaction() as ledger:
            runs.update(ledger.connection, run.id, state=state, note=note)


def _is_settled(fleet: Fleet) -> bool:
    with fleet.reading() as connection:
        return record.current(connection) is None
