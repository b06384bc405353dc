"""The clips that robots sent: a folder for each robot, and a row for each clip."""

from pathlib import Path

from sqlalchemy import Connection, select

from covey.compliance.ledger import Ledger
from covey.core.clip import Clip, ClipHeader
from covey.core.files import remove, write_atomically
from covey.core.values import sha256
from covey.server.fleet import Fleet
from covey.server.roster import owner_of, robots_of
from covey.server.tables import clips


def store(fleet: Fleet, ledger: Ledger, robot: str, data: bytes, header: ClipHeader) -> None:
    """A clip that is sent again is kept once."""
    name, connection = sha256(data), ledger.connection
    if connection.execute(select(clips).filter_by(sha256=name)).first() is None:
        write_atomically(_folder(fleet, robot) / f"{name}.parquet", data, private=True)
        connection.execute(clips.insert(), {"sha256": name, "robot": robot, "day": header.day})
        owner = owner_of(connection, robot)
        ledger.append("clip.received", owner, robot=robot, clip=name, event=header.kind)


def read(fleet: Fleet, robot: str, name: str) -> Clip:
    return Clip.checked((_folder(fleet, robot) / f"{name}.parquet").read_bytes(), fleet.contract)


def erase(fleet: Fleet, connection: Connection, subject: str) -> int:
    """Whole folders go, so a file whose row a crash lost goes too."""
    robots = robots_of(connection, subject)
    for robot in robots:
        remove(*_folder(fleet, robot).glob("*"))
    return connection.execute(clips.delete().where(clips.c.robot.in_(robots))).rowcount


def _folder(fleet: Fleet, robot: str) -> Path:
    return fleet.path / "clips" / robot
