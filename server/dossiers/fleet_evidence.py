"""Gather a dossier where there is no simulator. It asks robots for nothing, so it costs nothing."""

from collections.abc import Iterator

from covey.core.errors import InputError, prefixed
from covey.core.runtime import PolicyRuntime
from covey.core.system.plugins import Choice
from covey.core.values import sha256
from covey.privacy.dp.plan import LARGEST_EPSILON
from covey.server import lineage, releases
from covey.server.fleet import Fleet
from covey.server.public import datasets
from covey.server.robots import roster
from covey.server.robots.selection import Selection
from covey.server.runs import defaults, evaluations
from covey.server.runs.evaluations import StoredEvaluation
from covey.server.staging import production, reports
from covey.simulation.evidence import gates
from covey.simulation.evidence.fleet import FleetDossier, judged
from covey.simulation.evidence.open_loop import OpenLoop
from covey.simulation.evidence.runs import inference_ms
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.evidence.verdicts import Validation


def checked(fleet: Fleet, onnx: bytes, name: object) -> PolicyRuntime:
    with prefixed(name):
        policy = PolicyRuntime(onnx)
    if policy.header.contract.differences(fleet.contract):
        raise InputError(f"{name}: its contract is not the fleet's")
    return policy


def gather(
    fleet: Fleet, candidate: bytes, selection: Selection, settings: ValidationSettings
) -> tuple[Validation, FleetDossier]:
    """Only reports of the selected robots count, from days under the policy now in production."""
    policy = checked(fleet, candidate, "the candidate")
    in_production = releases.policy(fleet, production.production_version(fleet, selection))
    current = sha256(in_production)
    sums = reports.shadow_of(fleet, policy.sha256, beside=current)
    with fleet.reading() as connection:
        selected = [robot for robot in roster.enrolled(connection) if robot.is_in(selection)]
    robots = [sums[robot.name] for robot in selected if robot.name in sums and not robot.isolated]
    sources, task = [], defaults.last_task(fleet)
    if stored := evaluations.deciding(fleet, policy.sha256, current, selection):
        task = stored.task
        trained_on, overfitted = _overlap(fleet, stored, policy.sha256, current)
        sources.append(
            OpenLoop(
                source="stored",
                task=task.name,
                comparison=stored.comparison,
                run=stored.run.id,
                privacy=stored.run.privacy,
                trained_on=trained_on,
                may_be_overfitted=overfitted,
            )
        )
    sources += _on_public_episodes(fleet, candidate, in_production, task)
    measured_ms = inference_ms(policy)
    timing = gates.inference(measured_ms, settings.inference_ms or 500 / fleet.contract.control_hz)
    dossier = judged(policy.sha256, current, settings, task.name, sources, robots, timing)
    return dossier.verdict(measured_ms), dossier


def _overlap(
    fleet: Fleet, stored: StoredEvaluation, candidate: str, current: str
) -> tuple[bool, bool]:
    """Whether it may have trained on the evaluation's episodes, and with too little privacy."""
    with fleet.reading() as connection:
        ours, theirs = (lineage.of(connection, policy).federated for policy in (candidate, current))
    since = [spent for spent in ours if spent not in theirs and spent.run <= stored.run.id]
    if stored.run.settings.get("held_out"):
        since = [spent for spent in since if spent.run != stored.run.id]
    loose = any(not run.privacy or run.privacy.epsilon > LARGEST_EPSILON for run in since)
    return bool(since), loose


def _on_public_episodes(
    fleet: Fleet, candidate: bytes, current: bytes, task: Choice
) -> Iterator[OpenLoop]:
    public, policies = datasets.usable(fleet), [("candidate", candidate), ("current", current)]
    if not (public.train or public.test):
        return
    job = evaluations.evaluation(fleet, policies, task)
    if public.test:
        yield OpenLoop(source="test", task=task.name, comparison=job.in_the_clear(public.test))
    if public.train:
        yield OpenLoop(source="fitted", task=task.name, comparison=job.in_the_clear(public.train))
