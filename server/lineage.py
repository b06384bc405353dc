"""Where a policy comes from: its ancestors, the privacy that they spent, and the clips in them."""

from datetime import date

from sqlalchemy import Connection, select

from covey.compliance.tables.erasure import refinements
from covey.core.policy.spend import Spend
from covey.core.values import Value
from covey.server.storage.tables.public import policy_episodes
from covey.server.storage.tables.releases import releases
from covey.server.storage.tables.runs import runs


class Spent(Value):
    run: int
    privacy: Spend | None  # none if it trained without


class ClipSource(Value):
    robot: str
    day: date


class Lineage(Value):
    policies: tuple[str, ...]  # the hash of this one, then those of its ancestors
    federated: tuple[Spent, ...]  # newest first
    clips: tuple[ClipSource, ...]  # that refined it or an ancestor

    @property
    def refined_by_clips(self) -> bool:
        return bool(self.clips)


class Ancestry:
    """Traces policies back through the runs and releases that led to them.

    A release that no run made is taken to descend from the one that it replaced, unless it was
    fitted afresh to public episodes. It reads the runs and releases once, for any number of traces.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        columns = runs.c["id", "kind", "parent", "start", "privacy", "policy_sha256"]
        self._runs = connection.execute(select(*columns).order_by("id")).all()
        query = select(releases.c.version, releases.c.manifest).order_by(releases.c.version)
        manifests = {row.version: row.manifest for row in connection.execute(query)}
        self._of_run = {run.id: run.policy_sha256 for run in self._runs}
        self._of_release = {key: manifest["policy_sha256"] for key, manifest in manifests.items()}
        accounted_for = {*self._of_run.values(), *fitted_policies(connection)}
        self._parents = {
            manifest["policy_sha256"]: [self._of_release[manifest["parent"]]]
            for manifest in reversed(manifests.values())
            if manifest["parent"] and manifest["policy_sha256"] not in accounted_for
        }
        for run in self._runs:
            before = self.starting_policy(run.start, run.parent)
            self._parents.setdefault(run.policy_sha256, []).append(before)

    def starting_policy(self, start: int | None, parent: int) -> str:
        """The hash of the candidate of run `start`, or else of release `parent`."""
        return str(self._of_run[start] if start else self._of_release[parent])

    def of(self, policy_sha256: str) -> Lineage:
        policies = [policy_sha256]
        for policy in policies:
            parents = set(self._parents.get(policy, ()))
            policies += [parent for parent in parents if parent not in policies]
        days = select(refinements.c.robot, refinements.c.day).distinct().order_by("robot", "day")
        rows = self._connection.execute(days.where(refinements.c.policy_sha256.in_(policies)))
        return Lineage(
            policies=tuple(policies),
            federated=tuple(
                Spent(run=run.id, privacy=run.privacy)
                for run in reversed(self._runs)
                if run.kind == "federated" and run.policy_sha256 in policies
            ),
            clips=tuple(ClipSource(robot=robot, day=day) for robot, day in rows),
        )


def of(connection: Connection, policy_sha256: str) -> Lineage:
    """Trace one policy."""
    return Ancestry(connection).of(policy_sha256)


def fitted_policies(connection: Connection) -> set[str]:
    """The hashes of the policies whose weights were fitted to public episodes."""
    fitted = select(policy_episodes.c.policy_sha256).filter_by(role="fitted").distinct()
    return set(connection.scalars(fitted))


def run_of(connection: Connection, policy_sha256: str) -> int | None:
    """The number of a run that made this policy."""
    query = select(runs.c.id).filter_by(policy_sha256=policy_sha256).limit(1)
    return connection.scalars(query).first()
