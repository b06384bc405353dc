"""Keep in the journal which sums each run has asked, so that a restore forgets none of them.

Robots never refund. A run that asked its sums again would charge them twice, and a run that was
lost altogether would be missing from every total.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from sqlalchemy import Connection, func, select

from covey.compliance.ledger.journal import EntryKind
from covey.compliance.ledger.log import Ledger
from covey.core.protocol.consent import Purpose
from covey.core.values import Value
from covey.server import runs
from covey.server.fleet import Fleet
from covey.server.robots import roster
from covey.server.runs import Kind, RunState
from covey.server.storage.database import advance_sequence
from covey.server.storage.tables.releases import releases
from covey.server.storage.tables.runs import participants
from covey.server.storage.tables.runs import runs as runs_table
from covey.server.training.checkpoint import CohortState, RunCheckpoint


class _AskedSums(Value):
    format: Literal[1] = 1
    id: int
    created: datetime
    kind: Kind
    purpose: Purpose
    parent: int
    cohorts: tuple[CohortState, ...]
    public: tuple[str, ...]
    robots: tuple[str, ...]


_RUNS = EntryKind("runs", _AskedSums)


def record(ledger: Ledger, run: int, state: RunCheckpoint, robots: Sequence[str]) -> None:
    """Call it in the transaction that counts a sum, before any robot is asked."""
    columns = runs_table.c["id", "created", "kind", "purpose", "parent"]
    row = ledger.connection.execute(select(*columns).filter_by(id=run)).one()
    cohorts = [cohort.model_copy(update={"refusals": {}}) for cohort in state.cohorts]
    entry = _AskedSums(**row._asdict(), cohorts=cohorts, public=state.public, robots=tuple(robots))
    ledger.journal.record(_RUNS, str(run), entry)


def replay(fleet: Fleet, ledger: Ledger) -> list[str]:
    """Count the sums that were asked after the backup as spent. Gives the gaps, in words."""
    connection, gaps = ledger.connection, []
    for entry in sorted(fleet.journal.entries(_RUNS), key=lambda entry: entry.id):
        row = connection.execute(select(runs_table.c.checkpoint).filter_by(id=entry.id)).first()
        stored = RunCheckpoint.model_validate(row.checkpoint) if row and row.checkpoint else None
        if stored and _sums(stored.cohorts) >= _sums(entry.cohorts):
            continue
        if row is None:
            _add_lost_run(connection, entry)
            state = RunState.FAILED
            text = "it began after the backup, and only what it spent is known"
        else:
            state = RunState.STOPPED
            text = "the sums that it asked after the backup are lost, and spent"
        caught_up = _caught_up(stored, entry, is_lost=row is None)
        runs.update(
            connection,
            entry.id,
            state=state,
            note=text,
            privacy=caught_up.spend and caught_up.spend.model_dump(),
            checkpoint=caught_up.model_dump(mode="json"),
        )
        known = connection.scalars(select(participants.c.robot).filter_by(run=entry.id)).all()
        enrolled = {robot.name for robot in roster.enrolled(connection)}
        for robot in sorted(enrolled.intersection(entry.robots).difference(known)):
            connection.execute(participants.insert(), {"run": entry.id, "robot": robot})
        gaps.append(f"run {entry.id} is {state}: {text}")
    return gaps


def _sums(cohorts: Sequence[CohortState]) -> int:
    return sum(cohort.asked for cohort in cohorts)


def _caught_up(stored: RunCheckpoint | None, entry: _AskedSums, *, is_lost: bool) -> RunCheckpoint:
    """The backup's checkpoint, with the later sums counted as asked and their rounds as lost."""
    stored = stored or RunCheckpoint(cohorts=(), history=(), public=entry.public)
    trained = {number: cohort.trained for number, cohort in enumerate(stored.cohorts)}
    cohorts = tuple(
        cohort.model_copy(
            update={"trained": trained.get(number, 0), "pending": None, "closed": is_lost}
        )
        for number, cohort in enumerate(entry.cohorts)
    )
    return stored.model_copy(update={"cohorts": cohorts})


def _add_lost_run(connection: Connection, entry: _AskedSums) -> None:
    """It keeps its number. The release that it began from may be lost too."""
    parent = select(func.max(releases.c.version)).where(releases.c.version <= entry.parent)
    row = entry.model_dump(include={"id", "created", "kind", "purpose"})
    row |= {"scheduled": False, "state": RunState.FAILED, "note": ""}
    row |= {"selection": {}, "settings": {}, "parent": connection.scalar(parent)}
    connection.execute(runs_table.insert(), row)
    advance_sequence(connection, runs_table)
