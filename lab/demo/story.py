"""The demo, step by step."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from covey.client import door
from covey.client.robot import Robot
from covey.core.errors import RefusedError
from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.policy.spec import MlpSpec
from covey.core.protocol.consent import Purpose
from covey.core.system.files import write_atomically
from covey.core.system.progress import Progress, silent
from covey.lab import in_process
from covey.lab.demo import filming, outcome
from covey.lab.demo.report import render
from covey.lab.demo.starting_point import StartingPoint
from covey.lab.demo.virtual_fleet import VirtualFleet
from covey.server import candidates, dossiers, erasures, releases, rollout, runs
from covey.server.clips import data_engine
from covey.server.runs import execution
from covey.server.settings.rollout import Stage
from covey.server.staging import record
from covey.server.training.run_file import RunFile


@dataclass(frozen=True, kw_only=True)
class Size:
    robots: int
    episodes: int  # that each robot trains on
    validation: int  # episodes at each site


DEFAULT_WORLD = 8
_SMALL = "the demo's fleet is small, and has one day of history"
FULL = Size(robots=28, episodes=64, validation=60)
QUICK = Size(robots=15, episodes=40, validation=16)
# A stranger's robot may be ten times as slow to simulate as the bundled one.
OWN_FULL = Size(robots=15, episodes=16, validation=60)
OWN_QUICK = Size(robots=11, episodes=16, validation=8)


def demo(
    out: Path,
    seed: int | None = None,
    *,
    quick: bool = False,
    footage: Path | None = None,
    robot: str | None = None,
    policy: Path | None = None,
    progress: Progress = silent,
) -> outcome.DemoOutcome:
    """Run the whole loop on virtual robots, from consent to rollout and erasure.

    `out`, a new or empty folder, is left as a fleet directory with a report in it. A `seed` also
    fixes the privacy noise, which is then no longer private. `quick` uses a smaller fleet, and
    `footage` is a video for a robot to mask and send. `robot`, a folder or an installed name, and
    the ONNX file `policy` replace the bundled quadruped and its policy. Returns what
    `covey demo --json` prints.

        demo(Path("demo"), quick=True).report
    """
    start = StartingPoint.of(robot, policy)
    return run_demo(out, seed, start, quick=quick, footage=footage, progress=progress)[0]


def run_demo(
    out: Path,
    seed: int | None,
    start: StartingPoint,
    *,
    quick: bool,
    footage: Path | None,
    progress: Progress,
) -> tuple[outcome.DemoOutcome, VirtualFleet]:
    """As `demo`, and also give the fleet, which can go on working."""
    if footage:
        filming.check(footage)
    full, small = (FULL, QUICK) if start.is_bundled else (OWN_FULL, OWN_QUICK)
    size = small if quick else full
    world = DEFAULT_WORLD if seed is None else seed
    fleet = VirtualFleet(out, size.robots, world, seed, size.validation, start)
    server = fleet.server
    *willing, unwilling = fleet.robots
    for robot in willing:
        fleet.grant(robot, Purpose.TRAIN, Purpose.CLIPS, Purpose.MONITORING)
    fleet.sync()
    fleet.gather(size.episodes, progress)

    data_engine.fit_new_clips(server, progress)
    fits = [clip.fit for clip in data_engine.usable_clips(server)]
    run = _train(fleet, size.episodes, world, progress)
    assert run.checkpoint
    if run.validation:
        candidate, validation = runs.candidate(server, run), run.validation
        write_atomically(out / "candidate.onnx", candidate)
    else:  # the first policy is judged against itself, to show how it does at each site
        candidate = start.onnx
        validation = dossiers.validate(server, candidate, world, progress=progress).validation
    passed = bool(run.validation) and validation.passed

    release = outcome.DemoRelease(version=None, stage="failed its gates")
    bad_release = outcome.DemoRelease(version=None, stage="not tried")
    if passed:
        version = candidates.release(server, run.id).version
        release = _roll_out(fleet, version, "Rolling out", progress)
    elif not start.is_bundled:  # the user's own policy is a release, and the robots have it
        release = outcome.DemoRelease(version=1, stage=Stage.PRODUCTION)
    if passed and start.is_bundled:
        fleet.work_a_day()  # a past to judge the next release by
        reason = "a drill: the actions are reversed, and four times as large"
        version = releases.create(server, _sabotaged(candidate), None, override=reason).version
        bad_release = _roll_out(fleet, version, "Forcing a bad release", progress)

    running = [robot.slots.index.active for robot in fleet.robots]
    installed = sum(manifest.version == release.version for manifest in running if manifest)
    filmed = filming.send(fleet, footage, progress) if footage else None
    traffic = _count_bytes(fleet, unwilling)
    erasure = _erase_an_owner(fleet)
    verified = server.verify_ledger()
    with server.transaction() as ledger:
        steps = record.timeline(ledger.connection)
    plan = run.checkpoint.cohorts[0].plan
    result = outcome.DemoOutcome(
        success=validation.success,
        privacy=run.privacy,
        allowance=outcome.NoiseAllowance(
            cohort=plan.cohort,
            dropouts=plan.cohort - plan.survivors,
            colluders=plan.survivors - plan.noise_sharers,
        ),
        clips=len(fits),
        clips_explained=sum(bool(fit and fit.explains) for fit in fits),
        passed=passed,
        no_candidate=None if run.validation else run.note,
        release=release,
        installed=installed,
        robots=len(fleet.robots),
        task=start.task.name,
        bad_release=bad_release,
        erasure=erasure,
        ledger=outcome.LedgerHead(entries=verified.entries, root=verified.root),
        bytes=traffic,
        sites=validation.comparisons,
        gates=validation.gates,
        rollout=tuple(steps),
        seed=seed,
        fleet=out.absolute(),
        report=out.absolute() / "report.html",
    )
    write_atomically(result.report, render(result, fleet, verified.kinds, filmed).encode())
    return result, fleet


def _train(fleet: VirtualFleet, episodes: int, world: int, progress: Progress) -> runs.Run:
    """A user's policy may struggle so rarely that the run has nothing to learn from, and fails."""
    server = fleet.server
    run = execution.submit(server, RunFile(episodes=episodes, task=fleet.start.task))
    try:
        return in_process.carry_out(server, fleet.robots, run, progress, validation_seed=world)
    except RefusedError:
        run = runs.find(server, run.id)
        if fleet.start.is_bundled or not run.privacy or run.policy_sha256:
            raise
        return run


