"""The clips that robots sent: an object and a row for each."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import replace

from sqlalchemy import Connection, select

from covey.compliance.ledger.log import Ledger
from covey.core.data.clip import Clip, ClipHeader
from covey.core.protocol.consent import Purpose
from covey.core.values import sha256
from covey.server.clips import encrypted_objects
from covey.server.clips.encrypted_objects import ClipId, Staged, clip_name
from covey.server.fleet import Fleet
from covey.server.robots import roster
from covey.server.storage import erasure_rules
from covey.server.storage.tables.clips import clips


def is_stored(connection: Connection, robot: str, name: str) -> bool:
    """Asked for one robot, so that none can learn what another sent."""
    return connection.execute(select(clips).filter_by(robot=robot, sha256=name)).first() is not None


def staged(fleet: Fleet, robot: str, data: bytes) -> AbstractContextManager[Staged]:
    """Write a clip's object, before the transaction that calls `store`."""
    return encrypted_objects.staged(fleet, clip_name(ClipId(robot, sha256(data))), data)


def store(fleet: Fleet, ledger: Ledger, robot: str, new: Staged, header: ClipHeader) -> None:
    name = new.name.rpartition("/")[2]
    if not is_stored(ledger.connection, robot, name):
        encrypted_objects.keep(fleet, ledger.connection, new, [ClipId(robot, name)])
        row = {"sha256": name, "robot": robot, "day": header.day, "covers": header.covers}
        spoken = Purpose.TRANSCRIPTS in header.purposes
        ledger.connection.execute(clips.insert(), row | {"spoken": spoken})
        fleet.restrict_clips(ledger.connection, [robot])
        roster.note(ledger, "clip.received", robot, header.day, clip=name, event=header.kind)


def read(fleet: Fleet, robot: str, name: str) -> Clip:
    data = encrypted_objects.read(fleet, clip_name(ClipId(robot, name)))
    return Clip.checked(data, fleet.contract)


def move_to_cold(fleet: Fleet, used: Collection[ClipId]) -> None:
    for clip in used:
        encrypted_objects.move_to_cold(fleet, clip_name(clip))


def without_speech(fleet: Fleet, clip: ClipId) -> Clip:
    """It is a new clip, since a clip is named for its bytes."""
    whole = read(fleet, *clip)
    lines = tuple(line for line in whole.header.lines if line.source != "speech")
    header = whole.header.model_copy(update={"lines": lines})
    return replace(whole, header=header)


def drop(fleet: Fleet, connection: Connection, dropped: Collection[ClipId]) -> None:
    """With all that was made from them, and the keys that open their rows in backups."""
    for clip in dropped:
        days = connection.scalars(select(clips.c.day).filter_by(**clip._asdict())).all()
        fleet.vault.destroy(*erasure_rules.day_keys(clip.robot, days))
    encrypted_objects.drop(fleet, connection, encrypted_objects.made_from(connection, dropped))
    for table in *erasure_rules.tables("clip"), clips:
        for clip in dropped:
            connection.execute(table.delete().filter_by(**clip._asdict()))
