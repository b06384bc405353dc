"""A real fleet directory and real robot directories, joined in one process."""

from collections.abc import Sequence
from datetime import UTC, datetime, time, timedelta
from pathlib import Path

import numpy as np
from flwr.serverapp import ServerApp

from covey.client import directory
from covey.client.app import client_app
from covey.client.robot import Robot
from covey.compliance import consent
from covey.core.clock import SimulatedClock
from covey.core.consent import Purpose
from covey.core.progress import Progress, silent
from covey.core.threads import one_thread
from covey.lab import field, seeds
from covey.lab.grid import VirtualGrid, in_process, node_id
from covey.server import gateway, releases, rollout
from covey.server.fleet import Fleet, Settings
from covey.server.gateway import FleetGateway
from covey.simulation.robot import BASE_FILE, load_robot

_KIND = "quadruped"
_MORNING = time(8, tzinfo=UTC)
_DAYS_BACK = 30  # so that the story ends before today


class VirtualFleet:
    def __init__(self, path: Path, robots: int, world: int, seed: int | None) -> None:
        """The base policy is in production, and the owners have so far allowed only recording.

        `world` seeds the sites and episodes, and `seed` the privacy noise.
        """
        first_day = datetime.now(UTC).date() - timedelta(days=_DAYS_BACK)
        self.clock = SimulatedClock(datetime.combine(first_day, _MORNING))
        self.kind, self._rng = load_robot(_KIND), np.random.default_rng(world)
        settings = Settings(name="demo", simulated_as=_KIND)
        self.server = Fleet.create(path, settings, self.kind.contract, self.clock)
        base = releases.create(self.server, (self.kind.policies / BASE_FILE).read_bytes(), None)
        rollout.start(self.server, base.version)

        self.robots: list[Robot] = []
        self.owners: dict[str, str] = {}
        for number in range(1, robots + 1):
            name, owner = f"robot-{number:02d}", f"owner-{number:02d}"
            own = directory.Settings(name=name, hardware=self.kind.contract.hardware)
            robot = Robot.create(path / "robots" / name, own, self.clock, seeds.noise(seed, name))
            robot.directory.pin(gateway.enrol(self.server, robot.directory.identity, owner))
            self.robots.append(robot)
            self.owners[name] = owner
            self.grant(robot, Purpose.RECORD)
        drawn = field.draw_sites(self.kind, robots, self._rng)
        self.sites = dict(zip(self.owners, drawn, strict=True))
        self.nodes = {name: node_id(index) for index, name in enumerate(self.owners)}

    def grant(self, robot: Robot, *purposes: Purpose) -> None:
        with self.server.transaction() as ledger:
            consent.grant(ledger, self.owners[robot.name], *purposes)

    def sync(self) -> None:
        for robot in self.robots:
            robot.sync(FleetGateway(self.server, robot.name))

    def running(self, version: int) -> list[Robot]:
        return [each for each in self.robots if (on := each.slots.active) and on.version == version]

    def work_a_day(
        self, robots: Sequence[Robot], episodes: int, progress: Progress = silent
    ) -> None:
        """They walk under their installed policies, and the whole fleet syncs the next morning."""
        sites = [self.sites[robot.name] for robot in robots]
        policies, now = [robot.slots.runtime() for robot in robots], self.clock.now()
        days = field.walk(self.kind, sites, policies, episodes, now, self._rng, progress)
        for robot, day in zip(robots, days, strict=True):
            robot.recorder.record(*day)
        self.clock.sleep(timedelta(days=1).total_seconds())
        self.sync()

    def serve(self, app: ServerApp) -> None:
        robots = {self.nodes[robot.name]: robot for robot in self.robots}
        client = client_app(lambda context, content: robots[context.node_id].answer(content))
        with one_thread():
            VirtualGrid(in_process(client), robots, self.clock).serve(app)
