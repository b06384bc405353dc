"""The fleet's certificate authority.

Its own certificate and the server's hold for all time, so that a robot with a wrong clock still
connects, learns that the clock is wrong, and takes erasure orders. Robots' certificates expire, by
the server's clock.

After a rotation the server still answers under each earlier authority, so that a robot can come and
learn of the new one. That admits nobody, since the server also knows each robot's own key.
"""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal, TypeAlias

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from covey.core.errors import InputError
from covey.core.protocol import tls
from covey.core.system.files import write_atomically
from covey.core.values import Bytes32, Value

Role: TypeAlias = Literal["robot", "invited"]

_ALWAYS = datetime(1950, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
_LATER = re.compile(r"authority-([0-9]{1,9})\.crt")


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
        role, name = (str(attribute.value) for attribute in certificate.subject)
        key = tls.public_pem(certificate.public_key()).decode()
        return cls(role, name, key, certificate.not_valid_after_utc)


class AuthorityFiles(Value):
    """An authority's two files."""

    format: Literal[1] = 1
    number: int
    secret: Bytes32
    certificate: str  # PEM

    def write(self, folder: Path) -> None:
        """The certificate comes last, for it is what shows that the authority exists."""
        key_file, certificate_file = _files(folder, self.number)
        write_atomically(key_file, self.secret, private=True)
        write_atomically(certificate_file, self.certificate.encode(), private=True)


class Authority:
    """Issues certificates with the key of one of the fleet's authorities."""

    def __init__(self, folder: Path, number: int = 1) -> None:
        key_file, certificate_file = _files(folder, number)
        try:
            self._key = tls.private_key(key_file.read_bytes())
            certificate = x509.load_pem_x509_certificate(certificate_file.read_bytes())
            if certificate.public_key() != self._key.public_key():
                raise ValueError
        except (ValueError, FileNotFoundError):
            raise InputError(
                f"{folder}: {key_file.name} or {certificate_file.name} is damaged or missing; "
                "restore both from a backup"
            ) from None
        self.certificate, self._name = certificate.public_bytes(Encoding.DER), certificate.subject

    @staticmethod
    def numbers(folder: Path) -> list[int]:
        """Of every authority in the folder, in rising order."""
        later = (_LATER.fullmatch(path.name) for path in folder.glob("authority-*.crt"))
        return sorted([1, *(int(match[1]) for match in later if match)])

    @classmethod
    def create(cls, folder: Path) -> AuthorityFiles:
        """Add the folder's next authority, or its first."""
        first = cls(folder).certificate if _files(folder, 1)[1].exists() else None
        number = cls.numbers(folder)[-1] + 1 if first else 1
        secret = tls.new_secret()
        key, name = tls.private_key(secret), tls.authority_name(number, first)
        serial = x509.random_serial_number()
        draft = x509.CertificateBuilder(name, name, key.public_key(), serial, *_ALWAYS)
        certificate = draft.add_extension(x509.BasicConstraints(True, 0), True).sign(key, SHA256())
        pem = certificate.public_bytes(Encoding.PEM).decode()
        files = AuthorityFiles(number=number, secret=secret, certificate=pem)
        files.write(folder)
        return files

    def for_server(self) -> tuple[bytes, bytes]:
        """A new key, which is never stored, and its certificate. Both are PEM."""
        secret = tls.new_secret()
        key = tls.private_key(secret).public_key()
        draft = self._draft("server", "covey", key, *_ALWAYS)
        names = x509.SubjectAlternativeName([x509.DNSName(tls.server_name(self.certificate))])
        der = self._sign(draft.add_extension(names, False), ExtendedKeyUsageOID.SERVER_AUTH)
        return tls.private_pem(secret), tls.certificate_pem(der)

    def for_client(
        self, role: Role, name: str, key: CertificatePublicKeyTypes, now: datetime, life: timedelta
    ) -> bytes:
        """DER."""
        start = now - min(life / 100, timedelta(hours=1))  # the server's clock may be set back
        draft = self._draft(role, name, key, start, now + life)
        return self._sign(draft, ExtendedKeyUsageOID.CLIENT_AUTH)

    def _draft(
        self, role: str, name: str, key: CertificatePublicKeyTypes, start: datetime, end: datetime
    ) -> x509.CertificateBuilder:
        # A common name could pass for a host's, so the name goes elsewhere.
        fields = (NameOID.TITLE, role), (NameOID.USER_ID, name)
        subject = x509.Name([x509.NameAttribute(*pair) for pair in fields])
        serial = x509.random_serial_number()
        return x509.CertificateBuilder(self._name, subject, key, serial, start, end)

    def _sign(self, draft: x509.CertificateBuilder, use: x509.ObjectIdentifier) -> bytes:
        draft = draft.add_extension(x509.ExtendedKeyUsage([use]), True)
        return draft.sign(self._key, SHA256()).public_bytes(Encoding.DER)


def _files(folder: Path, number: int) -> tuple[Path, Path]:
    stem = "authority" if number == 1 else f"authority-{number}"
    return folder / f"{stem}.key", folder / f"{stem}.crt"
