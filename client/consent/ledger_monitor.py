"""Keep the ledger's checkpoint, and check each day that the ledger has only grown since.

A robot that has proof of the opposite neither trains nor sends until a person clears the conflict.
It still withdraws, erases and takes releases.
"""

from datetime import datetime
from pathlib import Path

from covey.client.directory import RobotDirectory
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.gateway import Download
from covey.core.system.files import parse, refuse_existing, write_atomically
from covey.core.transparency import merkle
from covey.core.transparency.signed_tree_head import Checkpoint, Growth, growth_path

KEPT = "checkpoint.txt"
CONFLICT = "checkpoint-conflict.txt"  # with the one that is kept, it is evidence for an auditor
PAUSED = (
    "the server's ledger does not begin with the entries that it had, so the robot neither trains "
    "nor sends; `covey robot clear-conflict --out FOLDER` saves the proof for the privacy officer, "
    "and lets it go on"
)


def follow_ledger(directory: RobotDirectory, download: Download, now: datetime) -> None:
    if has_conflict(directory):
        raise RefusedError(PAUSED)
    if directory.state.witnessed == now.date():
        return
    key, kept = directory.enrolment.ledger_key, directory.path / KEPT
    old = Checkpoint.verified(kept.read_text("utf-8"), key) if kept.exists() else None
    path = growth_path(old.size if old else 0)
    growth = parse(Growth, download(path, 0) or b"", path)
    new = Checkpoint.verified(growth.checkpoint, key)
    if old and not merkle.extends(new.size, new.root, old.size, old.root, growth.proof):
        directory.spares.write(directory.path / CONFLICT, growth.checkpoint.encode())
        raise RefusedError(PAUSED)
    directory.spares.write(kept, growth.checkpoint.encode())
    directory.update_state(witnessed=now.date())


def has_conflict(directory: RobotDirectory) -> bool:
    return (directory.path / CONFLICT).exists()


def clear_conflict(directory: RobotDirectory, out: Path) -> None:
    """Move both checkpoints into a new folder. The robot then starts from the ledger as it is."""
    if not has_conflict(directory):
        raise InputError(f"{directory.path}: it has no conflict with the ledger")
    refuse_existing(out)
    evidence = [path for name in (KEPT, CONFLICT) if (path := directory.path / name).exists()]
    for path in evidence:
        write_atomically(out / path.name, path.read_bytes())
    with directory.locked():
        for path in evidence:
            directory.spares.remove(path)
