"""The robot's end of its connection to the gateway."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, Self

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ec import ECDSA
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding

from covey.client.directory import Pass, RobotDirectory
from covey.core.errors import InputError, RefusedError
from covey.core.protocol import rpc, tls
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import Charges, CheckIn, ClipChunk, ErasureReceipt, Orders
from covey.core.protocol.grants import Withdrawal
from covey.core.protocol.health import HealthReport, Incident
from covey.core.protocol.identity import Identity
from covey.core.protocol.rpc import gateway_pb2 as pb
from covey.core.protocol.rpc import to_message, to_value

_TIMEOUT_S = 30.0
_SLOWEST_BYTES_S = 20_000
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", rpc.MAX_MESSAGE_BYTES),
    ("grpc.max_reconnect_backoff_ms", 5000),
]


def follow_authority(directory: RobotDirectory) -> Pass:
    """Give the robot's pass, after moving it to any later authority that the root keys have named.

    The updater has verified the root that is read here. The robot never goes back to an earlier
    authority, and the updater replaces a root that is damaged.
    """
    fleet_pass = directory.fleet_pass
    with suppress(OSError, ValueError, LookupError, TypeError):
        named = tls.authority_in((directory.trusted / "root.json").read_bytes())
        if named and tls.authority_number(named) > tls.authority_number(fleet_pass.authority):
            directory.keep(fleet_pass := Pass(authority=named, certificate=fleet_pass.certificate))
    return fleet_pass


class GatewayClient:
    def __init__(self, address: str, fleet_pass: Pass, secret: bytes) -> None:
        self._address, self.fleet_pass, self._key = address, fleet_pass, tls.private_key(secret)
        self._credentials = grpc.ssl_channel_credentials(
            tls.certificate_pem(fleet_pass.authority),
            tls.private_pem(secret),
            tls.certificate_pem(fleet_pass.certificate),
        )
        self._channel = self._dial()
        self.ahead = timedelta()  # this robot's clock, of the server's at the last check-in

    @classmethod
    def of(cls, directory: RobotDirectory) -> Self:
        fleet_pass = follow_authority(directory)
        if directory.settings.server is None:
            raise InputError(f"{directory.path / 'robot.toml'}: it names no server")
        return cls(directory.settings.server, fleet_pass, directory.tls_secret)

    def close(self) -> None:
        self._channel.close()

    def enrol(self, identity: Identity, secret: bytes) -> pb.EnrolReply:
        draft = x509.CertificateSigningRequestBuilder(x509.Name([]))
        signed = draft.sign(tls.private_key(secret), SHA256()).public_bytes(Encoding.DER)
        request = pb.EnrolRequest(
            identity=to_message(identity, pb.Identity), signing_request=signed
        )
        reply: pb.EnrolReply = self.call("Enrol", request)
        return reply

    def renew(self) -> Pass:
        renewed = self.call("Renew", pb.Nothing()).certificate
        return Pass(authority=self.fleet_pass.authority, certificate=renewed)

    def check_in(self, state: CheckIn) -> Orders:
        reply = self.call("CheckIn", to_message(state, pb.CheckInRequest))
        reply.consent[:] = [purpose for purpose in reply.consent if purpose in list(Purpose)]
        orders = to_value(reply, Orders)
        self.ahead = datetime.now(UTC) - orders.time
        return orders

    def download(self, path: str, offset: int = 0) -> bytes | None:
        reply = self.call("Download", pb.DownloadRequest(path=path, offset=offset), 2**20)
        return bytes(reply.data) if reply.HasField("data") else None

    def upload_clip(self, chunk: ClipChunk) -> int:
        return int(self.call("UploadClip", pb.ClipChunk(**dict(chunk))).held)

    def count_charges(self, charges: Charges) -> Charges:
        return to_value(self.call("CountCharges", to_message(charges, pb.Charges)), Charges)

    def report_health(self, report: HealthReport) -> None:
        self.call("ReportHealth", to_message(report, pb.HealthReport))

    def report_incident(self, incident: Incident) -> None:
        self.call("ReportIncident", to_message(incident, pb.Incident))

    def withdraw_consent(self, withdrawal: Withdrawal) -> None:
        self.call("WithdrawConsent", to_message(withdrawal, pb.Withdrawal))

    def acknowledge_erasure(self, receipt: ErasureReceipt) -> None:
        self.call("AcknowledgeErasure", to_message(receipt, pb.ErasureReceipt))

    def relay(self, route: str, body: bytes) -> bytes:
        """Flower refuses a clock that is 5 s ahead, so the time that is signed is the server's."""
        time = (datetime.now(UTC) - self.ahead - timedelta(minutes=1)).isoformat()
        signature = self._key.sign(time.encode(), ECDSA(SHA256()))
        request = pb.FlowerRequest(route=route, body=body, timestamp=time, signature=signature)
        expected = rpc.MAX_MESSAGE_BYTES if route == "pull-object" else 0
        return bytes(self.call("Flower", request, expected).body)

    def call(self, method: str, request: Any, reply_bytes: int = 0) -> Any:
        data, channel = request.SerializeToString(), self._channel
        try:
            send: Any = channel.unary_unary(f"/{rpc.SERVICE.full_name}/{method}")
            reply = send(data, timeout=_TIMEOUT_S + (len(data) + reply_bytes) / _SLOWEST_BYTES_S)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:  # the path may have gone silent
                self._channel = self._dial()
            raise self._explained(error.code(), error.details() or "") from None
        return rpc.message_types(method)[1].FromString(reply)

    def _dial(self) -> grpc.Channel:
        name = "grpc.ssl_target_name_override", tls.server_name(self.fleet_pass.authority)
        return grpc.secure_channel(f"dns:///{self._address}", self._credentials, [name, *_OPTIONS])

    def _explained(self, code: grpc.StatusCode, details: str) -> Exception:
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            return InputError(details)
        if code in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAUTHENTICATED):
            return RefusedError(details)
        if "CERTIFICATE_VERIFY_FAILED" in details or "certificate signature failure" in details:
            return ConnectionError(f"{self._address} is not this fleet's server")
        cause = details.removeprefix("failed to connect to all addresses; last error: ")
        cause = "connection refused" if "refused" in cause else cause
        now, expiry = datetime.now(UTC), tls.expiry(self.fleet_pass.certificate)
        if now > expiry and cause != "connection refused":
            return ConnectionError(
                f"{self._address} hung up. The token or certificate expired at {expiry:%F %R} UTC, "
                f"and this robot's clock says {now:%F %R}. If the clock is right, ask for a new "
                "token (`covey fleet invite`, with --again for a robot that was enrolled)"
            )
        return ConnectionError(f"{self._address}: {cause}")
