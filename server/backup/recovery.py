"""Bring a restored database up to date, by replaying the vault's journal into it.

`_REPLAYS` lists the steps in order. Each has a transaction of its own, may run again after a crash,
and gives in words the gaps that it could not close.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from sqlalchemy import select

from covey.compliance.ledger.log import Ledger, size
from covey.core.errors import InputError
from covey.core.system import temporary
from covey.core.system.files import parse, remove, write_atomically
from covey.core.values import Value
from covey.server import erasures
from covey.server.access import users
from covey.server.backup import consent_recovery
from covey.server.clips import encrypted_objects
from covey.server.clips.encrypted_objects import ClipId
from covey.server.erasures import scanning
from covey.server.fleet import Fleet
from covey.server.releases import journal as release_journal
from covey.server.rights import losses
from covey.server.robots import folders
from covey.server.robots import journal as robot_journal
from covey.server.rollout import journal as rollout_journal
from covey.server.runs import journal as run_journal
from covey.server.storage import ledger_mirror
from covey.server.storage.ownership import RESTORING
from covey.server.storage.tables.clips import clips, stored_objects
from covey.server.storage.vault import ErasedError

RESTORED = "fleet.restored"
OBJECT_FOLDERS = "policies", "cold", *encrypted_objects.KINDS


class _Progress(Value):
    """In the file that marks a restore as unfinished, so that a second attempt reports them too."""

    format: Literal[1] = 1
    gaps: tuple[str, ...] = ()


def begin(path: Path) -> None:
    """Mark a fleet directory, which cannot then be opened until `recover` has ended."""
    if not (path / RESTORING).exists():
        write_atomically(path / RESTORING, b"", private=True)


def recover(fleet: Fleet) -> list[str]:
    """Replay what the vault has and the database lacks, and give the gaps in words."""
    if fleet.is_served:
        raise InputError(f"{fleet.path}: it is being served; stop `covey serve` first")
    fleet.recovering = True
    marker = fleet.path / RESTORING
    with fleet.reading() as connection:
        count = size(connection)
        shared = min(count, ledger_mirror.count(fleet.vault.path))
        last = [entry.leaf for entry in fleet.ledger(connection).entries(shared - 1, shared)]
    is_older = shared < count and not marker.exists()  # a killed attempt leaves it just behind
    if is_older or not shared or [next(ledger_mirror.read(fleet.vault.path, shared - 1))] != last:
        raise InputError(
            f"{fleet.vault.path}: older than the database, or another fleet's; "
            "a restore needs the vault as it last was, or its mirror"
        )
    if not marker.exists():
        _require_store(fleet)
    begin(fleet.path)
    gaps = list(parse(_Progress, marker.read_bytes() or b"{}", marker).gaps)
    for replay in _REPLAYS:
        with fleet.transaction() as ledger:
            if new := [gap for gap in replay(fleet, ledger) if gap not in gaps]:
                gaps += new
                write_atomically(marker, _Progress(gaps=tuple(gaps)).to_json(), private=True)
    fleet.vault.mend(fleet.transaction)
    temporary.clear(scanning.stray_files(fleet))
    with fleet.transaction() as ledger:
        ledger.append(RESTORED, entries=count, gaps=len(gaps))
    remove(marker)
    fleet.recovering = False
    return gaps


def _require_store(fleet: Fleet) -> None:
    """Recovery destroys the keys of what it cannot find, and a wrong prefix looks empty."""
    with fleet.reading() as connection:
        names = connection.scalars(select(stored_objects.c.name)).all()
    keyed = fleet.vault.with_keys(names) if fleet.settings.store else []
    if keyed and not any(map(fleet.store.keys, OBJECT_FOLDERS)):
        raise InputError(
            f"{fleet.settings.store}: it is empty, but the fleet holds {len(keyed):,} objects; "
            "correct `store` in fleet.toml, or restore from a backup"
        )


def _replay_ledger(fleet: Fleet, ledger: Ledger) -> list[str]:
    count = size(ledger.connection)
    ledger.extend({"leaf": leaf} for leaf in ledger_mirror.read(fleet.vault.path, count))
    later = range(count, size(ledger.connection))
    newer, lost = len(later), ledger.account_for_losses()
    text = f"ledger: {newer} later entries are back as leaves; {lost} entries in all have no body"
    return ([text] if lost else []) + losses.replay(fleet, ledger, later)


def _drop_incomplete_objects(fleet: Fleet, ledger: Ledger) -> list[str]:
    """A clip stays only if its row, its object and its key are all there."""
    connection = ledger.connection
    names = set(connection.scalars(select(stored_objects.c.name)))
    gone = {name for name in names if not _is_readable(fleet, name)}
    rows = {ClipId(*row) for row in connection.execute(select(clips.c.robot, clips.c.sha256))}
    stored = {ClipId(*name.split("/")[1:]) for name in names - gone if name.startswith("clips/")}
    encrypted_objects.drop(
        fleet, connection, gone | encrypted_objects.made_from(connection, rows ^ stored)
    )
    for clip in rows - stored:
        connection.execute(clips.delete().filter_by(**clip._asdict()))
    rowless = set(encrypted_objects.stored(fleet)) - names  # nothing else writes during a restore
    strays = len(gone) + len(rows ^ stored) + encrypted_objects.sweep(fleet, connection, rowless)
    lost = "clips, and what was made from them, and public datasets: any that came later are lost"
    return [lost] if strays else []


def _is_readable(fleet: Fleet, name: str) -> bool:
    try:
        encrypted_objects.read(fleet, name)
    except (ErasedError, encrypted_objects.MissingError):
        return False
    return True


_REPLAYS: tuple[Callable[[Fleet, Ledger], list[str]], ...] = (
    _replay_ledger,
    robot_journal.replay,
    folders.forget_starts,
    users.replay,
    consent_recovery.replay,
    release_journal.replay,
    _drop_incomplete_objects,
    erasures.replay,
    rollout_journal.replay,
    run_journal.replay,
)
