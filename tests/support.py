"""A two-joint robot whose right action is a linear function of what it sees, and fleets of it."""

import json
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.sample_clips import clip_of
from covey.client import door
from covey.client import settings as robot_settings
from covey.client.robot import Robot
from covey.client.settings.floor import Floor
from covey.compliance.consent import decisions
from covey.core.episode import ACTION, OBSERVATION, OPERATOR, Episode, EpisodeHeader, Place
from covey.core.events import Event
from covey.core.model.onnx_file import to_onnx
from covey.core.policy.contract import Actuator, Channel, Limit, PolicyContract, Term
from covey.core.policy.spec import MlpSpec, Policy
from covey.core.protocol import rpc
from covey.core.protocol.consent import Purpose
from covey.core.protocol.declared import MESSAGES
from covey.core.protocol.gateway import DOWNLOAD, ClipChunk, DownloadRequest
from covey.core.system.clock import SimulatedClock
from covey.core.values import sha256
from covey.lab import in_process, recording
from covey.lab.simulate import hosts, settings, simulation
from covey.lab.simulate.problem import Shards
from covey.server.backup import backup
from covey.server.founding import create_fleet
from covey.server.robots.roster import Placement
from covey.server.service.fleet_gateway import FleetGateway
from covey.server.settings import FleetSettings
from covey.server.training.optimiser import InitialModel

MORNING = datetime(2030, 1, 7, 8, tzinfo=UTC)
CONTRACT = PolicyContract(
    hardware="toy",
    control_hz=10,
    observation=(Term(name="state", offset=(0, 0, 0)),),
    actuators=(Actuator(name="left"), Actuator(name="right")),
    fall_limits=(Limit(channel="upright", floor=0.5),),
    clip_channels=(Channel(name="position", odometry=True),),
)
LINEAR = MlpSpec.for_contract(CONTRACT, ())
TRUTH = np.array([0.5, -0.3, 0.0, 0.2, 0.1, -0.4, 0.0, 0.0], dtype=np.float32)
BRIEF = robot_settings.ClipSettings(before_s=1, after_s=1)


def episode(seed, *, steps=50, takeover=slice(None), fall_at=None, started=MORNING, policy=None):
    seen = np.random.default_rng(seed).standard_normal((steps, 3)).astype(np.float32)
    operator, upright = np.zeros((steps, 1), np.float32), np.ones((steps, 1), np.float32)
    operator[takeover or slice(0)] = 1
    upright[steps if fall_at is None else fall_at :] = 0
    channels = {
        OBSERVATION: seen,
        ACTION: seen @ TRUTH[:6].reshape(2, 3).T,
        OPERATOR: operator,
        "upright": upright,
        "position": 700 + np.arange(steps, dtype=np.float32)[:, None],
        "microphone": seen + 1,
    }
    header = EpisodeHeader(
        started=started,
        place=Place(latitude_deg=48.8584, longitude_deg=-2.2945),
        policy_sha256=policy,
        succeeded=fall_at is None,
    )
    return Episode(header, channels)


def demonstration(seed, task=None, **happenings):
    made = episode(seed, **happenings)
    header = made.header.model_copy(update={"demonstration": True, "task": task})
    return Episode(header, made.channels)


def rolled(degrees):
    half = np.radians(degrees) / 2
    return np.column_stack([np.cos(half), np.sin(half), 0 * half, 0 * half]).astype(np.float32)


def toy_policy(scale=0.0, contract=CONTRACT):
    return to_onnx(Policy(contract, LINEAR, scale * TRUTH))


def toy_run(**changes):
    given = {"rounds": 8, "episodes": 4, "simulation": {"robots": 6, "seed": 0}}
    return settings.resolve(settings.merged(given, changes), "the test")


def toy_problem(run):
    count = run.episodes + run.held_out
    shards = [[episode([at, n]) for n in range(count)] for at in range(run.simulation.robots)]
    return Shards(shards=shards, start=InitialModel(model=LINEAR, weights=0 * TRUTH))


def train(run, tamper=None, problem=None):
    """`tamper` is given each request and its reply, and returns the replies that arrive."""

    @contextmanager
    def host(recruits):
        with hosts.this_process(recruits) as deliver:

            def tampered(messages):
                for request, reply in zip(messages, deliver(messages), strict=True):
                    yield from tamper(request, reply)

            yield tampered if tamper else deliver

    return simulation.train(run, problem or toy_problem(run), host)


def miss(training):
    """The distance left to the true weights, as a share of that at the start."""
    return np.linalg.norm(training.weights - TRUTH) / np.linalg.norm(TRUTH)


