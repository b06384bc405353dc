"""Which public episodes the fleet holds, whose they are, and what may be done with them.

- A subject who was never asked for consent works on another lawful basis, as a teleoperator does.
- Once a subject's consent to `train` has been withdrawn or has run out, their episodes must go.
- While a subject is restricted or under a hold, their episodes are kept and not used.
- An episode with several subjects is bound by each of them.
"""

from collections.abc import Iterable
from datetime import date, datetime
from functools import cache, partial

from sqlalchemy import Connection, select

from covey.compliance.consent import decisions
from covey.compliance.requests import records
from covey.core.protocol.consent import Purpose
from covey.core.values import Value
from covey.server.storage.tables.public import public_episodes


class EpisodeEntry(Value):
    id: str
    holding: str
    dataset: str
    number: int
    steps: int
    test: bool
    added: date
    subjects: tuple[str, ...]


class Permissions:
    """Says whether subjects' public episodes may be used. Make a new one in each transaction."""

    def __init__(self, connection: Connection, now: datetime) -> None:
        self._history = cache(partial(decisions.history, connection))
        self._now = now
        self._on_hold = subjects_on_hold(connection)

    def obstacle(self, subjects: Iterable[str]) -> str | None:
        """Why their episodes may not be used now, or None if they may."""
        for subject in subjects:
            if self._is_restricted(subject):
                return f"{subject} is restricted by a request or a legal hold"
            if self._has_withdrawn(subject):
                return f"{subject}'s consent to '{Purpose.TRAIN}' has ended"
        return None

    def must_be_deleted(self, episode: EpisodeEntry) -> bool:
        """It has lost a subject's consent, and no restriction says to keep it."""
        withdrawn = any(map(self._has_withdrawn, episode.subjects))
        return withdrawn and not self.must_be_kept(episode)

    def must_be_kept(self, episode: EpisodeEntry) -> bool:
        return any(map(self._is_restricted, episode.subjects))

    def _is_restricted(self, subject: str) -> bool:
        return subject in self._on_hold or bool(self._history(subject).restrictions())

    def _has_withdrawn(self, subject: str) -> bool:
        history = self._history(subject)
        was_asked = history.last(Purpose.TRAIN) is not None
        return was_asked and Purpose.TRAIN not in history.grants(self._now)


def listed(connection: Connection) -> list[EpisodeEntry]:
    """Every public episode, usable or not, by dataset and number."""
    rows = connection.execute(select(public_episodes))
    episodes = [EpisodeEntry.model_validate(row._asdict()) for row in rows]
    return sorted(episodes, key=lambda episode: (episode.dataset, episode.number))


def usable(connection: Connection, now: datetime) -> list[EpisodeEntry]:
    """Those that may be used now, by dataset and number."""
    permissions = Permissions(connection, now)
    return [episode for episode in listed(connection) if not permissions.obstacle(episode.subjects)]


def of_subject(connection: Connection, subject: str | None) -> list[EpisodeEntry]:
    return [episode for episode in listed(connection) if subject in episode.subjects]


def subjects_on_hold(connection: Connection) -> set[str]:
    """A public episode has no known time, so a hold on any period of its subject covers it."""
    return {hold.subject for hold in records.listed_holds(connection) if hold.subject}
