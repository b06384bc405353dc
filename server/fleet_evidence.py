"""Gather a dossier where there is no simulator. It asks robots for nothing, so it costs nothing."""

from sqlalchemy import select

from covey.core.errors import InputError
from covey.core.runtime import PolicyRuntime
from covey.server import releases, roster, runs
from covey.server.fleet import Fleet
from covey.server.runs import Run
from covey.server.selection import Selection
from covey.server.staging import reports
from covey.server.tables.runs import runs as runs_table
from covey.server.training.checkpoint import SumRecord
from covey.simulation.evidence import gates
from covey.simulation.evidence.fleet import FleetDossier, Score, Scores, judged
from covey.simulation.evidence.runs import inference_ms
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.verdicts import Validation


def checked(fleet: Fleet, onnx: bytes, name: object) -> PolicyRuntime:
    try:
        policy = PolicyRuntime(onnx)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if policy.header.contract != fleet.contract:
        raise InputError(f"{name}: its contract is not the fleet's")
    return policy


def gather(
    fleet: Fleet, candidate: bytes, selection: Selection, settings: ValidationSettings
) -> tuple[Validation, FleetDossier]:
    """Only reports of the selected robots count, from days under the policy now in production."""
    policy = checked(fleet, candidate, "the candidate")
    version = releases.production_version(fleet, selection)
    with fleet.reading() as connection:
        current = releases.manifest_of(connection, version).policy_sha256
        sums = reports.shadow_of(connection, fleet.clock.now(), policy.sha256, beside=current)
        robots = [
            sums[each.name]
            for each in roster.enrolled(connection)
            if each.name in sums and selection.holds(each.site, each.hardware) and not each.isolated
        ]
        made = select(runs_table.c.id).filter_by(policy_sha256=policy.sha256).order_by("id")
        number = connection.scalars(made).first()
    scores: Scores | str = "no training run of this fleet made it, so it has no score"
    if number is not None:
        run = runs.find(fleet, number)
        scores = _why_unlike(fleet, run, selection, current) or scores_of(run)
    measured_ms = inference_ms(policy)
    timing = gates.inference(measured_ms, settings.inference_ms or 500 / fleet.contract.control_hz)
    dossier = judged(policy.sha256, current, settings, scores, robots, timing)
    return dossier.verdict(measured_ms), dossier


def scores_of(run: Run) -> Scores | str:
    """Or why there are none. Each sum scores the weights that it was sent.

    So the first scored the policy that the run began with, and the one after the last step scored
    its result. Both must be one cohort's: another's robots have other episodes.
    """
    if not (run.checkpoint and run.settings.get("held_out")):
        return f"run {run.id} held out no episodes; train again with held_out in the run file"
    checkpoint = run.checkpoint
    for number, cohort in enumerate(checkpoint.cohorts):
        own = [each for each in checkpoint.history if each.cohort == number]
        before, after = (_score_at(own, steps) for steps in (0, checkpoint.steps))
        if before and after:
            return Scores(
                run=run.id,
                task=cohort.plan.task.name,
                privacy=run.privacy,
                cap=run.settings["score_cap"],
                before=before,
                after=after,
                unshared=max(2 * len(cohort.heard) - before.robots - after.robots, 0),
            )
    if any(each.score is not None for each in checkpoint.history) and len(checkpoint.cohorts) > 1:
        return f"no cohort of run {run.id} scored both its start and its result; use one cohort"
    return (
        f"run {run.id} lacks its first or its last score: the sum failed, or noise drowned it; "
        "train again with a larger held_out, fewer rounds or more robots"
    )


def _score_at(sums: list[SumRecord], steps: int) -> Score | None:
    for each in sums:
        if each.steps == steps and each.score is not None and each.score_noise is not None:
            return Score(mean=each.score, noise=each.score_noise, robots=each.robots)
    return None


def _why_unlike(fleet: Fleet, run: Run, selection: Selection, current: str) -> str | None:
    """Why the run's scores are not those of these robots and their policy."""
    if not run.selection.covers(selection):
        return f"run {run.id} scored it only for {run.selection}; use `covey validate {run.id}`"
    if run.start:
        origin = runs.find(fleet, run.start).policy_sha256
    else:
        with fleet.reading() as connection:
            origin = releases.manifest_of(connection, run.parent).policy_sha256
    if origin != current:
        return f"run {run.id} scored it against {run.origin}, which is not in production"
    return None
