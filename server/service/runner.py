"""One run on the real fleet, in a thread of the coordinator."""

import logging
import threading
import time
from contextlib import suppress
from datetime import timedelta

from covey.core.errors import StorageError
from covey.core.protocol.flower.link import SuperLink
from covey.core.system.clock import SystemClock
from covey.core.system.service_log import facts
from covey.server import runs
from covey.server.fleet import Fleet
from covey.server.robots import presence
from covey.server.runs import RunState, execution
from covey.server.service.lifecycle import HaltError, carry_out
from covey.server.training.federated_run import ClientPool, FederatedRun

GRACE_S = 8.0  # for a round to end after a stop, since its privacy is already spent
_FRESH_S = 0.25  # how long the roster is taken to stay the same
_log = logging.getLogger(__name__)


class Runner(threading.Thread):
    def __init__(self, fleet: Fleet, link: SuperLink, run: int, closing: threading.Event) -> None:
        super().__init__(daemon=True)
        self._live = _LiveCallbacks(fleet, link, run, closing)
        self.ended_s, self.could_not_store = 0.0, False

    @property
    def is_summing(self) -> bool:
        return self._live.is_summing

    def run(self) -> None:
        live, about = self._live, facts(run=self._live.run)
        _log.info("a run is under way", extra=about)
        try:
            pool = ClientPool(
                nodes=live.nodes,
                present=live.present,
                seen_within=live.seen_within,
                fleet_key=live.fleet.public_key("enrolment"),
                clock=live,
            )
            with suppress(HaltError):
                carry_out(live, pool, live.link.serve)
                _log.info("a run has ended", extra=about)
        except (StorageError, OSError):  # the run stays active, and is taken up again
            self.could_not_store = True
            _log.exception("a run cannot store its work", extra=about)
        except Exception:
            _log.exception("a run failed", extra=about)
        finally:
            live.link.forget(live.used_nodes)
            self.ended_s, live.is_summing = time.monotonic(), False


class _LiveCallbacks(execution.CheckpointCallback, SystemClock):
    """The run's callbacks and clock. It wakes when a robot answers, and halts a stopped run."""

    def __init__(self, fleet: Fleet, link: SuperLink, run: int, closing: threading.Event) -> None:
        super().__init__(fleet, run)
        self.link, self._closing = link, closing
        self._record = runs.find(fleet, run)
        self._keys: dict[str, str] = {}
        self._ready: set[str] = set()
        self._read_s, self._news = -_FRESH_S, 0
        self._stopped_s: float | None = None
        self.used_nodes: set[int] = set()
        self.is_summing = False

    def nodes(self) -> dict[str, int]:
        self._refresh()
        nodes = {robot: self.link.node_id(key) for robot, key in self._keys.items()}
        self.used_nodes.update(nodes.values())
        return nodes

    def present(self) -> dict[str, int]:
        self._refresh()
        connections = {robot: self.link.connection(key) for robot, key in self._keys.items()}
        return {
            robot: connection
            for robot, connection in connections.items()
            if connection and robot in self._ready
        }

    def seen_within(self, seconds: float) -> set[str]:
        since = self.fleet.clock.now() - timedelta(seconds=seconds)
        with self.fleet.reading() as connection:
            return {name for name, row in presence.latest(connection).items() if row.time >= since}

    def sleep(self, seconds: float) -> None:
        self._halt_if_stopped(GRACE_S if self.is_summing else 0)
        time.sleep(0.002)  # or a large fleet's replies would keep it polling
        self._news = self.link.wait(self._news, min(seconds, 1.0))

    def asking(self, run: FederatedRun) -> None:
        self._halt_if_stopped(0)
        super().asking(run)
        self.is_summing = True

    def summed(self, run: FederatedRun) -> None:
        super().summed(run)
        last = run.history[-1]
        self.is_summing = any(cohort.pending for cohort in run.checkpoint().cohorts)
        outcome = facts(run=self.run, robots=last.robots, steps=run.steps)
        _log.info("a round failed" if last.failure else "a round ended", extra=outcome)

    def _halt_if_stopped(self, grace_s: float) -> None:
        self._refresh()
        if self._stopped_s is not None and time.monotonic() - self._stopped_s >= grace_s:
            raise HaltError

    def _refresh(self) -> None:
        if (now_s := time.monotonic()) - self._read_s < _FRESH_S:
            return
        with self.fleet.reading() as connection:
            robots = runs.eligible(connection, self.fleet.clock.now(), self._record)
            self._ready = {name for name, row in presence.latest(connection).items() if row.ready}
            state = runs.state_of(connection, self.run)
        is_stopped = self._closing.is_set() or state is RunState.STOPPING
        self._keys = {robot.name: robot.tls_key for robot in robots}
        for robot in self._keys.keys() - self._ready:  # it has killed its training process
            self.link.hang_up(self._keys[robot])
        self._read_s = time.monotonic()
        self._stopped_s = (self._stopped_s or now_s) if is_stopped else None
