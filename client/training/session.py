"""The robot's side of a session, in which it trains or answers another job. Its rules:

- It joins only with consent to the plan's purpose, and only a plan at or above its floor.
- It selects episodes by age, budget and public facts, never by content.
- It builds the policies of a sum before it is charged for that sum.
- It answers each sum once, and writes the charge to disk before it computes the answer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from covey.client.directory import RobotDirectory
from covey.client.storage.budget import Budget
from covey.client.storage.episodes import EpisodeStore, StoredEpisode
from covey.client.training.offered import OfferedPolicies
from covey.core.episode import Episode
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.consent import Purpose, require
from covey.core.values import Array, WireMessage
from covey.privacy.dp.messages import (
    Accepted,
    Contribution,
    JobRequest,
    OfferedPolicyFile,
    PolicyOffer,
    ReadinessProbe,
    Ready,
    SessionInvitation,
    TrainingRequest,
    fingerprint,
)
from covey.privacy.dp.noise import grid_steps, to_words
from covey.privacy.dp.plan import Plan
from covey.privacy.randomness import Keystream
from covey.privacy.secure_sum.graph import shape_for
from covey.privacy.secure_sum.member import Member
from covey.privacy.secure_sum.messages import SessionRoster, UnmaskRequest

if TYPE_CHECKING:
    from covey.client.training.local_update import LocalUpdate

Request = (
    ReadinessProbe
    | SessionInvitation
    | SessionRoster
    | PolicyOffer
    | OfferedPolicyFile
    | JobRequest
    | TrainingRequest
    | UnmaskRequest
)


@dataclass
class _Session:
    id: bytes
    plan: Plan
    training: list[StoredEpisode]
    held_out: list[StoredEpisode]
    update: "LocalUpdate | None"
    member: Member | None
    last_index: int
    policies: OfferedPolicies
    dealers: tuple[str, ...] = ()


class TrainingSession:
    def __init__(self, directory: RobotDirectory, stream: Keystream) -> None:
        self._directory, self._stream = directory, stream
        self.budget = Budget(directory.budget, directory.settings.floor)
        self._session: _Session | None = None

    @property
    def purpose(self) -> Purpose:
        """The consent that the present session rests on."""
        return self._session.plan.purpose if self._session else Purpose.TRAIN

    def unretired_logs(self, purpose: Purpose = Purpose.TRAIN) -> list[StoredEpisode]:
        """The usable logs, less any that a lost part of the account may have charged."""
        account, logs = self.budget.account(), EpisodeStore(self._directory).usable_logs(purpose)
        return [log for log in logs if not (account.retired and account.has_retired(log.lasted()))]

    def forget(self) -> None:
        """Drop the session, and the examples that it holds in memory."""
        self._session = None

    def answer(self, request: Request) -> WireMessage:
        consent = self._directory.state.consent
        if isinstance(request, ReadinessProbe):
            require(request.purpose, consent)
            return Ready()
        if isinstance(request, SessionInvitation):
            require(request.plan.purpose, consent)
            return self._join(request)
        require(self.purpose, consent)
        session = self._session
        if session is None or request.session != session.id:
            raise RefusedError("this robot is not in that session")
        if isinstance(request, JobRequest | TrainingRequest):
            return self._contribute(session, request)
        if isinstance(request, PolicyOffer):
            return session.policies.take_offer(request)
        if isinstance(request, OfferedPolicyFile):
            return session.policies.take_file(request)
        if session.member is None:
            raise RefusedError("this session has no secure sum")
        if isinstance(request, SessionRoster):
            return session.member.deal(request)
        return session.member.reveal(request, session.dealers)

    def _join(self, invitation: SessionInvitation) -> WireMessage:
        from covey.client.training.local_update import LocalUpdate  # it loads torch

        directory, plan = self._directory, invitation.plan
        usable = self.unretired_logs(plan.purpose)
        logs = {log.id: log for log in usable if _may_pick(plan, log)}
        affordable = self.budget.affordable(plan, list(logs), invitation.first)
        chosen = [logs[name] for name in affordable[-(plan.episodes + plan.held_out) :]]
        split = plan.training_share(len(chosen))
        training, held_out, update, member = chosen[:split], chosen[split:], None, None
        if plan.rounds:
            update = LocalUpdate(invitation, _readers(training), _readers(held_out), self._stream)
        if plan.secure:
            member = Member(
                shape_for(plan),
                fingerprint(invitation),
                directory.enrolment.certificate,
                directory.signing_key,
                directory.enrolment.fleet_key,
            )
        last_index, policies = invitation.first - 1, OfferedPolicies(directory)
        self._session = _Session(
            invitation.session, plan, training, held_out, update, member, last_index, policies
        )
        return member.keys if member else Accepted()

    def _contribute(self, session: _Session, request: JobRequest | TrainingRequest) -> WireMessage:
        if not session.last_index < request.index < session.plan.sums:
            raise RefusedError(f"sum {request.index} is closed")
        if session.dealers and request.dealers != session.dealers:
            raise RefusedError("the robots in the secure sum have changed")
        session.last_index, session.dealers = request.index, request.dealers
        vector = self._charged_vector(session, request)
        if session.member is None:
            return Contribution(values=vector.astype(np.float32))
        words = to_words(np.rint(vector * grid_steps(session.plan)))
        return session.member.mask(words, request.index, request.dealers, fingerprint(request))

    def _charged_vector(self, session: _Session, request: JobRequest | TrainingRequest) -> Array:
        from covey.client.training.contributor import contribute, job_of

        plan, names = session.plan, [log.id for log in (*session.training, *session.held_out)]
        if isinstance(request, JobRequest):
            job = job_of(request, plan).with_policy_files(session.policies.file)
            logs = session.held_out if request.held_out else session.training
            self.budget.charge(plan, names, 1)
            return contribute(job, request, plan, _readers(logs), self._stream)
        if session.update is None:
            raise RefusedError("this session has no training")
        request = request.model_copy(update={"model": session.policies.built(request.model)})
        self.budget.charge(plan, names, plan.releases_a_round if request.train else 1)
        return session.update.learn(request)


def _may_pick(plan: Plan, log: StoredEpisode) -> bool:
    if not (plan.filter.kinds or plan.filter.tasks):
        return True
    try:
        return plan.filter.may_pick(log.header)
    except (InputError, FileNotFoundError):
        return False


def _readers(logs: list[StoredEpisode]) -> list[Callable[[], Episode]]:
    return [log.read for log in logs]
