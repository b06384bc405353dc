"""covey subject."""

from typing import Annotated

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import add_commands, fleet_command
from covey.cli.shared.output import Rows, emit
from covey.compliance.requests.holds import in_words
from covey.server.api.operations import subjects
from covey.server.api.operations.consent import NamedSubject
from covey.server.api.paging import LARGEST_PAGE

app = typer.Typer()


@app.command("show")
@fleet_command
def show_subject(
    client: ApiClient,
    request: NamedSubject,
    views: Annotated[int, typer.Option(min=0, help="How many views to list, up to 10,000.")] = 20,
) -> None:
    """Show their consent, robots and data, who saw it, and the releases that it reached."""
    size = min(max(views, 1), LARGEST_PAGE)
    profile = client(subjects.show_subject, name=request.subject, size=size)
    profile, models = profile.model_copy(update={"views": profile.views[:views]}), profile.models
    consent = "paused: restricted" if profile.restricted else ", ".join(profile.consent) or "none"
    sections = {
        "Subject": [profile.subject],
        "Consent": [consent],
        "Robots": [
            f"{span.robot}, {'as teleoperator ' if span.passing else ''}{in_words(span.period)}"
            for span in profile.spans
        ],
        "Data held": [f"{name}: {count}" for name, count in profile.data.items()],
        f"Views ({profile.views_in_all})": [
            f"{view.time:%F %R} {view.deed}: {view.by or 'no name given'}" for view in profile.views
        ],
        "Recipients": [f"{party.name}: {party.clips} clips" for party in profile.recipients],
        "Runs": [f"{run.run}: {run.privacy or 'no privacy'}" for run in models.runs],
        "All runs together": [str(models.composed_privacy)] if models.runs else [],
        "Runs by public episodes": [str(run) for run in models.runs_by_public_episodes],
        "Releases": [f"{release.version}: {release}" for release in models.releases]
        + list(models.unknown),
        "Requests": [f"{filed.id}: {filed.kind}, {filed.status}" for filed in profile.requests],
        "Holds": [f"{hold.id}: {hold.ground}" for hold in profile.holds],
    }
    rows: Rows = []
    for label, lines in sections.items():
        first, *rest = lines or ["none"]
        rows += [(label, first), *(("", line) for line in rest)]
    emit(client.as_json, profile, rows)


@app.command()
@fleet_command
def tie(client: ApiClient, shift: subjects.Shift) -> None:
    """Record a teleoperator's shift, so that a request of theirs can find it."""
    client.run(subjects.record_shift, shift)
    fields = shift.model_dump(exclude={"period"}) | shift.period.model_dump(mode="json")
    text = f"{shift.subject} is tied to {', '.join(shift.robots)} {in_words(shift.period)}"
    emit(client.as_json, fields, text)


add_commands(app, "subject", subjects)
