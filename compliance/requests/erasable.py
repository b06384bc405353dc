"""What an erasure takes, and what it needs from each place that stores subjects' data."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeAlias

from sqlalchemy import Connection

from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import records, scope, spellings
from covey.compliance.requests.fleet_records import FleetRecords
from covey.compliance.requests.scope import RequestScope
from covey.compliance.requests.subject_requests import RecordingSpan, Request, StoreProgress


@dataclass(frozen=True, kw_only=True)
class ErasureTarget:
    """What a request takes, as things stand."""

    subject: str | None  # none for a visitor, who is known only by a time
    former: tuple[str, ...] = ()  # the spellings that were merged into the subject
    robots: tuple[str, ...]
    owned: RequestScope
    lost: RequestScope  # the visits that no robot will resolve
    named: frozenset[tuple[str, str]] = frozenset()  # each clip's robot and SHA-256
    held: RequestScope = field(default_factory=lambda: RequestScope(()))
    holds: tuple[str, ...] = ()  # that may cover some of it

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.subject, *self.former) if self.subject else ()

    @classmethod
    def whole(cls, subject: str, spans: Sequence[RecordingSpan]) -> Self:
        """All that may be theirs, held or not."""
        return cls(
            subject=subject,
            robots=tuple({span.robot for span in spans}),
            owned=RequestScope(span for span in spans if not span.passing),
            lost=RequestScope(span for span in spans if span.passing),
        )

    @classmethod
    def of(cls, fleet: FleetRecords, connection: Connection, request: Request) -> Self:
        spans, answers = scope.present(connection, request), request.robots
        subject, covered = None if request.site else request.subject, RequestScope(spans)
        waiting = {robot for robot, answer in answers.items() if answer.state == "held"}
        shared_episodes = (names for names in fleet.public_subjects(connection) if subject in names)
        concerned = {subject}.union(*shared_episodes)
        return cls(
            subject=subject,
            former=tuple(spellings.former(connection, subject)) if subject else (),
            robots=tuple(answers),
            owned=RequestScope(span for span in spans if not span.passing),
            lost=RequestScope(span for span in spans if answers[span.robot].state == "lost"),
            named=frozenset((robot, clip) for robot in answers for clip in answers[robot].clips),
            held=scope.held(connection),
            holds=tuple(
                hold.id
                for hold in records.listed_holds(connection)
                if (subject and hold.subject in concerned)
                or any(
                    span.robot in waiting or covered.shares_a_day(span)
                    for span in scope.present(connection, hold)
                )
            ),
        )


Items: TypeAlias = Iterable[tuple[Any, bool]]
"""Each row, object or file that a store has of a target, with whether a hold keeps it."""


class ErasableStore(NamedTuple):
    """A place that stores subjects' data. `erase` takes items that `find` gave."""

    name: str
    find: Callable[[Connection, ErasureTarget], Items]
    erase: Callable[[Ledger, ErasureTarget, Sequence[Any]], None]

    def contents(self, connection: Connection, target: ErasureTarget) -> tuple[list[Any], int]:
        """The target's items that must go, and the number of those that a hold keeps."""
        items = list(self.find(connection, target))
        going = [item for item, is_held in items if not is_held]
        return going, len(items) - len(going)

    def empty(
        self, ledger: Ledger, target: ErasureTarget, limit: int | None = None
    ) -> StoreProgress:
        """What counts as erased is what was there before, and is not there afterwards."""
        going, held = self.contents(ledger.connection, target)
        if not going:
            return StoreProgress(held=held)
        self.erase(ledger, target, going[:limit])
        left, held = self.contents(ledger.connection, target)
        return StoreProgress(erased=max(len(going) - len(left), 0), held=held)
