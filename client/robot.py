"""The steps that every robot takes, real or virtual: check in, obey, install, report, train."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Self, get_args

from flwr.app import RecordDict

from covey.client.consent import erasing, ledger_monitor, permissions
from covey.client.continuity import Continuity
from covey.client.directory import RobotDirectory, RobotState
from covey.client.door import Door
from covey.client.logs import health
from covey.client.problems import Problems
from covey.client.repair import DirectoryRepairer
from covey.client.settings import RobotSettings
from covey.client.storage import restrictions, timekeeping
from covey.client.storage.budget import BelowFloorError, Budget, BudgetLostError
from covey.client.storage.episodes import EpisodeStore
from covey.client.storage.timekeeping import CLOCK_TOLERANCE, clock_fault
from covey.client.training.offered import PolicyUnavailableError
from covey.client.training.session import Request, TrainingSession
from covey.client.updates import updater
from covey.client.updates.slots import Slots
from covey.client.uplink.outbox import Outbox
from covey.core.errors import InputError, RefusedError
from covey.core.policy.contract import PolicyContract
from covey.core.protocol import tls, wire
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import ACKNOWLEDGE_ERASURE, CheckIn, Gateway, Orders
from covey.core.protocol.health import REVERTED, Incident
from covey.core.system.clock import Clock
from covey.core.system.files import claim_folder
from covey.privacy.dp.messages import Declined, JobRequest, ReadinessProbe, TrainingRequest
from covey.privacy.randomness import Keystream

_log = logging.getLogger(__name__)
_RECORDER_S = 2.0  # for it to notice that consent has ended
_CONFIRM_TRIES = 60  # a second apart, so that a short cut does not end a session
_REQUESTS = get_args(Request)


class Robot:
    """Syncs a robot with its server, and answers a run's messages. The service decides when."""

    def __init__(self, path: Path, clock: Clock, noise: Keystream | None = None) -> None:
        """Only the lab gives `noise`, to make a simulation repeatable."""
        self.directory = RobotDirectory(path, clock=clock)
        self.name = self.directory.settings.name
        self.episodes = EpisodeStore(self.directory)
        self.slots = Slots(self.directory.policies)
        self.session = TrainingSession(self.directory, noise or Keystream())
        self.door, self.clock = Door(self.directory, clock), clock
        self.outbox = Outbox(self.directory, self.door, clock)
        self.problems = Problems()
        self.clock_ahead = timedelta()  # of the server's, at the last check-in
        self.repairer = DirectoryRepairer(self.directory)
        self.server: Gateway | None = None  # that counts its charges; a simulation has none
        self._continuity = Continuity(self.directory, self.session.budget)
        self._refreshed: tuple[datetime, int] | None = None  # when, and for which directions

    @classmethod
    def create(
        cls, path: Path, settings: RobotSettings, clock: Clock, noise: Keystream | None = None
    ) -> Self:
        claim_folder(path)
        Budget(RobotDirectory.create(path, settings).budget, settings.floor).open_account()
        return cls(path, clock, noise)

    def sync(
        self,
        gateway: Gateway,
        state: CheckIn,
        *,
        unmetered: Callable[[], bool] = lambda: True,
        flush_s: float = math.inf,
        obeying: Callable[[Orders], AbstractContextManager[object]] = nullcontext,
    ) -> float | None:
        """Check in with `state`, obey the orders, install releases and empty the outbox.

        A step that fails is noted in `problems`. The orders are carried out inside `obeying`, and
        the outbox gets `flush_s`. Returns the seconds to the next check-in, or None if this failed.
        """
        attempt, directory, orders = self.problems.attempt, self.directory, None
        with attempt("check-in"):
            orders = self.check_in(gateway, state)
        if orders is None:
            return None
        self.clock_ahead = self.clock.now() - orders.time
        with attempt("orders"), obeying(orders):
            self.obey(gateway, orders)
        with attempt("withdrawal"):
            permissions.report(directory, self.door, gateway)
        with attempt("certificate"):
            is_due = tls.due_for_renewal(directory.fleet_pass.certificate, orders.time)
            if is_due and not orders.dismissal:
                directory.keep(self.door.renew(gateway))
        with attempt("hardware"):
            if orders.hardware != directory.settings.hardware:
                raise InputError(f"the fleet lists it as {orders.hardware}; set that in robot.toml")
        is_fit = not (
            "orders" in self.problems.errors or orders.isolated or clock_fault(self.clock_ahead)
        )
        with attempt("release"):
            self.install(gateway, orders, revocations_only=not is_fit)
        if is_fit:
            with attempt("ledger"):
                ledger_monitor.follow_ledger(directory, self.door.downloads(gateway), orders.time)
            with attempt("outbox"):
                if self.flush(gateway, unmetered, flush_s):
                    return 0.0
        return orders.check_in_s

    def check_in(self, gateway: Gateway, state: CheckIn) -> Orders:
        """Check in as the robot's one service, with what shows a damaged or copied directory."""
        report = self._continuity.report()
        orders = self.door.check_in(gateway, state.model_copy(update={"folder": report}))
        self._continuity.take_answer(report, orders)
        return orders.model_copy(update={"erasures": self._continuity.owed(orders)})

    def obey(self, gateway: Gateway, orders: Orders) -> None:
        """Apply the consent, restrictions and erasures in the orders.

        What frees the disk comes before what needs it.
        """
        state, since = self.directory.state, orders.consent_since
        own_time = self.clock.now()
        timekeeping.compare(self.directory, own_time, orders.time)
        handover = since is not None and since != state.consent_since
        step_s = 1.0  # errs on the long side; a damaged policy must not stop an erasure
        with suppress(InputError, RefusedError, OSError):
            if self.contract:
                step_s = 1 / self.contract.control_hz
        restrictions_changed = restrictions.keep(self.directory, orders.restraints, step_s)
        missed = permissions.missed(state, orders)
        consents = self.session.purpose in orders.consent - missed
        if handover or restrictions_changed or orders.erasures or not consents:
            self.session.forget()
        periods = [(period, order.id) for order in orders.erasures for period in order.periods]
        present = [(period, erasure) for period, erasure in periods if period.until is None]
        self.outbox.keep_only(() if handover or present else permissions.kept(orders) - missed)
        for period, erasure in present:
            erasing.erase(self.directory, period, erasure)
        now = min(max(orders.time, self.clock.now()), orders.time + CLOCK_TOLERANCE)
        changes: dict[str, object] = {"step_s": step_s}
        with self.episodes.locked() if handover else nullcontext():
            if handover:
                changes["handovers"] = (*state.handovers, (since, self.episodes.last_number))
            self.directory.change_state(
                lambda latest: (
                    changes | permissions.following(latest, orders, now, new_subjects=handover)
                )
            )
        if present and Purpose.RECORD in state.consent:
            self.clock.sleep(_RECORDER_S)
        for ordered in orders.erasures:  # with what was recorded before consent ended
            order = timekeeping.as_logged(ordered, own_time, orders.time)
            receipt = erasing.carry_out(self.directory, order, step_s)
            self._continuity.note_erasure(receipt)
            self.door.send(gateway, ACKNOWLEDGE_ERASURE, receipt)
        if self._continuity.catch_up(orders, now):
            self.session.forget()

    def install(self, gateway: Gateway, orders: Orders, *, revocations_only: bool = False) -> None:
        """A newer release is only staged: `slots.tend` lets it take over.

        An isolated robot takes revocations only. They go by the server's time, so that they also
        reach a robot whose clock is wrong.
        """
        if orders.dismissal:
            updater.drop_policies(self.slots)
            return
        now, files = self.clock.now(), self.door.downloads(gateway)
        last, directions = self._refreshed or (None, None)
        is_stale = last is None or abs(now - last) >= updater.REFRESH_EVERY
        if revocations_only or orders.isolated:
            if is_stale or directions != orders.directions:
                updater.take_revocations(self.directory, files, orders.time)
                self._refreshed = now, orders.directions
        elif is_stale or updater.is_due(self.slots, orders.directions):
            updater.update(self.directory, files, now, orders.directions)
            self._refreshed = now, orders.directions

    def budget_tenths(self) -> int | None:
        return self.session.budget.tenths_left([log.id for log in self.episodes.usable_logs()])

    def epsilon_left(self) -> float | None:
        return self.session.budget.epsilon_left([log.id for log in self.session.unretired_logs()])

    def may_use_logs(self, state: RobotState) -> bool:
        """Not by a wrong clock, which could expire them all, nor under a restriction."""
        return not (state.restricted or clock_fault(self.clock_ahead))

    def queue_reports(self) -> None:
        """Put into the outbox each release that it gave up, and the health of finished days.

        Each log is counted once, so later consent does not reach back to it.
        """
        directory, state, today = self.directory, self.directory.state, self.clock.now().date()
        if (contract := self.contract) is None or not self.may_use_logs(state):
            return
        for reversion in self.slots.reverted:
            if reversion.version not in state.reverts:
                policy = reversion.policy_sha256
                self.outbox.add(Incident(day=today, policy_sha256=policy, kind=REVERTED))
                directory.update_state(reverts=(*directory.state.reverts, reversion.version))
        logs = self.episodes.usable_logs(Purpose.RECORD)
        uncounted = [log for log in logs if log.number > state.reviewed]
        for last, reports in health.finished_days(uncounted, contract, today, self.slots, state):
            for report in reports:
                self.outbox.add(report, last)
            directory.update_state(reviewed=last)

    def flush(
        self, gateway: Gateway, unmetered: Callable[[], bool], most_s: float = math.inf
    ) -> bool:
        if (contract := self.contract) is None or ledger_monitor.has_conflict(self.directory):
            return False
        return self.outbox.flush(gateway, contract, unmetered, most_s)

    @property
    def contract(self) -> PolicyContract | None:
        active = self.slots.active
        return active.contract if active else None

    def answer(self, content: RecordDict) -> RecordDict:
        """Answer a message of a run. What went wrong stays in the robot's own log."""
        try:
            if ledger_monitor.has_conflict(self.directory):
                raise RefusedError(ledger_monitor.PAUSED)
            request = wire.decode(content, _REQUESTS)
            if is_charged := isinstance(request, JobRequest | TrainingRequest):
                self._confirm_charges()  # that the account is not an old one
            reply = self.session.answer(request)
            if is_charged:
                self._confirm_charges()  # so that no answer leaves that the server has not counted
            purpose = (
                request.purpose if isinstance(request, ReadinessProbe) else self.session.purpose
            )
            return self.door.reply(reply, purpose)
        except (RefusedError, InputError) as error:
            _log.info("%s declines: %s", self.name, error)
            declined = Declined(reason="refused")
            if isinstance(error, BelowFloorError):
                declined = Declined(reason="below its floor")
            elif isinstance(error, BudgetLostError):
                declined = Declined(reason="budget lost")
            elif isinstance(error, PolicyUnavailableError):
                declined = Declined(reason=error.reason)
        except Exception:
            _log.exception("%s failed to train", self.name)
            declined = Declined(reason="failed")
        return self.door.reply(declined)

    def _confirm_charges(self) -> None:
        if self.server is None:
            return None
        for _ in range(_CONFIRM_TRIES):
            with suppress(ConnectionError):
                return self._continuity.confirm_charges(self.door, self.server, self.clock.now())
            self.clock.sleep(1.0)
        raise RefusedError("the server cannot be reached to count the charge")