def _roll_out(
    fleet: VirtualFleet, version: int, label: str, progress: Progress
) -> outcome.DemoRelease:
    step, days = rollout.start(fleet.server, version, approval=_SMALL), 0
    fleet.sync()
    while not step.settled:
        progress(label, days, days + 1)
        fleet.work_a_day()  # the others are its controls
        step, days = rollout.advance(fleet.server), days + 1
        fleet.sync()
    progress(label, days, days)
    return outcome.DemoRelease(version=version, stage=step.stage)


def _sabotaged(onnx: bytes) -> bytes:
    policy = from_onnx(onnx)
    assert isinstance(policy.architecture, MlpSpec)
    weights = policy.weights.copy()
    for part in policy.architecture.split(weights)[-1]:
        part *= -4
    return to_onnx(replace(policy, weights=weights))


def _erase_an_owner(fleet: VirtualFleet) -> outcome.DemoErasure:
    def clips_by_robot() -> Counter[str]:
        return Counter(path.parent.name for path in fleet.server.path.glob("clips/*/*"))

    before = clips_by_robot()
    robot = max(fleet.robots, key=lambda robot: before[robot.name])
    logs = len(robot.episodes.logs())
    erasures.request(fleet.server, fleet.owners[robot.name])
    fleet.sync()
    (request,) = erasures.run(fleet.server)
    return outcome.DemoErasure(
        subject=request.subject,
        status=request.status,
        clips=(before - clips_by_robot()).total(),
        logs=logs - len(robot.episodes.logs()),
    )


def _count_bytes(fleet: VirtualFleet, unwilling: Robot) -> outcome.Traffic:
    def sent(robot: Robot) -> Counter[str]:
        counts = Counter[str]()
        for entry in door.sent(robot.directory.path):
            if entry["purpose"]:
                counts[entry["purpose"]] += entry["bytes"]
        return counts

    logs = [log for robot in fleet.robots for log in robot.episodes.logs()]
    return outcome.Traffic(
        kept=sum(log.path.stat().st_size for log in logs),
        sent=sum(map(sent, fleet.robots), Counter()),
        sent_without_consent=sent(unwilling).total(),
    )
