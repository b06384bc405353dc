"""Carry out a recorded run, from its checkpoint if it has one."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from flwr.serverapp import ServerApp
from sqlalchemy import select

from covey.compliance.ledger import Ledger
from covey.core.files import check
from covey.core.onnx_file import from_onnx, to_onnx
from covey.core.progress import Progress, silent
from covey.core.values import sha256
from covey.server import data_engine, public_data, releases, roster, runs
from covey.server.fleet import Fleet
from covey.server.runs import Run, State
from covey.server.selection import Selection
from covey.server.tables.runs import participants as participants_table
from covey.server.tables.runs import run_arrays as run_arrays_table
from covey.server.tables.runs import runs as runs_table
from covey.server.training import checkpoint
from covey.server.training.app import server_app
from covey.server.training.rounds import Journal, Roll, Start, Training
from covey.server.training.run_file import RunFile


class Keeper(Journal):
    """Writes each checkpoint in one transaction with the ledger's entries about it."""

    def __init__(self, fleet: Fleet, run: int) -> None:
        self.fleet, self.run, self._note = fleet, run, ""

    def waiting(self, reason: str) -> None:
        if reason != self._note:
            with self.fleet.transaction() as ledger:
                runs.update(ledger.connection, self.run, note=reason)
            self._note = reason

    def asking(self, training: Training) -> None:
        with self.fleet.transaction() as ledger:
            self._save(ledger, training)

    def summed(self, training: Training) -> None:
        arrays = {"run": self.run, "arrays": checkpoint.pack(training.arrays())}
        with self.fleet.transaction() as ledger:
            connection, last = ledger.connection, training.history[-1]
            self._save(ledger, training)
            connection.execute(run_arrays_table.delete().filter_by(run=self.run))
            connection.execute(run_arrays_table.insert(), arrays)
            known = connection.scalars(select(participants_table.c.robot).filter_by(run=self.run))
            for robot in sorted(set(training.participants) - set(known)):
                connection.execute(participants_table.insert(), {"run": self.run, "robot": robot})
                roster.note(ledger, "training.joined", robot, run=self.run)
            ledger.append("training.summed", run=self.run, robots=last.robots, steps=training.steps)

    def _save(self, ledger: Ledger, training: Training) -> None:
        self._note, spend = "", training.spend
        runs.update(
            ledger.connection,
            self.run,
            note="",
            privacy=spend and spend.model_dump(),
            checkpoint=training.checkpoint().model_dump(mode="json"),
        )


def submit(
    fleet: Fleet,
    run: RunFile,
    *,
    scheduled: bool = False,
    start: int | None = None,
    release: int | None = None,
    left_out: Sequence[str] | None = None,
) -> Run:
    """Queue a run from run `start`'s candidate, from a release, or from production."""
    if set(run.select.hardware) >= set(fleet.settings.hardware):  # which leaves out no robot
        run = run.model_copy(update={"select": Selection(sites=run.select.sites)})
    if fleet.settings.simulated_as:
        run = run.with_drift(data_engine.simulated(fleet).drift)
    earlier = None if start is None else runs.starting_point(fleet, start, run.select)
    row = {
        "created": fleet.clock.now(),
        "scheduled": scheduled,
        "state": State.QUEUED,
        "note": "",
        "selection": run.select.model_dump(),
        "settings": run.spelled_out().model_dump(mode="json", exclude={"simulation"}),
        "parent": earlier.parent
        if earlier
        else release or releases.production_version(fleet, run.select),
        "start": start,
        "left_out": left_out,
    }
    with fleet.transaction() as ledger:
        added = runs_table.insert().values(row).returning(runs_table.c.id)
        number = ledger.connection.scalars(added).one()
        ledger.append("training.requested", run=number, parent=row["parent"], scheduled=scheduled)
    return runs.find(fleet, number)


def execute(
    keeper: Keeper, roll: Roll, serve: Callable[[ServerApp], None], progress: Progress = silent
) -> tuple[bytes, Training]:
    """`serve` runs an app on the robots' Grid. The run is left to be validated."""
    fleet, run = keeper.fleet, runs.find(keeper.fleet, keeper.run)
    earlier = run.start and runs.find(fleet, run.start)
    current = runs.candidate(fleet, earlier) if earlier else releases.policy(fleet, run.parent)
    policy = from_onnx(current)
    public = public_data.observations(fleet, current)
    start = Start(model=policy.architecture, weights=policy.weights, public=public)
    training = Training(
        check(RunFile, run.settings, f"run {run.id}"), start, roll, progress, keeper
    )
    if run.checkpoint:
        with fleet.reading() as connection:
            arrays = connection.scalar(select(run_arrays_table.c.arrays).filter_by(run=run.id))
        training.restore(run.checkpoint, checkpoint.unpack(arrays) if arrays else {})
    serve(server_app(training))

    candidate = to_onnx(replace(policy, weights=training.weights))
    fleet.store.put(runs.policy_key(name := sha256(candidate)), candidate)
    with fleet.transaction() as ledger:
        runs.update(
            ledger.connection,
            run.id,
            state=State.VALIDATING,
            note="",
            policy_sha256=name,
            checkpoint=training.checkpoint().model_dump(mode="json"),
        )
        ledger.connection.execute(run_arrays_table.delete().filter_by(run=run.id))
        spend, robots = training.spend and training.spend.model_dump(), len(training.participants)
        ledger.append(
            "training.ended", run=run.id, robots=robots, privacy=spend, policy_sha256=name
        )
    return candidate, training
