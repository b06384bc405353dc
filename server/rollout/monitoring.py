"""Watch the releases that are in production, and roll back those that do harm.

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
from covey.server.signing import catalogue
from covey.server.staging import record, reports
from covey.server.staging.evidence import DAY, past_days, policies
from covey.server.staging.interim_analysis import StageEvidence, analyse_production
from covey.server.staging.production import served
from covey.server.staging.record import InterimAnalysis, Step

_WAIT_FOR_REPORTS = timedelta(hours=6)  # after a day has ended
_RECENT = 3 * DAY


def watch(fleet: Fleet, ledger: Ledger) -> None:
    """Once a day. A new release is compared with its parent, and an older one with its own past."""
    connection, now = ledger.connection, fleet.clock.now()
    day = (now - _WAIT_FOR_REPORTS).date() - DAY
    live, rules = record.live(connection), fleet.settings.rollout
    in_use = {record.serving(live, robot) for robot in roster.enrolled(connection)}
    for step, _ in live:
        number = (day - step.time.date()).days + 1
        last = record.analyses(connection, step, 1)
        if step not in in_use or number <= (last[0].number if last else 0):
            continue
        old, new = policies(connection, step.version)
        is_new = old != new and number <= rules.production.days
        first = max(day - _RECENT + DAY, step.time.date())
        past = first - rules.history_days * DAY, first - DAY
        if is_new:
            past = past_days(connection, record.rollout_of(connection, step), now)
        monitored = reports.monitored(connection, now)
        names = [robot.name for robot in served(connection, live, step) if robot.name in monitored]
        evidence = StageEvidence(
            before=reports.summed(connection, now, names, past, old if is_new else new),
            after=reports.summed(connection, now, names, (first, day), new),
            trying=np.ones(len(names), dtype=bool),
        )
        finding = analyse_production(rules, evidence)
        analysis = InterimAnalysis(number=number, time=now, finding=finding)
        record.add_analysis(connection, step, analysis)
        if finding.worse and is_new and not transitions.why_irreplaceable(connection, step):
            roll_back_release(
                fleet, ledger, step.version, f"worse in production: {finding.summary}"
            )
            return
        if finding.concerns and not (last and last[0].finding.concerns):
            text = f"Release {step.version} does worse in production than its robots did before"
            notifications.queue(fleet, connection, "production.worse", text)


def alert_of_incident(fleet: Fleet, ledger: Ledger, robot: str, incident: Incident) -> None:
    """One robot's event sends an alert, but does not take a release from the whole fleet."""
    connection, kind = ledger.connection, incident.kind
    step = record.serving(record.live(connection), roster.find(connection, robot))
    routine = kind in fleet.settings.rollout.routine_events and kind != REVERTED
    if step and not routine and policies(connection, step.version)[1] == incident.policy_sha256:
        text = f"Release {step.version} had a safety event in production: {kind}"
        once = f"{step.version} {kind} {fleet.clock.now().date()}"
        notifications.queue(fleet, connection, "production.incident", text, once=once)


def roll_back_release(
    fleet: Fleet,
    ledger: Ledger,
    version: int,
    reason: str,
    sites: Sequence[str] = (),
    manual: transitions.ManualStep | None = None,
) -> list[Step]:
    """Roll back each rollout of the release, and a trial that builds on it."""
    connection, audiences = ledger.connection, record.audiences(ledger.connection)
    rollbacks = []
    for step in record.latest(connection):
        at_sites = [site for site in sites if audiences[step.rollout].has_site(site)]
        if step.version == version and not step.ended and (at_sites or not sites):
            rollbacks.append(
                transitions.roll_back(fleet, ledger, step, reason, sites=at_sites, manual=manual)
            )
    if (trial := record.current(connection)) and (why := why_obsolete(connection, trial)):
        transitions.roll_back(fleet, ledger, trial, why)
    return rollbacks


def why_obsolete(connection: Connection, step: Step) -> str | None:
    if step.version in catalogue.revoked(connection):
        return "it was revoked"
    parent = catalogue.manifest_of(connection, step.version).parent
    if parent not in record.live_versions(connection):
        return f"release {parent}, which it was compared with, has left production"
    return None
