"""Check a robot's set-up."""

from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from covey.client import status
from covey.client.consent import ledger_monitor
from covey.client.robot import Robot
from covey.client.service.conditions import Sensor, not_ready_reasons
from covey.client.storage.timekeeping import clock_fault
from covey.client.uplink.remote import GatewayClient
from covey.core.errors import InputError, RefusedError
from covey.core.protocol import tls
from covey.core.protocol.gateway import COPIED_ADVICE, CheckIn
from covey.core.system import checkup, processes
from covey.core.system.checkup import Caution, CheckResult
from covey.core.system.clock import SystemClock


def examine(path: Path) -> list[CheckResult]:
    """Check a robot's files, keys, server, conditions and policy, as `covey doctor` does.

    Returns each check as "ok", "warning" or "failed". Raises `InputError` if `path` is no robot's.

        [check.detail for check in examine(Path("/var/lib/covey")) if check.verdict != "ok"]
    """
    robot = Robot(path, SystemClock())
    directory, settings = robot.directory, robot.directory.settings

    robot.repairer.repair()

    def files() -> str:
        if ledger_monitor.has_conflict(directory):
            raise RefusedError(ledger_monitor.PAUSED)
        if notices := list(robot.repairer.notices()):
            raise Caution(f"{'; '.join(notices)}; check the disk")
        return "they are whole"

    def keys() -> str:
        checkup.require_private(path / "keys.json")
        if directory.enrolment.certificate.identity != directory.identity:
            raise InputError("its name or keys are not those that it enrolled with")
        if (expiry := tls.expiry(directory.fleet_pass.certificate)) < datetime.now(UTC):
            raise InputError(f"by this clock, its certificate expired on {expiry:%F}")
        return f"its certificate lasts until {expiry:%F}"

    def server() -> str:
        with closing(GatewayClient.of(directory)) as remote:
            orders = robot.door.check_in(remote, CheckIn(ready=status.status(path).training))
        if fault := clock_fault(remote.ahead):
            raise InputError(fault)
        if orders.isolated:
            raise RefusedError(f"the fleet has {orders.dismissal or 'isolated'} this robot")
        if orders.copied:
            raise RefusedError(f"two machines use this robot's key; {COPIED_ADVICE}")
        if orders.hardware != settings.hardware:
            raise InputError(f"the fleet lists it as {orders.hardware}; set that in robot.toml")
        return f"{settings.server} answers, and the clocks agree"

    def conditions() -> str:
        reasons = not_ready_reasons(Sensor(path, settings.conditions).sample(), settings.conditions)
        if unknown := [reason.text for reason in reasons if reason.kind == "conditions unknown"]:
            raise Caution("; ".join(unknown))
        return "; ".join(reason.text for reason in reasons) or "they all hold now"

    def budget() -> str:
        return f"{len(robot.session.budget.account().episodes)} episodes have been charged"

    def policy() -> str:
        robot.slots.runtime()
        if notices := robot.slots.notices():
            raise Caution("; ".join(notices))
        return f"release {robot.slots.active and robot.slots.active.version} is installed and whole"

    def redaction() -> str:
        from covey.client.clips.media import Redactor

        Redactor(directory).load()
        return f"video leaves as {settings.clips.video}, and the models that it takes are here"

    def service() -> str:
        if not processes.is_owned(path / status.FILE):
            raise Caution("`covey robot run` is not running")
        return "it is running"

    return checkup.examine(
        files=files,
        keys=keys,
        server=server,
        conditions=conditions,
        budget=budget,
        policy=policy,
        redaction=redaction,
        disk=lambda: checkup.disk(path),
        service=service,
    )
