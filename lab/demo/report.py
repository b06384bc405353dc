"""The demo's report: one HTML file that loads nothing."""

from collections.abc import Mapping
from pathlib import Path

from covey.core.pages import templates
from covey.lab.demo import plots
from covey.lab.demo.filming import Footage
from covey.lab.demo.outcome import DemoOutcome, ImitationOutcome
from covey.lab.demo.virtual_fleet import VirtualFleet
from covey.server.clips import data_engine, inventory


def render(
    outcome: DemoOutcome,
    fleet: VirtualFleet,
    ledger_kinds: Mapping[str, int],
    footage: Footage | None,
) -> str:
    """Call it after the erasure, so that it holds nothing of the erased owner's."""
    figures = {
        "success": plots.success_by_site(outcome.sites),
        "epsilon": plots.epsilon_spent(outcome.privacy) if outcome.privacy else "",
        "bytes": plots.kept_and_sent(outcome.bytes),
        "rollout": plots.rollout_timeline(outcome.rollout) if outcome.passed else "",
    }
    fitted = [(clip, clip.fit) for clip in data_engine.usable_clips(fleet.server) if clip.fit]
    replay = None
    if explained := [pair for pair in fitted if pair[1].explains]:
        stored, fit = max(explained, key=lambda pair: pair[1].error_before)
        clip = inventory.read(fleet.server, stored.robot, stored.sha256)
        replay = {"header": clip.header, "fit": fit, "site": fleet.sites[stored.robot]}
        figures["replay"] = plots.replay_against_log(fleet.kind, clip, fit)
    values = dict(
        outcome,
        figures=figures,
        replay=replay,
        footage=footage,
        parameters=fleet.kind.fitted,
        start=fleet.start,
        ledger_kinds=ledger_kinds,
    )
    return templates.render(Path(__file__).with_name("report.html"), values)


def render_imitation(outcome: ImitationOutcome) -> str:
    figure = plots.imitation_errors(outcome.error, outcome.evaluation)
    return templates.render(
        Path(__file__).with_name("imitation.html"), dict(outcome, figure=figure)
    )
