"""Gather what the judge needs of the stage that is on trial."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property

import numpy as np
from sqlalchemy import Connection, select

from covey.core.protocol.consent import Purpose
from covey.core.protocol.health import REVERTED
from covey.server.robots import roster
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
_FOR_CONTROLS = timedelta(hours=6)  # that an analysis waits for them, after its day has ended
_MOST_CONTROLS = 0.8
_SILENCE = 2 * DAY  # from a robot's last reported day to today, at most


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
    """As it stands at one moment."""

    connection: Connection
    step: Step
    now: datetime

    @cached_property
    def rollout(self) -> Rollout:
        return record.rollout_of(self.connection, self.step)

    @cached_property
    def robots(self) -> list[str]:
        """The stage's robots that may go on with it."""
        return [name for name in self._members if name not in self._gone]

    @cached_property
    def controls(self) -> list[str]:
        names = record.members(self.connection, self.step, trying=False)
        return [name for name in names if name in self._monitored]

    def missing(self) -> dict[str, str]:
        """Why each robot gives no evidence. An erased one has no name here, but is counted."""
        reasons, waiting = dict(self._gone), reports.waiting_for_idle(self.connection)
        for name in self.robots:
            newest = max((row.day for row in self._own.get(name, ())), default=None)
            if not (tried := self._tried.get(name)):
                why = "has not reported the new policy" if newest else "silent"
                reasons[name] = reports.AWAITS_IDLE if name in waiting else why
            elif newest and newest > tried[-1].day:
                reasons[name] = "no longer runs the new policy"
            elif self.now.date() - tried[-1].day > _SILENCE:
                reasons[name] = "silent"
        return reasons

    @property
    def erased(self) -> int:
        return self.step.robots - len(self._members)

    def due_analysis(self, taken: list[InterimAnalysis]) -> InterimAnalysis | None:
        """A day's analysis waits for all the stage's robots, but not past the end of the next."""
        number = len(taken) + 1
        day = (self.step.time + DAY / 2).date() + (number - 1) * DAY
        late = self.now - datetime.combine(day + DAY, time(tzinfo=UTC))

        def heard(names: list[str]) -> int:
            return sum(any(row.day >= day for row in self._reported.get(n, ())) for n in names)

        if late < timedelta() or (
            late < DAY
            and (
                heard(self.robots) < len(self.robots)
                or (
                    late < _FOR_CONTROLS
                    and heard(self.controls) < _MOST_CONTROLS * len(self.controls)
                )
            )
        ):
            return None
        finding = self._finding(day, number)
        if self.step.stage is not Stage.SHADOW and number > self._days:  # only harm is sought now
            still = finding.no_worse and taken[-1].finding.no_worse
            finding = finding.model_copy(update={"no_worse": still})
        return InterimAnalysis(number=number, time=self.now, finding=finding)

    def situation(self, taken: list[InterimAnalysis]) -> Situation:
        step, acts = self.step, record.acts(self.connection, self.rollout.id)
        switches = [act for act in acts if act.kind != "approved"]
        approvals = [act for act in acts if act.kind == "approved" and act.stage is step.stage]
        finding = taken[-1].finding if taken else None
        unheard = step.robots - finding.robots if finding else 0
        return Situation(
            stage=step.stage,
            elapsed=self.now - step.time,
            finding=finding,
            looks=len(taken),
            missing=max(len(self.missing()) + self.erased, unheard),
            incident=self.incident(),
            paused=record.is_paused(acts),
            resumed=switches[-1].time - step.time if switches else timedelta(),
            approved=any(not approval.in_advance for approval in approvals),
            waived=frozenset(waiver for approval in approvals for waiver in approval.waived),
        )

    def incident(self) -> str | None:
        """Under the new policy, from a robot that this rollout gave it to."""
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
            name: [row for row in rows if row.day <= day] for name, rows in self._tried.items()
        }
        if self.step.stage is Stage.SHADOW:
            return analyse_shadow(rules, list(reports.shadow_sums(tried, new).values()))
        days = {row.day for rows in tried.values() for row in rows}
        beside = {
            name: [row for row in rows if row.day in days and row.policy_sha256 == old]
            for name in self.controls
            if (rows := self._reported.get(name))
        }
        names = [*self.robots, *self.controls]
        past = past_days(self.connection, self.rollout, self.now)
        evidence = StageEvidence(
            before=reports.summed(self.connection, self.now, names, past, old),
            after=reports.tally(tried | beside, names),
            trying=np.arange(len(names)) < len(self.robots),
        )
        return analyse_stage(rules, self.step.stage, evidence, number)

    @property
    def _days(self) -> int:
        return self.rollout.rules.of(self.step.stage).days

    @cached_property
    def _members(self) -> list[str]:
        return record.members(self.connection, self.step, trying=True)

    @cached_property
    def _monitored(self) -> set[str]:
        return reports.monitored(self.connection, self.now)

    @cached_property
    def _policies(self) -> tuple[str, str]:
        return policies(self.connection, self.step.version)

    @cached_property
    def _gone(self) -> dict[str, str]:
        reach, reasons = record.audiences(self.connection)[self.rollout.id], {}
        robots = roster.among(self.connection, set(self._members))
        audience = {
            robot.name for robot in production.audience(self.connection, self.step.version, robots)
        }
        monitored = {
            robot.name
            for robot in roster.willing(self.connection, self.now, Purpose.MONITORING, robots)
        }
        for robot in robots:
            name = robot.name
            if robot.isolated:
                reasons[name] = "isolated"
            elif name not in monitored:
                reasons[name] = "no consent to monitoring"
            elif name not in audience or not reach.holds(robot.site, robot.hardware):
                reasons[name] = "the release is no longer for it"
        return reasons

    @cached_property
    def _own(self) -> Reports:
        return reports.between(self.connection, self.robots, self.step.time.date(), self.now.date())

    @cached_property
    def _reported(self) -> Reports:
        days = self.step.time.date(), self.now.date()
        return self._own | reports.between(self.connection, self.controls, *days)

    @cached_property
    def _tried(self) -> Reports:
        own_reports, new = (
            {name: self._own.get(name, []) for name in self.robots},
            self._policies[1],
        )
        if self.step.stage is Stage.SHADOW:
            return reports.shadowed(own_reports, new)
        return {
            name: [row for row in rows if row.policy_sha256 == new]
            for name, rows in own_reports.items()
        }
