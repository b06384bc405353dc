"""covey robot."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.options import Dataset, Episodes, Json, RobotFolder
from covey.cli.shared.output import Rows, emit, print_json, progress_bars, table, warn
from covey.core.protocol.consent import Purpose

app = typer.Typer()


@app.command()
def enroll(
    token: Annotated[
        str, typer.Argument(help="From `covey fleet invite`; - reads standard input.")
    ],
    folder: RobotFolder = Path(),
    as_json: Json = False,
) -> None:
    """Make the robot's keys, join the fleet, and install its policy."""
    from covey.client import enrolment

    robot = enrolment.enroll(sys.stdin.read(2**16) if token == "-" else token, folder)
    server, active = robot.directory.settings.server, robot.slots.active
    fields = {"robot": robot.name, "server": server, "release": active and active.version}
    text = f"{robot.name} is enrolled at {server}. Next: covey robot run --dir {folder}"
    emit(as_json, fields, text)


@app.command()
def run(
    folder: RobotFolder = Path(),
    assume_ready: Annotated[
        bool,
        typer.Option("--assume-ready", help="Take it that unknown conditions hold. For trials."),
    ] = False,
) -> None:
    """Run the robot's service until Ctrl-C. The log goes to standard error, as JSON lines."""
    from covey.core.system import processes, service_log

    stop = processes.until_signalled()
    from covey.client import service

    service_log.start("robot", private=True)
    service.run(folder, stop, (lambda: service.READY) if assume_ready else None)


@app.command()
def status(folder: RobotFolder = Path(), as_json: Json = False) -> None:
    """Say whether the robot is training, and if not, why."""
    from covey.client.status import status

    now = status(folder)
    waiting = "{items} items, {bytes:,} bytes; {sent_today:,} bytes sent today".format(**now.outbox)
    spent = now.epsilon_spent
    rows: Rows = [
        ("Robot", f"{now.name}, at {now.server}"),
        ("Training", "yes" if now.training else "no"),
        *(("  because", reason) for reason in now.reasons),
        *(("Problem", problem) for problem in now.problems if problem not in now.reasons),
        ("Checked in", f"{now.checked_in:%F %T} UTC" if now.checked_in else "not yet"),
        ("Consent", ", ".join(now.consent) or "none"),
        ("Release", f"{now.release}, for {now.servos}" if now.release else "none"),
        ("Episodes", f"{now.episodes}, of which {now.episodes_unspent} have their whole budget"),
        ("Budget", "lost" if spent is None else f"epsilon {spent:.3g} spent at most"),
        ("Outbox", waiting),
    ]
    emit(as_json, now, rows)


@app.command("import")
def import_dataset(
    dataset: Dataset,
    folder: RobotFolder = Path(),
    episodes: Episodes = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="When their recording began: a date, or a time with its zone. Needed if consent "
            "has ever had a gap on this robot.",
        ),
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="When it ended.")] = None,
    as_json: Json = False,
) -> None:
    """Put a dataset's episodes on the robot as demonstrations, checked against its policy."""
    from covey.client.demonstrations import import_demonstrations
    from covey.core.data.periods import read_period

    period = None if since is None and until is None else read_period(since, until)
    with progress_bars() as progress:
        imported = import_demonstrations(
            dataset, folder, episodes=episodes, period=period, progress=progress
        )
    warn(*imported.warnings)
    emit(
        as_json,
        imported,
        f"Demonstrations added: {imported.added:,}. Already there: {imported.already_there:,}. "
        f"The robot keeps each for {imported.keep_days} days from when it was added.",
    )


@app.command()
def withdraw(
    purposes: Annotated[
        list[Purpose] | None,
        typer.Option("--purpose", case_sensitive=False, help="Repeat it for each. All, if none."),
    ] = None,
    folder: RobotFolder = Path(),
    as_json: Json = False,
) -> None:
    """End the consent of this robot's subjects: here at once, and on the server when it can."""
    from covey.client import withdrawal
    from covey.client.directory import RobotDirectory
    from covey.core.system.clock import SystemClock

    directory, ended = RobotDirectory(folder), sorted(set(purposes or Purpose))
    withdrawal.withdraw(directory, SystemClock(), ended)
    delivered, left = withdrawal.deliver(directory), sorted(directory.state.consent)
    server = "The server has it" if delivered else "`covey robot run` tells the server when it can"
    text = (
        f"Withdrawn: {', '.join(ended)}. Still allowed: {', '.join(left) or 'nothing'}. {server}."
    )
    emit(as_json, {"withdrawn": ended, "consent": left, "delivered": delivered}, text)


@app.command("new-budget")
def new_budget(folder: RobotFolder = Path(), as_json: Json = False) -> None:
    """Replace a lost privacy budget. The episodes that were recorded until now are retired."""
    from covey.client.robot import Robot
    from covey.core.system.clock import SystemClock

    robot = Robot(folder, clock := SystemClock())
    names = [log.id for log in robot.episodes.logs()]
    robot.session.budget.replace_lost(names, clock.now())
    text = f"Episodes retired: {len(names):,}. Those that are recorded from now on have a budget."
    emit(as_json, {"retired": len(names)}, text)


@app.command("clear-conflict")
def clear_conflict(
    out: Annotated[Path, typer.Option(help="A new folder for the two checkpoints.")],
    folder: RobotFolder = Path(),
    as_json: Json = False,
) -> None:
    """Save the robot's proof that the ledger was rewritten, and let it train and send again."""
    from covey.client.consent import ledger_monitor
    from covey.client.directory import RobotDirectory

    ledger_monitor.clear_conflict(RobotDirectory(folder), out)
    text = f"Give {out} to the privacy officer. The robot now follows the ledger as it is."
    emit(as_json, {"proof": str(out)}, text)


@app.command()
def sent(folder: RobotFolder = Path(), as_json: Json = False) -> None:
    """List all that has left the robot. Routine messages that repeat are listed once an hour."""
    from covey.client import door

    entries = list(door.sent(folder))
    if as_json:
        print_json({"sent": entries, "bytes": sum(entry["bytes"] for entry in entries)})
        return
    rows = [
        (entry["time"], entry["kind"], entry["purpose"], entry["bytes"], _brief(entry["content"]))
        for entry in entries
    ]
    table(("TIME", "KIND", "CONSENT", "BYTES", "CONTENT"), rows)


def _brief(content: dict[str, object] | None) -> str:
    fields = (content or {}).items()
    return ", ".join(
        f"{name} {str(value)[:20]}"
        for name, value in fields
        if name != "format" and value is not None
    )
