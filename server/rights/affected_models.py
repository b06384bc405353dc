"""Which runs and releases someone's data went into. Where it cannot tell, it says that it did."""

import json
from collections.abc import Mapping, Sequence
from datetime import date, datetime

from pydantic import Field
from sqlalchemy import Connection, select

from covey.compliance.ledger.log import Leaf
from covey.compliance.requests import scope
from covey.compliance.requests.scope import RequestScope
from covey.compliance.requests.subject_requests import RecordingSpan, Request
from covey.compliance.tables.ledger import entries
from covey.core.policy.spend import Composed, Spend
from covey.core.values import Value
from covey.privacy.dp.composition import compose
from covey.server.lineage import Ancestry, Lineage
from covey.server.public.lineage import Role, uses_of
from covey.server.rights import losses
from covey.server.storage.tables.releases import releases
from covey.server.storage.tables.runs import participants, runs

_BOUND = {"epsilon", "delta", "unit"}


class AffectedRun(Value):
    run: int
    privacy: Spend | None  # none if it trained without


class AffectedRelease(Value):
    version: int
    runs: tuple[AffectedRun, ...]  # that made it or an ancestor, and that their robot trained in
    by_clips: bool  # it or an ancestor was refined on clips of their days
    gated_by_clips: bool  # the fleet's clips helped to choose it
    revoked: bool
    epsilon: float | None  # of `runs` composed: an upper bound, for training alone
    delta: float | None
    unit: str | None
    by_public_episodes: tuple[Role, ...] = ()  # what theirs did for it or an ancestor

    @property
    def composed(self) -> Composed:
        return compose(joined.privacy for joined in self.runs)

    def __str__(self) -> str:
        ways = []
        if self.runs:
            numbers = ", ".join(str(joined.run) for joined in self.runs)
            ways.append(f"training run {numbers}: {self.composed.bound}")
        if self.by_clips:
            ways.append("refinement on clips, which no epsilon covers")
        if "fitted" in self.by_public_episodes:
            ways.append("fitting to their public episodes, which no epsilon covers")
        elif self.by_public_episodes:
            ways.append("ranges or settings from their public episodes, which no epsilon covers")
        if self.gated_by_clips:
            ways.append("the fleet's clips helped to choose it")
        return "; ".join(ways) + (" (revoked)" if self.revoked else "")


class AffectedModels(Value):
    runs: tuple[AffectedRun, ...]
    releases: tuple[AffectedRelease, ...]
    runs_by_public_episodes: tuple[int, ...] = ()  # that these guided, or that descend from them
    unknown: tuple[str, ...] = ()  # what a restore lost the records of, in words
    composed_privacy: Composed = Field(  # of `runs`, evaluations and questions included
        default_factory=lambda fields: compose(run.privacy for run in fields.get("runs", ()))
    )


def of(
    connection: Connection,
    spans: Sequence[RecordingSpan],
    until: datetime,
    subject: str | None = None,
) -> AffectedModels:
    """Follow the robots' data of `spans`, which was not used after `until`, and the public
    episodes of `subject`. A visitor has none.
    """
    uses = uses_of(connection, subject)
    joined, days, affected = _joined(connection, spans, until), RequestScope(spans), []
    ancestry = Ancestry(connection)
    for row in connection.execute(select(releases).order_by(releases.c.version)).all():
        lineage = ancestry.of(row.manifest["policy_sha256"])
        their_runs = [
            joined[ancestor.run]
            for ancestor in reversed(lineage.federated)
            if ancestor.run in joined
        ]
        by_clips = any(days.touches(clip.robot, clip.day) for clip in lineage.clips)
        roles = _roles(uses, lineage)
        if their_runs or by_clips or roles:
            release = AffectedRelease(
                version=row.version,
                runs=tuple(their_runs),
                by_clips=by_clips,
                by_public_episodes=tuple(roles),
                gated_by_clips=row.manifest["gated_by_clips"],
                revoked=row.revoked is not None,
                **compose(run.privacy for run in their_runs).model_dump(include=_BOUND),
            )
            affected.append(release)
    return AffectedModels(
        runs=tuple(joined.values()),
        releases=tuple(affected),
        runs_by_public_episodes=_descending_runs(connection, ancestry, uses) if uses else (),
        unknown=losses.unknown(connection),
    )


def of_request(connection: Connection, request: Request, until: datetime) -> AffectedModels:
    subject = None if request.site else request.subject
    return of(connection, scope.present(connection, request), until, subject)


def _roles(uses: Mapping[str, set[Role]], lineage: Lineage) -> list[Role]:
    return sorted({role for policy in lineage.policies for role in uses.get(policy, ())})


def _descending_runs(
    connection: Connection, ancestry: Ancestry, uses: Mapping[str, set[Role]]
) -> tuple[int, ...]:
    """A run that has no candidate yet is judged by the policy that it started from."""
    columns = runs.c["id", "parent", "start", "policy_sha256"]
    training = select(*columns).where(runs.c.kind.in_(("federated", "refinement")))
    descendants = []
    for row in connection.execute(training.order_by(runs.c.id)).all():
        policy = row.policy_sha256 or ancestry.starting_policy(row.start, row.parent)
        if _roles(uses, ancestry.of(policy)):
            descendants.append(row.id)
    return tuple(descendants)


def _joined(
    connection: Connection, spans: Sequence[RecordingSpan], until: datetime
) -> dict[int, AffectedRun]:
    """A robot trains on its present subjects' logs, among them those of any earlier visit."""
    query = select(runs.c.id, runs.c.created, runs.c.privacy, participants.c.robot).join_from(
        runs, participants
    )
    of_robots = query.where(participants.c.robot.in_({span.robot for span in spans}))
    rows = connection.execute(of_robots.where(runs.c.created <= until).order_by(runs.c.id)).all()
    ended = _endings(connection) if rows and any(span.period.since for span in spans) else {}

    def overlaps(span: RecordingSpan, created: datetime, end: date) -> bool:
        since, left = span.period.since, None if span.passing else span.period.until
        return (not since or since.date() <= end) and (not left or created <= left)

    return {
        row.id: AffectedRun(run=row.id, privacy=row.privacy)
        for row in rows
        if any(
            span.robot == row.robot and overlaps(span, row.created, ended.get(row.id, date.max))
            for span in spans
        )
    }


def _endings(connection: Connection) -> dict[int, date]:
    ended = (entries.c.kind == "training.ended") & entries.c.body.is_not(None)
    rows = connection.execute(select(entries.c.leaf, entries.c.body).where(ended))
    return {json.loads(body)["run"]: Leaf.model_validate_json(leaf).day for leaf, body in rows}
