"""The clips that robots sent: an object and a row for each."""

from sqlalchemy import Connection, select

from covey.compliance.ledger import Ledger
from covey.core.clip import Clip, ClipHeader
from covey.core.values import sha256
from covey.server import holdings, roster
from covey.server.fleet import Fleet
from covey.server.holdings import ClipId
from covey.server.tables.clips import clips
from covey.server.uploads import Uploads


def holds(connection: Connection, robot: str, name: str) -> bool:
    """Asked for one robot, so that none can learn what another sent."""
    return connection.execute(select(clips).filter_by(robot=robot, sha256=name)).first() is not None


def store(fleet: Fleet, ledger: Ledger, robot: str, data: bytes, header: ClipHeader) -> None:
    if not holds(ledger.connection, robot, name := sha256(data)):
        clip = ClipId(robot, name)
        holdings.keep(fleet, ledger.connection, holdings.clip_name(clip), data, [clip])
        row = {"sha256": name, "robot": robot, "day": header.day}
        ledger.connection.execute(clips.insert(), row)
        roster.note(ledger, "clip.received", robot, header.day, clip=name, event=header.kind)


def read(fleet: Fleet, robot: str, name: str) -> Clip:
    return Clip.checked(
        holdings.read(fleet, holdings.clip_name(ClipId(robot, name))), fleet.contract
    )


def erase(fleet: Fleet, connection: Connection, subject: str) -> int:
    erased = 0
    for robot, period in roster.periods_of(connection, subject):
        Uploads(fleet.path, robot).erase()
        for row in connection.execute(select(clips).filter_by(robot=robot)).all():
            if period.touches(row.day):
                made = holdings.made_from(connection, [ClipId(robot, row.sha256)])
                holdings.drop(fleet, connection, made)
                connection.execute(clips.delete().filter_by(robot=robot, sha256=row.sha256))
                erased += 1
    holdings.sweep(fleet, connection)
    return erased
