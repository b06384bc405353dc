"""Gather what the judge needs of the stage that is on trial."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property

import numpy as np
from sqlalchemy import Connection, select

from covey.core.protocol.consent import Purpose
from covey.core.protocol.health import REVERTED
from covey.server.robots import roster, versions
from covey.server.settings.rollout import Stage
from covey.server.signing import catalogue
from covey.server.staging import production, record, reports
from covey.server.staging.interim_analysis import (
    InterimResult,
    StageEvidence,
    analyse_shadow,
    analyse_stage,
)
from covey.server.staging.judge import Situation
from covey.server.staging.record import InterimAnalysis, Rollout, Step
from covey.server.staging.reports import Reports
from covey.server.storage.tables.rollout import incidents, members, stages

DAY = timedelta(days=1)
_WAIT_FOR_CONTROLS = timedelta(hours=6)  # after an analysis's day has ended
_ENOUGH_CONTROLS = 0.8
_LONGEST_SILENCE = 2 * DAY  # from a robot's last reported day to today, at most


def past_days(connection: Connection, rollout: Rollout, now: datetime) -> tuple[date, date]:
    """The first and last of the days before the release first moved a robot."""
    steps = record.timeline(connection, rollout.id)
    moved = next((step.time for step in steps if step.stage is Stage.CANARY), now).date()
    return moved - rollout.rules.history_days * DAY, moved - DAY


def policies(connection: Connection, version: int) -> tuple[str, str]:
    """The old policy's hash, and the new one's."""
    new = catalogue.manifest_of(connection, version)
    return catalogue.manifest_of(connection, new.parent or version).policy_sha256, new.policy_sha256


@dataclass(frozen=True)
class StageSnapshot:
    """The robots and reports of the stage on trial, at one moment."""

    connection: Connection
    step: Step
    now: datetime

    @cached_property
    def rollout(self) -> Rollout:
        return record.rollout_of(self.connection, self.step)

    @cached_property
    def robots(self) -> list[str]:
        """The stage's robots that may go on with it."""
        return [name for name in self._members if name not in self._dropped_out]

    @cached_property
    def controls(self) -> list[str]:
        names = record.members(self.connection, self.step, trying=False)
        return sorted(reports.monitored(self.connection, self.now).intersection(names))

    def missing(self) -> dict[str, str]:
        """Why each robot gives no evidence. An erased one has no name here, but is counted."""
        reasons, waiting = dict(self._dropped_out), reports.waiting_for_idle(self.connection)
        for name in self.robots:
            newest = max((row.day for row in self._trial_reports.get(name, ())), default=None)
            if not (tried := self._new_policy_reports.get(name)):
                why = "has not reported the new policy" if newest else "silent"
                reasons[name] = reports.AWAITS_IDLE if name in waiting else why
            elif newest and newest > tried[-1].day:
                reasons[name] = "no longer runs the new policy"
            elif self.now.date() - tried[-1].day > _LONGEST_SILENCE:
                reasons[name] = "silent"
        return reasons

    @property
    def erased(self) -> int:
        return self.step.robots - len(self._members)

    def due_analysis(self, analyses: list[InterimAnalysis]) -> InterimAnalysis | None:
        """A day's analysis waits for all the stage's robots, but not past the end of the next."""
        number = len(analyses) + 1
        day = (self.step.time + DAY / 2).date() + (number - 1) * DAY
        late = self.now - datetime.combine(day + DAY, time(tzinfo=UTC))

        def count_reported(names: list[str]) -> int:
            by_robot = (self._all_reports.get(name, ()) for name in names)
            return sum(any(row.day >= day for row in rows) for rows in by_robot)

        if late < timedelta() or (late < DAY and count_reported(self.robots) < len(self.robots)):
            return None
        enough_controls = _ENOUGH_CONTROLS * len(self.controls)
        if late < _WAIT_FOR_CONTROLS and count_reported(self.controls) < enough_controls:
            return None
        finding = self._finding(day, number)
        days = self.rollout.rules.of(self.step.stage).days
        if self.step.stage is not Stage.SHADOW and number > days:  # only harm is sought now
            still = finding.no_worse and analyses[-1].finding.no_worse
            finding = finding.model_copy(update={"no_worse": still})
        return InterimAnalysis(number=number, time=self.now, finding=finding)

    def situation(self, analyses: list[InterimAnalysis]) -> Situation:
        step, acts = self.step, record.acts(self.connection, self.rollout.id)
        switches = [act for act in acts if act.kind != "approved"]
        approvals = [act for act in acts if act.kind == "approved" and act.stage is step.stage]
        finding = analyses[-1].finding if analyses else None
        unreported = step.robots - finding.robots if finding else 0
        return Situation(
            stage=step.stage,
            elapsed=self.now - step.time,
            finding=finding,
            analyses=len(analyses),
            missing=max(len(self.missing()) + self.erased, unreported),
            incident=self.incident(),
            paused=record.is_paused(acts),
            resumed=switches[-1].time - step.time if switches else timedelta(),
            approved=any(not approval.in_advance for approval in approvals),
            waived=frozenset(waiver for approval in approvals for waiver in approval.waived),
        )

    def incident(self) -> str | None:
        """The first safety event under the new policy, on a robot that got it in this rollout."""
        rollout = self.rollout
        tried = select(members.c.robot).filter_by(trying=True).join(stages)
        tried = tried.where(stages.c.rollout == rollout.id, stages.c.stage != Stage.SHADOW)
        kinds = select(incidents.c.kind).where(
            incidents.c.policy_sha256 == self._policies[1],
            incidents.c.time >= rollout.began,
            incidents.c.day >= rollout.began.date(),
            incidents.c.robot.in_(tried),
            incidents.c.kind.not_in(set(rollout.rules.routine_events) - {REVERTED}),
        )
        kind = self.connection.scalars(kinds.order_by(incidents.c.time)).first()
        return "a robot went back to its old policy by itself" if kind == REVERTED else kind

    def _finding(self, day: date, number: int) -> InterimResult:
        (old, new), rules = self._policies, self.rollout.rules
        tried = {
            name: [row for row in rows if row.day <= day]
            for name, rows in self._new_policy_reports.items()
        }
        if self.step.stage is Stage.SHADOW:
            return analyse_shadow(rules, list(reports.shadow_sums(tried, new).values()))
        days = {row.day for rows in tried.values() for row in rows}
        of_controls = {
            name: [row for row in rows if row.day in days and row.policy_sha256 == old]
            for name in self.controls
            if (rows := self._all_reports.get(name))
        }
        names = [*self.robots, *self.controls]
        past = past_days(self.connection, self.rollout, self.now)
        evidence = StageEvidence(
            before=reports.summed(self.connection, self.now, names, past, old),
            after=reports.tally(tried | of_controls, names),
            trying=np.arange(len(names)) < len(self.robots),
        )
        return analyse_stage(rules, self.step.stage, evidence, number)

    @cached_property
    def _members(self) -> list[str]:
        return record.members(self.connection, self.step, trying=True)

    @cached_property
    def _policies(self) -> tuple[str, str]:
        return policies(self.connection, self.step.version)

    @cached_property
    def _dropped_out(self) -> dict[str, str]:
        robots = roster.among(self.connection, set(self._members))
        audience = production.rollout_audience(self.connection, self.rollout, robots)
        willing = roster.willing(self.connection, self.now, Purpose.MONITORING, robots)
        wanted, monitored = {robot.name for robot in audience}, {robot.name for robot in willing}
        reasons = {}
        for robot in robots:
            if robot.isolated:
                reasons[robot.name] = "isolated"
            elif robot.name not in monitored:
                reasons[robot.name] = "no consent to monitoring"
            elif not robot.speaks(catalogue.protocols(self.connection)[self.step.version]):
                reasons[robot.name] = versions.TOO_OLD
            elif robot.name not in wanted:
                reasons[robot.name] = "the release is no longer for it"
        return reasons

    @cached_property
    def _trial_reports(self) -> Reports:
        return reports.between(self.connection, self.robots, self.step.time.date(), self.now.date())

    @cached_property
    def _all_reports(self) -> Reports:
        days = self.step.time.date(), self.now.date()
        return self._trial_reports | reports.between(self.connection, self.controls, *days)

    @cached_property
    def _new_policy_reports(self) -> Reports:
        new = self._policies[1]
        if self.step.stage is Stage.SHADOW:
            return reports.shadowed(self._trial_reports, new)
        return {
            name: [row for row in rows if row.policy_sha256 == new]
            for name, rows in self._trial_reports.items()
        }
