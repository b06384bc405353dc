"""A real fleet directory and real robot directories, joined in one process."""

from datetime import UTC, datetime, time, timedelta
from pathlib import Path

import numpy as np

from covey.client import settings
from covey.client.robot import Robot
from covey.compliance.consent import decisions
from covey.core.protocol.consent import Purpose
from covey.core.system.clock import SimulatedClock
from covey.core.system.files import write_atomically
from covey.core.system.progress import Progress, silent
from covey.lab import field, in_process, recording
from covey.lab.demo.starting_point import StartingPoint
from covey.server.founding import create_fleet, simulator_files
from covey.server.service.fleet_gateway import FleetGateway
from covey.server.settings import FleetSettings, Retention
from covey.server.settings.rollout import Beta, Rules
from covey.simulation.evidence.settings import ValidationSettings

_DAILY_EPISODES = 12  # of each robot, during a rollout
_MORNING = time(8, tzinfo=UTC)
_DAYS_BACK = 30  # so that the story ends before today
# The sites are made to be hard, so falls are judged by their rate, and nobody is there to wait for.
_ROLLOUT = Rules(routine_events=("fall",), beta=Beta(share=0.3, days=3), patience_days=0)
_SENDING = settings.Sending(night="00:00-24:00")
_CLIPPING = settings.ClipSettings(before_s=2, after_s=0.5, a_day=1, least_priority="high")


def _gates(episodes: int) -> ValidationSettings:
    """The default gates, and a short search. Fewer episodes can rule out only larger losses."""
    brief = ValidationSettings(
        episodes=episodes,
        search_episodes=12,
        certified_success=0.7,
        failures=2,
        animations=2,
        counterfactuals=3,
    )
    wide = {"home_margin": 0.25, "site_margin": 0.35, "edge_margin": 0.2, "intervention_margin": 45}
    small = {"edge_episodes": (episodes + 1) // 2, "search_episodes": 0, "failures": 1}
    return brief if episodes >= 60 else brief.model_copy(update=wide | small)


class VirtualFleet:
    """The demo's server and its simulated robots, on one simulated clock."""

    def __init__(
        self,
        path: Path,
        robots: int,
        world: int,
        seed: int | None,
        episodes: int,
        start: StartingPoint | None = None,
    ) -> None:
        """The first policy is in production, and the owners have so far allowed only recording.

        `world` seeds the sites and episodes, and `seed` the privacy noise. Validation takes
        `episodes` at each site.
        """
        first_day = datetime.now(UTC).date() - timedelta(days=_DAYS_BACK)
        self.clock = SimulatedClock(datetime.combine(first_day, _MORNING))
        self.start = start = start or StartingPoint.of()
        self.kind, self._rng = start.robot, np.random.default_rng(world)
        hardware = self.kind.contract.hardware
        simulated_as, files = simulator_files(start.name, self.kind)
        fleet = FleetSettings(
            name="demo",
            simulated_as=simulated_as,
            hardware=(hardware,),
            validation=_gates(episodes),
            retention=Retention(clips_days=90),  # its days began a month ago
            rollout=_ROLLOUT,
        )
        self.server = create_fleet(path, fleet, start.onnx, self.clock)
        for file, data in files.items():
            write_atomically(path / file, data)

        self.robots: list[Robot] = []
        self.owners: dict[str, str] = {}
        self.sites: dict[str, field.Site] = {}
        for number, site in enumerate(field.draw_sites(self.kind, robots, self._rng), start=1):
            name, owner = f"robot-{number:02d}", f"owner-{number:02d}"
            own = settings.RobotSettings(
                name=name, hardware=hardware, outbox=_SENDING, clips=_CLIPPING
            )
            robot = in_process.add_robot(self.server, own, site.kind, owner, seed)
            self.robots.append(robot)
            self.owners[name], self.sites[name] = owner, site
            self.grant(robot, Purpose.RECORD)

    def grant(self, robot: Robot, *purposes: Purpose) -> None:
        with self.server.transaction() as ledger:
            decisions.grant(ledger, self.owners[robot.name], *purposes)

    def sync(self, *, ready: bool = False) -> None:
        for robot in self.robots:
            in_process.sync(robot, FleetGateway(self.server, robot.name), ready=ready)

    def gather(self, episodes: int, progress: Progress = silent) -> None:
        """Work a day whose episodes the robots can learn from."""
        self.work_a_day(episodes, progress, self.start.exploration)

    def work_a_day(
        self, episodes: int = _DAILY_EPISODES, progress: Progress = silent, exploration: float = 0.0
    ) -> None:
        """The robots walk under their installed policies, and sync the next morning."""
        sites = [self.sites[robot.name] for robot in self.robots]
        policies, now = [robot.slots.runtime() for robot in self.robots], self.clock.now()
        days = field.walk(
            self.kind, sites, policies, episodes, now, self._rng, progress, exploration
        )
        for robot, day in zip(self.robots, days, strict=True):
            recording.record(robot.directory, day, self.kind.contract.control_hz, now)
        self.clock.sleep(timedelta(days=1).total_seconds())
        self.sync()
