"""Keys and certificates for the connection between a robot and its server."""

from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

SERVER_NAME = "server.covey.invalid"  # robots pin the authority, so the address may change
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
