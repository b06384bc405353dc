"""The robot's side of a training session. Its rules:

- It joins only with the owner's consent, and only a plan at or above its floor.
- It selects episodes by age and budget, never by content.
- It answers each sum once, and writes the charge to disk before it computes the answer.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from covey.client.budget import Budget
from covey.client.directory import RobotDirectory
from covey.client.episodes import EpisodeStore
from covey.core.consent import Purpose, require
from covey.core.errors import RefusedError
from covey.core.values import Value
from covey.privacy.noise import grid_steps, to_words
from covey.privacy.plan import Plan
from covey.privacy.protocol import (
    Accepted,
    Contribution,
    Invitation,
    Learn,
    Ready,
    RollCall,
    Survey,
    fingerprint,
)
from covey.privacy.randomness import Keystream
from covey.privacy.secure_sum.graph import shape_for
from covey.privacy.secure_sum.member import Member
from covey.privacy.secure_sum.messages import Roster, Unmask

if TYPE_CHECKING:
    from covey.client.learner import Learner

Request = RollCall | Invitation | Roster | Survey | Learn | Unmask


@dataclass
class _Session:
    id: bytes
    plan: Plan
    episodes: list[str]
    learner: "Learner"
    member: Member | None
    dealers: tuple[str, ...] = ()
    last_index: int = -1


class Trainer:
    def __init__(self, directory: RobotDirectory, stream: Keystream) -> None:
        self._directory, self._stream = directory, stream
        self.budget = Budget(directory.budget, directory.settings.floor)
        self._session: _Session | None = None

    def forget(self) -> None:
        """Drop the session, and the examples that it holds in memory."""
        self._session = None

    def answer(self, request: Request) -> Value:
        require(Purpose.TRAIN, self._directory.state.consent)
        if isinstance(request, RollCall):
            return Ready()
        if isinstance(request, Invitation):
            return self._join(request)
        session = self._session
        if session is None or request.session != session.id:
            raise RefusedError("this robot is not in that session")
        if isinstance(request, Survey | Learn):
            return self._contribute(session, request)
        if session.member is None:
            raise RefusedError("this session has no secure sum")
        if isinstance(request, Roster):
            return session.member.deal(request)
        return session.member.reveal(request, session.dealers)

    def _join(self, invitation: Invitation) -> Value:
        from covey.client.learner import Learner  # a robot that is not training loads no torch

        directory, plan = self._directory, invitation.plan
        logs = {log.id: log for log in EpisodeStore(directory).usable_logs()}
        affordable = self.budget.affordable(plan, list(logs), invitation.first)
        chosen = affordable[-(plan.episodes + plan.held_out) :]
        readers = [logs[each].read for each in chosen]
        split = plan.training_share(len(chosen))
        learner = Learner(invitation, readers[:split], readers[split:], self._stream)
        member = None
        if plan.secure:
            member = Member(
                shape_for(plan),
                fingerprint(invitation),
                directory.enrolment.certificate,
                directory.signing_key,
                directory.enrolment.fleet_key,
            )
        self._session = _Session(invitation.session, plan, chosen, learner, member)
        self._session.last_index = invitation.first - 1
        return member.keys if member else Accepted()

    def _contribute(self, session: _Session, query: Survey | Learn) -> Value:
        plan = session.plan
        if not session.last_index < query.index < plan.sums:
            raise RefusedError(f"sum {query.index} is closed")
        if session.dealers and query.dealers != session.dealers:
            raise RefusedError("the robots in the secure sum have changed")
        session.last_index, session.dealers = query.index, query.dealers
        trains = isinstance(query, Learn) and query.train
        self.budget.charge(plan, session.episodes, plan.releases_a_round if trains else 1)
        learner = session.learner
        vector = learner.learn(query) if isinstance(query, Learn) else learner.survey(query)
        if session.member is None:
            return Contribution(values=vector.astype(np.float32))
        words = to_words(np.rint(vector * grid_steps(plan)))
        return session.member.mask(words, query.index, query.dealers, fingerprint(query))
