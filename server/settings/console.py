"""The [console] table of fleet.toml."""

import ssl
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from covey.core.errors import InputError
from covey.core.system.address import Address, Url, is_loopback, split
from covey.core.values import Value


class Provider(Value):
    """An OpenID Connect provider. The client's secret is in COVEY_OIDC_SECRET."""

    issuer: Url
    client_id: str = Field(min_length=1)


class Console(Value):
    enabled: bool = True
    listen: Address = "127.0.0.1:8472"
    url: Url | None = None  # as browsers reach it, if that is another
    certificate: Path | None = None  # the chain, as PEM; or let a proxy end TLS
    key: Path | None = None  # PEM, if the certificate's file does not hold it
    session_hours: float = Field(default=12.0, gt=0, le=24 * 30)
    oidc: Provider | None = None

    @property
    def origin(self) -> str:
        parts = urlsplit(self.url or f"http{'s' * bool(self.certificate)}://{self.listen}")
        return f"{parts.scheme}://{parts.netloc}"

    def check_certificate(self, fleet: Path) -> None:
        """The console's own process could only log the type of the error."""
        if self.certificate is None:
            return
        chain, key = fleet / self.certificate, fleet / (self.key or self.certificate)
        remedy = "see certificate and key under [console] in fleet.toml"

        def locked() -> str:
            raise InputError(f"{key}: the key has a passphrase; give one without, and {remedy}")

        try:
            chain.read_bytes(), key.read_bytes()
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, locked)
        except ssl.SSLError:
            fault = f"not a PEM certificate whose private key is in {key if self.key else 'it'}"
            raise InputError(f"{chain}: {fault}; {remedy}") from None
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}; {remedy}") from None

    @model_validator(mode="after")
    def _passwords_stay_private(self) -> Self:
        if self.key and not self.certificate:
            raise ValueError("a key needs its certificate")
        if self.url and self.url.rstrip("/").lower() != self.origin.lower():
            raise ValueError("url must have no path, such as https://covey.example.com")
        if not (self.url or is_loopback(split(self.listen)[0])):
            raise ValueError("to listen beyond this machine, give the https url that people open")
        for url in self.origin, self.oidc and self.oidc.issuer:
            if url and not is_private(url):
                raise ValueError(f"{url} would carry secrets in the clear; use https")
        return self


def is_private(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "https" or is_loopback(parts.hostname or "")
