"""HOST:PORT."""

import re
from ipaddress import ip_address
from typing import Annotated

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
