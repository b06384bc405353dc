"""covey backup and covey restore."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.options import FleetFolder, Json
from covey.cli.shared.output import answer, progress_bars, show
from covey.cli.shared.target import local_only


@local_only("no token may copy the whole fleet")
def backup(
    out: Annotated[Path, typer.Option(metavar="FILE", dir_okay=False, help="A new file.")],
    vault_mirror: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new folder on another disk; it is needed only once."),
    ] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Write the fleet into one encrypted file, which only its vault opens."""
    from covey.server import backup
    from covey.server.fleet import Fleet

    opened = Fleet(fleet)
    with progress_bars() as progress:
        made = backup.backup(opened, out, progress, vault_mirror=vault_mirror)
    fields = {"file": out, "time": made.time, "entries": made.entries}
    answer(as_json, fields, f"Wrote {out}, with {made.entries} ledger entries")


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
    from covey.server import backup
    from covey.server.backup import recovery
    from covey.server.fleet import Fleet

    if file and vault:
        with progress_bars() as progress:
            done = backup.restore(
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
        done = backup.Restored(taken=None, gaps=tuple(gaps))
    if as_json:
        print(done.model_dump_json())
        return
    rows = [("Restored", str(fleet)) if done.kept else ("Rehearsed", f"{file} restores")]
    rows += [("Gap", gap) for gap in done.gaps]
    if take_over:
        rows.append(("Mirror", f"{vault}; delete every other copy of the vault, and the old fleet"))
    elif file:
        rows.append(("Kept", "nothing; to restore for good, add --take-over and --fleet DIR"))
    show(rows)
