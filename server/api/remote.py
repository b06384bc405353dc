"""Make the calls on another machine, through its console."""

import re
import ssl
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from pydantic import TypeAdapter, ValidationError

from covey.core.errors import InputError, RefusedError, Remedy
from covey.server.api.call import A, Call, Q
from covey.server.console.routing import API
from covey.server.settings.console import is_private

_REMEDY = TypeAdapter(Remedy)
_TIMEOUT = httpx.Timeout(300, connect=10)


class ForbiddenError(InputError):
    """The token lacks a scope."""


class RemoteApi:
    """`authority` is a PEM file of the only authorities to trust. It follows no redirect."""

    def __init__(self, url: str, token: str, authority: Path | None = None) -> None:
        self._url = _origin(url)
        if not re.fullmatch(r"[!-~]+", token := token.strip()):
            raise InputError("set COVEY_TOKEN to a token from the console's Account page")
        self._headers = {"authorization": f"Bearer {token}"}
        try:
            self._trust = ssl.create_default_context(cafile=authority)
        except OSError as error:
            raise InputError(
                f"COVEY_CA: {authority} has no certificates in PEM ({error})"
            ) from None

    def __call__(self, call: Call[Q, A], asked: Q) -> A:
        reply = self._send(call, asked)
        try:
            if reply.is_success:
                return call.gives.model_validate_json(reply.content)
            body = reply.json()
            text, remedy = str(body["error"]), None
            if "remedy" in body:
                text, remedy = str(body["cause"]), _REMEDY.validate_python(body["remedy"])
        except (ValidationError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{self._url} answered with status {reply.status_code}, and not as this version of "
                "Covey's console would; check the address, and that the versions are the same"
            ) from None
        if reply.status_code == 401:
            text = f"{self._url} does not accept COVEY_TOKEN; make another on its Account page"
        raise {403: ForbiddenError, 409: RefusedError}.get(reply.status_code, InputError)(
            text, remedy
        )

    def _send(self, call: Call[Q, A], asked: Q) -> httpx.Response:
        fields, reads = asked.model_dump(mode="json", exclude_unset=True), call.method == "GET"
        try:
            return httpx.request(
                call.method,
                self._url + API + call.path,
                params={k: v for k, v in fields.items() if v is not None} if reads else None,
                json=None if reads else fields,
                headers=self._headers,
                verify=self._trust,
                timeout=_TIMEOUT,
                trust_env=self._url.startswith("https:"),  # a proxy would see a plain token
            )
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            remedy = "check the address, and that `covey serve` runs there"
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                remedy = "for a private authority, set COVEY_CA to its certificate"
            elif not reads and not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                remedy = "it may have been done, so look before you ask again"
            raise InputError(f"no answer from {self._url} ({error}); {remedy}") from None


def _origin(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or "@" in parts.netloc or parts.path.strip("/") or parts.query:
        raise InputError("give the server as https://HOST or https://HOST:PORT, with nothing else")
    if not is_private(origin := f"{parts.scheme}://{parts.netloc}"):
        raise InputError(f"{origin} would carry the token in the clear; use https")
    return origin
