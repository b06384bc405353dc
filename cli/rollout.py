"""covey rollout."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey.cli.console import FleetFolder, Json, answer, show, table, tell
from covey.cli.desk import ApiClient, Server
from covey.core.errors import InputError

if TYPE_CHECKING:
    from covey.server.staging.status import RolloutStatus

app = typer.Typer(help="Roll a release out in stages.", no_args_is_help=True)

Sites = Annotated[
    list[str] | None, typer.Option("--site", metavar="SITE", help="Only there. Repeat it for more.")
]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="For the ledger, where it is public.")]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who decided, for the ledger.")]
_LARGEST = 2**31 - 1
_SURE = 0.9


@app.command()
def start(
    context: typer.Context,
    version: Annotated[int, typer.Argument(min=1, max=_LARGEST)],
    sites: Sites = None,
    shadow: Annotated[bool, typer.Option("--shadow", help="Let it only propose at first.")] = False,
    shadow_only: Annotated[bool, typer.Option("--shadow-only", help="And end there.")] = False,
    approve: Annotated[
        str | None,
        typer.Option(metavar="REASON", help="Waive the proof where the fleet cannot give it."),
    ] = None,
    anyway: Annotated[
        bool, typer.Option("--anyway", help="Start without that, and decide when it is needed.")
    ] = False,
    again: Annotated[
        str | None, typer.Option(metavar="REASON", help="Try a policy that was rolled back.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what the stages could show.")
    ] = False,
    by: By = None,
    fleet: FleetFolder = Path(),
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Give a release to its first robots. The server takes it on from there, or back."""
    from covey.server.api import staging

    desk, found = ApiClient(context, fleet, server), staging.RolloutOutlook(outlook=())
    if not shadow_only:
        found = desk(staging.outlook, version=version, sites=sites)
    elif dry_run:
        raise InputError("--dry-run tells of canary and beta, and --shadow-only has neither")
    outlook = found.model_dump(mode="json")
    for warning in found.warnings:
        tell("warning", warning)
    if dry_run:
        texts = [
            f"{stage.stage}: {stage.robots} robots and {stage.controls} controls; an equally good "
            f"policy passes {stage.chance:.0%} of the time"
            + f", likely by day {stage.days}"
            * bool(stage.days)
            for stage in found.outlook
        ]
        answer(as_json, outlook, ". ".join(texts) or "It would have no canary and no beta")
        return
    for stage in found.outlook:
        if not stage.warning and stage.chance < _SURE:
            doubt = f"an equally good policy passes {stage.stage} {stage.chance:.0%} of the time"
            tell("note", f"{doubt}, and otherwise waits for a person")
    step = desk(
        staging.start_rollout,
        version=version,
        sites=sites,
        shadow=shadow,
        shadow_only=shadow_only,
        approve=approve,
        anyway=anyway,
        again=again,
        by=by,
    )
    answer(as_json, step.model_dump(mode="json") | outlook, staging.where(step))


