"""Which release holds which slot. These are the rules; `slots` keeps the result on disk.

- A robot's first policy runs at once. A newer one is staged, and takes over when the robot is idle.
- It then stands trial, with the one before it as the fallback.
- Going back does not wait for an idle robot, and leaves no newer release as the fallback.
- A release that the robot gave up, or that the release keys revoked, holds no slot again.
"""

from collections.abc import Collection
from typing import Literal, Self

from covey.client.updates.probation import Cause
from covey.core.policy.manifest import Manifest
from covey.core.values import Digest, Value, optional


class Reversion(Value):
    """A release that the robot gave up by itself."""

    version: int
    policy_sha256: Digest
    cause: Cause


class Index(Value):
    format: Literal[1, 2] = 1  # 2 while the active release is among the `lookalikes`
    on_trial: bool = False
    reverted: tuple[Reversion, ...] = ()
    revoked: tuple[int, ...] = ()
    directions: int | None = None  # the server's number for the metadata that it last followed
    active: Manifest | None = None
    previous: Manifest | None = None
    staged: Manifest | None = None
    shadow: Manifest | None = None
    lookalikes: tuple[int, ...] = optional(())  # that an older controller would run, but wrongly

    @property
    def held(self) -> dict[int, Manifest]:
        slots = self.active, self.previous, self.staged, self.shadow
        return {slot.version: slot for slot in slots if slot}

    def gave_up(self, version: int) -> bool:
        return any(reversion.version == version for reversion in self.reverted)

    def bars(self, version: int) -> bool:
        return version in self.revoked or self.gave_up(version)

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


def with_format(index: Index) -> Index:
    """A controller that knows only format 1 keeps the policy that it has when it meets another."""
    is_lookalike = index.active is not None and index.active.version in index.lookalikes
    return index.but(format=2 if is_lookalike else 1)


def with_held_lookalikes(index: Index) -> Index:
    """Forget the others, for Covey 0.1.0's `Controller` cannot read an index that lists any."""
    return index.but(lookalikes=tuple(sorted(index.held.keys() & index.lookalikes)))


def assign(index: Index, wanted: Manifest) -> Index:
    active, previous = index.active, index.previous
    if active and wanted.version > active.version:
        return index.but(staged=wanted)
    if active and wanted.version == active.version:
        return index.but(staged=None)
    older = previous if previous and previous.version < wanted.version else None
    return index.but(active=wanted, previous=older, staged=None, on_trial=False)


def decline(index: Index, version: int) -> Index:
    """It is assigned one that it gave up. If that is a rollback, it goes back as far as it can."""
    if index.active and index.previous and index.previous.version < version < index.active.version:
        return assign(index, index.previous)
    return index.but(staged=None)


def switch(index: Index) -> Index:
    active, staged = index.active, index.staged
    if staged is None:
        return index
    differs = active is not None and active.policy_sha256 != staged.policy_sha256
    return index.but(active=staged, previous=active, staged=None, on_trial=differs)


def give_up(index: Index, manifest: Manifest, cause: Cause) -> Index:
    reversion = Reversion(
        version=manifest.version, policy_sha256=manifest.policy_sha256, cause=cause
    )
    return without(index, {manifest.version}).but(reverted=(*index.reverted, reversion))


def revoke(index: Index, versions: Collection[int]) -> Index:
    """If the running policy goes, its replacement does not wait for an idle robot."""
    active, staged = index.active, index.staged
    if active and staged and active.version in versions and staged.version not in versions:
        index = switch(index)
    return without(index, versions).but(revoked=tuple(sorted({*index.revoked, *versions})))


def without(index: Index, versions: Collection[int]) -> Index:
    active, previous, staged, shadow = (
        None if manifest is None or manifest.version in versions else manifest
        for manifest in (index.active, index.previous, index.staged, index.shadow)
    )
    return index.but(
        active=active or previous,
        previous=active and previous,
        staged=staged,
        shadow=shadow,
        on_trial=bool(index.on_trial and active and previous),
    )
