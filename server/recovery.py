"""Bring a database from the past up to date with the vault."""

from collections.abc import Callable

from sqlalchemy import select

from covey.compliance.ledger import Ledger, size
from covey.core.errors import InputError
from covey.core.files import remove, write_atomically
from covey.server import consent_memory, erasures, holdings, leaves, rollout, roster_memory
from covey.server.access import users
from covey.server.fleet import RESTORING, Fleet
from covey.server.signing import restoring
from covey.server.tables.clips import clips
from covey.server.tables.clips import holdings as held
from covey.server.training import memory as run_memory
from covey.server.vault import ErasedError


def recover(fleet: Fleet) -> list[str]:
    """Gives the gaps, in words. Until it has ended the fleet cannot be opened."""
    if fleet.is_served:
        raise InputError(f"{fleet.path}: it is being served; stop `covey serve` first")
    fleet.recovering, gaps = True, []
    with fleet.reading() as connection:
        count = size(connection)
        last = [each.leaf for each in fleet.ledger(connection).entries(count - 1, count)]
    if (
        leaves.count(fleet.vault.path) < count
        or [next(leaves.read(fleet.vault.path, count - 1))] != last
    ):
        raise InputError(
            f"{fleet.vault.path}: older than the database, or another fleet's; "
            "a restore needs the vault as it last was, or its mirror"
        )
    write_atomically(fleet.path / RESTORING, b"")
    for hook in _HOOKS:
        with fleet.transaction() as ledger:
            gaps += hook(fleet, ledger)
    with fleet.transaction() as ledger:
        ledger.append("fleet.restored", entries=count, gaps=len(gaps))
        fleet.vault.mend()
    remove(fleet.path / RESTORING)
    fleet.recovering = False
    return gaps


def _mend_ledger(fleet: Fleet, ledger: Ledger) -> list[str]:
    count = size(ledger.connection)
    ledger.extend({"leaf": leaf} for leaf in leaves.read(fleet.vault.path, count))
    newer, lost = size(ledger.connection) - count, ledger.account_for_losses()
    text = f"ledger: {newer} later entries are back as leaves; {lost} entries in all have no body"
    return [text] if lost else []


def _mend_holdings(fleet: Fleet, ledger: Ledger) -> list[str]:
    """A clip stays only if its row, its object and its key are all there."""
    connection = ledger.connection
    names = set(connection.scalars(select(held.c.name)))
    gone = {name for name in names if not _is_readable(fleet, name)}
    rows = {
        holdings.ClipId(*row) for row in connection.execute(select(clips.c.robot, clips.c.sha256))
    }
    stored = {
        holdings.ClipId(*name.split("/")[1:]) for name in names - gone if name.startswith("clips/")
    }
    holdings.drop(fleet, connection, gone | holdings.made_from(connection, rows ^ stored))
    for clip in rows - stored:
        connection.execute(clips.delete().filter_by(**clip._asdict()))
    rowless = set(holdings.stored(fleet)) - names  # nothing else writes during a restore
    strays = len(gone) + len(rows ^ stored) + holdings.sweep(fleet, connection, rowless)
    lost = "clips, and what was made from them, and public datasets: any that came later are lost"
    return [lost] if strays else []


def _is_readable(fleet: Fleet, name: str) -> bool:
    try:
        holdings.read(fleet, name)
    except ErasedError:
        return False
    return True


_HOOKS: tuple[Callable[[Fleet, Ledger], list[str]], ...] = (
    _mend_ledger,
    roster_memory.after_restore,
    users.after_restore,
    consent_memory.after_restore,
    restoring.after_restore,
    _mend_holdings,
    erasures.after_restore,
    rollout.after_restore,
    run_memory.after_restore,
)
