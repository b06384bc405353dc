"""Withdraw consent on the robot itself, and tell the server."""

import secrets
import threading
from collections.abc import Collection
from contextlib import closing, suppress
from datetime import datetime

from covey.client.consent.permissions import lapse, report
from covey.client.directory import RobotDirectory
from covey.client.door import Door
from covey.client.repair import DirectoryRepairer
from covey.client.uplink.outbox import Outbox
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.consent import Purpose
from covey.core.protocol.grants import Withdrawal
from covey.core.system.clock import Clock, SystemClock


def withdraw(directory: RobotDirectory, clock: Clock, purposes: Collection[Purpose]) -> None:
    """End consent at once. It needs neither the server, nor the service, nor room on the disk."""
    now, outbox = clock.now(), Outbox(directory, Door(directory, clock), clock)
    DirectoryRepairer(directory).repair()
    granted: dict[Purpose, datetime] = {}
    with suppress(InputError):  # a full disk may have kept it from being mended
        granted = directory.state.granted
    withdrawal = Withdrawal(
        id=secrets.token_hex(16),
        purposes=tuple(sorted(set(purposes))),
        time=now if all(now >= since for since in granted.values()) else None,
    )
    try:
        outbox.keep_only(granted.keys() - withdrawal.ended)  # first, as the disk may be full
        directory.add_withdrawal(withdrawal)
    except OSError as error:
        raise InputError(
            f"{directory.path}: nothing can be changed there ({error.strerror}), so consent "
            "stands; run this as the folder's owner, or `covey consent withdraw` on the server"
        ) from None
    lapse(directory, outbox)  # the service may have added an item meanwhile


def deliver(directory: RobotDirectory, patience_s: float = 5.0) -> bool:
    """Try once to tell the server, in case the service is not running."""
    from covey.client.uplink.remote import GatewayClient  # it loads gRPC

    done = threading.Event()

    def attempt() -> None:
        with (
            suppress(OSError, InputError, RefusedError),
            closing(GatewayClient.of(directory)) as remote,
        ):
            report(directory, Door(directory, SystemClock()), remote)
            done.set()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(patience_s)
    return done.is_set()
