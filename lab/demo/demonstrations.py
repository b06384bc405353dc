"""The demo on a LeRobot dataset: a fleet with demonstrations, and no simulator.

Its robots have no bodies. They hold their share of the episodes, train, and install a release, but
they run no policy, so the rollout stays with the canaries and waits for their reports.
"""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from covey.client.demonstrations import store_demonstrations
from covey.client.robot import Robot
from covey.client.settings import RobotSettings
from covey.compliance.consent import decisions
from covey.core.data.episode_builder import holding
from covey.core.episode import ACTION, OBSERVATION, Episode
from covey.core.errors import InputError
from covey.core.importing.lerobot.demonstrations import read_demonstrations
from covey.core.model.onnx_file import to_onnx
from covey.core.protocol.consent import Purpose
from covey.core.runtime import PolicyRuntime
from covey.core.system.clock import SimulatedClock
from covey.core.system.files import claim_folder, write_atomically
from covey.core.system.progress import Progress, silent
from covey.core.values import Array
from covey.lab import in_process
from covey.lab.demo import outcome
from covey.lab.demo.report import render_imitation
from covey.privacy.dp.plan import SMALLEST_COHORT
from covey.privacy.jobs.comparison import ErrorComparison
from covey.server import candidates, erasures, rollout, runs
from covey.server.fleet import Fleet
from covey.server.founding import create_fleet
from covey.server.public import datasets, ranges
from covey.server.runs import execution
from covey.server.service.fleet_gateway import FleetGateway
from covey.server.settings import FleetSettings
from covey.server.signing import catalogue
from covey.server.training.run_file import RunFile
from covey.strategies.first_policy import fit_first_policy

PUBLIC = 5
_TEST_SHARE = 0.2
_PURPOSES = Purpose.RECORD, Purpose.TRAIN, Purpose.MONITORING


@dataclass(frozen=True)
class Split:
    test: list[Episode]  # nothing trains or gates on these
    public: list[Episode]
    private: list[Episode]


def split(episodes: list[Episode], public: int, seed: int) -> Split:
    """Shuffle whole episodes, each of them once, into a fifth to test, the public, and the rest."""
    distinct = list({episode.id: episode for episode in episodes}.values())
    shuffled = [distinct[index] for index in np.random.default_rng(seed).permutation(len(distinct))]
    tested = max(round(_TEST_SHARE * len(shuffled)), 1)
    if not 0 < public < len(shuffled) - tested:
        raise InputError(
            f"the dataset has {len(shuffled)} episodes, and {tested} are kept to test. That leaves "
            f"too few for {public} public ones and any on the robots; give a smaller --public"
        )
    return Split(shuffled[:tested], shuffled[tested:][:public], shuffled[tested + public :])


def demo(
    dataset: Path,
    out: Path,
    *,
    public: int = PUBLIC,
    seed: int | None = None,
    progress: Progress = silent,
) -> outcome.ImitationOutcome:
    """Leave a fleet directory in `out`, with the robots' directories and a report in it."""
    claim_folder(out, create=False)
    progress("Reading the dataset", 0, 1)
    data = read_demonstrations(dataset)
    parts = split(list(data.episodes.values()), public, seed or 0)
    progress("Reading the dataset", 1, 1)

    clock = SimulatedClock(datetime.now(UTC) - timedelta(hours=2))
    own = datasets.prepare(parts.public, data.contract, name="own", subjects=["demonstrator"])
    first = ranges.limited_to(fit_first_policy(data.contract, parts.public), parts.public)
    fleet = FleetSettings(name="demo", hardware=(data.contract.hardware,))
    before = to_onnx(first)
    server = create_fleet(out, fleet, before, clock, dataset=own)
    robots = []
    for number in range(SMALLEST_COHORT):
        robots.append(_robot(server, number + 1, seed))
        store_demonstrations(robots[-1].directory, parts.private[number::SMALLEST_COHORT], clock)
        progress("Enrolling robots", len(robots), SMALLEST_COHORT)
    _sync(server, robots)

    most = math.ceil(len(parts.private) / len(robots))
    run = execution.submit(server, RunFile(episodes=most))
    run = in_process.carry_out(server, robots, run, progress)
    assert run.validation
    after, validation = runs.candidate(server, run), run.validation
    write_atomically(out / "candidate.onnx", after)
    release, canaries = outcome.DemoRelease(version=None, stage="failed its gates"), []
    if validation.passed:
        version = candidates.release(server, run.id).version
        release = outcome.DemoRelease(version=version, stage=rollout.start(server, version).stage)
        _sync(server, robots)
        installed = {robot.name: robot.slots.active for robot in robots}
        canaries = [
            name for name, active in installed.items() if active and active.version == version
        ]

    erasure = _erase(server, next(robot for robot in robots if robot.name not in canaries))
    verified = server.verify_ledger()
    with server.reading() as connection:
        overridden = any(manifest.overridden for manifest in catalogue.listed(connection))
    result = outcome.ImitationOutcome(
        error=_errors(parts.test, PolicyRuntime(before), PolicyRuntime(after)),
        episodes=outcome.EpisodeCounts(
            public=public, private=len(parts.private), test=len(parts.test)
        ),
        robots=len(robots),
        privacy=run.privacy,
        evaluation=run.findings and ErrorComparison.model_validate(run.findings.overall),
        gates=validation.gates,
        overridden=overridden,
        release=release,
        canaries=tuple(canaries),
        erasure=erasure,
        ledger=outcome.LedgerHead(entries=verified.entries, root=verified.root),
        warnings=tuple(data.warnings),
        seed=seed,
        fleet=out.absolute(),
        report=out.absolute() / "report.html",
    )
    write_atomically(result.report, render_imitation(result).encode())
    return result


def _robot(server: Fleet, number: int, seed: int | None) -> Robot:
    own = RobotSettings(name=f"robot-{number:02d}", hardware=server.contract.hardware)
    robot = in_process.add_robot(server, own, "demo", f"owner-{number:02d}", seed)
    with server.transaction() as ledger:
        decisions.grant(ledger, _owner(robot), *_PURPOSES)
    _sync(server, [robot])
    return robot


def _owner(robot: Robot) -> str:
    return robot.name.replace("robot", "owner")


def _sync(server: Fleet, robots: list[Robot]) -> None:
    server.clock.sleep(1)
    for robot in robots:
        in_process.sync(robot, FleetGateway(server, robot.name))


def _erase(server: Fleet, robot: Robot) -> outcome.DemoErasure:
    logs = len(robot.episodes.logs())
    erasures.request(server, _owner(robot))
    _sync(server, [robot])
    (request,) = erasures.run(server)
    gone = logs - len(robot.episodes.logs())
    return outcome.DemoErasure(subject=request.subject, status=request.status, clips=0, logs=gone)


def _errors(test: list[Episode], before: PolicyRuntime, after: PolicyRuntime) -> outcome.DemoErrors:
    states, actions = (
        np.concatenate([episode.channels[name] for episode in test], dtype=float)
        for name in (OBSERVATION, ACTION)
    )

    def error(guess: Array) -> float:
        return float(np.square(guess - actions).mean())

    held = holding(before.header.contract, states)
    return outcome.DemoErrors(
        before=error(before(states)),
        after=error(after(states)),
        hold_position=None if held is None else error(held),
    )
