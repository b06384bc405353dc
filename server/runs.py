"""Train the fleet's policy on its consenting robots, and keep the record."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from flwr.serverapp import ServerApp

from covey.core.consent import Purpose
from covey.core.onnx_file import from_onnx, to_onnx
from covey.core.progress import Progress, silent
from covey.core.values import sha256
from covey.server import releases, tables
from covey.server.fleet import Fleet
from covey.server.roster import consenting_robots, owner_of
from covey.server.training.app import server_app
from covey.server.training.rounds import Roll, Start, Training
from covey.server.training.run_file import RunFile
from covey.simulation.imitation import public_observations
from covey.simulation.robot import load_robot


def train(
    fleet: Fleet,
    run: RunFile,
    nodes: Mapping[str, int],
    serve: Callable[[ServerApp], None],
    progress: Progress = silent,
) -> tuple[bytes, Training]:
    """Continue from the policy in production. `serve` runs an app on the robots' Grid."""

    def consenting() -> dict[str, int]:
        with fleet.transaction() as ledger:
            robots = consenting_robots(ledger.connection, Purpose.TRAIN)
        return {robot: nodes[robot] for robot in robots if robot in nodes}

    current = releases.production_policy(fleet)
    policy, candidate = from_onnx(current), None
    public = public_observations(load_robot(fleet.settings.simulated_as), current)
    training = Training(
        run,
        Start(model=policy.architecture, weights=policy.weights, public=public),
        Roll(nodes=consenting, fleet_key=fleet.public_key("enrolment"), clock=fleet.clock),
        progress,
    )
    try:
        serve(server_app(training))
        candidate = to_onnx(replace(policy, weights=training.weights))
    finally:  # a run that fails has spent privacy all the same
        if training.participants:
            _record(fleet, training, candidate)
    return candidate, training


def _record(fleet: Fleet, training: Training, candidate: bytes | None) -> None:
    facts = {
        "privacy": training.spend.model_dump() if training.spend else None,
        "policy_sha256": sha256(candidate) if candidate else None,
    }
    row = facts | {
        "ended": fleet.clock.now(),
        "settings": training.settings.model_dump(mode="json"),
        "history": [each.model_dump(mode="json") for each in training.history],
    }
    with fleet.transaction() as ledger:
        connection = ledger.connection
        run = connection.scalar(tables.runs.insert().values(row).returning(tables.runs.c.id))
        ledger.append("training.ended", run=run, robots=len(training.participants), **facts)
        for robot in training.participants:
            connection.execute(tables.participants.insert(), {"run": run, "robot": robot})
            ledger.append("training.joined", owner_of(connection, robot), robot=robot, run=run)
