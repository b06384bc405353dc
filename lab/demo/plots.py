"""The plots of the demo's report, as SVG."""

from collections.abc import Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.stats import binomtest

from covey.core.data.clip import Clip
from covey.core.pages.plotting import BLUE, GREY, ORANGE, RED, new_axes, svg
from covey.core.policy.spend import Spend
from covey.lab.demo.outcome import DemoErrors, Traffic
from covey.privacy.dp.accounting import epsilon_for
from covey.privacy.jobs.comparison import ErrorComparison
from covey.server.settings.rollout import Stage
from covey.server.staging.record import Step
from covey.simulation.evidence.verdicts import SuccessComparison
from covey.simulation.replay.fitting import Fit, Replay
from covey.simulation.robot import RobotKind

_SENT = {"train": "Masked training vectors", "clips": "Event clips", "monitoring": "Daily counts"}


def success_by_site(sites: Sequence[SuccessComparison]) -> str:
    axes, places = new_axes(8.4, 3.1), np.arange(len(sites))
    sides = (-0.2, "before", GREY, "First policy"), (0.2, "after", BLUE, "After private training")
    for shift, field, colour, label in sides:
        tests = [binomtest(getattr(site, field), site.episodes) for site in sites]
        shares = np.array([test.statistic for test in tests])
        bounds = np.array([test.proportion_ci(method="wilson") for test in tests]).T
        errors = np.abs(bounds - shares)
        axes.bar(
            places + shift, shares, 0.38, yerr=errors, color=colour, label=label, ecolor="#444"
        )
    axes.set_xticks(places, [site.name for site in sites])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(ylim=(0, 1.02), ylabel="Episodes that succeed")
    axes.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return svg(axes)


def imitation_errors(tested: DemoErrors, evaluated: ErrorComparison | None) -> str:
    """The evaluation lists the candidate, the first policy, and holding position."""
    axes = new_axes(8.4, 2.6)
    bars = {"After private training": tested.after, "From the public episodes": tested.before}
    if tested.hold_position is not None:
        bars["Holding position"] = tested.hold_position
    axes.barh(list(bars), list(bars.values()), 0.6, color=[BLUE, GREY, GREY][: len(bars)])
    for place, policy in enumerate(evaluated.policies if evaluated else ()):
        if error := policy.error:
            reach = [[error.value - error.low], [error.high - error.value]]
            axes.errorbar(error.value, place, xerr=reach, fmt="o", color=ORANGE)
    axes.set(xlabel="Mean squared action error")
    return svg(axes)


def epsilon_spent(spend: Spend) -> str:
    axes, releases = new_axes(4.1, 2.6), range(spend.releases + 1)
    spent = [epsilon_for(count / spend.noise_multiplier**2, spend.delta) for count in releases]
    axes.step(releases, spent, where="post", color=BLUE)
    axes.axhline(spend.epsilon, color=GREY, linestyle="--")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set(xlabel="Rounds", ylabel=f"Epsilon for each {spend.unit}", ylim=(0, None))
    return svg(axes)


def kept_and_sent(traffic: Traffic) -> str:
    axes = new_axes(4.1, 2.6)
    sizes = {"Logs kept on the robots": traffic.kept} | {
        label: traffic.sent.get(purpose, 0) for purpose, label in _SENT.items()
    }
    megabytes = [size / 1e6 for size in sizes.values()]
    bars = axes.barh(list(sizes), megabytes, color=[GREY, *[BLUE] * len(_SENT)])
    axes.bar_label(bars, [f"{size:.3g}" for size in megabytes], padding=3)
    axes.invert_yaxis()
    axes.set(xlabel="MB", xlim=(0, 1.2 * max(megabytes)))
    return svg(axes)


def replay_against_log(robot: RobotKind, clip: Clip, fit: Fit) -> str:
    """The signal that the fit improves most."""
    replay, axes = Replay(robot, clip), new_axes(8.4, 2.8)
    nominal, fitted = replay.predict({}), replay.predict(fit.conditions)
    before, after = (np.abs(drift - replay.logged).mean(axis=(0, 1)) for drift in (nominal, fitted))
    column = int(np.nanargmax((before - after) / replay.logged.std(axis=(0, 1))))
    seconds = (replay.rows - clip.header.event_row) / robot.contract.control_hz
    axes.plot(seconds.ravel(), replay.logged[..., column].ravel(), color="black", label="Log")
    for values, colour, label in (nominal, ORANGE, "Nominal physics"), (fitted, BLUE, "Fitted"):
        axes.plot(seconds.T, values[..., column].T, color=colour)[0].set_label(label)
    axes.set(xlabel=f"Seconds from the {clip.header.kind}", ylabel=robot.state_names[column])
    axes.legend(frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
    return svg(axes)


def rollout_timeline(steps: Sequence[Step]) -> str:
    axes, first = new_axes(8.4, 2.4), steps[0].time
    end = (steps[-1].time - first).total_seconds() / 86_400 + 1
    for version, colour in zip(
        sorted({step.version for step in steps})[1:], (BLUE, RED), strict=False
    ):
        own = [step for step in steps if step.version == version]
        days = [(step.time - first).total_seconds() / 86_400 for step in own]
        robots = [0 if step.stage is Stage.ROLLED_BACK else step.robots for step in own]
        line = [days[0], *days, end], [0, *robots, robots[-1]]
        axes.step(*line, where="post", color=colour, label=f"Release {version}")
        for step, day, count in zip(own, days, robots, strict=True):
            axes.annotate(
                step.stage, (day, count), (4, 4), textcoords="offset points", color=colour
            )
    axes.margins(y=0.15)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Simulated days", ylabel="Robots assigned", xlim=(0, end))
    axes.legend(frameon=False, loc="upper left")
    return svg(axes)
