"""The findings of `covey doctor`."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from covey.core.errors import InputError, RefusedError
from covey.core.values import Value

_LOW_BYTES, _FULL_BYTES = 2**30, 2**24


class Caution(Exception):  # noqa: N818
    """It works, but someone should know."""


class CheckResult(Value):
    name: str
    verdict: Literal["ok", "warning", "failed"]
    detail: str


def examine(**checks: Callable[[], str]) -> list[CheckResult]:
    """Every check runs, whatever the others find."""
    findings = []
    for name, check in checks.items():
        try:
            findings.append(CheckResult(name=name, verdict="ok", detail=check()))
        except Caution as caution:
            findings.append(CheckResult(name=name, verdict="warning", detail=str(caution)))
        except (InputError, RefusedError, OSError, ValueError) as error:
            findings.append(CheckResult(name=name, verdict="failed", detail=str(error)))
    return findings


def disk(path: Path) -> str:
    free = shutil.disk_usage(path).free
    if free < _LOW_BYTES:
        raise (InputError if free < _FULL_BYTES else Caution)(f"only {free / 1e6:.0f} MB are free")
    return f"{free / 1e9:.0f} GB are free"


def require_private(*paths: Path) -> None:
    for path in paths:
        if path.stat().st_mode & 0o077:
            raise InputError(f"{path}: other users can read it; run chmod 600 on it")
