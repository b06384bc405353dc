"""The fleet's certificate authority.

Its own certificate and the server's hold for all time, so that a robot with a wrong clock still
connects, learns that the clock is wrong, and takes erasure orders. Robots' certificates expire, by
the server's clock.
"""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal, TypeAlias

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from covey.core import tls
from covey.core.errors import InputError
from covey.core.files import write_atomically

Role: TypeAlias = Literal["robot", "invited"]

_ALWAYS = datetime(1950, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
_ISSUER = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Covey")])


@dataclass(frozen=True)
class Peer:
    """Whoever proved that it holds the key of this certificate."""

    role: str
    name: str
    key: str  # PEM
    expires: datetime

    @classmethod
    def of(cls, pem: bytes) -> "Peer":
        certificate = x509.load_pem_x509_certificate(pem)
        role, name = (str(each.value) for each in certificate.subject)
        key = tls.public_pem(certificate.public_key()).decode()
        return cls(role, name, key, certificate.not_valid_after_utc)


class Authority:
    def __init__(self, folder: Path) -> None:
        try:
            self._key = tls.private_key((folder / "authority.key").read_bytes())
            certificate = x509.load_pem_x509_certificate((folder / "authority.crt").read_bytes())
            if certificate.public_key() != self._key.public_key():
                raise ValueError
        except ValueError:
            raise InputError(
                f"{folder}: authority.key or authority.crt is damaged; restore both from a backup"
            ) from None
        self.certificate = certificate.public_bytes(Encoding.DER)

    @staticmethod
    def create(folder: Path) -> None:
        key = tls.private_key(secret := tls.new_secret())
        draft = _draft(_ISSUER, key.public_key(), *_ALWAYS)
        certificate = draft.add_extension(x509.BasicConstraints(True, 0), True).sign(key, SHA256())
        write_atomically(folder / "authority.key", secret, private=True)
        write_atomically(
            folder / "authority.crt", certificate.public_bytes(Encoding.PEM), private=True
        )

    def for_server(self) -> tuple[bytes, bytes]:
        """A new key, which is never stored, and its certificate. Both are PEM."""
        secret = tls.new_secret()
        draft = _draft(_subject("server", "covey"), tls.private_key(secret).public_key(), *_ALWAYS)
        names = x509.SubjectAlternativeName([x509.DNSName(tls.SERVER_NAME)])
        der = self._sign(draft.add_extension(names, False), ExtendedKeyUsageOID.SERVER_AUTH)
        return tls.private_pem(secret), tls.certificate_pem(der)

    def for_client(
        self, role: Role, name: str, key: CertificatePublicKeyTypes, now: datetime, life: timedelta
    ) -> bytes:
        """DER."""
        start = now - min(life / 100, timedelta(hours=1))  # the server's clock may be set back
        draft = _draft(_subject(role, name), key, start, now + life)
        return self._sign(draft, ExtendedKeyUsageOID.CLIENT_AUTH)

    def _sign(self, draft: x509.CertificateBuilder, use: x509.ObjectIdentifier) -> bytes:
        draft = draft.add_extension(x509.ExtendedKeyUsage([use]), True)
        return draft.sign(self._key, SHA256()).public_bytes(Encoding.DER)


def _subject(role: str, name: str) -> x509.Name:
    # A common name could pass for a host's, so the name goes elsewhere.
    fields = (NameOID.TITLE, role), (NameOID.USER_ID, name)
    return x509.Name([x509.NameAttribute(*each) for each in fields])


def _draft(
    subject: x509.Name, key: CertificatePublicKeyTypes, start: datetime, end: datetime
) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(_ISSUER, subject, key, x509.random_serial_number(), start, end)
