"""covey backup and covey restore."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.options import FleetFolder, Json, OutFile
from covey.cli.shared.output import Rows, emit, progress_bars
from covey.cli.shared.target import local_only
from covey.server import backup
from covey.server.backup import recovery
from covey.server.fleet import Fleet


@local_only("no token may copy the whole fleet")
def back_up(
    out: OutFile,
    vault_mirror: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new folder on another disk; it is needed only once."),
    ] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Write the fleet into one encrypted file, which only its vault opens."""
    with progress_bars() as progress:
        written = backup.backup(Fleet(fleet), out, progress, vault_mirror=vault_mirror)
    fields = {"file": out, "time": written.time, "entries": written.entries}
    emit(as_json, fields, f"Wrote {out}, with {written.entries} ledger entries")


@local_only("it needs the vault, and rebuilds the fleet directory")
def restore(
    file: Annotated[
        Path | None,
        typer.Argument(help="A backup. Without one, mend a database that was put back by hand."),
    ] = None,
    vault: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The vault as it last was, or its mirror.")
    ] = None,
    database: Annotated[
        str | None, typer.Option(metavar="URL", help="An empty PostgreSQL database, not SQLite.")
    ] = None,
    store: Annotated[str | None, typer.Option(metavar="URL", help="S3, not a folder.")] = None,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Keep the result, and retire the old fleet.")
    ] = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Rehearse a restore, or with --take-over restore into a new fleet directory.

    Erased data and withdrawn consent stay gone.
    """
    if file and vault:
        with progress_bars() as progress:
            restored = backup.restore(
                file,
                fleet,
                vault,
                database=database,
                store=store,
                take_over=take_over,
                progress=progress,
            )
    elif file or vault or database or store or take_over:
        raise typer.BadParameter("a restore from a backup needs both FILE and --vault")
    else:
        gaps = recovery.recover(Fleet(fleet, recovering=True))
        restored = backup.Restored(taken=None, gaps=tuple(gaps))
    rows: Rows = [("Restored", str(fleet)) if restored.kept else ("Rehearsed", f"{file} restores")]
    rows += [("Gap", gap) for gap in restored.gaps]
    if take_over:
        rows.append(("Mirror", f"{vault}; delete every other copy of the vault, and the old fleet"))
    elif file:
        rows.append(("Kept", "nothing; to restore for good, add --take-over and --fleet DIR"))
    emit(as_json, restored, rows)