@app.command()
def status(
    context: typer.Context,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many stages to list.")] = 20,
    fleet: FleetFolder = Path(),
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Show each stage and why it was entered, and what the one on trial still needs."""
    from covey.server.api import staging

    found = ApiClient(context, fleet, server)(staging.rollout_status, limit=limit)
    if as_json:
        print(found.model_dump_json())
        return
    table(
        ("TIME (UTC)", "RELEASE", "STAGE", "ROBOTS", "REASON"),
        (
            (f"{stage.time:%F %R}", stage.version, staging.stage(stage), stage.robots, stage.reason)
            for stage in found.stages
        ),
    )
    if rows := _rows(found):
        print()
        show(rows)


@app.command()
def approve(
    context: typer.Context,
    waive: Annotated[
        list[str] | None,
        typer.Option(metavar="evidence|missing|concerns", help="Go on without it. Repeatable."),
    ] = None,
    reason: Reason = "",
    by: By = None,
    fleet: FleetFolder = Path(),
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Agree to the end of the stage on trial."""
    from covey.server.api import staging
    from covey.server.staging.judge import Waiver

    if unknown := set(waive or ()) - set(Waiver):
        raise InputError(f"--waive {min(unknown)}: choose from {', '.join(Waiver)}")
    step = ApiClient(context, fleet, server)(staging.approve, reason=reason, waive=waive, by=by)
    text = staging.where(step) + f". It still needs {'; '.join(step.needs)}" * bool(step.needs)
    answer(as_json, step.model_dump(mode="json"), text)


@app.command()
def pause(
    context: typer.Context,
    reason: Reason = "",
    by: By = None,
    fleet: FleetFolder = Path(),
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Hold the stage on trial where it is. Harm still rolls it back."""
    from covey.server.api import staging

    step = ApiClient(context, fleet, server)(staging.pause, reason=reason, by=by)
    answer(
        as_json,
        step.model_dump(mode="json"),
        staging.where(step) + ", and paused" * (not step.settled),
    )


@app.command()
def resume(
    context: typer.Context,
    reason: Reason = "",
    by: By = None,
    fleet: FleetFolder = Path(),
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Let a paused rollout go on."""
    from covey.server.api import staging

    step = ApiClient(context, fleet, server)(staging.resume, reason=reason, by=by)
    answer(as_json, step.model_dump(mode="json"), staging.where(step))


@app.command()
def rollback(
    context: typer.Context,
    version: Annotated[
        int | None, typer.Argument(min=1, max=_LARGEST, help="[default: the latest rollout's]")
    ] = None,
    sites: Sites = None,
    reason: Reason = "",
    by: By = None,
    fleet: FleetFolder = Path(),
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Take robots off a release that is on trial or in production."""
    from covey.server.api import staging

    desk = ApiClient(context, fleet, server)
    step = desk(staging.roll_back, version=version, reason=reason, sites=sites, by=by)
    answer(as_json, step.model_dump(mode="json"), staging.where(step))


def _rows(found: "RolloutStatus") -> list[tuple[str, object]]:
    from covey.server.api import staging

    rows: list[tuple[str, object]] = []
    if trial := found.trial:
        paused, decision = ", paused" * trial.paused, trial.decision
        rows += [
            ("On trial", f"{staging.where(trial.step)} beside {trial.controls} controls{paused}")
        ]
        rows += [("Verdict", f"{decision.verdict}: {decision.reason}")]
        rows += [("Needs", need) for need in decision.needs]
        rows += [("Missing", f"{name}: {why}") for name, why in trial.missing.items()]
        rows += [("Missing", f"{trial.erased} erased")] * bool(trial.erased)
        if trial.looks and (count := trial.looks[-1].finding.interventions):
            rows += [("Takeovers", f"{count.expected:.2f} to {count.observed:.2f} an episode")]
        if trial.looks and (factor := trial.looks[-1].finding.energy_factor):
            rows += [("Energy", f"{factor:.2f} times the old policy's")]
        rows += [
            (
                act.kind.capitalize(),
                f"{act.stage}{f', by {act.by}' * bool(act.by)}: {act.reason}",
            )
            for act in trial.acts
        ]
    for its in found.production:
        text = (
            f"release {its.step.version} is assigned to {its.assigned} robots; of {its.monitored} "
            f"that are monitored, {its.updated} are updated (they report its hash and a success) "
            f"and {its.reverted} gave it up"
        )
        rows += [("Production", text + (f"; {its.finding.summary}" if its.finding else ""))]
        rows += [("Not updated", f"{name}: {why}") for name, why in its.behind.items()]
    for release in found.predictions.releases:
        text = (
            f"release {release.version}: validation said {100 * release.predicted:+.0f} points, "
            "and "
            f"{release.stage} showed {100 * release.observed:+.0f} "
            f"(standard error {100 * release.error:.0f})"
        )
        rows += [("Prediction", text)]
    if (correlation := found.predictions.correlation) is not None:
        rows += [("Prediction", f"over all of them, the correlation is {correlation:.2f}")]
    return rows
