"""Where a policy comes from: its ancestors, the privacy that they spent, and the clips in them."""

from datetime import date

from sqlalchemy import Connection, select

from covey.compliance.tables.erasure import refinements
from covey.core.spend import Spend
from covey.core.values import Value
from covey.server.tables.public import policy_episodes
from covey.server.tables.releases import releases
from covey.server.tables.runs import runs


class Spent(Value):
    run: int
    privacy: Spend | None  # none if it trained without


class Source(Value):
    robot: str
    day: date


class Lineage(Value):
    policies: tuple[str, ...]  # the hash of this one, then those of its ancestors
    federated: tuple[Spent, ...]  # newest first
    clips: tuple[Source, ...]  # that refined it or an ancestor

    @property
    def refined_by_clips(self) -> bool:
        return bool(self.clips)


def of(connection: Connection, policy_sha256: str) -> Lineage:
    """Trace a policy back through the runs and releases that led to it.

    A release that no run made is taken to descend from the one that it replaced, unless it was
    fitted afresh to public episodes.
    """
    made = connection.execute(
        select(*runs.c["id", "kind", "parent", "start", "privacy", "policy_sha256"]).order_by("id")
    ).all()
    manifests = {row.version: row.manifest for row in connection.execute(_MANIFESTS)}
    of_run = {run.id: run.policy_sha256 for run in made}
    accounted_for = {*of_run.values(), *fitted_policies(connection)}
    parents = {
        each["policy_sha256"]: [manifests[each["parent"]]["policy_sha256"]]
        for each in reversed(manifests.values())
        if each["parent"] and each["policy_sha256"] not in accounted_for
    }
    for run in made:
        before = of_run[run.start] if run.start else manifests[run.parent]["policy_sha256"]
        parents.setdefault(run.policy_sha256, []).append(before)

    policies = [policy_sha256]
    for each in policies:
        policies += [parent for parent in set(parents.get(each, ())) if parent not in policies]
    days = select(refinements.c.robot, refinements.c.day).distinct().order_by("robot", "day")
    found = connection.execute(days.where(refinements.c.policy_sha256.in_(policies)))
    return Lineage(
        policies=tuple(policies),
        federated=tuple(
            Spent(run=run.id, privacy=run.privacy)
            for run in reversed(made)
            if run.kind == "federated" and run.policy_sha256 in policies
        ),
        clips=tuple(Source(robot=robot, day=day) for robot, day in found),
    )


def fitted_policies(connection: Connection) -> set[str]:
    """The hashes of the policies whose weights were fitted to public episodes."""
    fitted = select(policy_episodes.c.policy_sha256).filter_by(role="fitted").distinct()
    return set(connection.scalars(fitted))


_MANIFESTS = select(releases.c.version, releases.c.manifest).order_by(releases.c.version)
