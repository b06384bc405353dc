"""Keys and certificates for the connection between a robot and its server.

A fleet's certificate authorities are numbered from 1. Each one after the first is named by the TUF
root, and the server has a host name and a certificate under each.
"""

import base64
import hashlib
import json
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import NameOID

SERVER_NAME = "server.covey.invalid"  # robots pin the authority, so the address may change
ROOT_FIELD = "x-covey-authority"  # of the TUF root: a certificate, as DER in base64
_RENEW_AFTER = 1 / 6  # of a certificate's life, which leaves the rest for being offline


def new_secret() -> bytes:
    return ec.generate_private_key(ec.SECP256R1()).private_numbers().private_value.to_bytes(32)


def private_key(secret: bytes) -> ec.EllipticCurvePrivateKey:
    return ec.derive_private_key(int.from_bytes(secret), ec.SECP256R1())


def private_pem(secret: bytes) -> bytes:
    form, plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return private_key(secret).private_bytes(Encoding.PEM, form, plain)


def public_pem(key: CertificatePublicKeyTypes) -> bytes:
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def certificate_pem(der: bytes) -> bytes:
    return x509.load_der_x509_certificate(der).public_bytes(Encoding.PEM)


def expiry(der: bytes) -> datetime:
    return x509.load_der_x509_certificate(der).not_valid_after_utc


def due_for_renewal(der: bytes, now: datetime) -> bool:
    certificate = x509.load_der_x509_certificate(der)
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return now > start + (end - start) * _RENEW_AFTER


def authority_name(number: int, first: bytes | None = None) -> x509.Name:
    """A later authority's name holds its number, and the hash of the first one's certificate."""
    fields = [(NameOID.COMMON_NAME, "Covey")]
    if first:
        fields += (NameOID.SERIAL_NUMBER, str(number)), (NameOID.ORGANIZATION_NAME, fleet_of(first))
    return x509.Name([x509.NameAttribute(*field) for field in fields])


def authority_number(authority: bytes) -> int:
    return int(_name_part(authority, NameOID.SERIAL_NUMBER) or 1)


def fleet_of(authority: bytes) -> str:
    """The same for all of a fleet's authorities. It catches a mix-up, and proves nothing."""
    return _name_part(authority, NameOID.ORGANIZATION_NAME) or hashlib.sha256(authority).hexdigest()


def server_name(authority: bytes) -> str:
    """The host name by which a robot asks for the server's certificate from this authority."""
    number = authority_number(authority)
    return SERVER_NAME if number == 1 else f"authority-{number}.covey.invalid"


def authority_in(root_json: str | bytes) -> bytes | None:
    """The authority that a TUF root names, or None while the fleet has its first."""
    named = json.loads(root_json)["signed"].get(ROOT_FIELD)
    return None if named is None else base64.b64decode(named, validate=True)


def _name_part(der: bytes, part: x509.ObjectIdentifier) -> str | None:
    attributes = x509.load_der_x509_certificate(der).subject.get_attributes_for_oid(part)
    return str(attributes[0].value) if attributes else None
