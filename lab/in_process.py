"""Join robots to a fleet directory in one process, with no network between them."""

from collections.abc import Sequence
from contextlib import suppress

from covey.client.directory import Pass
from covey.client.logs.housekeeping import one_pass
from covey.client.logs.ingest import Ingester
from covey.client.robot import Robot
from covey.client.settings import RobotSettings
from covey.client.storage.budget import BudgetLostError
from covey.client.training.app import client_app
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.gateway import CheckIn, Gateway
from covey.core.system.progress import Progress, silent
from covey.core.system.threads import one_thread
from covey.lab import seeds
from covey.lab.grid import VirtualGrid, always_connected, in_process, node_id
from covey.server import membership, runs
from covey.server.fleet import Fleet
from covey.server.robots.roster import Placement
from covey.server.runs import Run, RunState, execution
from covey.server.service import lifecycle
from covey.server.service.fleet_gateway import FleetGateway
from covey.server.training.federated_run import ClientPool
from covey.server.training.rounds import Training

_MAY_BE_REFUSED = "withdrawal", "certificate", "hardware", "release"


def enrol(fleet: Fleet, robot: Robot, placement: Placement) -> None:
    directory = robot.directory
    with fleet.transaction() as ledger:
        membership.enrol(fleet, ledger, directory.identity, directory.tls_key, placement)
    directory.pin(membership.enrolment_of(fleet, robot.name))
    certificate = membership.renew(fleet, robot.name)
    directory.keep(Pass(authority=fleet.authority.certificate, certificate=certificate))


def add_robot(
    fleet: Fleet, settings: RobotSettings, site: str, owner: str, seed: int | None = None
) -> Robot:
    """Make a robot inside the fleet's directory, and enrol it. `seed` fixes its privacy noise."""
    path, noise = fleet.path / "robots" / settings.name, seeds.noise(seed, settings.name)
    robot = Robot.create(path, settings, fleet.clock, noise)
    enrol(fleet, robot, Placement(site=site, hardware=settings.hardware, subjects=(owner,)))
    return robot


def sync(robot: Robot, gateway: Gateway, *, ready: bool = False) -> None:
    """Do once what the robot's service does between rounds, as if it were idle and unmetered.

    Raises a failure that the service would outlast by trying again. A step that is only refused,
    such as a release that does not verify, stays in `robot.problems`.
    """
    robot.repairer.repair()
    _check_in(robot, gateway, ready)
    robot.slots.tend(idle=True)
    waiting = robot.outbox.backlog().items
    process_logs(robot)
    if robot.outbox.backlog().items > waiting:
        _check_in(robot, gateway, ready)


def process_logs(robot: Robot) -> None:
    """Do once what the service does with new logs, which needs no server."""
    if robot.contract and robot.may_use_logs(robot.directory.state):
        ingester = Ingester(robot.directory, robot.outbox, robot.contract)
        one_pass(robot.directory, ingester, robot.clock.now())
        robot.queue_reports()


def _check_in(robot: Robot, gateway: Gateway, ready: bool) -> None:
    state = CheckIn(hindrance="budget lost")
    with suppress(BudgetLostError):
        tenths, epsilon = robot.budget_tenths(), robot.epsilon_left()
        state = CheckIn(ready=ready, budget_tenths=tenths, epsilon_left=epsilon)
    robot.problems.errors.clear()
    robot.sync(gateway, state)
    for task, error in robot.problems.errors.items():
        if task not in _MAY_BE_REFUSED or not isinstance(error, InputError | RefusedError):
            raise error


def carry_out(
    fleet: Fleet,
    robots: Sequence[Robot],
    run: Run,
    progress: Progress = silent,
    validation_seed: int | None = None,
) -> Run:
    """Do the coordinator's work for one run. See `lifecycle.carry_out`."""
    with fleet.transaction() as ledger:
        runs.update(ledger.connection, run.id, RunState.QUEUED, state=RunState.RUNNING)
    with one_thread():
        return lifecycle.carry_out(*_connect(fleet, robots, run), progress, validation_seed)


def train(fleet: Fleet, robots: Sequence[Robot], run: Run) -> tuple[bytes, Training]:
    """Only the training of a run, which leaves its candidate to be validated."""
    with one_thread():
        return execution.train(*_connect(fleet, robots, run))


def _connect(
    fleet: Fleet, robots: Sequence[Robot], run: Run
) -> tuple[execution.CheckpointCallback, ClientPool, execution.Serve]:
    nodes = {robot.name: node_id(index) for index, robot in enumerate(robots)}
    at_node = {nodes[robot.name]: robot for robot in robots}
    for robot in robots:
        robot.server = FleetGateway(fleet, robot.name)

    def consenting() -> dict[str, int]:
        with fleet.reading() as connection:
            allowed = runs.eligible(connection, fleet.clock.now(), run)
        return {robot.name: nodes[robot.name] for robot in allowed if robot.name in nodes}

    client = client_app(lambda context, content: at_node[context.node_id].answer(content))
    grid = VirtualGrid(in_process(client), at_node, fleet.clock)
    pool = always_connected(consenting, fleet.public_key("enrolment"), fleet.clock)
    return execution.CheckpointCallback(fleet, run.id), pool, grid.serve
