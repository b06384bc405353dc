"""Run one simulation."""

import math
import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from covey.client.settings.floor import Floor
from covey.core.errors import RefusedError
from covey.core.policy.spend import Spend
from covey.core.system.clock import SimulatedClock
from covey.core.system.files import claim_folder, remove, write_atomically, write_toml
from covey.core.system.progress import Progress, silent
from covey.core.values import Value
from covey.lab import seeds
from covey.lab.grid import Arrival, VirtualGrid, always_connected, node_id
from covey.lab.simulate.hosts import Host, this_process
from covey.lab.simulate.problem import ActionErrors, Problem, Shards
from covey.lab.simulate.recorded import Recorded
from covey.lab.simulate.robots import VirtualRobotSpec, floor_at
from covey.lab.simulate.settings import SimulatedRun, Simulation
from covey.lab.simulate.walking import Walking
from covey.server.training.checkpoint import SumRecord
from covey.server.training.federated_run import server_app
from covey.server.training.rounds import Training
from covey.simulation.evidence.verdicts import Success

_MIDNIGHT = datetime(2000, 1, 1, tzinfo=UTC)
_DAY_S = 86_400


class EpisodeSplit(Value):
    train: int
    test: int


class SimulationResult(Value):
    privacy: Spend | None
    seeded_noise: bool = False  # then the policy is not private from whoever knows the seed
    episodes: EpisodeSplit
    error: ActionErrors | None  # for a dataset
    success: Success | None  # for a simulated robot
    steps: int
    fleet_hours: float  # that training took on the simulated clock
    sums: tuple[SumRecord, ...]
    warnings: tuple[str, ...]
    policy: Path


def load_problem(run: SimulatedRun, progress: Progress = silent) -> Problem:
    return Recorded(run, progress) if run.simulation.dataset else Walking(run, progress)


def simulate(
    run: SimulatedRun,
    out: Path,
    *,
    progress: Progress = silent,
    host: Host = this_process,
    problem: Problem | None = None,
) -> SimulationResult:
    """Train on a virtual fleet in one call, and score the policy on held-out episodes.

    Writes policy.onnx, result.json, and run.toml with every default filled in, into the new or
    empty folder `out`. `host` says where the robots run, and `problem` reuses data between runs.
    Raises `InputError` for data that cannot be read, and `RefusedError` if training diverges.

        simulate(read_run(None, {"simulation": {"robots": 20}}), Path("result")).privacy
    """
    claim_folder(out, create=False)
    if problem is None:
        problem = load_problem(run, progress)
        if better := problem.better_run(run):
            run, problem = better, load_problem(better, progress)
            problem.warnings.append(
                f"there are few episodes, so {run.simulation.public} of them gave a first policy, "
                "which the robots improved by the strategy subspace"
            )
    run = problem.complete(run)
    training = train(run, problem, host, progress)
    onnx = problem.export(training.model, training.weights)
    warnings = list(problem.warnings)
    write_atomically(policy := out.absolute() / "policy.onnx", onnx)  # scoring can take long
    try:
        score = problem.score(onnx, warnings)
    except RefusedError:  # it has diverged
        remove(policy)
        raise
    joined = set(training.participants)
    shards = [shard for index, shard in enumerate(problem.shards) if _name(index) in joined]
    used = sum(training.plan.training_share(len(shard)) for shard in shards)
    result = SimulationResult(
        privacy=training.spend,
        seeded_noise=bool(run.privacy) and run.simulation.seed is not None,
        episodes=EpisodeSplit(train=used + run.simulation.public, test=problem.test_episodes),
        error=score if isinstance(score, ActionErrors) else None,
        success=score if isinstance(score, Success) else None,
        steps=training.steps,
        fleet_hours=(training.history[-1].time - _MIDNIGHT).total_seconds() / 3600,
        sums=tuple(training.history),
        warnings=(*warnings, *_warnings(run, training, used)),
        policy=policy,
    )
    if any(record.score is not None for record in training.history):
        from covey.lab.simulate import curve  # it loads matplotlib

        write_atomically(out / "curve.svg", curve.plot(training.history).encode())
    write_toml(out / "run.toml", run.spelled_out())
    write_atomically(out / "result.json", result.to_json())
    return result


def train(run: SimulatedRun, problem: Shards, host: Host, progress: Progress = silent) -> Training:
    settings, secret, clock = run.simulation, os.urandom(32), SimulatedClock(_MIDNIGHT)
    specs = [
        VirtualRobotSpec(
            name=_name(index),
            node=node_id(index),
            episodes=shard,
            floor=floor_at(run.privacy or None),
            fleet_secret=secret,
            seed=settings.seed,
            fault=settings.fault if index < settings.faulty else None,
        )
        for index, shard in enumerate(problem.shards)
    ]
    nodes = {spec.name: spec.node for spec in specs}
    fleet_key = Ed25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()
    pool = always_connected(lambda: nodes, fleet_key, clock, seeds.noise(settings.seed, "server"))
    training = Training(run, problem.start, pool, progress)
    arrival = _arrivals(settings, np.random.default_rng([settings.seed or 0, 1]))
    with host(specs) as deliver:
        VirtualGrid(deliver, nodes.values(), clock, arrival).serve(server_app(training))
    return training


def _name(index: int) -> str:
    return f"robot-{index + 1}"


def _warnings(run: SimulatedRun, training: Training, episodes: int) -> Iterator[str]:
    plan, robots = training.plan, len(training.participants)
    if absent := run.simulation.robots - robots:
        yield f"{absent} of {run.simulation.robots} robots never took part"
    if failures := [record.failure for record in training.history if record.failure]:
        yield f"{len(failures)} of {len(training.history)} sums failed, the first as {failures[0]}"
    if plan.held_out and all(record.score is None for record in training.history):
        yield "the noise drowns the held-out scores, so there is no curve; hold out more episodes"
    if plan.guarantee:
        if run.simulation.policy or run.simulation.factory:
            yield "the epsilon covers this run, not what the starting policy had already learned"
        if objection := Floor().objection(plan):
            yield f"a robot with the default floor would decline this plan: {objection}"
        units, kind = (episodes, "episodes") if plan.clip == "episode" else (robots, "robots")
        cohorts = max(robots / plan.cohort, 1)
        if units < (needed := math.ceil(plan.episodes_for_a_gain * math.sqrt(cohorts))):
            yield (
                f"too little data for epsilon {plan.guarantee.epsilon:g}: the noise drowns "
                f"{units} {kind}, and it would take about {needed}. Do not rely on this policy"
            )


def _arrivals(settings: Simulation, rng: np.random.Generator) -> Arrival:
    """When virtual robots answer, given their charging hours, slowness and drop-outs."""
    nodes = [node_id(index) for index in range(settings.robots)]
    slow = set(rng.permutation(nodes)[: round(settings.stragglers * len(nodes))].tolist())
    shift_s = {node: i % settings.shifts * _DAY_S / settings.shifts for i, node in enumerate(nodes)}

    def arrival(node: int, now: datetime) -> datetime | None:
        if rng.random() < settings.dropouts:
            return None
        into_shift_s = (now.timestamp() - shift_s[node]) % _DAY_S
        wait_s = 0.0 if into_shift_s < 3600 * settings.charging_hours else _DAY_S - into_shift_s
        delay_s = rng.exponential(settings.straggler_s) if node in slow else 0.0
        return now + timedelta(seconds=wait_s + settings.answer_s + delay_s)

    return arrival
