"""Keep the demo's fleet at work behind the console, so that all that its pages offer happens.

The clock runs as a real one does, and leaps a day whenever a run or a rollout needs the robots to
work one. The demo holds the offline keys, so it signs each candidate, and overrides the gates
of one that fails them: there is then always something to roll out.
"""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from covey.core.errors import InputError, RefusedError
from covey.core.system import processes
from covey.core.system.progress import Progress
from covey.core.system.service_log import facts
from covey.lab import in_process
from covey.lab.demo.virtual_fleet import VirtualFleet
from covey.server import candidates, runs
from covey.server.access import credentials, users
from covey.server.access.roles import Role
from covey.server.console.serving import serving
from covey.server.fleet import LOCK
from covey.server.runs import Run, RunState
from covey.server.service import scheduler
from covey.server.service.lifecycle import HaltError
from covey.server.service.supervisor import why_not_free
from covey.server.staging import record

USER = "demo"
_TICK_S, _TICKS_A_SYNC = 1.0, 8
_log = logging.getLogger(__name__)


def serve(fleet: VirtualFleet, stop: threading.Event, ready: Callable[[str], None]) -> None:
    """Until `stop` is set. `ready` is given the sign-in link of a user who has every role."""
    server = fleet.server
    console = server.settings.console.model_copy(update={"session_hours": 24 * 365})
    if why_not_free(console.listen):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            console = console.model_copy(update={"listen": f"127.0.0.1:{probe.getsockname()[1]}"})
    server.settings = server.settings.model_copy(update={"console": console})
    users.add(server, USER, list(Role))
    with processes.sole_owner(server.path / LOCK, "covey serve"), serving(server):
        fleet.sync(ready=True)
        ready(credentials.sign_in_link(server, USER))
        before_s = time.monotonic()

        def tick(*_: object) -> None:
            nonlocal before_s
            now_s = time.monotonic()
            fleet.clock.sleep(now_s - before_s)
            before_s = now_s
            if stop.is_set():
                raise HaltError

        with suppress(HaltError):
            for ticks in count(1):
                stop.wait(_TICK_S)
                tick()
                for run in runs.listed(server, *runs.ACTIVE):
                    with suppress(HaltError):
                        _carry_out(fleet, run, tick)
                if ticks % _TICKS_A_SYNC == 0:
                    _pass_time(fleet, tick)


def _pass_time(fleet: VirtualFleet, tick: Progress) -> None:
    with fleet.server.reading() as connection:
        on_trial = record.current(connection)
    if on_trial:
        fleet.work_a_day(progress=tick)
    for task in scheduler.ALL:
        try:
            task(fleet.server)
        except (InputError, RefusedError):
            _log.exception("a scheduled task failed", extra=facts(task=task.__name__))
    fleet.sync(ready=True)


def _carry_out(fleet: VirtualFleet, run: Run, tick: Progress) -> None:
    server = fleet.server

    def watch(label: str, done: int, total: int) -> None:
        tick(label, done, total)
        with server.reading() as connection:
            if runs.state_of(connection, run.id) is RunState.STOPPING:
                raise HaltError

    if run.state is RunState.QUEUED and run.makes_policy and run.checkpoint is None:
        with server.transaction() as ledger:
            runs.update(ledger.connection, run.id, note="the robots are gathering new episodes")
        fleet.gather(run.settings["episodes"] + run.settings["held_out"], tick)
        fleet.sync(ready=True)
    if runs.find(server, run.id).state not in runs.ACTIVE:  # it was stopped meanwhile
        return
    try:
        if in_process.carry_out(server, fleet.robots, run, watch).makes_policy:
            candidates.release(server, run.id, override="the demo signs every candidate")
    except (InputError, RefusedError) as error:
        _log.warning("run %d gave no release: %s", run.id, error)
