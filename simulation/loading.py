"""Find a kind of robot by its name or its folder."""

from pathlib import Path

from covey.core.system import plugins
from covey.simulation.described.robot import DescribedRobot
from covey.simulation.robot import RobotKind


def load_robot(name: str | Path) -> RobotKind:
    """An installed robot by its name, or a described one by its folder."""
    if name not in plugins.installed("robots") and ("/" in str(name) or Path(name).exists()):
        return DescribedRobot(Path(name))
    robot = plugins.call("robots", str(name), {})
    if not isinstance(robot, RobotKind):
        raise plugins.wrong_kind(
            "robots", str(name), "a subclass of covey.simulation.robot.RobotKind"
        )
    return robot
