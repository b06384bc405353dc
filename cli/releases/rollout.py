"""covey rollout."""

from typing import Annotated

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import add_commands, fleet_command, printer
from covey.cli.shared.output import Rows, emit, json_fields, notify, show, table, warn
from covey.core.errors import InputError
from covey.server.api.operations import staging
from covey.server.api.operations.staging import RolloutPower, StartRollout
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
    expected = RolloutPower(outlook=())
    if not request.shadow_only:
        expected = client(staging.analyse_power, version=request.version, sites=request.sites)
    elif dry_run:
        raise InputError("--dry-run is about canary and beta, and --shadow-only has neither")
    warn(*expected.warnings)
    if dry_run:
        texts = [
            f"{stage.stage}: {stage.robots} robots and {stage.controls} controls; an equally good "
            f"policy passes {stage.chance:.0%} of the time"
            + (f", likely by day {stage.days}" if stage.days else "")
            for stage in expected.outlook
        ]
        emit(client.as_json, expected, ". ".join(texts) or "It would have no canary and no beta")
        return
    for stage in expected.outlook:
        if not stage.warning and stage.chance < _SURE:
            doubt = f"an equally good policy passes {stage.stage} {stage.chance:.0%} of the time"
            notify("note", f"{doubt}, and otherwise waits for a person")
    step = client.run(staging.start_rollout, request)
    emit(client.as_json, json_fields(step, outlook=expected.outlook), staging.step_in_words(step))


add_commands(app, "rollout", staging)


@printer(staging.rollout_status)
def _print_status(status: RolloutStatus) -> None:
    stages = [
        (f"{step.time:%F %R}", step.version, staging.stage_in_words(step), step.robots, step.reason)
        for step in status.stages
    ]
    table(("TIME (UTC)", "RELEASE", "STAGE", "ROBOTS", "REASON"), stages)
    if rows := _rows(status):
        print()
        show(rows)


def _rows(status: RolloutStatus) -> Rows:
    rows: Rows = []
    if trial := status.trial:
        paused, decision = ", paused" if trial.paused else "", trial.decision
        step = staging.step_in_words(trial.step)
        rows += [("On trial", f"{step} beside {trial.controls} controls{paused}")]
        rows += [("Verdict", f"{decision.verdict}: {decision.reason}")]
        rows += [("Needs", need) for need in decision.needs]
        rows += [("Missing", f"{name}: {why}") for name, why in trial.missing.items()]
        if trial.erased:
            rows += [("Missing", f"{trial.erased} erased")]
        if trial.looks and (count := trial.looks[-1].finding.interventions):
            rows += [("Takeovers", f"{count.expected:.2f} to {count.observed:.2f} an episode")]
        if trial.looks and (factor := trial.looks[-1].finding.energy_factor):
            rows += [("Energy", f"{factor:.2f} times the old policy's")]
        for act in trial.acts:
            by = f", by {act.by}" if act.by else ""
            rows += [(act.kind.capitalize(), f"{act.stage}{by}: {act.reason}")]
    for live in status.production:
        text = (
            f"release {live.step.version} is assigned to {live.assigned} robots; "
            f"of {live.monitored} that are monitored, {live.updated} are updated "
            f"(they report its hash and a success) and {live.reverted} gave it up"
        )
        rows += [("Production", text + (f"; {live.finding.summary}" if live.finding else ""))]
        rows += [("Not updated", f"{name}: {why}") for name, why in live.behind.items()]
    rows += [("Passed over", f"{name}, by {why}") for name, why in status.passed_over.items()]
    for release in status.predictions.releases:
        text = (
            f"release {release.version}: validation said {100 * release.predicted:+.0f} points, "
            f"and {release.stage} showed {100 * release.observed:+.0f} "
            f"(standard error {100 * release.error:.0f})"
        )
        rows += [("Prediction", text)]
    if (correlation := status.predictions.correlation) is not None:
        rows += [("Prediction", f"over all of them, the correlation is {correlation:.2f}")]
    return rows
