"""Which subject a name means. `core.text.names` says when two names are the same.

A new spelling of a known name is that subject. A fleet from Covey 0.1.0 may hold several spellings
as separate subjects. Each of those means itself, until an officer merges them or tells them apart.
"""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, Select, func, select, union

from covey.compliance.tables import sealed
from covey.compliance.tables.consent import consents, spellings
from covey.compliance.tables.erasure import requests, shifts
from covey.compliance.tables.ledger import entries
from covey.compliance.tables.ties import ties
from covey.core.errors import InputError, Remedy, see
from covey.core.system.files import check
from covey.core.text import names
from covey.core.values import Label, Value

REMEDY = Remedy(
    "command",
    "if they are one person, run {}, and if not, {}",
    ("subject merge NAME --into NAME", "subject separate NAME"),
    advice="have the spellings merged if they are one person, or else recorded as separate",
)


class SubjectName(Value):
    subject: Label


def check_name(subject: str) -> None:
    check(SubjectName, {"subject": subject}, "the name")


def known(connection: Connection) -> set[str]:
    """Every subject, without the spellings that were merged into another."""
    return set(filter(None, connection.scalars(union(*_names())))) - merges(connection).keys()


def alike(connection: Connection, name: str) -> list[str]:
    """The subjects who have this name, in any spelling."""
    queries = (_spelt_like(connection, query, name) for query in _names())
    matches = set(connection.scalars(union(*queries)))
    if matches:
        matches -= merges(connection).keys()
    return names.alike(name, matches)


def of(connection: Connection, name: str) -> str:
    """The fleet's spelling of a name, or the name itself if it is new.

    Raises `InputError` if it could be any of several subjects.
    """
    matches = alike(connection, name)
    if name in matches:
        return name
    if merged_into := merges(connection).get(name):
        return merged_into
    if matches:
        return _choose(name, matches)
    query = _spelt_like(connection, select(requests.c.subject), name)
    requesters = names.alike(name, connection.scalars(query))
    return requesters[0] if requesters and name not in requesters else name


def find(connection: Connection, name: str) -> str:
    """The subject of that name, as the fleet spells it. Raises `InputError` if there is none."""
    check_name(name)
    require_known(connection, subject := of(connection, name))
    return subject


def find_robot(connection: Connection, name: str) -> str:
    """The enrolled robot of that name, as the fleet spells it."""
    matches = []
    if (folded := names.folded(name)).isprintable():  # robots' names are ASCII, which SQL can fold
        query = select(ties.c.robot).where(func.lower(ties.c.robot) == folded)
        matches = sorted(connection.scalars(query.distinct()))
    if not matches:
        raise InputError(f"no robot is named {name!r}", see("fleet list", "check the spelling"))
    return _choose(name, matches)


def of_all(connection: Connection, given: Iterable[str]) -> list[str]:
    """The fleet's spelling of each name, once. Of a new name, the first spelling stands."""
    subjects: list[str] = []
    for subject in (of(connection, name) for name in given):
        is_repeated = names.among(subject, subjects) and not alike(connection, subject)
        if not (is_repeated or subject in subjects):
            subjects.append(subject)
    return subjects


def merges(connection: Connection) -> dict[str, str]:
    """Each spelling that was merged, with the subject that it now means."""
    rows = connection.execute(select(spellings).where(spellings.c.merged_into.is_not(None)))
    return {row.subject: row.merged_into for row in rows}


def former(connection: Connection, subject: str) -> list[str]:
    """The spellings that were merged into this subject. Ledger entries still go by them."""
    return sorted(name for name, into in merges(connection).items() if into == subject)


def undecided(connection: Connection, subject: str) -> list[str]:
    """The other subjects of the same name, of whom no officer has said whether they are one."""
    group = set(alike(connection, subject)) | {subject}
    settled = set(connection.scalars(select(spellings.c.subject)))
    return [] if subject in settled else sorted(group - settled - {subject})


def all_undecided(connection: Connection) -> list[list[str]]:
    return names.duplicates(known(connection) - {*connection.scalars(select(spellings.c.subject))})


def require_known(connection: Connection, subject: str) -> None:
    """In this very spelling. A misspelt name must not pass for a withdrawal."""
    check_name(subject)
    if subject not in (matches := alike(connection, subject)):
        cause = f"{subject!r} is not a subject of this fleet"
        if matches:
            raise InputError(f"{cause}; it is spelt {matches[0]!r}")
        raise InputError(cause, see("fleet list", "check the spelling"))


def require_decided(connection: Connection, subject: str, preface: str = "") -> None:
    """What is done for one spelling must not quietly pass over the same person's other one."""
    if others := undecided(connection, subject):
        listed = " and ".join(map(repr, others))
        raise InputError(f"{preface}{subject!r} is also entered as {listed}", REMEDY)


def _choose(name: str, matches: list[str]) -> str:
    if name in matches:
        return name
    if len(matches) > 1:
        raise InputError(f"{name!r} may be any of {matches}; give the name as it is spelt there")
    return matches[0]


def _spelt_like(connection: Connection, query: Select[Any], name: str) -> Select[Any]:
    return query.where(sealed.alike(connection, query.selected_columns[0], name))


def _names() -> list[Select[Any]]:
    """The ledger also names those whose robots are only invited."""
    tied = select(ties.c.name).filter_by(kind="subject")
    return [tied, select(consents.c.subject), select(shifts.c.subject), select(entries.c.subject)]
