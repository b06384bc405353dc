"""Which policies the public episodes went into. The record outlives the episodes."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Literal, TypeAlias

from sqlalchemy import Connection, select

from covey.compliance.ledger.log import Ledger
from covey.server.public import catalogue
from covey.server.storage.tables.public import policy_episodes, policy_subjects
from covey.server.storage.vault import ErasedError

Role: TypeAlias = Literal["fitted", "guided"]


def record_use(ledger: Ledger, policy_sha256: str, episode_ids: Iterable[str], role: Role) -> None:
    """Record that public episodes went into a policy. Recording it again changes nothing.

    `role` is "fitted" if its weights were fitted to them, and "guided" if they gave it a subspace,
    a clipping norm or its ranges. Raises `ErasedError` if one has gone since it was read.
    """
    connection = ledger.connection
    use = {"policy_sha256": policy_sha256, "role": role}
    recorded = connection.scalars(select(policy_episodes.c.episode).filter_by(**use))
    new_ids = set(episode_ids) - set(recorded)
    if not new_ids:
        return
    episodes = [episode for episode in catalogue.listed(connection) if episode.id in new_ids]
    if len(episodes) < len(new_ids):
        raise ErasedError("a public episode was erased or removed while it was in use; try again")
    connection.execute(policy_episodes.insert(), [use | {"episode": name} for name in new_ids])
    _add_subjects(
        connection, use, {subject for episode in episodes for subject in episode.subjects}
    )
    ledger.append("public.used", **use, episodes=len(new_ids))


def attribute_to(connection: Connection, episode_ids: list[str], subjects: Collection[str]) -> None:
    """Link subjects to the policies that these episodes went into before they were named."""
    uses = select(*policy_episodes.c["policy_sha256", "role"]).distinct()
    for use in connection.execute(uses.where(policy_episodes.c.episode.in_(episode_ids))).all():
        _add_subjects(connection, use._asdict(), set(subjects))


def used_episodes(connection: Connection) -> set[str]:
    """The ids of the episodes that ever fitted or guided a policy."""
    return set(connection.scalars(select(policy_episodes.c.episode).distinct()))


def uses_of(connection: Connection, subject: str | None) -> dict[str, set[Role]]:
    """The policies that a subject's public episodes went into directly, and how."""
    uses: dict[str, set[Role]] = defaultdict(set)
    if subject is not None:
        for row in connection.execute(select(policy_subjects).filter_by(subject=subject)):
            uses[row.policy_sha256].add(row.role)
    return dict(uses)


def _add_subjects(connection: Connection, use: dict[str, str], subjects: set[str]) -> None:
    tied = connection.scalars(select(policy_subjects.c.subject).filter_by(**use))
    if new := subjects.difference(tied):
        connection.execute(policy_subjects.insert(), [use | {"subject": name} for name in new])
