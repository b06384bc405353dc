"""The one door. All that leaves the robot is of a declared kind, has consent, and is logged."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from flwr.app import RecordDict

from covey.client.directory import Pass, RobotDirectory
from covey.core.data.clip import Clip
from covey.core.errors import RefusedError
from covey.core.policy.contract import PolicyContract
from covey.core.protocol import wire
from covey.core.protocol.consent import Purpose, require
from covey.core.protocol.declared import MESSAGES, DeclaredMessage
from covey.core.protocol.gateway import (
    CHECK_IN,
    CHUNK_BYTES,
    DOWNLOAD,
    RENEW,
    UPLOAD_CLIP,
    Call,
    CheckIn,
    ClipChunk,
    Download,
    DownloadRequest,
    Gateway,
    Nothing,
    Orders,
    ReplyT,
    RequestT,
)
from covey.core.protocol.identity import Identity
from covey.core.system.clock import Clock
from covey.core.system.files import append_line
from covey.core.values import WireMessage, sha256
from covey.privacy.dp.messages import Declined

_OFFER_BYTES = 64  # a clip's hash
_ROUTINE_GAP = timedelta(hours=1)  # between two entries for the same routine message


class Door:
    """Sends what `core.protocol.declared` allows under the robot's consent, and logs it first."""

    def __init__(self, directory: RobotDirectory, clock: Clock) -> None:
        self._directory, self._clock = directory, clock
        self._routine: dict[str, tuple[object, datetime]] = {}  # as each was last logged

    def send(self, gateway: Gateway, call: Call[RequestT, ReplyT], request: RequestT) -> ReplyT:
        """Make a call with the part of the request that may leave, and give the server's reply."""
        return gateway.call(call, self._admit(call.logged_as or request.wire_name, request))

    def introduce(self) -> Identity:
        return self._admit(Identity.wire_name, self._directory.identity)

    def renew(self, gateway: Gateway) -> Pass:
        certificate = self.send(gateway, RENEW, Nothing()).certificate
        return Pass(authority=self._directory.fleet_pass.authority, certificate=certificate)

    def check_in(self, gateway: Gateway, state: CheckIn) -> Orders:
        return self.send(gateway, CHECK_IN, state)

    def downloads(self, gateway: Gateway) -> Download:
        """A function that fetches the gateway's files, and logs each path."""

        def download(path: str, offset: int) -> bytes | None:
            self._log("Download", len(path), {"path": path}, about=path)
            return gateway.call(DOWNLOAD, DownloadRequest(path=path, offset=offset)).data

        return download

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
        if not allowance(_OFFER_BYTES):
            return False
        header = Clip.checked(data, contract).header
        for purpose in header.purposes:
            require(purpose, self._directory.state.consent)
        offer = ClipChunk(sha256=sha256(data), size=len(data))
        self._log("ClipOffer", _OFFER_BYTES, about=offer.sha256)
        offset, sent_bytes = gateway.call(UPLOAD_CLIP, offer).held, 0
        while offset < len(data):
            if sent_bytes > 2 * len(data):
                raise RefusedError("the server does not keep what it is sent")
            if not (size := allowance(len(data) - offset)):
                return False
            if offset == 0:
                self._log("Clip", len(data), header.model_dump(mode="json"))
            chunk = offer.model_copy(
                update={"offset": offset, "data": data[offset : offset + size]}
            )
            offset = gateway.call(UPLOAD_CLIP, chunk).held
            sent_bytes += size
        return True

    def reply(self, value: WireMessage, purpose: Purpose = Purpose.TRAIN) -> RecordDict:
        """The content of an answer to a message of a run, whose job has this purpose."""
        value = self._narrowed(value.wire_name, value)
        content = wire.encode(value)
        logged = value.model_dump(mode="json") if isinstance(value, Declined) else None
        self._log(value.wire_name, wire.size(content), logged, job=purpose)
        return content

    def _admit(self, kind: str, request: RequestT) -> RequestT:
        """Log a request, and give the part of it that may leave."""
        request = self._narrowed(kind, request)
        content = request.model_dump(mode="json") if _declared(kind).log_content else None
        self._log(kind, len(request.to_json()), content)
        return request

    def _narrowed(self, kind: str, value: RequestT) -> RequestT:
        """Empty the fields that are not declared, or that lack consent."""
        message = _declared(kind)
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


def _declared(kind: str) -> DeclaredMessage:
    if kind not in MESSAGES:
        raise RefusedError(f"a {kind} is not declared, and may not leave the robot")
    return MESSAGES[kind]


def sent(path: Path) -> Iterator[dict[str, Any]]:
    """List all that has left the robot whose directory is `path`, as `covey robot sent` does.

    The entries come oldest first. Each has `time`, `kind`, `purpose` (the consent under which it
    left, or None), `bytes` and `content`. Raises `InputError` if `path` is no robot's directory.

        total = sum(entry["bytes"] for entry in sent(Path("robot-1")))
    """
    return read_log(RobotDirectory(path))


def read_log(directory: RobotDirectory) -> Iterator[dict[str, Any]]:
    """A line that a power cut tore is of something that never left."""
    if directory.sent.exists():
        with directory.sent.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    yield json.loads(line)
