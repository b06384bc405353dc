"""Who may call the gateway: an enrolled robot, or the holder of a token, which may only enrol."""

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from sqlalchemy import select

from covey.core.errors import InputError, RefusedError
from covey.core.protocol import tls
from covey.core.protocol.gateway import EnrolReply, EnrolRequest
from covey.server import membership
from covey.server.fleet import Fleet
from covey.server.robots import roster
from covey.server.storage.authority import Peer
from covey.server.storage.tables.robots import robots as robots_table


class UnauthenticatedError(RefusedError):
    """The caller's certificate has expired, or is not that of an enrolled robot."""


def require_unexpired(fleet: Fleet, peer: Peer) -> None:
    """A connection can outlast its certificate."""
    if peer.expires <= fleet.clock.now():
        raise UnauthenticatedError("the certificate has expired")


def require_enrolled(fleet: Fleet, peer: Peer) -> None:
    with fleet.reading() as connection:
        key = connection.scalar(select(robots_table.c.tls_key).filter_by(name=peer.name))
    if peer.role != "robot" or key != peer.key:
        raise UnauthenticatedError("the fleet does not know this robot, or has given it new keys")


def enrol(fleet: Fleet, peer: Peer, request: EnrolRequest) -> EnrolReply:
    """Redeem the caller's token, and certify the key that signed the request."""
    try:
        signed = x509.load_der_x509_csr(request.signing_request)
        key = signed.public_key()
        on_curve = isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1"
        if not (on_curve and signed.is_signature_valid):
            raise ValueError
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise InputError("the signing request is not signed by a P-256 key") from None
    tls_key = tls.public_pem(key).decode()
    enrolment, certificate = membership.redeem(fleet, peer, request.identity, tls_key)
    with fleet.reading() as connection:
        hardware = roster.find(connection, peer.name).hardware
    return EnrolReply(enrolment=enrolment.to_json(), certificate=certificate, hardware=hardware)
