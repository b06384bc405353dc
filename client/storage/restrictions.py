"""The times whose logs the robot must keep and not use: restrictions and legal holds."""

from typing import Literal

from covey.client.directory import RobotDirectory
from covey.core.protocol.gateway import Period, RestrictedPeriod
from covey.core.system.files import read_json
from covey.core.values import Value

FILE = "restraints.json"


class Restrictions(Value):
    format: Literal[1] = 1
    every: tuple[RestrictedPeriod, ...] = ()
    step_s: float = 0.0  # of the control loop, which says how long an episode lasted

    @property
    def holds(self) -> "Restrictions":
        holds = tuple(restriction for restriction in self.every if restriction.hold)
        return self.model_copy(update={"every": holds})

    def cover(self, period: Period) -> bool:
        return any(restriction.period.overlaps(period) for restriction in self.every)


def read(directory: RobotDirectory) -> Restrictions:
    path = directory.path / FILE
    return read_json(Restrictions, path) if path.exists() else Restrictions()


def keep(directory: RobotDirectory, every: tuple[RestrictedPeriod, ...], step_s: float) -> bool:
    """True if they have changed."""
    path = directory.path / FILE
    data = Restrictions(every=every, step_s=step_s).to_json() if every else b""
    if data == (path.read_bytes() if path.exists() else b""):
        return False
    if data:
        directory.spares.write(path, data, private=True)
    else:
        directory.spares.remove(path)
    return True
