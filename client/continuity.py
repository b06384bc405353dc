"""Find out whether this directory was copied, or put back from a copy, and catch up.

A directory cannot tell that by itself, so the server keeps three things to compare it with:

- The erasures that the robot has finished. It orders again any that the directory lacks.
- How many answers the robot has charged. A directory that counts fewer retires its episodes.
- A random name for the latest start of the service. Each start says which one it follows, so two
  machines with one key give themselves away.
"""

import secrets
from contextlib import suppress
from datetime import datetime
from typing import Literal

from covey.client.consent import ledger_monitor
from covey.client.directory import RobotDirectory
from covey.client.door import Door
from covey.client.storage.budget import Budget, BudgetLostError
from covey.client.storage.episodes import EpisodeStore
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.gateway import (
    BUDGET_LOST,
    COUNT_CHARGES,
    LEDGER_CONFLICT,
    PUT_BACK,
    ChargeCount,
    DirectoryReport,
    ErasureOrder,
    ErasureReceipt,
    Gateway,
    Orders,
)
from covey.core.system.files import read_json
from covey.core.values import Value

FILE = "continuity.json"


class ContinuityRecord(Value):
    format: Literal[1] = 1
    start: str | None = None  # the last that the server has heard of
    erasures: tuple[str, ...] = ()  # that were carried out here, named by `ErasureOrder.mark`
    complete: bool = False  # the list is: it was not lost, and not begun by an upgrade


class Continuity:
    """The robot's half of the comparison. `server.robots.folders` is the server's."""

    def __init__(self, directory: RobotDirectory, budget: Budget) -> None:
        self._directory, self._budget = directory, budget
        self._start = secrets.token_hex(8)

    def report(self) -> DirectoryReport:
        record, faults, charges = self._read(), self._directory.spares.noted(), None
        try:
            charges = self._budget.account().charges
        except BudgetLostError:
            faults.append(BUDGET_LOST)
        if ledger_monitor.has_conflict(self._directory):
            faults.append(LEDGER_CONFLICT)
        return DirectoryReport(
            start=self._start,
            follows=record.start,
            charges=charges,
            erasures=record.erasures,
            faults=tuple(faults),
        )

    def take_answer(self, report: DirectoryReport, orders: Orders) -> None:
        """Note what the server has heard. A full disk only puts that off."""
        if orders.start_heard == report.start:
            with suppress(OSError):
                self._change(start=report.start)
                self._directory.spares.forget_notes(*report.faults)

    def owed(self, orders: Orders) -> tuple[ErasureOrder, ...]:
        """The erasures to carry out. One that may have been done here spares what came after it."""
        if (is_sure := self._read().complete) and any(order.ended for order in orders.erasures):
            self._directory.spares.note(PUT_BACK)
        return tuple(order if is_sure else order.up_to_its_end() for order in orders.erasures)

    def note_erasure(self, receipt: ErasureReceipt) -> None:
        """A full disk must not hold back the receipt. The erasure is then ordered again."""
        mark = ErasureOrder.mark(receipt.erasure, held=receipt.held)
        with suppress(OSError):
            self._change(erasures=tuple(sorted({*self._read().erasures, mark})))

    def catch_up(self, orders: Orders, now: datetime) -> bool:
        """After the orders' erasures. True if the episodes were retired."""
        if orders.start_heard == self._start:
            with suppress(OSError):
                self._change(complete=True)
        with suppress(BudgetLostError):
            return self._retire_if_behind(orders.charges, now)
        return False

    def confirm_charges(self, door: Door, gateway: Gateway, now: datetime) -> None:
        """Compare the count of charges with the server's, which takes the higher of the two."""
        record, count = self._read(), self._budget.account().charges
        mine = ChargeCount(count=count, start=record.start, erasures=record.erasures)
        if self._retire_if_behind(door.send(gateway, COUNT_CHARGES, mine).count, now):
            raise RefusedError("its budget file was put back from a copy; its episodes are retired")

    def _retire_if_behind(self, charges: int, now: datetime) -> bool:
        if is_behind := charges > self._budget.account().charges:
            names = [log.id for log in EpisodeStore(self._directory).logs()]
            self._budget.retire(names, now, charges)
            self._directory.spares.note(PUT_BACK)
        return is_behind

    def _read(self) -> ContinuityRecord:
        try:
            return read_json(ContinuityRecord, self._directory.path / FILE)
        except (FileNotFoundError, InputError):
            return ContinuityRecord()

    def _change(self, **changes: object) -> None:
        with self._directory.locked():
            if (changed := (record := self._read()).model_copy(update=changes)) != record:
                self._directory.spares.write(self._directory.path / FILE, changed.to_json())
