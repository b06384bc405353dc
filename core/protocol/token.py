"""An invitation to join a fleet, as one line of text.

It holds a short-lived key and certificate of its own, so that even a robot's first call has mutual
TLS, and the server answers no stranger.
"""

import base64
import struct
import zlib
from dataclasses import dataclass
from typing import Self

from cryptography import x509

from covey.core.errors import InputError
from covey.core.protocol import tls
from covey.core.system.address import split

_PREFIX = "covey1."
_LENGTHS = struct.Struct(">3H")
_SECRET_BYTES = 32


@dataclass(frozen=True, kw_only=True)
class Token:
    address: str
    authority: bytes  # DER
    certificate: bytes  # DER
    secret: bytes

    @property
    def robot(self) -> str:
        return str(list(x509.load_der_x509_certificate(self.certificate).subject)[-1].value)

    def text(self) -> str:
        parts = self.address.encode(), self.authority, self.certificate
        body = _LENGTHS.pack(*map(len, parts)) + b"".join(parts) + self.secret
        checked = body + zlib.crc32(body).to_bytes(4)
        return _PREFIX + base64.urlsafe_b64encode(checked).decode().rstrip("=")

    @classmethod
    def read(cls, text: str) -> Self:
        """Line breaks and quotes that came with copying it do not matter."""
        text = "".join(text.split()).strip("\ufeff\"'`<>")
        if not text.startswith(_PREFIX):
            raise InputError("that is not a token of this Covey; get one with `covey fleet invite`")
        try:
            data = base64.urlsafe_b64decode(text.removeprefix(_PREFIX) + "===")
            body, parts, offset = data[:-4], [], _LENGTHS.size
            if zlib.crc32(body).to_bytes(4) != data[-4:]:
                raise ValueError
            for length in *_LENGTHS.unpack_from(body), _SECRET_BYTES:
                parts.append(body[offset : offset + length])
                offset += length
            address, authority, certificate, secret = parts
            split(address.decode())
            tls.expiry(authority), tls.expiry(certificate), tls.private_key(secret)
        except (ValueError, struct.error):
            raise InputError("the token is cut short or altered; copy all of it") from None
        return cls(
            address=address.decode(), authority=authority, certificate=certificate, secret=secret
        )
