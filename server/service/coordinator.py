"""The process that trains: the SuperLink on loopback, a thread for each run, and the scheduler."""

import logging
import os
import socket
import sys
import threading
import time
from pathlib import Path

import torch
import uvicorn

from covey.core.errors import StorageError
from covey.core.protocol.flower.link import SuperLink
from covey.core.system import processes, service_log
from covey.server import runs
from covey.server.fleet import Fleet
from covey.server.runs import RunState
from covey.server.service import scheduler
from covey.server.service.runner import GRACE_S, Runner
from covey.server.service.supervisor import SECRET_VARIABLE

_log = logging.getLogger(__name__)
_TICK_S = 0.5
_RETRY_S = 5.0  # for a run whose thread ended without a word, as on a full disk


def _coordinate(stop: threading.Event) -> None:
    fleet, listener = Fleet(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))
    torch.set_num_threads(1)
    link = SuperLink(os.environ[SECRET_VARIABLE])
    service_log.start("coordinator")  # Flower has added a handler of its own by now
    config = uvicorn.Config(
        link,
        lifespan="off",
        log_config=None,
        access_log=False,
        interface="asgi3",
        timeout_keep_alive=60,
    )
    serving = threading.Thread(target=uvicorn.Server(config).run, args=([listener],), daemon=True)
    serving.start()
    threading.Thread(target=_run_scheduler, args=(fleet, stop), daemon=True).start()
    runners: dict[int, Runner] = {}
    while not stop.wait(_TICK_S):
        if not (serving.is_alive() and link.keep_alive()):
            raise RuntimeError("the SuperLink has stopped")
        try:
            _start_runs(fleet, link, runners, stop)
        except StorageError:
            _log.exception("the database does not answer")
            stop.wait(_RETRY_S)
    ends = time.monotonic() + GRACE_S + 2
    for runner in runners.values():
        if runner.is_summing:
            runner.join(max(ends - time.monotonic(), 0))


def _start_runs(
    fleet: Fleet, link: SuperLink, runners: dict[int, Runner], stop: threading.Event
) -> None:
    """A robot holds one session, so a run waits for those that have any of its robots."""
    active = runs.states(fleet, *runs.ACTIVE)
    for number, runner in list(runners.items()):
        if runner.is_alive():
            continue
        retry_s = runner.ended_s + (_RETRY_S if runner.could_not_store else 0)
        if number not in active or retry_s < time.monotonic():
            del runners[number]
    if not active.keys() - runners.keys():
        return
    taken: dict[str, int] = {}
    listed = runs.listed(fleet, *runs.ACTIVE)
    for run in sorted(listed, key=lambda run: run.state is RunState.QUEUED):
        with fleet.reading() as connection:
            robots = [robot.name for robot in runs.eligible(connection, fleet.clock.now(), run)]
        ahead = next((taken[robot] for robot in robots if robot in taken), None)
        if run.state is RunState.QUEUED:
            note = f"waiting for run {ahead}, which has some of its robots" if ahead else ""
            if run.id in runners or (ahead and note == run.note):
                continue
            state = RunState.QUEUED if ahead else RunState.RUNNING
            with fleet.transaction() as ledger:
                was_queued = runs.update(
                    ledger.connection, run.id, RunState.QUEUED, state=state, note=note
                )
            if ahead or not was_queued:
                continue
        if run.state is not RunState.VALIDATING:
            taken |= dict.fromkeys(robots, run.id)
        if run.id not in runners:
            runners[run.id] = Runner(fleet, link, run.id, stop)
            runners[run.id].start()


def _run_scheduler(fleet: Fleet, stop: threading.Event) -> None:
    while not stop.wait(min(fleet.settings.check_in_s, 60)):
        for task in scheduler.ALL:
            try:
                task(fleet)
            except Exception:  # one task that fails must not stop erasure
                _log.exception("a task failed", extra=service_log.facts(task=task.__name__))


if __name__ == "__main__":
    processes.run_part("coordinator", _coordinate)
