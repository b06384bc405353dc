"""The record of runs. Commands ask here to start, stop or resume one, and the server acts on that.

Start with `Run`. `execution` carries a run out, and `accountant` adds up the privacy it spent.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, TypeAlias

from sqlalchemy import Connection, select

from covey.core.errors import InputError, see
from covey.core.policy.spend import Spend
from covey.core.protocol.consent import Purpose
from covey.core.system.files import refuse_existing, write_atomically
from covey.core.system.progress import Progress, silent
from covey.core.values import Value
from covey.server import policies as policy_store
from covey.server.fleet import Fleet
from covey.server.robots import roster, versions
from covey.server.robots.roster import Enrolled
from covey.server.robots.selection import Selection
from covey.server.staging import production
from covey.server.storage.tables.runs import runs
from covey.server.training.checkpoint import Findings, RunCheckpoint
from covey.simulation.evidence.verdicts import Validation

Kind: TypeAlias = Literal["federated", "refinement", "evaluation", "job"]


class RunState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    STOPPING = "stopping"
    STOPPED = "stopped"
    FAILED = "failed"
    VALIDATING = "validating"
    AWAITING = "awaiting a signature"
    FINISHED = "finished"


ACTIVE = RunState.QUEUED, RunState.RUNNING, RunState.STOPPING, RunState.VALIDATING


class Run(Value):
    id: int
    created: datetime
    kind: Kind
    scheduled: bool
    state: RunState
    note: str
    selection: Selection
    settings: dict[str, Any]
    parent: int  # the release from which it, or the run that it continues, began
    start: int | None  # the run whose candidate it continues, in place of that release
    left_out: tuple[str, ...] | None = None  # robots, if it trains again without a subject
    privacy: Spend | None  # spent so far; a refinement repeats its latest federated ancestor's
    checkpoint: RunCheckpoint | None
    policy_sha256: str | None
    validation: Validation | None
    purpose: Purpose = Purpose.TRAIN  # the consent that it needs
    findings: Findings | None = None  # of its job; for training, of the evaluation at its end

    @property
    def makes_policy(self) -> bool:
        return self.kind in ("federated", "refinement")

    @property
    def is_refinement(self) -> bool:
        return self.kind == "refinement"

    @property
    def origin(self) -> str:
        return f"run {self.start}" if self.start else f"release {self.parent}"

    def summary(self) -> dict[str, Any]:
        cohorts = self.checkpoint.cohorts if self.checkpoint else ()
        return self.model_dump(mode="json", exclude={"checkpoint"}) | {
            "rounds": self.settings.get("rounds", 0),
            "rounds_done": self.checkpoint.rounds if self.checkpoint else 0,
            "robots": len({robot for cohort in cohorts for robot in cohort.heard}),
            "declined": Counter(why for cohort in cohorts for why in cohort.refusals.values()),
            "planned_sums": sum(cohort.plan.sums for cohort in cohorts),
            "sums": self.checkpoint.model_dump(mode="json")["history"] if self.checkpoint else [],
        }


def queue(
    fleet: Fleet,
    settings: dict[str, Any],
    selection: Selection,
    parent: int,
    *,
    kind: Kind = "federated",
    purpose: Purpose = Purpose.TRAIN,
    scheduled: bool = False,
    start: int | None = None,
    left_out: Sequence[str] | None = None,
) -> Run:
    """Record a run for the server to carry out. The arguments are as the fields of `Run`."""
    row = {
        "created": fleet.clock.now(),
        "kind": kind,
        "purpose": purpose,
        "scheduled": scheduled,
        "state": RunState.QUEUED,
        "note": "",
        "selection": selection.model_dump(),
        "settings": settings,
        "parent": parent,
        "start": start,
        "left_out": left_out,
    }
    with fleet.transaction() as ledger:
        number = ledger.connection.scalars(runs.insert().values(row).returning(runs.c.id)).one()
        facts = {"parent": parent, "scheduled": scheduled, "work": kind, "purpose": purpose}
        ledger.append("training.requested", run=number, **facts)
    return find(fleet, number)


def listed(fleet: Fleet, *states: RunState) -> list[Run]:
    """List the fleet's runs, oldest first.

    With `states`, only the runs that are in one of them.

        listed(fleet, RunState.QUEUED, RunState.RUNNING)
    """
    query = select(runs).where(runs.c.state.in_(states or list(RunState))).order_by(runs.c.id)
    with fleet.reading() as connection:
        return [Run.model_validate(row._asdict()) for row in connection.execute(query)]


def states(fleet: Fleet, *among: RunState) -> dict[int, RunState]:
    with fleet.reading() as connection:
        rows = connection.execute(select(runs.c.id, runs.c.state).where(runs.c.state.in_(among)))
        return {number: RunState(state) for number, state in rows}


def find(fleet: Fleet, run: int) -> Run:
    """Return the record of the run with this number.

    Raises `InputError` if there is none.

        find(fleet, 3).state
    """
    with fleet.reading() as connection:
        row = 0 < run < 2**31 and connection.execute(select(runs).filter_by(id=run)).first()
    if not row:
        raise InputError(f"there is no run {run}", see("train list"))
    return Run.model_validate(row._asdict())


def state_of(connection: Connection, run: int) -> RunState:
    return RunState(connection.scalars(select(runs.c.state).filter_by(id=run)).one())


def eligible(connection: Connection, now: datetime, run: Run) -> list[Enrolled]:
    robots = roster.consenting(connection, now, run.purpose, run.selection)
    left_out = run.left_out or ()
    return [robot for robot in versions.can_run_jobs(robots) if robot.name not in left_out]


def wants(connection: Connection, robot: Enrolled, granted: Collection[Purpose]) -> bool:
    active = runs.c.state.in_((RunState.RUNNING, RunState.STOPPING)) & runs.c.purpose.in_(granted)
    return any(
        robot.is_in(Selection.model_validate(row.selection))
        and robot.name not in (row.left_out or ())
        for row in connection.execute(select(runs.c.selection, runs.c.left_out).where(active))
    )


def stop(fleet: Fleet, run: int) -> Run:
    """Stop a run, and return its record. Raises `InputError` if it is in no state to be stopped.

    A round that is under way has a few seconds to end. An unsigned candidate is set aside.

        stop(fleet, 3)
    """
    changes = {
        RunState.QUEUED: RunState.STOPPED,
        RunState.RUNNING: RunState.STOPPING,
        RunState.AWAITING: RunState.FINISHED,
    }
    return _change_state(fleet, run, changes, "stopped")


def resume(fleet: Fleet, run: int) -> Run:
    """Queue a stopped or failed run again, or only its validation if it has its policy.

    Returns its record. Raises `InputError` if it is in no state to be resumed.

        resume(fleet, 3)
    """
    next_state = RunState.VALIDATING if find(fleet, run).policy_sha256 else RunState.QUEUED
    changes = dict.fromkeys((RunState.STOPPED, RunState.FAILED), next_state)
    changes[RunState.STOPPING] = RunState.RUNNING
    return _change_state(fleet, run, changes, "resumed")


def update(connection: Connection, run: int, /, *only: RunState, **changes: object) -> bool:
    """Says whether the run was in one of the states `only`, if any are given."""
    query = runs.update().filter_by(id=run).where(runs.c.state.in_(only or list(RunState)))
    return bool(connection.execute(query.values(changes)).rowcount)


def candidate(fleet: Fleet, run: Run) -> bytes:
    if not run.makes_policy:
        raise InputError(f"run {run.id} answered a question, and makes no policy")
    if run.policy_sha256 is None:
        raise InputError(f"run {run.id} is {run.state}, and has no policy yet")
    return policy_store.read(fleet, run.policy_sha256)


def starting_point(fleet: Fleet, start: int, selection: Selection) -> Run:
    """The run whose candidate is to be continued for these robots."""
    if (run := find(fleet, start)).policy_sha256 is None:
        raise InputError(f"run {start} is {run.state}, and has no policy to start from yet")
    if not run.selection.covers(selection):
        raise InputError(f"run {start} is only for {run.selection}; select no other robots")
    return run


def parent_release(fleet: Fleet, start: int | None, selection: Selection) -> int:
    """The release that a new run descends from: that of run `start`, or the one in production."""
    if start is None:
        return production.production_version(fleet, selection)
    return starting_point(fleet, start, selection).parent


def export(fleet: Fleet, run: Run, path: Path) -> None:
    refuse_existing(path)
    write_atomically(path, candidate(fleet, run))


def follow(
    fleet: Fleet,
    number: int,
    progress: Progress = silent,
    say: Callable[[str], None] = lambda _: None,
) -> Run:
    """Wait until the server has finished with run `number`, and return its record.

    `say` is called with each new reason why the run waits. This needs `covey serve` to be running,
    or it waits for ever. Raises `InputError` if there is no such run.

        follow(fleet, 3, say=print).validation
    """
    note = ""
    while (run := find(fleet, number)).state in ACTIVE:
        if run.note not in (note, ""):
            note = run.note
            say(note)
        if run.checkpoint and run.makes_policy:
            progress("Training", run.checkpoint.rounds, run.settings["rounds"])
        fleet.clock.sleep(0.5)
    return run


def _change_state(fleet: Fleet, run: int, changes: dict[RunState, RunState], action: str) -> Run:
    find(fleet, run)
    with fleet.transaction() as ledger:
        if (state := state_of(ledger.connection, run)) not in changes:
            raise InputError(f"run {run} is {state}, and cannot be {action}")
        update(ledger.connection, run, state=changes[state], note="")
        ledger.append(f"training.{action}", run=run)
    return find(fleet, run)
