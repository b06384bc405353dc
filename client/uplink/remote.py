"""The robot's end of its connection to the gateway."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Self

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ec import ECDSA
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding

from covey.client.directory import Pass, RobotDirectory
from covey.core.errors import InputError, RefusedError
from covey.core.protocol import rpc, tls
from covey.core.protocol.gateway import (
    CHUNK_BYTES,
    DOWNLOAD,
    ENROL,
    FLOWER,
    Call,
    EnrolReply,
    EnrolRequest,
    FlowerRequest,
    Orders,
    ReplyT,
    RequestT,
)
from covey.core.protocol.identity import Identity
from covey.core.protocol.rpc.gateway_pb2_grpc import GatewayStub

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
            fleet_pass = Pass(authority=named, certificate=fleet_pass.certificate)
            directory.keep(fleet_pass)
    return fleet_pass


class GatewayClient:
    """The `Gateway` of a real robot: gRPC, with mutual TLS."""

    def __init__(self, address: str, fleet_pass: Pass, secret: bytes) -> None:
        self._address, self.fleet_pass, self._key = address, fleet_pass, tls.private_key(secret)
        self._credentials = grpc.ssl_channel_credentials(
            tls.certificate_pem(fleet_pass.authority),
            tls.private_pem(secret),
            tls.certificate_pem(fleet_pass.certificate),
        )
        self._connect()
        self.ahead = timedelta()  # this robot's clock, of the server's at the last check-in

    @classmethod
    def of(cls, directory: RobotDirectory) -> Self:
        fleet_pass = follow_authority(directory)
        if directory.settings.server is None:
            raise InputError(f"{directory.path / 'robot.toml'}: it names no server")
        return cls(directory.settings.server, fleet_pass, directory.tls_secret)

    def close(self) -> None:
        self._channel.close()

    def enrol(self, identity: Identity, secret: bytes) -> EnrolReply:
        draft = x509.CertificateSigningRequestBuilder(x509.Name([]))
        signed = draft.sign(tls.private_key(secret), SHA256()).public_bytes(Encoding.DER)
        return self.call(ENROL, EnrolRequest(identity=identity, signing_request=signed))

    def relay(self, route: str, body: bytes) -> bytes:
        """Flower refuses a clock that is 5 s ahead, so the time that is signed is the server's."""
        time = (datetime.now(UTC) - self.ahead - timedelta(minutes=1)).isoformat()
        signature = self._key.sign(time.encode(), ECDSA(SHA256()))
        request = FlowerRequest(route=route, body=body, timestamp=time, signature=signature)
        reply_bytes = rpc.MAX_MESSAGE_BYTES if route == "pull-object" else 0
        return self.call(FLOWER, request, reply_bytes).body

    def call(self, call: Call[RequestT, ReplyT], request: RequestT, reply_bytes: int = 0) -> ReplyT:
        """The timeout leaves a slow network time for the request, and for `reply_bytes`."""
        if call == DOWNLOAD:
            reply_bytes = CHUNK_BYTES
        message = rpc.to_protobuf(request)
        timeout_s = _TIMEOUT_S + (message.ByteSize() + reply_bytes) / _SLOWEST_BYTES_S
        try:
            answer = getattr(self._stub, call.name)(message, timeout=timeout_s)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:  # the path may have gone silent
                self._connect()
            raise self._error_for(error) from None
        reply = rpc.from_protobuf(answer, call.reply)
        if isinstance(reply, Orders):
            self.ahead = datetime.now(UTC) - reply.time
        return reply

    def _connect(self) -> None:
        name = "grpc.ssl_target_name_override", tls.server_name(self.fleet_pass.authority)
        target = f"dns:///{self._address}"
        self._channel = grpc.secure_channel(target, self._credentials, [name, *_OPTIONS])
        self._stub = GatewayStub(self._channel)

    def _error_for(self, error: grpc.RpcError) -> Exception:
        code, details = error.code(), error.details() or ""
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            return InputError(details)
        if code in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAUTHENTICATED):
            return RefusedError(details)
        trailers = [trailer.key for trailer in error.trailing_metadata()]
        if code != grpc.StatusCode.UNAVAILABLE or rpc.FROM_GATEWAY in trailers:
            return ConnectionError(f"{self._address}: {details}")
        now, expiry = datetime.now(UTC), tls.expiry(self.fleet_pass.certificate)
        if now > expiry:
            return ConnectionError(
                f"no connection to {self._address}. The token or certificate expired at "
                f"{expiry:%F %R} UTC, and this robot's clock says {now:%F %R}. If the clock is "
                "right, ask for a new token (`covey fleet invite`, with --again for a robot that "
                "was enrolled)"
            )
        return ConnectionError(
            f"{self._address} cannot be reached, or is not this fleet's server ({details})"
        )
