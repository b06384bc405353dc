"""Check an audit pack alone. Its ledger holds the hashes of its reports."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from covey.compliance import exports
from covey.compliance.ledger.verification import VerifiedLedger
from covey.core.errors import InputError, RefusedError
from covey.core.system.files import file_sha256
from covey.core.system.progress import Progress, silent
from covey.core.values import sha256

KIND = "report.audit"
LEDGER, KEY, CHECKPOINT = "ledger.jsonl", "key.txt", "checkpoint.txt"


def verify(
    folder: Path, key: str | None = None, earlier: Path | None = None, progress: Progress = silent
) -> VerifiedLedger:
    """Without `key` or `earlier`, this shows only that the pack agrees with its own key."""
    if not (folder / LEDGER).is_file():
        raise InputError(f"{folder}: it has no {LEDGER}; name a folder from `covey report audit`")
    verified = exports.verify_export(folder / LEDGER, key, earlier, progress)
    if KIND not in verified.kinds or not (reports := _reports(folder)):
        raise RefusedError(f"{folder / LEDGER}: it records no audit pack")
    expected_texts = {KEY: f"{verified.key}\n", CHECKPOINT: checkpoint_of(folder)}
    digests = reports | {name: sha256(text.encode()) for name, text in expected_texts.items()}
    present = {file.name: file for file in folder.glob("[!.]*") if file.name != LEDGER}
    faults = [f"{name} is missing" for name in digests if name not in present]
    for name, path in sorted(present.items()):
        if name not in digests:
            faults.append(f"{name} is no part of the pack")
        elif not path.is_file() or file_sha256(path) != digests[name]:
            faults.append(f"{name} was altered")
    if faults:
        raise RefusedError(f"{folder}: {'; '.join(faults)}")
    return verified


def checkpoint_of(folder: Path) -> str:
    return str(next(_lines(folder))["checkpoint"])


def _reports(folder: Path) -> dict[str, str]:
    """Of the last pack. The ledger has been verified."""
    body = None
    for entry in _lines(folder):
        if "leaf" in entry and json.loads(entry["leaf"])["kind"] == KIND:
            body = entry.get("body")
    return dict(json.loads(body).get("files", {})) if body else {}


def _lines(folder: Path) -> Iterator[dict[str, Any]]:
    with (folder / LEDGER).open(encoding="utf-8-sig") as file:
        yield from (json.loads(line) for line in file if line.strip())
