"""Keep the ledger's checkpoint, and check each day that the ledger has only grown since."""

from datetime import datetime

from covey.client.directory import RobotDirectory
from covey.core import merkle
from covey.core.checkpoint import Checkpoint, Growth, growth_path
from covey.core.errors import RefusedError
from covey.core.files import parse, write_atomically
from covey.core.gateway import Downloads

KEPT = "checkpoint.txt"
CONFLICT = "checkpoint-conflict.txt"  # with the one that is kept, it is evidence for an auditor


def follow_ledger(directory: RobotDirectory, gateway: Downloads, now: datetime) -> None:
    if directory.state.witnessed == now.date():
        return
    key, kept = directory.enrolment.ledger_key, directory.path / KEPT
    old = Checkpoint.verified(kept.read_text("utf-8"), key) if kept.exists() else None
    path = growth_path(old.size if old else 0)
    growth = parse(Growth, gateway.download(path) or b"", path)
    new = Checkpoint.verified(growth.checkpoint, key)
    if old and not merkle.extends(new.size, new.root, old.size, old.root, growth.proof):
        write_atomically(directory.path / CONFLICT, growth.checkpoint.encode())
        raise RefusedError(
            f"the server's ledger does not begin with the {old.size} entries that it had; "
            f"give {KEPT} and {CONFLICT} to the privacy officer"
        )
    write_atomically(kept, growth.checkpoint.encode())
    directory.update_state(witnessed=now.date())
