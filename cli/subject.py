"""covey subject."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.console import FleetFolder, Json, answer, show
from covey.cli.erasure import Since, Subject, Until, opened, period_of

app = typer.Typer(help="The people whose data the fleet holds.", no_args_is_help=True)


@app.command("show")
def show_subject(
    subject: Subject,
    views: Annotated[int, typer.Option(min=0, help="How many views to list.")] = 20,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Show their consent, robots and data, who saw it, and the releases that it reached."""
    from covey.compliance.requests import holds
    from covey.server.rights import profile

    found = profile.of(opened(fleet), subject, limit=views)
    if as_json:
        print(found.model_dump_json())
        return
    consent = "paused: restricted" if found.restricted else ", ".join(found.consent) or "none"
    sections = {
        "Subject": [found.subject],
        "Consent": [consent],
        "Robots": [
            f"{span.robot}, {'as teleoperator ' * span.passing}{holds.in_words(span.period)}"
            for span in found.spans
        ],
        "Data held": [f"{name}: {count}" for name, count in found.data.items()],
        f"Views ({found.views_in_all})": [
            f"{view.time:%F %R} {view.deed}: {view.by or 'no name given'}" for view in found.views
        ],
        "Recipients": [
            f"{recipient.name}: {recipient.clips} clips" for recipient in found.recipients
        ],
        "Runs": [f"{run.run}: {run.privacy or 'no privacy'}" for run in found.models.runs],
        "All runs together": [str(found.models.composed_privacy)] * bool(found.models.runs),
        "Runs by public episodes": [str(run) for run in found.models.runs_by_public_episodes],
        "Releases": [f"{release.version}: {release}" for release in found.models.releases]
        + list(found.models.unknown),
        "Requests": [
            f"{request.id}: {request.kind}, {request.status}" for request in found.requests
        ],
        "Holds": [f"{hold.id}: {hold.ground}" for hold in found.holds],
    }
    show(
        (label * (not at), line)
        for label, lines in sections.items()
        for at, line in enumerate(lines or ["none"])
    )


@app.command()
def tie(
    subject: Subject,
    robot: Annotated[list[str], typer.Option(metavar="NAME", help="Repeat it for several.")],
    since: Since = None,
    until: Until = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Record a teleoperator's shift, so that a request of theirs can find it."""
    from covey.compliance.requests import filing, holds

    filing.tie(opened(fleet), subject, robot, period := period_of(since, until))
    fields = {"subject": subject, "robots": robot, **period.model_dump(mode="json")}
    answer(as_json, fields, f"{subject} is tied to {', '.join(robot)} {holds.in_words(period)}")


@app.command()
def merge(
    subject: Subject,
    into: Annotated[str, typer.Option(metavar="SUBJECT", help="The spelling that stays.")],
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Make one subject of a person who was entered in two spellings. It cannot be undone."""
    from covey.server.rights import duplicates

    duplicates.merge(opened(fleet), subject, into)
    answer(as_json, {"subject": into, "merged": subject}, f"{subject} is merged into {into}")


@app.command()
def separate(subject: Subject, fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Record that a subject is another person than those whose names look the same."""
    from covey.server.rights import duplicates

    duplicates.separate(opened(fleet), subject)
    answer(as_json, {"subject": subject}, f"{subject} stays a subject of their own")
