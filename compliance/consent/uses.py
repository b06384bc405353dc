"""Whether a robot's data of a day may be used or must go, by the consent of its subjects."""

from collections import defaultdict
from datetime import date, datetime
from functools import cache, partial
from typing import Any, Self, TypeAlias

from sqlalchemy import Connection, Select, select

from covey.compliance.consent import decisions
from covey.compliance.tables.erasure import shifts
from covey.compliance.tables.ties import ties
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import Period

_Periods: TypeAlias = list[tuple[str, Period]]  # each with its subject
_OWNERS = select(*ties.c["robot", "name", "since", "until"]).filter_by(kind="subject")
_OPERATORS = select(*shifts.c["robot", "subject", "since", "until"])


class Uses:
    """What may be done with robots' data. It reads each thing once, so it suits many clips.

    Make a new one in each transaction.
    """

    def __init__(self, connection: Connection, now: datetime) -> None:
        self._ties = cache(partial(ties_of, connection))
        self._shifts = cache(partial(_shifts_on, connection))
        self._history = cache(partial(decisions.history, connection))
        self._agrees = cache(lambda subject: self._history(subject).grants(now))

    @classmethod
    def of_all(cls, connection: Connection, now: datetime, purpose: Purpose) -> Self:
        """For one purpose alone, and most of the fleet. It reads everything in three queries."""
        uses = cls(connection, now)
        uses._ties = cache(_by_robot(connection, _OWNERS).__getitem__)
        uses._shifts = cache(_by_robot(connection, _OPERATORS).__getitem__)
        uses._history = cache(decisions.histories_of(connection, purpose).__getitem__)
        return uses

    def may_use(self, robot: str, day: date, purpose: Purpose, covers: date | None = None) -> bool:
        """Each subject of the robot on that day consented then, does now, and is not restricted.

        Teleoperators' shifts are compared with the day that a clip `covers`.
        """
        return (
            self._consented(robot, day, purpose)
            and not self.is_restricted(robot, day)
            and not self._operator_objects(robot, covers or day, purpose)
        )

    def must_go(self, robot: str, day: date, purpose: Purpose) -> bool:
        """The data has lost its consent, and no restriction says to keep it."""
        return not self._consented(robot, day, purpose) and not self.is_restricted(robot, day)

    def is_restricted(self, robot: str, day: date) -> bool:
        return any(self._history(subject).restrictions() for subject in self._subjects(robot, day))

    def _subjects(self, robot: str, day: date) -> list[str]:
        return [name for name, period in self._ties(robot) if period.touches(day)]

    def _operator_objects(self, robot: str, day: date, purpose: Purpose) -> bool:
        """Their consent has ended. One who was never asked works on another lawful basis."""
        return purpose in (Purpose.CLIPS, Purpose.TRANSCRIPTS) and any(
            self._history(name).last(purpose) and purpose not in self._agrees(name)
            for name, period in self._shifts(robot)
            if period.touches(day)
        )

    def _consented(self, robot: str, day: date, purpose: Purpose) -> bool:
        subjects = self._subjects(robot, day)
        return bool(subjects) and all(
            purpose in self._agrees(subject) and self._history(subject).agreed_on(day, purpose)
            for subject in subjects
        )


def ties_of(connection: Connection, robot: str) -> _Periods:
    """Each subject that the robot has had, and when."""
    return _by_robot(connection, _OWNERS.filter_by(robot=robot))[robot]


def subjects_on(connection: Connection, robot: str, day: date) -> list[str]:
    """On the day of a handover, the data is both the old subjects' and the new ones'."""
    return sorted({name for name, period in ties_of(connection, robot) if period.touches(day)})


def _shifts_on(connection: Connection, robot: str) -> _Periods:
    return _by_robot(connection, _OPERATORS.filter_by(robot=robot))[robot]


def _by_robot(
    connection: Connection, query: Select[Any, Any, Any, Any]
) -> defaultdict[str, _Periods]:
    periods = defaultdict[str, _Periods](list)
    for robot, subject, since, until in connection.execute(query).all():
        periods[robot].append((subject, Period(since=since, until=until)))
    return periods
