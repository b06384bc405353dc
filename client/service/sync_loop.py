"""When the service runs `Robot.sync`: on a timer, on news, and again after a failure."""

import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from covey.client.consent import ledger_monitor, permissions
from covey.client.directory import RobotState
from covey.client.robot import Robot
from covey.client.service.conditions import Reason
from covey.client.storage import restrictions
from covey.client.storage.budget import BudgetLostError
from covey.client.storage.timekeeping import Timekeeper, clock_fault
from covey.client.uplink.remote import GatewayClient, follow_authority
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.consent import JOB_PURPOSES, Purpose
from covey.core.protocol.gateway import COPIED_ADVICE, CheckIn, Orders

_FLUSH_S = 10.0  # then it checks in, in case consent has ended
_RETRY_S = 5.0
_SILENCE_S = 120.0  # without a check-in, after which a run is taken to be over


class SyncLoop:
    def __init__(
        self,
        robot: Robot,
        stop: threading.Event,
        unmetered: Callable[[], bool],
        end_children: Callable[[], None],
    ) -> None:
        self._robot, self._stop, self._remote = robot, stop, GatewayClient.of(robot.directory)
        self._unmetered, self._end_children = unmetered, end_children
        self._state, self._wake = CheckIn(), threading.Event()
        self._heard_s, self._obeyed = 0.0, False
        self._obeying = self._tried = False
        self._reviewed: object = None
        self._backlog = 0
        self._consent = RobotState()  # as it was last read
        self._budget_lost: str | None = None
        self._tenths: int | None = None
        self._epsilon_left: float | None = None
        self.orders: Orders | None = None
        self._attempt = robot.problems.attempt  # no failure ends the service

    @property
    def may_touch_logs(self) -> bool:
        return self._tried and not self._obeying and self._robot.may_use_logs(self._consent)

    def not_ready_reasons(self) -> list[Reason]:
        reasons = [Reason("budget lost", self._budget_lost)] if self._budget_lost else []
        if ledger_monitor.has_conflict(self._robot.directory):
            reasons.append(Reason("ledger conflict", ledger_monitor.PAUSED))
        if self._consent.unheard and Purpose.TRAIN not in self._consent.consent:
            return [*reasons, Reason("no consent", "consent was withdrawn on this robot")]
        if orders := self.orders:
            if orders.copied:
                reasons.append(Reason("copied", f"two machines use its key; {COPIED_ADVICE}"))
            if orders.isolated:
                state = orders.dismissal or "isolated"
                reasons.append(Reason("isolated", f"the fleet has {state} it"))
            if not JOB_PURPOSES & orders.consent & self._consent.consent:
                reasons.append(Reason("no consent", "it has no consent to train"))
            if fault := clock_fault(self._robot.clock_ahead):
                reasons.append(Reason("wrong clock", fault))
        return reasons

    def idleness(self) -> list[str]:
        """Why a robot that is ready has nothing to do. A short cut does not end a session."""
        problems = self._robot.problems.texts()
        orders, fault = self.orders, problems.get("check-in")
        if not orders or time.monotonic() - self._heard_s > _SILENCE_S + 2 * orders.check_in_s:
            return [fault or "it has not reached its server yet"]
        if not self._obeyed:
            return [problems.get("orders", "it is carrying out its orders")]
        if not (orders.train or Purpose.TRAIN in self._consent.consent):
            return ["it has no consent to train, and no question wants it now"]
        return [] if orders.train else [fault or "no run wants it now"]

    def report(self, reasons: Sequence[Reason]) -> None:
        state = CheckIn(
            ready=not reasons,
            hindrance=reasons[0].kind if reasons else None,
            budget_tenths=self._tenths,
            epsilon_left=self._epsilon_left,
        )
        if state != self._state:
            self._state = state
            self._wake.set()

    def run(self) -> None:
        due_s, timekeeper = 0.0, Timekeeper(self._robot.directory)
        while not self._stop.is_set():
            queued = False
            with self._attempt("files"):
                self._robot.repairer.repair()
            with self._attempt("consent"):
                self._watch_consent()
            with self._attempt("review"):
                timekeeper.tick(datetime.now(UTC))
                queued = self._review()
            if queued or self._wake.is_set() or time.monotonic() >= due_s:
                self._wake.clear()
                wait_s = self._sync()
                self._tried = True
                due_s = time.monotonic() + wait_s * random.uniform(0.8, 1.0)  # not all at once
            self._wake.wait(min(max(due_s - time.monotonic(), 0), 1.0))

    def sign_off(self) -> None:
        """Tell the server that it is stopping, so that no round counts on this robot."""

        def report_not_ready() -> None:
            with suppress(OSError, RefusedError, InputError):
                self._robot.door.check_in(self._remote, CheckIn())

        if self._state.ready:
            self._state = CheckIn()
            thread = threading.Thread(target=report_not_ready, daemon=True)
            thread.start()
            thread.join(1.0)

    def _sync(self) -> float:
        """Says how long to wait before the next."""
        robot, remote = self._robot, self._remote
        wait_s = robot.sync(
            remote, self._state, unmetered=self._unmetered, flush_s=_FLUSH_S, obeying=self._obey
        )
        if wait_s is None:
            return min(self.orders.check_in_s if self.orders else _RETRY_S, 60.0)
        with self._attempt("authority"):
            self._backlog = min(self._backlog, robot.outbox.backlog().items)
            if follow_authority(robot.directory) != remote.fleet_pass:  # or it has been renewed
                self._remote = GatewayClient.of(robot.directory)
                self._remote.ahead = remote.ahead
        return wait_s

    @contextmanager
    def _obey(self, orders: Orders) -> Iterator[None]:
        """Until the orders are on disk, nothing trains and nothing is sent."""
        state = self._robot.directory.state
        restrictions_changed = orders.restraints != restrictions.read(self._robot.directory).every
        changed = (orders.consent_since, orders.consent) != (state.consent_since, state.consent)
        if restrictions_changed or changed or orders.erasures or permissions.missed(state, orders):
            self._obeyed, self._obeying = False, True
            self._end_children()  # they hold episodes in memory
        self.orders, self._heard_s = orders, time.monotonic()
        try:
            yield
        except Exception:
            self._obeyed = False
            raise
        self._consent = self._robot.directory.state
        self._obeyed, self._obeying, self._budget_lost = True, False, None
        try:
            self._tenths = self._robot.budget_tenths()
            self._epsilon_left = self._robot.epsilon_left()
        except BudgetLostError as error:
            self._budget_lost, self._tenths, self._epsilon_left = str(error), None, None

    def _watch_consent(self) -> None:
        """It can end without orders: by `covey robot withdraw`, by running out, or with
        a directory that is put back while the service runs.
        """
        before, self._consent = self._consent, self._robot.directory.state
        was, now = ((state.consent, state.unheard, state.gaps) for state in (before, self._consent))
        if was != now:
            self._end_children()
            self._wake.set()
            permissions.lapse(self._robot.directory, self._robot.outbox)

    def _review(self) -> bool:
        """Only when something is new. Says whether the outbox has grown."""
        robot, directory = self._robot, self._robot.directory
        folders = directory.logs, directory.policies, directory.outbox
        changed = [folder.exists() and folder.stat().st_mtime_ns for folder in folders]
        seen = datetime.now(UTC).date(), changed
        if seen == self._reviewed or not self.may_touch_logs:
            return False
        robot.queue_reports()
        robot.episodes.expire(directory.settings.logs.keep_days)
        self._reviewed = seen
        before, self._backlog = self._backlog, robot.outbox.backlog().items
        return self._backlog > before
