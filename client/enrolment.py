"""Join a fleet. The robot makes its own keys, and only their public halves leave it."""

from contextlib import closing, suppress
from pathlib import Path

from covey.client import status
from covey.client.directory import KEYS, Pass, RobotDirectory
from covey.client.door import Door
from covey.client.repair import DirectoryRepairer
from covey.client.robot import Robot
from covey.client.settings import FILE, RobotSettings
from covey.client.spares import Spares, content
from covey.client.storage.budget import Budget
from covey.client.uplink.remote import GatewayClient
from covey.core.errors import InputError, RefusedError
from covey.core.protocol import tls
from covey.core.protocol.gateway import CheckIn, Enrolment
from covey.core.protocol.token import Token
from covey.core.system import processes
from covey.core.system.clock import SystemClock
from covey.core.system.files import move, parse, remove, write_toml
from covey.core.values import sha256

_NEXT_KEYS = "keys.next.json"  # until the server has accepted them
_OWN_FILES = KEYS, "state.json", "budget.json", "pass.json", "enrolment.json"
_PREPARED = {"robot.toml", FILE, "map.toml", "lost+found"}


def enroll(text: str, path: Path) -> Robot:
    """Join a fleet with the token `text`, and set up the robot's directory at `path`.

    Returns the robot. It can be tried again, and in a robot's old directory it makes new keys and
    keeps the privacy budget. Raises `InputError` for a bad token or a folder in use, and
    `RefusedError` if the token was used, was withdrawn or has expired.

        enroll(token, Path("/var/lib/covey")).name
    """
    token = Token.read(text)
    _prepare(path, token)
    directory, stamp = RobotDirectory(path), sha256(token.certificate)
    if not directory.has_keys_for(stamp):
        directory = RobotDirectory(path, _NEXT_KEYS)
        if not directory.has_keys_for(stamp):
            directory.make_keys(stamp)
    invited = Pass(authority=token.authority, certificate=token.certificate)
    with closing(GatewayClient(token.address, invited, token.secret)) as remote:
        reply = remote.enrol(Door(directory, SystemClock()).introduce(), directory.tls_secret)
    if not RobotDirectory(path).has_keys_for(stamp):
        remove(directory.spares.of(path / KEYS))
        move(path / _NEXT_KEYS, path / KEYS)
    _change(directory, hardware=reply.hardware, server=token.address)
    directory.pin(parse(Enrolment, reply.enrolment, "the server's answer"))
    directory.keep(Pass(authority=token.authority, certificate=reply.certificate))
    robot = Robot(path, SystemClock())
    robot.repairer.repair()
    # Where this fails, the service tries again and says why.
    with (
        closing(GatewayClient.of(robot.directory)) as remote,
        suppress(ConnectionError, RefusedError),
    ):
        orders = robot.check_in(remote, CheckIn())
        robot.obey(remote, orders)
        robot.install(remote, orders)
    return robot


def _prepare(path: Path, token: Token) -> None:
    if processes.is_owned(path / status.FILE):
        raise InputError(f"{path}: stop `covey robot run` first")
    if {file.name for file in path.glob("*")} <= _PREPARED:
        new = RobotSettings(name=token.robot, hardware="unknown")
        if (path / "robot.toml").exists():
            new = RobotDirectory(path).settings
        Budget(RobotDirectory.create(path, new).budget, new.floor).open_account()
    elif sum((path / name).exists() for name in _OWN_FILES) >= 3:  # fewer may be a stranger's files
        _replace_lost_settings(path, token)
    elif not (path / "robot.toml").exists():
        raise InputError(f"{path}: already in use; name a new or empty folder with --dir")
    directory = RobotDirectory(path)
    DirectoryRepairer(directory).repair()
    fleet = invited = tls.fleet_of(token.authority)
    with suppress(InputError):  # enrolling again is the remedy for a damaged pass
        fleet = tls.fleet_of(directory.fleet_pass.authority)
    is_enrolled = any((path / name).exists() for name in ("pass.json", "enrolment.json"))
    if is_enrolled and (fleet, directory.settings.name) != (invited, token.robot):
        raise InputError(
            f"{path}: already enrolled, as {directory.settings.name}, and the token is for another "
            "robot or fleet; name a new folder with --dir"
        )
    _change(directory, name=token.robot)


def _replace_lost_settings(path: Path, token: Token) -> None:
    """Only where nothing is left of robot.toml or its spare."""
    if not (content(settings := path / "robot.toml") or content(Spares(path).of(settings))):
        write_toml(settings, RobotSettings(name=token.robot, hardware="unknown"))


def _change(directory: RobotDirectory, **changes: str) -> None:
    if (changed := directory.settings.model_copy(update=changes)) != directory.settings:
        write_toml(directory.path / "robot.toml", changed)
