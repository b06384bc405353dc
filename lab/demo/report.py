"""The demo's report: one HTML file that loads nothing."""

from collections.abc import Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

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
        "rollout": plots.rollout_timeline(outcome.rollout) if outcome.release.version else "",
    }
    fitted = [(clip, clip.fit) for clip in data_engine.usable_clips(fleet.server) if clip.fit]
    replay = None
    if explained := [pair for pair in fitted if pair[1].explains]:
        stored, fit = max(explained, key=lambda pair: pair[1].error_before)
        clip = inventory.read(fleet.server, stored.robot, stored.sha256)
        replay = {"header": clip.header, "fit": fit, "site": fleet.sites[stored.robot]}
        figures["replay"] = plots.replay_against_log(fleet.kind, clip, fit)
    return _template("report.html").render(
        dict(outcome),
        figures=figures,
        replay=replay,
        footage=footage,
        parameters=fleet.kind.fitted,
        robots=len(fleet.robots),
        ledger_kinds=ledger_kinds,
    )


def render_imitation(outcome: ImitationOutcome) -> str:
    figure = plots.imitation_errors(outcome.error, outcome.evaluation)
    return _template("imitation.html").render(dict(outcome), figure=figure)


def _template(name: str) -> Template:
    pages = Environment(
        loader=PackageLoader("covey.lab.demo", "."), autoescape=True, undefined=StrictUndefined
    )
    pages.filters["share"] = "{:.1%}".format
    return pages.get_template(name)
