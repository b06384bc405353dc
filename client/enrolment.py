"""Join a fleet. The robot makes its own keys, and only their public halves leave it."""

from contextlib import closing, suppress
from pathlib import Path

from covey.client.directory import Pass, RobotDirectory
from covey.client.remote import Remote
from covey.client.robot import Robot
from covey.client.settings import Settings
from covey.core.clock import SystemClock
from covey.core.errors import InputError, RefusedError
from covey.core.files import parse, write_toml
from covey.core.gateway import CheckIn, Enrolment
from covey.core.token import Token


def enroll(text: str, path: Path) -> Robot:
    """It can be tried again. In the robot's old folder, its logs and budget stay."""
    token = Token.read(text)
    if (path / "robot.toml").exists():
        robot = Robot(path, SystemClock())
        if (path / "pass.json").exists() and (robot.directory.fleet_pass.authority, robot.name) != (
            token.authority,
            token.robot,
        ):
            raise InputError(
                f"{path}: already enrolled, as {robot.name}, and the token is for another robot or "
                "fleet; name a new folder with --dir"
            )
        if robot.name != token.robot:
            _change(robot.directory, name=token.robot)
            robot = Robot(path, SystemClock())
    else:
        robot = Robot.create(path, Settings(name=token.robot, hardware="unknown"), SystemClock())
    directory, invited = (
        robot.directory,
        Pass(authority=token.authority, certificate=token.certificate),
    )
    with closing(Remote(token.address, invited, token.secret)) as remote:
        reply = remote.enrol(robot.door.introduce(), directory.tls_secret)
    _change(directory, hardware=reply.hardware, server=token.address)
    directory.pin(parse(Enrolment, reply.enrolment, "the server's answer"))
    directory.keep(Pass(authority=token.authority, certificate=reply.certificate))
    robot = Robot(path, SystemClock())
    # Where this fails, the service tries again and says why.
    with closing(Remote.of(robot.directory)) as remote, suppress(ConnectionError, RefusedError):
        robot.obey(remote, orders := robot.door.check_in(remote, CheckIn()))
        robot.install(remote, orders)
    return robot


def _change(directory: RobotDirectory, **changes: str) -> None:
    if (changed := directory.settings.model_copy(update=changes)) != directory.settings:
        write_toml(directory.path / "robot.toml", changed)
