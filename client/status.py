"""What the service is doing. It overwrites blocks that it holds, which works on a full disk."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Literal

from pydantic import ValidationError

from covey.client.consent import ledger_monitor
from covey.client.directory import RobotDirectory
from covey.client.robot import Robot
from covey.client.settings import Readings
from covey.client.storage import ingest_progress
from covey.client.storage.budget import BudgetLostError
from covey.core.errors import InputError
from covey.core.protocol import tls
from covey.core.protocol.consent import Purpose
from covey.core.system import processes
from covey.core.system.clock import SystemClock
from covey.core.values import Value
from covey.privacy.dp.accounting import epsilon_for

FILE = "service.lock"
_BYTES = 2**14


class Live(Value):
    format: Literal[1] = 1
    training: bool = False
    reasons: tuple[str, ...] = ()  # for not training
    problems: tuple[str, ...] = ()  # that do not stop it
    conditions: Readings = Readings()
    checked_in: datetime | None = None


class RobotStatus(Live):
    name: str
    server: str | None
    running: bool
    consent: tuple[Purpose, ...]
    release: int | None
    servos: str | None  # how that release's contract says to drive the joints
    episodes: int
    episodes_unspent: int  # that may be trained on, and that no run has charged
    epsilon_spent: float | None  # by the unit that has spent most
    outbox: dict[str, int]
    certificate_expires: datetime


def publish(file: IO[bytes], live: Live) -> None:
    texts = {
        name: tuple(text[:300] for text in getattr(live, name)[:5])
        for name in ("reasons", "problems")
    }
    file.seek(0)
    file.write(live.model_copy(update=texts).to_json().ljust(_BYTES))


def status(path: Path) -> RobotStatus:
    """Say what a robot is doing, why it is not training, and what needs attention.

    It needs neither the server nor the service. Raises `InputError` if `path` is no robot's.

        status(Path("/var/lib/covey")).reasons
    """
    robot = Robot(path, SystemClock())
    robot.repairer.repair()
    directory, active, running = robot.directory, None, processes.is_owned(path / FILE)
    with suppress(InputError):  # the slots' notices say so
        active = robot.slots.active
    live = _read(path / FILE) if running else Live(reasons=("`covey robot run` is not running",))
    notices = (*_lasting_problems(robot), *robot.repairer.notices(), *robot.slots.notices())
    return RobotStatus(
        **dict(live) | {"problems": (*live.problems, *notices, *_in_logs(directory))},
        name=robot.name,
        server=directory.settings.server,
        running=running,
        consent=tuple(sorted(directory.state.consent)),
        release=active and active.version,
        servos=active.servos if active else None,
        episodes=len(robot.episodes.logs()),
        episodes_unspent=_unspent(robot),
        epsilon_spent=_spent(robot),
        outbox=vars(robot.outbox.backlog()),
        certificate_expires=tls.expiry(directory.fleet_pass.certificate),
    )


def _lasting_problems(robot: Robot) -> Iterator[str]:
    """What keeps the robot from training, whether or not its service runs."""
    if ledger_monitor.has_conflict(robot.directory):
        yield ledger_monitor.PAUSED
    try:
        if retired := robot.session.budget.account().retired:
            yield (
                f"it lost some charges to its budget, so episodes up to {retired:%F %R} UTC, "
                "and those without a date, are retired"
            )
    except BudgetLostError as error:
        yield str(error)


def _in_logs(directory: RobotDirectory) -> Iterator[str]:
    with suppress(FileNotFoundError):  # the service may be removing a package
        yield from ingest_progress.problems(directory)
    if directory.settings.logs.watch:
        from covey.client.logs.inbox import Inbox  # it loads the readers of bags

        yield from Inbox(directory).problems()


def _unspent(robot: Robot) -> int:
    with suppress(BudgetLostError):
        charged = robot.session.budget.account().episodes
        return sum(log.id not in charged for log in robot.session.unretired_logs())
    return 0


def _spent(robot: Robot) -> float | None:
    try:
        return epsilon_for(robot.session.budget.most_spent(), robot.directory.settings.floor.delta)
    except BudgetLostError:
        return None


def _read(path: Path) -> Live:
    for _ in range(10):
        try:
            return Live.model_validate_json(path.read_bytes())
        except ValidationError:  # it was being written
            time.sleep(0.05)
    return Live(reasons=("it is starting",))
