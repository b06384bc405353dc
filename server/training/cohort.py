"""The server's side of the sessions with one group of robots."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.core.errors import RefusedError
from covey.core.model.whitening import Whitening
from covey.core.values import Array
from covey.privacy.dp.messages import (
    Accepted,
    Contribution,
    SessionInvitation,
    SumRequest,
    fingerprint,
)
from covey.privacy.dp.noise import from_words, grid_steps, noised, plausible_length
from covey.privacy.dp.plan import Plan
from covey.privacy.randomness import Keystream
from covey.privacy.secure_sum.collector import Collector, MaskedSum
from covey.privacy.secure_sum.graph import shape_for
from covey.privacy.secure_sum.masks import check_keys
from covey.privacy.secure_sum.messages import (
    EncryptedShares,
    MaskedVector,
    MemberKeys,
    RevealedShares,
)
from covey.server.training.exchange import Broadcast, Steps, ask_with_retries
from covey.server.training.offers import NeededPolicies, offer
from covey.server.training.quorum import Attendance, Present


@dataclass(frozen=True)
class CohortTotal:
    vector: Array  # with all its noise
    robots: list[str]
    singles: list[Array]  # each robot's vector, if they were asked for


class Cohort:
    def __init__(
        self,
        plan: Plan,
        robots: Sequence[str],
        central_noise: Keystream,
        preconditioner: Whitening | None = None,
        site: str | None = None,
    ) -> None:
        self.plan, self.robots, self.site, self._stream = plan, list(robots), site, central_noise
        self._robots = list(robots)  # of the session
        self._invitation = SessionInvitation(session=bytes(32), plan=plan)
        if preconditioner:
            factors = {
                "preconditioner": preconditioner.flat(),
                "ranks": preconditioner.ranks,
                "compact": preconditioner.compact,
            }
            self._invitation = self._invitation.model_copy(update=factors)
        self._collector: Collector | None = None
        self._suspects: list[str] = []
        self._excluded: list[str] = []
        self._needed: NeededPolicies | None = None  # by the job that is under way
        self._supplied: set[str] = set()  # the robots of the session that have built them
        self.attendance = Attendance()
        self.closed = False
        self.asked = self.trained = 0
        self.heard: set[str] = set()  # robots that have sent a vector
        self.objections: set[str] = set()
        self.refusals: dict[str, str] = {}  # why each of some robots declined a job's policies

    @property
    def sums_left(self) -> int:
        return 0 if self.closed else self.plan.sums - self.asked

    @property
    def members(self) -> list[str]:
        """The robots that its next sum asks."""
        able = self._supplied if self._needed else set(self._robots)
        return [robot for robot in self._robots if robot in able and robot not in self._excluded]

    @property
    def in_session(self) -> list[str]:
        return list(self._robots)

    def open(self, fleet_key: bytes, present: Present) -> Steps[None]:
        """Begin a session for the sums that are left, with these robots."""
        self._robots, self._supplied = list(present), set()
        self.attendance.invited.update(present)
        self.attendance.declined.difference_update(present)
        self.attendance.members = ()
        self._invitation = self._invitation.model_copy(
            update={"session": os.urandom(32), "first": self.asked}
        )
        yield from self._open(fleet_key)
        self.attendance.members = set(self._robots)

    def supply(self, needed: NeededPolicies | None, present: Sequence[str]) -> Steps[bool]:
        """Have the session's robots build a job's policies. True if enough of these have."""
        if needed is not self._needed:
            self._needed, self._supplied = needed, set()
        if needed is None:
            return True
        lacking = [robot for robot in present if robot not in self._supplied]
        quorum = self.plan.survivors - (len(present) - len(lacking))
        if lacking:
            ready, refusals = yield from offer(needed, self._invitation.session, lacking, quorum)
            self._supplied |= ready
            self.attendance.declined.update(refusals)
            self.objections.update(refusals.values())
            earlier = {robot: why for robot, why in self.refusals.items() if robot not in ready}
            self.refusals = earlier | refusals
        return len(self._supplied.intersection(present)) >= self.plan.survivors

    def _open(self, fleet_key: bytes) -> Steps[None]:
        plan, invitations = self.plan, dict.fromkeys(self._robots, self._invitation)
        if not plan.secure:
            self._robots = yield from self._set_up(Broadcast(invitations, Accepted, plan.survivors))
            return
        binding, keys = fingerprint(self._invitation), {}

        def take_keys(robot: str, reply: MemberKeys) -> None:
            check_keys(reply, fleet_key, binding, plan.sums)
            if reply.robot != robot:
                raise RefusedError("the keys of another robot")
            keys[robot] = reply

        yield from self._set_up(Broadcast(invitations, MemberKeys, plan.survivors, take_keys))
        collector = Collector(shape_for(plan), self._invitation.session, binding, keys)
        rosters = {robot: collector.roster(robot) for robot in keys}
        self._robots = yield from self._set_up(
            Broadcast(rosters, EncryptedShares, plan.survivors, collector.take_boxes)
        )
        self._collector = collector

    def sum(
        self, kind: type[SumRequest], size: int, *, singles: bool = False, **question: Any
    ) -> Steps[CohortTotal]:
        """Raises `RefusedError` if too few answer. The cohort can go on to the next sum."""
        if not self.sums_left:
            raise RefusedError("the plan has no sum left")
        dealers = self._collector.dealers if self._collector else ()
        query = kind(
            session=self._invitation.session, index=self.asked, dealers=dealers, **question
        )
        self.asked += 1
        if self._collector:
            return (yield from self._secure_sum(self._collector, query, size))
        return (yield from self._plain_sum(query, size, singles))

    def _secure_sum(self, collector: Collector, query: SumRequest, size: int) -> Steps[CohortTotal]:
        plan, secure = self.plan, MaskedSum(collector, query.index, size, fingerprint(query))
        included = yield from self._collect(query, MaskedVector, secure.take_masked)
        requests = {robot: secure.unmask_request(robot) for robot in included}
        yield from self._ask(
            Broadcast(requests, RevealedShares, plan.survivors, secure.take_shares)
        )
        vector, robots = from_words(secure.total(), plan), len(included)
        if not _length(vector) <= plausible_length(plan, robots, size, plan.sum_noise(robots)):
            self._exclude_suspects(included)
            raise RefusedError("the sum is longer than honest robots can make it")
        return CohortTotal(vector, included, [])

    def _plain_sum(self, query: SumRequest, size: int, singles: bool) -> Steps[CohortTotal]:
        plan, vector, kept = self.plan, np.zeros(size), []
        longest = plan.releases_a_round * plausible_length(plan, 1, size, plan.robot_noise)

        def take(robot: str, reply: Contribution) -> None:
            if (reply.values.dtype.str, reply.values.shape) != ("<f4", (size,)):
                raise RefusedError("a vector of the wrong shape")
            if not _length(reply.values) <= longest:
                raise RefusedError("a vector that is too long, or not numbers")
            np.add(vector, reply.values, out=vector)
            if singles:
                kept.append(reply.values)

        included = yield from self._collect(query, Contribution, take)
        if plan.mode == "central":
            steps = noised(vector, plan.noise_multiplier, plan, self._stream)
            return CohortTotal(steps / grid_steps(plan), included, [])
        return CohortTotal(vector, included, kept)

    def _collect(self, query: SumRequest, reply: Any, take: Any) -> Steps[list[str]]:
        requests = dict.fromkeys(self.members, query)
        exchange = Broadcast(requests, reply, self.plan.survivors, take)
        try:
            return (yield from self._ask(exchange))
        finally:
            self.heard.update(exchange.accepted)

    def _set_up(self, exchange: Broadcast) -> Steps[list[str]]:
        yield from ask_with_retries(exchange)
        try:
            return self._answered(exchange)
        except RefusedError as error:
            raise RefusedError(f"the cohort did not form: {error}") from None

    def _exclude_suspects(self, included: list[str]) -> None:
        """A mask hides who sent garbage, so robots are left out in turn, as if they dropped out."""
        self._suspects = [suspect for suspect in self._suspects or included if suspect in included]
        allowance = len(self._robots) - self.plan.survivors
        self._excluded = self._suspects[: math.ceil(2 * allowance / 3)]
        if not self._excluded:  # more than one is at fault, so spend no more of their privacy
            self.closed = True

    def _ask(self, exchange: Broadcast) -> Steps[list[str]]:
        yield exchange
        return self._answered(exchange)

    def _answered(self, exchange: Broadcast) -> list[str]:
        self.attendance.declined |= exchange.declined & self.attendance.invited.keys()
        self.objections |= {exchange.faults[robot] for robot in exchange.declined}
        exchange.require(self.plan.survivors)
        return exchange.accepted


def _length(vector: Array) -> float:
    """Without BLAS, whose threads would fight torch's."""
    return float(np.sqrt(np.einsum("i,i->", vector, vector, dtype=np.float64)))
