"""A real Covey server and robots on loopback, with a policy of 200,000 parameters."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import psutil

from covey.client.enrolment import enroll
from covey.client.robot import Robot
from covey.client.service import READY
from covey.client.settings.floor import Floor
from covey.core.episode import ACTION, OBSERVATION, OPERATOR, Episode, EpisodeHeader
from covey.core.model.onnx_file import to_onnx
from covey.core.policy.contract import Actuator, PolicyContract, Term
from covey.core.policy.spec import MlpSpec, Policy
from covey.core.protocol.consent import Purpose
from covey.core.system.clock import SystemClock
from covey.core.system.files import write_atomically, write_toml
from covey.core.values import Array
from covey.server import membership, subjects
from covey.server.founding import create_fleet
from covey.server.service import monitor
from covey.server.settings import FleetSettings
from covey.server.settings.console import Console

CONTRACT = PolicyContract(
    hardware="bench",
    control_hz=50,
    observation=(Term(name="state", offset=(0,) * 48),),
    actuators=tuple(Actuator(name=f"joint {number}") for number in range(12)),
)
MODEL = MlpSpec.for_contract(CONTRACT, (512, 336))


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def wait_for(condition: Callable[[], object], seconds: float = 600, step_s: float = 0.2) -> None:
    ends = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > ends:
            raise TimeoutError
        time.sleep(step_s)


@contextmanager
def started(
    command: str, *arguments: object, environment: Mapping[str, str] | None = None
) -> Iterator[psutil.Process]:
    line = [str(Path(sys.executable).with_name(command)), *map(str, arguments)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(line, stdout=quiet, stderr=quiet, env=environment) as child:
        process = psutil.Process(child.pid)
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in process, *process.children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def episode(seed: int, steps: int) -> Episode:
    rows = np.random.default_rng(seed).standard_normal((steps, 60), dtype=np.float32)
    channels: dict[str, Array] = {
        OBSERVATION: rows[:, :48],
        ACTION: rows[:, 48:],
        OPERATOR: np.ones((steps, 1)),
    }
    return Episode(EpisodeHeader(started=datetime.now(UTC)), channels)


class Deployment(ExitStack):
    def start(self, check_in_s: float = 30) -> "Deployment":
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        address, watch = (f"127.0.0.1:{port}" for port in free_ports(2))
        settings = FleetSettings(
            name="bench",
            hardware=("bench",),
            address=address,
            monitor=watch,
            console=Console(enabled=False),
            check_in_s=check_in_s,
        )
        policy = to_onnx(Policy(CONTRACT, MODEL, MODEL.initial_weights(np.random.default_rng(0))))
        self.fleet = create_fleet(self.folder / "fleet", settings, policy, SystemClock())
        self.server = self.enter_context(started("covey", "serve", "--fleet", self.fleet.path))
        wait_for(lambda: (monitor.ask(watch) or {}).get("coordinator"))
        return self

    def invite(self, number: int) -> str:
        token = membership.invite(self.fleet, f"robot-{number}", subjects=[f"owner-{number}"])
        subjects.grant(self.fleet, f"owner-{number}", list(Purpose))
        return token.text()

    def add_robot(self, number: int, episodes: int, steps: int) -> tuple[Robot, psutil.Process]:
        robot = enroll(self.invite(number), path := self.folder / f"robot-{number}")
        settings = robot.directory.settings
        changes = {
            "floor": Floor(smallest_cohort=3, colluders=0),
            "conditions": settings.conditions.model_copy(update={"file_age_s": 1e6}),
        }
        write_toml(path / "robot.toml", settings.model_copy(update=changes))
        write_atomically(path / "conditions.json", READY.to_json())
        robot.episodes.record(*(episode(1000 * number + index, steps) for index in range(episodes)))
        return robot, self.enter_context(started("covey", "robot", "run", "--dir", path))
