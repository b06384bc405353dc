"""What each call of gateway.proto does, once the caller is known."""

from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from sqlalchemy import select

from covey.core.errors import InputError, RefusedError
from covey.core.protocol import tls
from covey.core.protocol.gateway import Charges, CheckIn, ClipChunk, ErasureReceipt
from covey.core.protocol.grants import Withdrawal
from covey.core.protocol.health import HealthReport, Incident
from covey.core.protocol.identity import Identity
from covey.core.protocol.rpc import gateway_pb2 as pb
from covey.core.protocol.rpc import to_message, to_value
from covey.server import membership
from covey.server.fleet import Fleet
from covey.server.robots import roster
from covey.server.service.fleet_gateway import FleetGateway
from covey.server.storage.authority import Peer
from covey.server.storage.tables.robots import robots as robots_table


class StrangerError(RefusedError):
    pass


def answer(fleet: Fleet, peer: Peer, request: Any, erased: set[str] | None = None) -> Any:
    """Each call has a request type of its own. A Flower call is only checked here.

    `erased` lasts as long as the caller's connection; see `FleetGateway`.
    """
    if peer.expires <= fleet.clock.now():  # a connection can outlast its certificate
        raise StrangerError("the certificate has expired")
    if isinstance(request, pb.EnrolRequest):
        return _enrol(fleet, peer, request)
    with fleet.reading() as connection:
        key = connection.scalar(select(robots_table.c.tls_key).filter_by(name=peer.name))
    if peer.role != "robot" or key != peer.key:
        raise StrangerError("the fleet does not know this robot, or has given it new keys")
    gateway = FleetGateway(fleet, peer.name, erased)
    match request:
        case pb.CheckInRequest():
            request.protocol = request.protocol or 1
            return to_message(gateway.check_in(to_value(request, CheckIn)), pb.Orders)
        case pb.Charges():
            return to_message(gateway.count_charges(to_value(request, Charges)), pb.Charges)
        case pb.ClipChunk():
            return pb.UploadState(held=gateway.upload_clip(to_value(request, ClipChunk)))
        case pb.DownloadRequest():
            return pb.FileChunk(data=gateway.download(request.path, request.offset))
        case pb.Nothing():
            return pb.TlsCertificate(certificate=membership.renew(fleet, peer.name))
        case pb.HealthReport():
            gateway.report_health(to_value(request, HealthReport))
        case pb.Incident():
            gateway.report_incident(to_value(request, Incident))
        case pb.ErasureReceipt():
            gateway.acknowledge_erasure(to_value(request, ErasureReceipt))
        case pb.Withdrawal():
            gateway.withdraw_consent(to_value(request, Withdrawal))
        case _:
            gateway.require_job_consent()
    return pb.Nothing()


def _enrol(fleet: Fleet, peer: Peer, request: pb.EnrolRequest) -> pb.EnrolReply:
    try:
        signed = x509.load_der_x509_csr(request.signing_request)
        key = signed.public_key()
        on_curve = isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1"
        if not (on_curve and signed.is_signature_valid):
            raise ValueError
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise InputError("the signing request is not signed by a P-256 key") from None
    identity = to_value(request.identity, Identity)
    enrolment, certificate = membership.redeem(fleet, peer, identity, tls.public_pem(key).decode())
    with fleet.reading() as connection:
        hardware = roster.find(connection, peer.name).hardware
    return pb.EnrolReply(enrolment=enrolment.to_json(), certificate=certificate, hardware=hardware)
