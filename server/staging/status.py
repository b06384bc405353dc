"""Where rollouts stand and why, and how well validation predicted them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import Field
from sqlalchemy import Connection, select

from covey.core.values import Value
from covey.server.fleet import Fleet
from covey.server.robots import roster, versions
from covey.server.settings.rollout import Stage
from covey.server.signing import catalogue
from covey.server.staging import record, reports
from covey.server.staging.evidence import DAY, StageSnapshot
from covey.server.staging.interim_analysis import InterimResult
from covey.server.staging.judge import StageDecision, judge
from covey.server.staging.production import outdated, served
from covey.server.staging.record import Act, InterimAnalysis, Step
from covey.server.storage.tables.robots import robots


class OnTrial(Value):
    step: Step
    decision: StageDecision
    paused: bool
    robots: tuple[str, ...]
    controls: int
    missing: dict[str, str]  # why, by robot
    erased: int
    looks: tuple[InterimAnalysis, ...]
    acts: tuple[Act, ...]


class InProduction(Value):
    step: Step
    assigned: int
    monitored: int | None = None  # these four are left out of a brief status
    updated: int | None = None  # whose latest report has this policy's hash, and a success
    reverted: int | None = None
    behind: dict[str, str] = Field(default_factory=dict)  # why, for the first `limit` by name
    finding: InterimResult | None


class Prediction(Value):
    """Changes in the share of episodes that succeed."""

    version: int
    stage: Stage  # whose last analysis gave the field's figure
    predicted: float
    observed: float
    error: float  # the standard error of `observed`


class Predictions(Value):
    releases: tuple[Prediction, ...]
    mean_error: float | None
    correlation: float | None  # Pearson's; undefined under three releases, or without variation


class RolloutStatus(Value):
    trial: OnTrial | None
    production: tuple[InProduction, ...]
    predictions: Predictions
    stages: tuple[Step, ...]  # the latest, oldest first
    passed_over: dict[str, str] = Field(default_factory=dict)  # why, for the first `limit` by name


def status(
    fleet: Fleet, *, limit: int = 50, before: int | None = None, brief: bool = False
) -> RolloutStatus:
    """Say which release is on trial, which are in production, and how each is doing.

    It changes nothing. It lists `limit` steps; `before` is a step's id, for an earlier page. A
    `brief` one does not go through the reports of each robot in production, nor ask whether each
    robot of the control group still consents.

        status(fleet, brief=True).trial
    """
    with fleet.reading() as connection:
        steps = [step for step in record.timeline(connection) if before is None or step.id < before]
        step = record.current(connection)
        trial = step and _on_trial(StageSnapshot(connection, step, fleet.clock.now()), brief=brief)
        return RolloutStatus(
            trial=trial,
            production=tuple(_in_production(fleet, connection, limit, brief=brief)),
            predictions=predictions(connection),
            stages=tuple(steps[-limit:]),
            passed_over={} if brief else dict(sorted(_passed_over(connection).items())[:limit]),
        )


def _passed_over(connection: Connection) -> dict[str, str]:
    """The robots whose software is too old for the release that they would otherwise run."""
    live, reasons = record.live(connection), {}
    for robot in roster.enrolled(connection):
        newest = next((step for step, audience in live if robot.is_in(audience)), None)
        if newest and newest != record.serving(live, robot) and not robot.isolated:
            reasons[robot.name] = f"release {newest.version}: {versions.TOO_OLD}"
    if trial := record.current(connection):
        names = outdated(connection, record.rollout_of(connection, trial))
        reasons |= dict.fromkeys(names, f"release {trial.version}: {versions.TOO_OLD}")
    return reasons


def predictions(connection: Connection) -> Predictions:
    by_version = {}
    for step in record.timeline(connection):
        if step.stage not in (Stage.CANARY, Stage.BETA):
            continue
        evidence = catalogue.manifest_of(connection, step.version).evidence
        totals = evidence.totals if evidence else ()
        sites = next((total for total in totals if total.group == "site"), None)
        for analysis in record.analyses(connection, step, 1):
            success, error = analysis.finding.success, analysis.finding.error
            if sites and sites.episodes and success and error is not None:
                by_version[step.version] = Prediction(
                    version=step.version,
                    stage=step.stage,
                    predicted=(sites.after - sites.before) / sites.episodes,
                    observed=success.observed - success.expected,
                    error=error,
                )
    pairs = np.array([(row.predicted, row.observed) for row in by_version.values()]).reshape(-1, 2)
    varied = len(pairs) >= 3 and np.ptp(pairs, axis=0).min() > 0
    return Predictions(
        releases=tuple(by_version.values()),
        mean_error=float(np.abs(np.diff(pairs)).mean()) if by_version else None,
        correlation=float(np.corrcoef(pairs.T)[0, 1]) if varied else None,
    )


def _on_trial(trial: StageSnapshot, *, brief: bool) -> OnTrial:
    controls = (
        record.members(trial.connection, trial.step, trying=False) if brief else trial.controls
    )
    analyses = record.analyses(trial.connection, trial.step)
    situation = trial.situation(analyses)
    return OnTrial(
        step=trial.step,
        decision=judge(trial.rollout.rules, situation),
        paused=situation.paused,
        robots=tuple(trial.robots),
        controls=len(controls),
        missing=trial.missing(),
        erased=trial.erased,
        looks=tuple(analyses),
        acts=tuple(record.acts(trial.connection, trial.step.rollout)),
    )


def _in_production(
    fleet: Fleet, connection: Connection, limit: int, *, brief: bool
) -> Iterator[InProduction]:
    """The first is always listed, and the others while a robot has them."""
    live, now = record.live(connection), fleet.clock.now()
    counts = Counter(connection.scalars(select(robots.c.version)))
    monitored = set() if brief else reports.monitored(connection, now)
    for step, _ in live:
        names = set() if brief else {robot.name for robot in served(connection, live, step)}
        assigned = counts.pop(step.version, 0) if brief else len(names)
        if assigned or step == live[0][0]:
            last = record.analyses(connection, step, 1)
            finding = last[0].finding if last else None
            uptake = {} if brief else _uptake(fleet, connection, step, names & monitored, limit)
            yield InProduction(step=step, assigned=assigned, finding=finding, **uptake)


def _uptake(
    fleet: Fleet, connection: Connection, step: Step, monitored: set[str], limit: int
) -> dict[str, Any]:
    """The fields of `InProduction` that say which monitored robots really run the release."""
    now, waiting = fleet.clock.now(), reports.waiting_for_idle(connection)
    policy = catalogue.manifest_of(connection, step.version).policy_sha256
    reverted = monitored & reports.reverted(connection, policy)
    days = now.date() - fleet.settings.rollout.history_days * DAY, now.date()
    recent = reports.usable(connection, now, reports.between(connection, monitored, *days))
    behind = dict.fromkeys(reverted, "gave it up")
    for name in monitored - reverted:
        if why := reports.why_not_updated(recent.get(name, ()), policy):
            behind[name] = reports.AWAITS_IDLE if name in waiting else why
    return {
        "monitored": len(monitored),
        "updated": len(monitored) - len(behind),
        "reverted": len(reverted),
        "behind": dict(sorted(behind.items())[:limit]),
    }


def current_stages(fleet: Fleet) -> tuple[dict[int, str], set[int]]:
    """Each release's last stage, and the releases that are in production at only some sites.

    The stage is "replaced" once a later release has all the robots that it had.
    """
    with fleet.reading() as connection:
        stages: dict[int, str] = {
            step.version: step.stage for step in reversed(record.latest(connection))
        }
        live = record.live(connection)
    everywhere = [
        (step, audience) for step, audience in live if not (audience.only or audience.barred)
    ]
    in_use = {
        step.version
        for step, audience in live
        if not any(later.id > step.id and same == audience for later, same in everywhere)
    }
    stages |= {step.version: "replaced" for step, _ in live if step.version not in in_use}
    return stages, {step.version for step, audience in live if audience.only or audience.barred}
