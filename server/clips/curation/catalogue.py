"""The clips in order of rank, and the views and exports of one."""

import re
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import NamedTuple

from covey.compliance.ledger.log import Ledger
from covey.core.data.clip import Clip, ClipHeader
from covey.core.errors import InputError, see, use
from covey.core.system.files import check, refuse_existing, write_atomically
from covey.core.values import Label, Value
from covey.server.clips import data_engine, encrypted_objects, inventory, recipients
from covey.server.clips.curation import ranking
from covey.server.clips.data_engine import UsableClip
from covey.server.clips.encrypted_objects import ClipId
from covey.server.clips.findings import Flag, Tag
from covey.server.fleet import Fleet
from covey.server.robots import roster
from covey.server.robots.selection import EVERYONE, Selection
from covey.simulation.replay.fitting import Fit

SHORTEST_NAME = 6  # digits of a hash


class RankedClip(Value):
    robot: str
    sha256: str
    site: str
    day: date
    kind: str
    tags: tuple[Tag, ...]
    ground: tuple[str, ...]
    flag: Flag | None
    duplicate_of: str | None
    score: float
    severity: float
    novelty: float
    spread: float
    is_new: bool

    @property
    def id(self) -> ClipId:
        return ClipId(self.robot, self.sha256)

    @property
    def is_trainable(self) -> bool:
        """Whether it is neither flagged nor a duplicate."""
        return not (self.flag or self.duplicate_of)


class ClipFilter(Value):
    select: Selection = EVERYONE
    tags: tuple[Tag, ...] = ()  # any of them
    since: date = date.min
    until: date = date.max

    def matches(self, entry: RankedClip) -> bool:
        tagged = not self.tags or not set(self.tags).isdisjoint(entry.tags)
        return tagged and self.since <= entry.day <= self.until


class Ranking(NamedTuple):
    clips: list[RankedClip]
    unexamined: int


class ClipView(Value):
    entry: RankedClip
    header: ClipHeader
    steps: int
    channels: tuple[str, ...]
    cameras: tuple[int, ...]
    fit: Fit | None


class _Person(Value):
    by: Label


ANY = ClipFilter()


def ranked(fleet: Fleet, usable: list[UsableClip]) -> list[RankedClip]:
    """Those that have been examined, highest first."""
    oldest_first = sorted(usable, key=lambda clip: clip.day)
    examined = [(clip, clip.finding) for clip in oldest_first if clip.finding]
    clips = [ranking.ExaminedClip(clip.site, clip.day, finding) for clip, finding in examined]
    ranks = ranking.rank(clips, fleet.clock.now().date())
    entries = []
    for (clip, finding), rank in zip(examined, ranks, strict=True):
        fields = asdict(rank) | finding.model_dump(include={"kind", "ground", "flag"})
        fields |= {"robot": clip.robot, "sha256": clip.sha256, "site": clip.site, "day": clip.day}
        if rank.duplicate_of is not None:
            fields["duplicate_of"] = examined[rank.duplicate_of][0].sha256
        entries.append(RankedClip(**fields, score=rank.score))
    return sorted(entries, key=lambda clip: -clip.score)


def trainable(fleet: Fleet, usable: list[UsableClip], wanted: ClipFilter) -> list[RankedClip]:
    """Those that pass the filter and may be trained on, highest first."""
    return [clip for clip in ranked(fleet, usable) if clip.is_trainable and wanted.matches(clip)]


def listed(fleet: Fleet, wanted: ClipFilter = ANY) -> Ranking:
    usable = data_engine.usable_clips(fleet, wanted.select)
    matching = list(filter(wanted.matches, ranked(fleet, usable)))
    unexamined = sum(clip.finding is None for clip in usable)
    return Ranking(matching, unexamined)


def show(fleet: Fleet, name: str, by: str) -> ClipView:
    """`name` is the start of a clip's hash, with or without `ROBOT/` before it."""
    usable = data_engine.usable_clips(fleet)
    chosen = find(usable, name)
    if chosen.finding is None:
        raise InputError(
            f"clip {name} has not been examined",
            use("run {}", "clips examine", advice="the server does so soon"),
        )
    entry = next(clip for clip in ranked(fleet, usable) if clip.id == chosen.id)
    clip = _read_for(fleet, chosen, by)
    return ClipView(
        entry=entry,
        header=clip.header,
        steps=chosen.finding.steps,
        channels=sorted({*clip.channels, *clip.telemetry}),
        cameras=sorted(clip.videos),
        fit=chosen.fit,
    )


def view(fleet: Fleet, name: str, *, by: str, reported: bool = False) -> Clip:
    """Open a clip for a person who replays it. `reported` says that plots of it go into a file."""
    chosen = find(data_engine.usable_clips(fleet), name)
    return _read_for(fleet, chosen, by, **{"as": "report" if reported else "replay"})


def _read_for(fleet: Fleet, chosen: UsableClip, by: str, **facts: str) -> Clip:
    """Read a clip, and record in the ledger who viewed it."""
    facts = {"clip": chosen.sha256, "by": who(by), **facts}
    clip = inventory.read(fleet, *chosen.id)
    with fleet.transaction() as ledger:
        data_engine.require_usable(fleet, ledger, [chosen.id])
        roster.note(ledger, "clip.viewed", chosen.robot, chosen.day, **facts)
    return clip


def export(fleet: Fleet, name: str, out: Path, recipient: str, by: str) -> ClipId:
    """Write the clip as the robot sent it."""
    refuse_existing(out)
    clip_id = find(data_engine.usable_clips(fleet), name).id
    data = encrypted_objects.read(fleet, encrypted_objects.clip_name(clip_id))
    write_atomically(out, b"", private=True)  # so that a bad path is not recorded as an export
    try:
        with fleet.transaction() as ledger:
            record_export(fleet, ledger, [clip_id], recipient, by)
        write_atomically(out, data, private=True)
    except BaseException:
        out.unlink()
        raise
    return clip_id


def record_export(
    fleet: Fleet, ledger: Ledger, exported: list[ClipId], recipient: str, by: str
) -> None:
    data_engine.require_usable(fleet, ledger, exported)
    recipients.record(ledger, recipient, exported, by=who(by))


def who(by: str) -> str:
    return check(_Person, {"by": by}, "the person's name").by


def find(usable: list[UsableClip], name: str) -> UsableClip:
    robot, _, start = name.strip().rpartition("/")
    start = start.lower()
    if not re.fullmatch(f"[0-9a-f]{{{SHORTEST_NAME},64}}", start):
        raise InputError(
            f"{name!r} is not a clip; give {SHORTEST_NAME} or more digits of its hash",
            see("clips list"),
        )
    matching = [
        clip for clip in usable if clip.sha256.startswith(start) and robot in ("", clip.robot)
    ]
    if not matching:
        raise InputError(f"no clip {name} may be used", see("clips list"))
    if len(matching) > 1:
        names = ", ".join(f"{clip.robot}/{clip.sha256[:16]}" for clip in matching[:5])
        raise InputError(f"{len(matching)} clips begin with {name}; name one of {names}")
    return matching[0]
