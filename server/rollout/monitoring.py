"""Watch the releases that are in production, and take them back.

There are no controls any more, so only a loss that the fleet's own drift cannot explain counts.
"""

from collections.abc import Sequence
from datetime import timedelta

import numpy as np
from sqlalchemy import Connection

from covey.compliance.ledger.log import Ledger
from covey.core.protocol.health import REVERTED, Incident
from covey.server.alerts import notifications
from covey.server.fleet import Fleet
from covey.server.robots import roster
from covey.server.rollout import transitions
from covey.server.settings.rollout import Stage
from covey.server.signing import catalogue
from covey.server.staging import record, reports
from covey.server.staging.evidence import DAY, past_days, policies
from covey.server.staging.interim_analysis import StageEvidence, analyse_production
from covey.server.staging.production import served
from covey.server.staging.record import InterimAnalysis, Step

_FOR_REPORTS = timedelta(hours=6)  # after a day has ended
_RECENT = 3 * DAY


def watch(fleet: Fleet, ledger: Ledger) -> None:
    """Once a day. A new release is compared with its parent, and an older one with its own past."""
    connection, now = ledger.connection, fleet.clock.now()
    day, live = (now - _FOR_REPORTS).date() - DAY, record.live(connection)
    for step in _in_use(connection, live):
        number, taken = (day - step.time.date()).days + 1, record.analyses(connection, step, 1)
        if number <= (taken[-1].number if taken else 0):
            continue
        rollout, (old, new) = (
            record.rollout_of(connection, step),
            policies(connection, step.version),
        )
        rules, first = fleet.settings.rollout, max(day - _RECENT + DAY, step.time.date())
        fresh = old != new and number <= rules.production.days
        past = first - rules.history_days * DAY, first - DAY
        if fresh:
            past = past_days(connection, rollout, now)
        monitored = reports.monitored(connection, now)
        names = [robot.name for robot in served(connection, live, step) if robot.name in monitored]
        evidence = StageEvidence(
            before=reports.summed(connection, now, names, past, old if fresh else new),
            after=reports.summed(connection, now, names, (first, day), new),
            trying=np.ones(len(names), dtype=bool),
        )
        finding = analyse_production(rules, evidence)
        record.add_analysis(
            connection, step, InterimAnalysis(number=number, time=now, finding=finding)
        )
        if finding.worse and fresh and not transitions.why_irreplaceable(ledger, step):
            undo(fleet, ledger, step.version, f"worse in production: {finding.summary}")
            return
        if finding.concerns and not (taken and taken[-1].finding.concerns):
            text = f"Release {step.version} does worse in production than its robots did before"
            notifications.tell(fleet, connection, "production.worse", text)


def tell_of(fleet: Fleet, ledger: Ledger, robot: str, incident: Incident) -> None:
    """One robot's event does not take a release from the whole fleet, but people hear of it."""
    connection, kind = ledger.connection, incident.kind
    step = record.serving(record.live(connection), roster.find(connection, robot))
    routine = kind in fleet.settings.rollout.routine_events and kind != REVERTED
    if step and not routine and policies(connection, step.version)[1] == incident.policy_sha256:
        text = f"Release {step.version} had a safety event in production: {kind}"
        once = f"{step.version} {kind} {fleet.clock.now().date()}"
        notifications.tell(fleet, connection, "production.incident", text, once=once)


def undo(
    fleet: Fleet,
    ledger: Ledger,
    version: int,
    reason: str,
    sites: Sequence[str] = (),
    order: transitions.ManualStep | None = None,
) -> list[Step]:
    """Roll back each rollout of the release, and a trial that builds on it."""
    connection, done = ledger.connection, []
    reaches = record.audiences(connection)
    for step in record.latest(connection):
        reach = reaches[step.rollout]
        its_sites = [site for site in sites if reach.has(site)]
        ended = step.stage in (Stage.ROLLED_BACK, Stage.SHADOWED)
        if step.version == version and not ended and (its_sites or not sites):
            done.append(
                transitions.take_back(fleet, ledger, step, reason, sites=its_sites, order=order)
            )
    if (trial := record.current(connection)) and (why := why_obsolete(connection, trial)):
        transitions.take_back(fleet, ledger, trial, why)
    return done


def why_obsolete(connection: Connection, step: Step) -> str | None:
    if step.version in catalogue.revoked(connection):
        return "it was revoked"
    parent = catalogue.manifest_of(connection, step.version).parent
    if parent not in dict(record.productions(connection)):
        return f"release {parent}, which it was compared with, has left production"
    return None


def _in_use(connection: Connection, live: list[tuple[Step, record.ReleaseAudience]]) -> list[Step]:
    used = {record.serving(live, robot) for robot in roster.enrolled(connection)}
    return [step for step, _ in live if step in used]
