"""Checked network addresses for settings: HOST:PORT, and URLs."""

import re
from ipaddress import ip_address
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

_FORM = re.compile(r"(?:\[([0-9A-Fa-f:.]{2,45})\]|([A-Za-z0-9][A-Za-z0-9._-]{0,252})):([0-9]{1,5})")


def split(address: str) -> tuple[str, int]:
    if not (match := _FORM.fullmatch(address)) or not 0 < int(match[3]) < 2**16:
        raise ValueError("write HOST:PORT, such as fleet.example.com:8470")
    return match[1] or match[2], int(match[3])


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _checked(address: str) -> str:
    split(address)
    return address


Address = Annotated[str, AfterValidator(_checked)]


def _checked_url(url: str) -> str:
    parts = urlsplit(url)
    plain = url.isascii() and url.isprintable() and " " not in url
    if not (plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0):
        raise ValueError("write a URL, such as https://chat.example.com/hooks/fleet")
    return url


Url = Annotated[str, AfterValidator(_checked_url)]
