"""A certificate as a file, in JSON or HTML. Either can be checked with the public key alone."""

import json
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from covey.core.errors import InputError, RefusedError
from covey.core.pages import templates
from covey.core.protocol.identity import sign, verify
from covey.core.system.files import InputFile, parse, read_limited
from covey.core.values import Digest, Value
from covey.server.fleet import Fleet
from covey.server.rights.certificates import ErasureCertificate

MAX_BYTES = 32 * 2**20
_PURPOSE = "erasure certificate"
_LAST_LINE = re.compile(rb"<!-- signed by ([0-9a-f]{64}): ([0-9a-f]{128}) -->\s*\Z")


class SignedCertificate(Value):
    format: Literal[1] = 1
    certificate: dict[str, Any]
    key: Digest  # the ledger's, in hex
    signature: str = Field(pattern=r"^[0-9a-f]{128}$")


def as_json(fleet: Fleet, certificate: ErasureCertificate) -> SignedCertificate:
    fields = certificate.model_dump(mode="json")
    signature = sign(fleet.key("ledger"), _PURPOSE, _canonical(fields))
    return SignedCertificate(
        certificate=fields, key=fleet.public_key("ledger").hex(), signature=signature.hex()
    )


def as_html(fleet: Fleet, certificate: ErasureCertificate) -> bytes:
    """Its last line signs all that comes before it, so no word of the page can be changed."""
    key = fleet.public_key("ledger").hex()
    template = Path(__file__).with_name("certificate.html")
    page = templates.render(template, dict(certificate, key=key)).encode() + b"\n"
    signature = sign(fleet.key("ledger"), _PURPOSE, page)
    return page + f"<!-- signed by {key}: {signature.hex()} -->\n".encode()


def as_file(fleet: Fleet, certificate: ErasureCertificate, format: str) -> bytes:
    """`format` is html or json."""
    if format == "html":
        return as_html(fleet, certificate)
    return as_json(fleet, certificate).model_dump_json(indent=2).encode() + b"\n"


def verify_file(path: InputFile, key: str) -> None:
    """`key` is the ledger's public key in hex, from a source that you trust."""
    if not re.fullmatch("[0-9a-f]{64}", key := key.strip().lower()):
        raise InputError("--key takes 64 hex digits; `covey ledger verify` prints the fleet's")
    data = read_limited(path, MAX_BYTES)
    data = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")  # as mail may leave it
    if last := _LAST_LINE.search(data):
        content, signer, signature = data[: last.start()], last[1].decode(), last[2].decode()
    else:
        signed = parse(SignedCertificate, data, f"{path}: not a signed certificate")
        json.loads(data, object_pairs_hook=_no_key_twice)
        content, signer, signature = _canonical(signed.certificate), signed.key, signed.signature
    if signer != key:
        raise RefusedError(f"{path}: signed by {signer}, not by {key}")
    verify(bytes.fromhex(key), bytes.fromhex(signature), _PURPOSE, content)


def _canonical(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()


def _no_key_twice(pairs: list[tuple[str, Any]]) -> None:
    """A reader might believe the one that was not signed."""
    if len(dict(pairs)) != len(pairs):
        raise RefusedError("the certificate has a field twice, so it was altered")
