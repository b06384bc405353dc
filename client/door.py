"""The one door. All that leaves the robot is of a declared kind, has consent, and is logged."""

import json

from flwr.app import RecordDict

from covey.client.directory import RobotDirectory
from covey.core import wire
from covey.core.clip import Clip
from covey.core.clock import Clock
from covey.core.consent import Purpose, require
from covey.core.contract import PolicyContract
from covey.core.errors import RefusedError
from covey.core.files import append_line
from covey.core.gateway import ErasureReceipt, Gateway, HealthReport
from covey.core.values import Value
from covey.privacy.protocol import Accepted, Contribution, Declined, Ready
from covey.privacy.secure_sum.messages import Boxes, Keys, Masked, Revealed

_CONSENT: dict[type, Purpose | None] = {
    Ready: None,
    Declined: None,
    ErasureReceipt: None,
    HealthReport: Purpose.MONITORING,
    Clip: Purpose.CLIPS,
    **dict.fromkeys((Accepted, Keys, Boxes, Masked, Revealed, Contribution), Purpose.TRAIN),
}


class Door:
    def __init__(self, directory: RobotDirectory, clock: Clock) -> None:
        self._directory, self._clock = directory, clock

    def send_clip(self, gateway: Gateway, clip: Clip, contract: PolicyContract) -> None:
        data = clip.to_bytes()
        Clip.checked(data, contract)
        self._admit(Clip, len(data), clip.header)
        gateway.upload_clip(data)

    def send_health(self, gateway: Gateway, report: HealthReport) -> None:
        self._admit(HealthReport, len(report.to_json()), report)
        gateway.report_health(report)

    def send_receipt(self, gateway: Gateway, receipt: ErasureReceipt) -> None:
        self._admit(ErasureReceipt, len(receipt.to_json()))
        gateway.acknowledge_erasure(receipt)

    def reply(self, value: Value) -> RecordDict:
        """The content of an answer to a training message."""
        if isinstance(value, Declined) and Purpose.MONITORING not in self._directory.state.consent:
            value = Declined()
        content = wire.encode(value)
        self._admit(type(value), wire.size(content), value if isinstance(value, Declined) else None)
        return content

    def _admit(self, kind: type, size: int, shown: Value | None = None) -> None:
        if kind not in _CONSENT:
            raise RefusedError(f"a {kind.__name__} is not declared, and may not leave the robot")
        if purpose := _CONSENT[kind]:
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
