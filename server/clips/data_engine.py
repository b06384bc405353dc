"""Which clips may be used, and what is found in them."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property, partial

from sqlalchemy import ColumnElement, Connection, exists, select

from covey.compliance.consent.uses import Uses
from covey.compliance.ledger.log import Ledger
from covey.core.errors import InputError, RefusedError, StorageError
from covey.core.protocol.consent import Purpose
from covey.core.system.files import parse
from covey.core.system.progress import Progress, silent
from covey.server.clips import encrypted_objects
from covey.server.clips.encrypted_objects import ClipId
from covey.server.clips.findings import ClipAnalysis, examine
from covey.server.fleet import Fleet
from covey.server.robots import roster
from covey.server.robots.selection import EVERYONE, Selection
from covey.server.storage.tables.clips import clips as clips_table
from covey.server.storage.tables.clips import stored_objects
from covey.server.storage.vault import ErasedError
from covey.simulation.backends import parallel
from covey.simulation.loading import load_robot
from covey.simulation.replay.fitting import Fit
from covey.simulation.robot import RobotKind

_AT_ONCE = 32  # clips in memory
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UsableClip:
    robot: str
    sha256: str
    day: date
    site: str
    _fleet: Fleet = field(compare=False, repr=False)

    @property
    def id(self) -> ClipId:
        return ClipId(self.robot, self.sha256)

    @cached_property
    def finding(self) -> ClipAnalysis | None:
        """None until the clip has been examined."""
        name = _finding_name(self.id)
        try:
            return parse(ClipAnalysis, encrypted_objects.read(self._fleet, name), name)
        except ErasedError:
            return None

    @property
    def fit(self) -> Fit | None:
        return self.finding.fit if self.finding else None


def usable_clips(fleet: Fleet, selection: Selection = EVERYONE) -> list[UsableClip]:
    """Those with consent and no restriction, from robots that are not isolated."""
    with fleet.reading() as connection:
        return _usable(fleet, connection, selection)


def unexamined_clips(fleet: Fleet) -> list[UsableClip]:
    """The usable clips that have no finding. It asks only the database, and reads no finding."""
    name = "findings/" + clips_table.c.robot + "/" + clips_table.c.sha256
    with fleet.reading() as connection:
        return _usable(fleet, connection, EVERYONE, ~exists().where(stored_objects.c.name == name))


def _usable(
    fleet: Fleet,
    connection: Connection,
    selection: Selection,
    *conditions: ColumnElement[bool],
    **only: str,
) -> list[UsableClip]:
    uses = Uses(connection, fleet.clock.now())
    query = select(clips_table).filter_by(restricted=False, **only).where(*conditions)
    rows = connection.execute(query.order_by("robot", "day", "sha256")).all()
    sites = {
        robot.name: robot.site
        for robot in roster.among(connection, {row.robot for row in rows})
        if robot.is_in(selection) and not robot.isolated
    }
    return [
        UsableClip(row.robot, row.sha256, row.day, sites[row.robot], fleet)
        for row in rows
        if row.robot in sites
        and uses.may_use(row.robot, row.day, Purpose.CLIPS, row.covers)
        and (not row.spoken or uses.may_use(row.robot, row.day, Purpose.TRANSCRIPTS, row.covers))
    ]


def require_usable(fleet: Fleet, ledger: Ledger, clips: Collection[ClipId]) -> None:
    """Call it in the transaction that records a use, since consent may have ended meanwhile."""
    usable = {clip.id for clip in _usable(fleet, ledger.connection, EVERYONE)}
    if not usable.issuperset(clips):
        raise RefusedError("a clip was erased, restricted or lost its consent; try again")


def fit_new_clips(
    fleet: Fleet,
    progress: Progress = silent,
    map_: parallel.ParallelMap = parallel.here,
    again: bool = False,
    *,
    among: Sequence[UsableClip] | None = None,
) -> int:
    """Check, tag and replay each clip once, or all of them `again`. Says how many it did."""
    robot = simulated(fleet) if fleet.settings.simulated_as else None
    work = partial(examine, fleet.contract, robot, fleet.settings.simulator)
    clips = usable_clips(fleet) if among is None else among
    new = [clip for clip in clips if again or not _is_done(clip, robot)]
    done = 0
    for start in range(0, len(new), _AT_ONCE):
        with fleet.reading() as connection:
            batch = [
                clip
                for clip in new[start : start + _AT_ONCE]
                if _usable(fleet, connection, EVERYONE, **clip.id._asdict())
            ]
        read = {clip: data for clip in batch if (data := _read(fleet, clip))}
        for examined, finding in zip(read, map_(work, list(read.values())), strict=True):
            staging = encrypted_objects.staged(fleet, _finding_name(examined.id), finding.to_json())
            with staging as staged, fleet.transaction() as ledger:
                if _usable(fleet, ledger.connection, EVERYONE, **examined.id._asdict()):
                    encrypted_objects.keep(fleet, ledger.connection, staged, [examined.id])
                    kind = "clip.replayed" if finding.fit else "clip.examined"
                    roster.note(ledger, kind, examined.robot, examined.day, clip=examined.sha256)
            done += 1
            progress("Replaying clips", done, len(new))
    return done


def simulated(fleet: Fleet) -> RobotKind:
    if fleet.settings.simulated_as is None:
        raise InputError("this fleet has no simulator; set simulated_as in fleet.toml")
    return load_robot(fleet.settings.simulated_as)


def _is_done(clip: UsableClip, robot: RobotKind | None) -> bool:
    """A clip that was examined before the fleet had a simulator is still to be replayed."""
    finding = clip.finding
    return finding is not None and bool(finding.fit or finding.flag or not robot)


def _read(fleet: Fleet, clip: UsableClip) -> bytes | None:
    """One clip that cannot be read holds up no other, and is tried again the next time."""
    try:
        return encrypted_objects.read(fleet, encrypted_objects.clip_name(clip.id))
    except (ErasedError, StorageError):
        _log.warning("a clip cannot be read from the store, and is left out")
        return None


def _finding_name(clip: ClipId) -> str:
    return f"findings/{clip.robot}/{clip.sha256}"
