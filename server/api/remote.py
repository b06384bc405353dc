"""Run operations on another machine, through its console."""

import json
import re
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import httpx
from pydantic import TypeAdapter

from covey.core.errors import InputError, RefusedError, Remedy
from covey.server.api.caller import ForbiddenError
from covey.server.api.operation import API, RESULT_HEADER, Operation, Q, R
from covey.server.api.parameters import MAX_REQUEST_BYTES, Upload
from covey.server.settings.console import is_private

_REMEDY = TypeAdapter(Remedy)
_ERRORS = {403: ForbiddenError, 409: RefusedError}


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

    def run(self, operation: Operation[Q, R], request: Q, out: BinaryIO | None = None) -> R:
        """`out` receives the file, if the operation gives one."""
        with self._reply(operation, request) as reply:
            if reply.is_success and out:
                out.writelines(reply.iter_bytes())
            body = (
                reply.headers.get(RESULT_HEADER, "") if reply.is_success and out else reply.read()
            )
        try:
            if reply.is_success:
                return operation.gives.model_validate_json(body)
            fields = json.loads(body)
            cause, remedy = str(fields["error"]), None
            faults = [str(fault) for fault in fields.get("faults", ())]
            if "remedy" in fields:
                cause, remedy = str(fields["cause"]), _REMEDY.validate_python(fields["remedy"])
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self._url} answered with status {reply.status_code}, and not as this version of "
                "Covey's console would; check the address, and that the versions are the same"
            ) from None
        if reply.status_code == 401:
            cause = f"{self._url} does not accept COVEY_TOKEN; make another on its Account page"
        error = _ERRORS.get(reply.status_code, InputError)(cause, remedy)
        if isinstance(error, InputError):
            error.faults = faults
        raise error

    @contextmanager
    def _reply(self, operation: Operation[Q, R], request: Q) -> Iterator[httpx.Response]:
        try:
            with ExitStack() as stack:
                client = httpx.Client(
                    headers=self._headers,
                    verify=self._trust,
                    timeout=httpx.Timeout(300, connect=10, read=None if operation.slow else 300),
                    trust_env=self._url.startswith("https:"),  # a proxy would see a plain token
                )
                url = self._url + API + operation.path
                message = stack.enter_context(client).build_request(
                    operation.method, url, **_encoded(operation, request, stack)
                )
                if int(message.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
                    raise InputError(
                        f"a server takes at most {MAX_REQUEST_BYTES:,} bytes in a request; "
                        "send a smaller file, or run this beside the fleet directory"
                    )
                yield stack.enter_context(closing(client.send(message, stream=True)))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            remedy = "check the address, and that `covey serve` runs there"
            was_sent = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                remedy = "for a private authority, set COVEY_CA to its certificate"
            elif was_sent and operation.method != "GET":
                remedy = "it may have been done, so look before you ask again"
            raise InputError(f"no answer from {self._url} ({error}); {remedy}") from None


def _encoded(operation: Operation[Q, R], request: Q, stack: ExitStack) -> dict[str, Any]:
    """A request as httpx takes it. `stack` closes its files."""
    files = {
        name: (value.name, stack.enter_context(value.source.open("rb")))
        for name, value in request
        if isinstance(value, Upload) and isinstance(value.source, Path)
    }
    fields = request.model_dump(mode="json", exclude_unset=True, exclude=set(files))
    given = {name: value for name, value in fields.items() if value is not None}
    if not operation.has_body:
        return {"params": given}
    return {"data": given, "files": files} if operation.takes_files else {"json": fields}


def _origin(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.netloc or parts.path.strip("/") or parts.query:
        raise InputError("give the server as https://HOST or https://HOST:PORT, with nothing else")
    if not is_private(origin := f"{parts.scheme}://{parts.netloc}"):
        raise InputError(f"{origin} would carry the token in the clear; use https")
    return origin
