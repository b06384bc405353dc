"""The one door. All that leaves the robot is of a declared kind, has consent, and is logged."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from flwr.app import RecordDict

from covey.client.directory import RobotDirectory
from covey.core import wire
from covey.core.clip import Clip
from covey.core.clock import Clock
from covey.core.consent import Purpose, require
from covey.core.contract import PolicyContract
from covey.core.errors import RefusedError
from covey.core.files import append_line
from covey.core.gateway import (
    CHUNK_BYTES,
    CheckIn,
    ClipChunk,
    ErasureReceipt,
    Gateway,
    Orders,
)
from covey.core.grants import Withdrawal
from covey.core.health import HealthReport, Incident
from covey.core.identity import Identity
from covey.core.values import Value, sha256
from covey.privacy.protocol import Accepted, Contribution, Declined, Ready
from covey.privacy.secure_sum.messages import Boxes, Keys, Masked, Revealed

_CONSENT: dict[type, Purpose | None] = {
    Identity: None,
    CheckIn: None,  # the protocol number and readiness; its other fields need `monitoring`
    Ready: None,
    Declined: None,
    ErasureReceipt: None,  # with the exact number of episodes that the erasure removed
    Withdrawal: None,
    HealthReport: Purpose.MONITORING,
    Incident: Purpose.MONITORING,
    Clip: Purpose.CLIPS,
    # In a job whose purpose is `statistics`, these need that consent instead.
    **dict.fromkeys((Accepted, Keys, Boxes, Masked, Revealed, Contribution), Purpose.TRAIN),
}
_QUESTION_BYTES = 64  # a clip's hash
_SAME_CHECK_IN = timedelta(hours=1)  # is logged this often


class Door:
    def __init__(self, directory: RobotDirectory, clock: Clock) -> None:
        self._directory, self._clock = directory, clock
        self._checked_in: tuple[CheckIn, datetime] | None = None

    def introduce(self) -> Identity:
        identity = self._directory.identity
        self._admit(Identity, len(identity.to_json()), identity)
        return identity

    def check_in(self, gateway: Gateway, state: CheckIn) -> Orders:
        if Purpose.MONITORING not in self._directory.state.consent:
            state = CheckIn(ready=state.ready)
        now, last = self._clock.now(), self._checked_in
        if not last or last[0] != state or abs(now - last[1]) > _SAME_CHECK_IN:
            with suppress(OSError):  # withdrawals and erasures must reach a robot with a full disk
                self._admit(CheckIn, len(state.to_json()), state)
                self._checked_in = state, now
        return gateway.check_in(state)

    def send_clip(
        self,
        gateway: Gateway,
        data: bytes,
        contract: PolicyContract,
        allowance: Callable[[int], int] = lambda size: min(size, CHUNK_BYTES),
    ) -> bool:
        """Go on from what the server has, while `allowance` grants bytes. True once stored."""
        if not allowance(_QUESTION_BYTES):
            return False
        header = Clip.checked(data, contract).header
        for purpose in header.purposes:
            require(purpose, self._directory.state.consent)
        clip, sent = ClipChunk(sha256=sha256(data), size=len(data)), 0
        offset = gateway.upload_clip(clip)
        while offset < len(data):
            if sent > 2 * len(data):
                raise RefusedError("the server does not keep what it is sent")
            if not (size := allowance(len(data) - offset)):
                return False
            if not offset:
                self._admit(Clip, len(data), header)
            chunk = {"offset": offset, "data": data[offset : offset + size]}
            offset, sent = gateway.upload_clip(clip.model_copy(update=chunk)), sent + size
        return True

    def send_health(self, gateway: Gateway, report: HealthReport) -> None:
        self._admit(HealthReport, len(report.to_json()), report)
        gateway.report_health(report)

    def send_incident(self, gateway: Gateway, incident: Incident) -> None:
        self._admit(Incident, len(incident.to_json()), incident)
        gateway.report_incident(incident)

    def send_receipt(self, gateway: Gateway, receipt: ErasureReceipt) -> None:
        self._admit(ErasureReceipt, len(receipt.to_json()))
        gateway.acknowledge_erasure(receipt)

    def send_withdrawal(self, gateway: Gateway, withdrawal: Withdrawal) -> None:
        with suppress(OSError):  # a full disk must not hold it back
            self._admit(Withdrawal, len(withdrawal.to_json()), withdrawal)
        gateway.withdraw_consent(withdrawal)

    def reply(self, value: Value, purpose: Purpose = Purpose.TRAIN) -> RecordDict:
        """The content of an answer to a message of a run, whose job has this purpose."""
        if isinstance(value, Declined) and Purpose.MONITORING not in self._directory.state.consent:
            value = Declined()
        content = wire.encode(value)
        shown = value if isinstance(value, Declined) else None
        self._admit(type(value), wire.size(content), shown, purpose)
        return content

    def _admit(
        self, kind: type, size: int, shown: Value | None = None, job: Purpose = Purpose.TRAIN
    ) -> None:
        if kind not in _CONSENT:
            raise RefusedError(f"a {kind.__name__} is not declared, and may not leave the robot")
        if purpose := job if _CONSENT[kind] is Purpose.TRAIN else _CONSENT[kind]:
            require(purpose, self._directory.state.consent)
        entry = {
            "format": 1,
            "time": self._clock.now().isoformat(timespec="seconds"),
            "kind": kind.__name__,
            "purpose": purpose,
            "bytes": size,
            "content": shown and shown.model_dump(mode="json"),
        }
        append_line(self._directory.sent, json.dumps(entry).encode())


def sent(directory: RobotDirectory) -> Iterator[dict[str, Any]]:
    """Oldest first. A line that a power cut tore is of something that never left."""
    if directory.sent.exists():
        with directory.sent.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    yield json.loads(line)
