"""Check a server's set-up."""

import os
from pathlib import Path

from covey.compliance.requests import deadlines
from covey.core.errors import InputError
from covey.core.system import checkup
from covey.core.system.address import is_loopback, split
from covey.core.system.checkup import Caution, CheckResult
from covey.server import releases, runs
from covey.server.backup import mirrors
from covey.server.fleet import Fleet
from covey.server.rights import duplicates
from covey.server.robots import folders, versions
from covey.server.service import monitor, supervisor
from covey.server.signing import upkeep
from covey.server.staging import production


def examine(path: Path) -> list[CheckResult]:
    """Check a fleet's keys, ledger, storage, server and deadlines, as `covey doctor` does.

    Returns each check as "ok", "warning" or "failed". Raises `InputError` if `path` is no fleet.

        [check.detail for check in examine(Path("my-fleet")) if check.verdict != "ok"]
    """
    fleet = Fleet(path)
    settings = fleet.settings

    def keys() -> str:
        checkup.require_private(*path.glob("*keys/*.key"))
        _ = fleet.authority, fleet.key("enrolment")
        return upkeep.check(fleet)

    def store() -> str:
        key, data = "policies/.doctor", os.urandom(16)
        fleet.store.put(key, data)
        same = fleet.store.get(key) == data
        fleet.store.delete(key)
        if not same:
            raise InputError("it returned other bytes than it was given")
        return f"{settings.store or path} takes and returns objects"

    def vault() -> str:
        if fleet.vault.mirror is None:
            raise Caution(f"it has no mirror, so there can be no backup; {mirrors.REMEDY}")
        mirrors.require_outside(fleet, fleet.vault.mirror)
        fleet.vault.mend(fleet.transaction)
        return f"it is mirrored in {fleet.vault.mirror}"

    def release() -> str:
        version = production.production_version(fleet)
        releases.policy(fleet, version)
        return f"release {version} is in production, and whole"

    def address() -> str:
        if is_loopback(split(settings.address)[0]):
            raise Caution(f"only robots on this machine reach {settings.address}; see fleet.toml")
        return f"robots dial {settings.address}"

    def service() -> str:
        if settings.console.enabled:
            settings.console.check_certificate(path)
        if not fleet.is_served:
            for listener in settings.listeners.values():
                if problem := supervisor.why_not_free(listener):
                    raise InputError(f"it could not listen on {listener}: {problem}")
            raise Caution("`covey serve` is not running")
        health = monitor.ask(settings.monitor) or {"gateway": False}
        if down := [name for name, is_up in health.items() if not is_up]:
            raise InputError(f"it is running, but not well: {', '.join(down)}")
        return "every part answers"

    def schedule() -> str:
        if not settings.schedule:
            return "there is none"
        from covey.server import forecast  # it loads torch, which takes seconds

        run = settings.schedule.run and forecast.read_run(path / settings.schedule.run)
        if run and (reason := forecast.forecast(fleet, run).too_small):
            raise Caution(f"it waits: {reason}")
        last = next((run for run in reversed(runs.listed(fleet)) if run.scheduled), None)
        if last and (last.state is runs.RunState.AWAITING or last.note.startswith("signed, but")):
            raise Caution(f"it waits for run {last.id}, which is {last.state}: {last.note}")
        work = settings.schedule.run or "refinement"
        return f"{work}, every {settings.schedule.every_hours:g} hours"

    return checkup.examine(
        keys=keys,
        ledger=lambda: f"{fleet.verify_ledger().entries} entries verify, in {fleet.database.name}",
        store=store,
        vault=vault,
        disk=lambda: checkup.disk(path),
        release=release,
        address=address,
        service=service,
        robots=lambda: versions.examine(fleet),
        names=lambda: duplicates.examine(fleet),
        directories=lambda: folders.examine(fleet),
        schedule=schedule,
        erasure=lambda: deadlines.examine(fleet),
    )
