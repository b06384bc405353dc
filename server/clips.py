"""The clips that robots sent: an object and a row for each."""

from sqlalchemy import Connection, select

from covey.compliance.ledger import Ledger
from covey.core.clip import Clip, ClipHeader
from covey.core.values import sha256
from covey.server import roster
from covey.server.fleet import Fleet
from covey.server.tables import clips
from covey.server.uploads import Uploads


def holds(connection: Connection, robot: str, name: str) -> bool:
    """Asked for one robot, so that none can learn what another sent."""
    return connection.execute(select(clips).filter_by(robot=robot, sha256=name)).first() is not None


def store(fleet: Fleet, ledger: Ledger, robot: str, data: bytes, header: ClipHeader) -> None:
    if not holds(ledger.connection, robot, name := sha256(data)):
        fleet.store.put(_key(robot, name), data)
        row = {"sha256": name, "robot": robot, "day": header.day}
        ledger.connection.execute(clips.insert(), row)
        roster.note(ledger, "clip.received", robot, header.day, clip=name, event=header.kind)


def read(fleet: Fleet, robot: str, name: str) -> Clip:
    return Clip.checked(fleet.store.get(_key(robot, name)), fleet.contract)


def erase(fleet: Fleet, connection: Connection, subject: str) -> int:
    """Every object without a row goes, so one whose row a crash lost goes too."""
    erased = 0
    for robot, period in roster.periods_of(connection, subject):
        rows = connection.execute(select(clips).filter_by(robot=robot)).all()
        kept = {_key(robot, row.sha256) for row in rows if not period.touches(row.day)}
        fleet.store.delete(*set(fleet.store.keys(f"clips/{robot}")) - kept)
        Uploads(fleet.path, robot).erase()
        for row in rows:
            if _key(robot, row.sha256) not in kept:
                connection.execute(clips.delete().filter_by(robot=robot, sha256=row.sha256))
                erased += 1
    return erased


def _key(robot: str, name: str) -> str:
    return f"clips/{robot}/{name}.zip"