class World:
    """A fleet with release 1 in production."""

    def __init__(self, path, policy=None, **settings):
        self.clock, self.robots = SimulatedClock(MORNING), []
        settings = FleetSettings(**{"name": "test", "hardware": ("toy", "toy-2")} | settings)
        self.fleet = create_fleet(path, settings, policy or toy_policy(), self.clock)

    def add_robot(self, *purposes, floor=None, hardware="toy", site="home", a_day=1, **sending):
        name = f"robot-{len(self.robots)}"
        outbox = robot_settings.Sending(**{"night": "00:00-24:00"} | sending)
        own = robot_settings.RobotSettings(
            name=name,
            hardware=hardware,
            floor=floor or Floor(),
            outbox=outbox,
            clips=BRIEF.model_copy(update={"a_day": a_day}),
        )
        robot = Robot.create(self.fleet.path.parent / name, own, self.clock)
        in_process.enrol(
            self.fleet, robot, Placement(site=site, hardware=hardware, subjects=(owner(robot),))
        )
        self.robots.append(robot)
        self.grant(robot, *purposes)
        in_process.sync(robot, self.gateway(robot))
        return robot

    def add_robots(self, count):
        return [self.add_robot(*Purpose) for _ in range(count)]

    def grant(self, robot, *purposes):
        with self.fleet.transaction() as ledger:
            decisions.grant(ledger, owner(robot), *purposes)

    def withdraw(self, robot, *purposes):
        with self.fleet.transaction() as ledger:
            decisions.withdraw(ledger, owner(robot), *purposes)

    def gateway(self, robot):
        return FleetGateway(self.fleet, robot.name)

    def sync(self, robots=None):
        for robot in self.robots if robots is None else robots:
            in_process.sync(robot, self.gateway(robot))

    def next_day(self, robots=None):
        self.clock.sleep(86_400)
        self.sync(robots)

    def work(self, robot, episodes=20, **happenings):
        """Each takes 11 s with its pause. Critical events are in the outbox by the end."""
        now, policy = self.clock.now(), robot.slots.active.policy_sha256
        happenings = {"takeover": None, "policy": policy} | happenings
        seeds = ([int(now.timestamp()), number] for number in range(episodes))
        self.record(robot, *(episode(seed, **happenings) for seed in seeds))

    def record(self, robot, *episodes):
        now = self.clock.now()
        end = recording.record(robot.directory, episodes, CONTRACT.control_hz, now)
        self.clock.sleep((end - now).total_seconds())
        in_process.process_logs(robot)


def back_up(fleet, file):
    """Gives the vault's mirror, which is made beside the fleet if it has none."""
    backup(fleet, file, vault_mirror=fleet.vault.mirror or fleet.path.with_name("mirror"))
    return fleet.vault.mirror


def owner(robot):
    return robot.name.replace("robot", "owner")


def sent(robot):
    """Without check-ins, downloads and the other routine messages."""
    return [
        entry for entry in door.sent(robot.directory.path) if not MESSAGES[entry["kind"]].routine
    ]


def download(gateway, path):
    return gateway.call(DOWNLOAD, DownloadRequest(path=path)).data


def over_the_wire(value):
    message = rpc.to_protobuf(value)
    return rpc.from_protobuf(message.FromString(message.SerializeToString()), type(value))


def whole_chunk(data):
    return ClipChunk(sha256=sha256(data), size=len(data), data=data)


def clip_at(whole, time_s, contract=CONTRACT):
    event = Event(kind="fall", priority="critical", start_s=time_s, end_s=time_s, onset_s=time_s)
    return clip_of(whole, event, contract, BRIEF)


def fall_clip(seed=0, started=MORNING):
    fell = episode(seed, fall_at=30, started=started)
    return clip_at(fell, 3.0).to_bytes()


def write_dataset(folder, episodes=10, frames=30, version="v2.1", **info):
    """The action is the state, moved a fifth of the way to 1."""
    tables = []
    for number in range(episodes):
        states = np.random.default_rng(number).normal(3, 0.5, (frames, 3)).astype(np.float32)
        columns = {
            "observation.state": states.tolist(),
            "action": (0.8 * states + 0.2).tolist(),
            "episode_index": [number] * frames,
            "frame_index": list(range(frames)),
        }
        tables.append(pa.table(columns))
    chunk = folder / "data" / "chunk-000"
    chunk.mkdir(parents=True)
    if version == "v3.0":
        joined = pa.concat_tables(tables)
        tables = [joined[: frames + 7], joined[frames + 7 :]]  # an episode spans the two files
    for number, table in enumerate(tables):
        pq.write_table(table, chunk / f"file-{number:03d}.parquet")
    (folder / "meta").mkdir()
    fields = {"codebase_version": version, "fps": 30, "total_episodes": episodes} | info
    (folder / "meta" / "info.json").write_text(json.dumps(fields))
    return folder


def covey(*arguments, cwd=None):
    command = [Path(sys.executable).with_name("covey"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)
