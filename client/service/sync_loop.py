"""The service's dealings with its server: check in, obey, install, and empty the outbox."""

import errno
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from covey.client.consent import ledger_monitor, permissions
from covey.client.directory import RobotState
from covey.client.robot import Robot
from covey.client.service.conditions import Reason
from covey.client.storage import restrictions
from covey.client.storage.budget import BudgetLostError
from covey.client.storage.timekeeping import CLOCK_TOLERANCE, Timekeeper
from covey.client.uplink.remote import GatewayClient, follow_authority
from covey.core.errors import InputError, RefusedError
from covey.core.protocol import tls
from covey.core.protocol.consent import JOB_PURPOSES, Purpose
from covey.core.protocol.gateway import COPIED_ADVICE, CheckIn, Orders

_log = logging.getLogger(__name__)
_FLUSH_S = 10.0  # then it checks in, in case consent has ended
_RETRY_S = 5.0
_SILENCE_S = 120.0  # without a check-in, after which a run is taken to be over


def clock_fault(ahead: timedelta) -> str | None:
    if abs(ahead) <= CLOCK_TOLERANCE:
        return None
    minutes = round(abs(ahead) / timedelta(minutes=1))
    amount = f"{minutes // 1440} days" if minutes >= 2880 else f"{minutes} minutes"
    side = "ahead of" if ahead > timedelta() else "behind"
    return f"its clock is {amount} {side} the server's; set it, or start NTP"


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
        self.ahead_s = 0.0
        self.orders: Orders | None = None
        self.problems: dict[str, str] = {}

    @property
    def may_touch_logs(self) -> bool:
        """Not by a wrong clock, which could expire them all, nor under a restriction."""
        return (
            self._tried
            and not (self._obeying or self._consent.restricted)
            and not clock_fault(timedelta(seconds=self.ahead_s))
        )

    def hindrances(self) -> list[Reason]:
        found = [Reason("budget lost", self._budget_lost)] if self._budget_lost else []
        if ledger_monitor.has_conflict(self._robot.directory):
            found.append(Reason("ledger conflict", ledger_monitor.PAUSED))
        if self._consent.unheard and Purpose.TRAIN not in self._consent.consent:
            return [*found, Reason("no consent", "consent was withdrawn on this robot")]
        if orders := self.orders:
            if orders.copied:
                found.append(Reason("copied", f"two machines use its key; {COPIED_ADVICE}"))
            if orders.isolated:
                found.append(
                    Reason("isolated", f"the fleet has {orders.dismissal or 'isolated'} it")
                )
            if not JOB_PURPOSES & orders.consent & self._consent.consent:
                found.append(Reason("no consent", "it has no consent to train"))
            if fault := clock_fault(timedelta(seconds=self.ahead_s)):
                found.append(Reason("wrong clock", fault))
        return found

    def idleness(self) -> list[str]:
        """Why a robot that is ready has nothing to do. A short cut does not end a session."""
        orders, fault = self.orders, self.problems.get("check-in")
        if not orders or time.monotonic() - self._heard_s > _SILENCE_S + 2 * orders.check_in_s:
            return [fault or "it has not reached its server yet"]
        if not self._obeyed:
            return [self.problems.get("orders", "it is carrying out its orders")]
        if not (orders.train or Purpose.TRAIN in self._consent.consent):
            return ["it has no consent to train, and no question wants it now"]
        return [] if orders.train else [fault or "no run wants it now"]

    def report(self, reasons: Sequence[Reason]) -> None:
        hindrance = reasons[0].kind if reasons else None
        state = CheckIn(
            ready=not reasons,
            hindrance=hindrance,
            budget_tenths=self._tenths,
            epsilon_left=self._epsilon_left,
        )
        if state != self._state:
            self._state = state
            self._wake.set()

    def keep_up(self) -> None:
        due_s, timekeeper = 0.0, Timekeeper(self._robot.directory)
        while not self._stop.is_set():
            queued = False
            with self._attempt("files"):
                self._robot.mender.mend()
            with self._attempt("consent"):
                self._watch_consent()
            with self._attempt("review"):
                timekeeper.tick(datetime.now(UTC))
                queued = self._review()
            if queued or self._wake.is_set() or time.monotonic() >= due_s:
                self._wake.clear()
                wait_s, self._tried = self._visit(), True
                due_s = time.monotonic() + wait_s * random.uniform(0.8, 1.0)  # not all at once
            self._wake.wait(min(max(due_s - time.monotonic(), 0), 1.0))

    def sign_off(self) -> None:
        """So that no round counts on this robot."""

        def tell() -> None:
            with suppress(OSError, RefusedError, InputError):
                self._robot.door.check_in(self._remote, CheckIn())

        if self._state.ready:
            self._state = CheckIn()
            (telling := threading.Thread(target=tell, daemon=True)).start()
            telling.join(1.0)

    def _visit(self) -> float:
        """Says how long to wait before the next."""
        robot, remote, orders = self._robot, self._remote, None
        with self._attempt("check-in"):
            orders = robot.check_in(remote, self._state)
        if orders is None:
            return min(self.orders.check_in_s if self.orders else _RETRY_S, 60.0)
        with self._attempt("orders"):
            self._obey(orders)
        with self._attempt("withdrawal"):
            permissions.report(robot.directory, robot.door, remote)
        with self._attempt("certificate"):
            is_due = tls.due_for_renewal(remote.fleet_pass.certificate, orders.time)
            if is_due and not orders.dismissal:
                robot.directory.keep(robot.door.renew(remote))
                self._remote = GatewayClient.of(robot.directory)
                self._remote.ahead = remote.ahead
        with self._attempt("hardware"):
            if orders.hardware != robot.directory.settings.hardware:
                raise InputError(f"the fleet lists it as {orders.hardware}; set that in robot.toml")
        more = False
        is_fit = self._obeyed and not orders.isolated and not clock_fault(remote.ahead)
        with self._attempt("release"):
            robot.install(remote, orders, revocations_only=not is_fit)
        if is_fit:
            with self._attempt("ledger"):
                ledger_monitor.follow_ledger(
                    robot.directory, robot.door.downloads(remote), orders.time
                )
            with self._attempt("outbox"):
                more = robot.flush(remote, self._unmetered, _FLUSH_S)
                self._backlog = min(self._backlog, robot.outbox.backlog().items)
        with self._attempt("authority"):
            if follow_authority(robot.directory) != self._remote.fleet_pass:
                self._remote = GatewayClient.of(robot.directory)
                self._remote.ahead = remote.ahead
        return 0.0 if more else orders.check_in_s

    def _obey(self, orders: Orders) -> None:
        """Until the orders are on disk, nothing trains and nothing is sent."""
        state = self._robot.directory.state
        restrained = orders.restraints != restrictions.read(self._robot.directory).every
        changed = (orders.consent_since, orders.consent) != (state.consent_since, state.consent)
        if restrained or changed or orders.erasures or permissions.missed(state, orders):
            self._obeyed, self._obeying = False, True
            self._end_children()  # they hold episodes in memory
        self.orders, self._heard_s = orders, time.monotonic()
        self.ahead_s = self._remote.ahead.total_seconds()
        try:
            self._robot.obey(self._remote, orders)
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
        if (
            seen := (datetime.now(UTC).date(), changed)
        ) == self._reviewed or not self.may_touch_logs:
            return False
        robot.review()
        robot.episodes.expire(directory.settings.logs.keep_days)
        before, self._backlog, self._reviewed = self._backlog, robot.outbox.backlog().items, seen
        return self._backlog > before

    @contextmanager
    def _attempt(self, task: str) -> Iterator[None]:
        """No failure ends the service. Each is logged once, and shown until it has passed."""
        try:
            yield
        except Exception as error:
            known = isinstance(error, OSError | InputError | RefusedError)
            full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            text = f"{task}: {'its disk is full' if full else error if known else repr(error)}"
            if self.problems.get(task) != text:
                _log.warning("%s", text, exc_info=not known)
            self.problems[task] = text
        else:
            self.problems.pop(task, None)
