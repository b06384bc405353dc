"""covey rollout."""

from typing import Annotated

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import add_commands, fleet_command, printer
from covey.cli.shared.output import answer, show, table, tell
from covey.core.errors import InputError
from covey.server.api.operations import staging
from covey.server.api.operations.staging import RolloutOutlook, StartRollout
from covey.server.staging.status import RolloutStatus

app = typer.Typer()
_SURE = 0.9


@app.command()
@fleet_command
def start(
    client: ApiClient,
    request: StartRollout,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what the stages could show.")
    ] = False,
) -> None:
    """Give a release to its first robots. The server takes it on from there, or back."""
    expected = RolloutOutlook(outlook=())
    if not request.shadow_only:
        expected = client(staging.outlook, version=request.version, sites=request.sites)
    elif dry_run:
        raise InputError("--dry-run tells of canary and beta, and --shadow-only has neither")
    outlook = expected.model_dump(mode="json")
    for warning in expected.warnings:
        tell("warning", warning)
    if dry_run:
        texts = [
            f"{stage.stage}: {stage.robots} robots and {stage.controls} controls; an equally good "
            f"policy passes {stage.chance:.0%} of the time"
            + (f", likely by day {stage.days}" if stage.days else "")
            for stage in expected.outlook
        ]
        answer(client.as_json, outlook, ". ".join(texts) or "It would have no canary and no beta")
        return
    for stage in expected.outlook:
        if not stage.warning and stage.chance < _SURE:
            doubt = f"an equally good policy passes {stage.stage} {stage.chance:.0%} of the time"
            tell("note", f"{doubt}, and otherwise waits for a person")
    step = client.run(staging.start_rollout, request)
    answer(client.as_json, step.model_dump(mode="json") | outlook, staging.where(step))


add_commands(app, "rollout", staging)


@printer(staging.rollout_status)
def _print_status(status: RolloutStatus) -> None:
    table(
        ("TIME (UTC)", "RELEASE", "STAGE", "ROBOTS", "REASON"),
        (
            (f"{stage.time:%F %R}", stage.version, staging.stage(stage), stage.robots, stage.reason)
            for stage in status.stages
        ),
    )
    if rows := _rows(status):
        print()
        show(rows)


def _rows(status: RolloutStatus) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = []
    if trial := status.trial:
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
    for live in status.production:
        text = (
            f"release {live.step.version} is assigned to {live.assigned} robots; "
            f"of {live.monitored} that are monitored, {live.updated} are updated "
            f"(they report its hash and a success) and {live.reverted} gave it up"
        )
        rows += [("Production", text + (f"; {live.finding.summary}" if live.finding else ""))]
        rows += [("Not updated", f"{name}: {why}") for name, why in live.behind.items()]
    for release in status.predictions.releases:
        text = (
            f"release {release.version}: validation said {100 * release.predicted:+.0f} points, "
            "and "
            f"{release.stage} showed {100 * release.observed:+.0f} "
            f"(standard error {100 * release.error:.0f})"
        )
        rows += [("Prediction", text)]
    if (correlation := status.predictions.correlation) is not None:
        rows += [("Prediction", f"over all of them, the correlation is {correlation:.2f}")]
    return rows
