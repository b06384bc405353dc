"""The one door. All that leaves the robot is of a declared kind, has consent, and is logged."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypeVar

from flwr.app import RecordDict

from covey.client.directory import Pass, RobotDirectory
from covey.core.data.clip import Clip
from covey.core.errors import RefusedError
from covey.core.policy.contract import PolicyContract
from covey.core.protocol import wire
from covey.core.protocol.consent import Purpose, require
from covey.core.protocol.declared import MESSAGES, DeclaredMessage
from covey.core.protocol.gateway import (
    CHUNK_BYTES,
    Charges,
    CheckIn,
    ClipChunk,
    Downloads,
    ErasureReceipt,
    Gateway,
    Orders,
)
from covey.core.protocol.grants import Withdrawal
from covey.core.protocol.health import HealthReport, Incident
from covey.core.protocol.identity import Identity
from covey.core.system.clock import Clock
from covey.core.system.files import append_line
from covey.core.values import Value, sha256
from covey.privacy.dp.messages import Declined

_QUESTION_BYTES = 64  # a clip's hash
_ROUTINE_GAP = timedelta(hours=1)  # between two entries for the same routine message
_V = TypeVar("_V", bound=Value)


class Door:
    """Sends what `core.protocol.declared` allows under the robot's consent, and logs it first."""

    def __init__(self, directory: RobotDirectory, clock: Clock) -> None:
        self._directory, self._clock = directory, clock
        self._routine: dict[str, tuple[object, datetime]] = {}  # as each was last logged

    def introduce(self) -> Identity:
        return self._admit(self._directory.identity)

    def renew(self, request: Callable[[], Pass]) -> Pass:
        self._log("Renewal", 0)
        return request()

    def check_in(self, gateway: Gateway, state: CheckIn) -> Orders:
        return gateway.check_in(self._admit(state))

    def downloads(self, gateway: Downloads) -> Downloads:
        """The gateway's files, with each request for one logged."""
        return _LoggedDownloads(gateway, self._log)

    def relay(self, send: Callable[[str, bytes], bytes]) -> Callable[[str, bytes], bytes]:
        """The way to the server's jobs. The replies that it carries have passed `reply`."""
        self._log("Polling", 0)
        return send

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
        self._log("ClipOffer", _QUESTION_BYTES, about=clip.sha256)
        offset = gateway.upload_clip(clip)
        while offset < len(data):
            if sent > 2 * len(data):
                raise RefusedError("the server does not keep what it is sent")
            if not (size := allowance(len(data) - offset)):
                return False
            if not offset:
                self._log("Clip", len(data), header.model_dump(mode="json"))
            chunk = {"offset": offset, "data": data[offset : offset + size]}
            offset, sent = gateway.upload_clip(clip.model_copy(update=chunk)), sent + size
        return True

    def send_charges(self, gateway: Gateway, charges: Charges) -> Charges:
        return gateway.count_charges(self._admit(charges))

    def send_health(self, gateway: Gateway, report: HealthReport) -> None:
        gateway.report_health(self._admit(report))

    def send_incident(self, gateway: Gateway, incident: Incident) -> None:
        gateway.report_incident(self._admit(incident))

    def send_receipt(self, gateway: Gateway, receipt: ErasureReceipt) -> None:
        gateway.acknowledge_erasure(self._admit(receipt, shown=False))

    def send_withdrawal(self, gateway: Gateway, withdrawal: Withdrawal) -> None:
        gateway.withdraw_consent(self._admit(withdrawal))

    def reply(self, value: Value, purpose: Purpose = Purpose.TRAIN) -> RecordDict:
        """The content of an answer to a message of a run, whose job has this purpose."""
        content = wire.encode(value := self._narrowed(value))
        shown = value.model_dump(mode="json") if isinstance(value, Declined) else None
        self._log(type(value).__name__, wire.size(content), shown, job=purpose)
        return content

    def _admit(self, value: _V, *, shown: bool = True) -> _V:
        """Log a message, and give the part of it that may leave."""
        value = self._narrowed(value)
        content = value.model_dump(mode="json") if shown else None
        self._log(type(value).__name__, len(value.to_json()), content)
        return value

    def _narrowed(self, value: _V) -> _V:
        """Empty the fields that are not declared, or that lack consent."""
        message = _declared(type(value).__name__)
        is_conditional = any(item.needs for item in message.items)
        allowed = message.allowed_fields(self._directory.state.consent if is_conditional else ())
        if allowed >= type(value).model_fields.keys():
            return value
        return type(value)(**{name: field for name, field in value if name in allowed})

    def _log(
        self,
        kind: str,
        size: int,
        content: dict[str, Any] | None = None,
        *,
        job: Purpose | None = None,
        about: str = "",
    ) -> None:
        """Check a message's consent, and write its entry. `about` tells routine ones apart."""
        message, now = _declared(kind), self._clock.now()
        purpose = self._consented(kind, message, job)
        last = self._routine.get(kind + about)
        if last and last[0] == content and abs(now - last[1]) <= _ROUTINE_GAP:
            return
        entry = {
            "format": 1,
            "time": now.isoformat(timespec="seconds"),
            "kind": kind,
            "purpose": purpose,
            "bytes": size,
            "content": content,
        }
        try:
            append_line(self._directory.sent, json.dumps(entry).encode())
        except OSError:
            if purpose:  # a full disk must not hold back a withdrawal, an erasure or a revocation
                raise
            return
        if message.routine:
            recent = {
                key: seen
                for key, seen in self._routine.copy().items()
                if now - seen[1] <= _ROUTINE_GAP
            }
            self._routine = recent | {kind + about: (content, now)}

    def _consented(
        self, kind: str, message: DeclaredMessage, job: Purpose | None
    ) -> Purpose | None:
        """The purpose under which a message leaves, or None if it needs no consent."""
        if not message.needs:
            return None
        if job and job not in message.needs:
            raise RefusedError(f"a {kind} may not leave the robot for the purpose '{job}'")
        consent = self._directory.state.consent
        purpose = job or max(message.needs & consent or message.needs)
        require(purpose, consent)
        return purpose


@dataclass(frozen=True)
class _LoggedDownloads:
    gateway: Downloads
    log: Callable[..., None]

    def download(self, path: str, offset: int = 0) -> bytes | None:
        self.log("Download", len(path), {"path": path}, about=path)
        return self.gateway.download(path, offset)


def _declared(kind: str) -> DeclaredMessage:
    if kind not in MESSAGES:
        raise RefusedError(f"a {kind} is not declared, and may not leave the robot")
    return MESSAGES[kind]


def sent(directory: RobotDirectory) -> Iterator[dict[str, Any]]:
    """Oldest first. A line that a power cut tore is of something that never left."""
    if directory.sent.exists():
        with directory.sent.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    yield json.loads(line)
