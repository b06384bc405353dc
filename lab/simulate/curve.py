"""The robots' own scores, round by round."""

from collections.abc import Sequence

from matplotlib.ticker import MaxNLocator

from covey.lab.plotting import BLUE, new_axes, svg
from covey.server.training.checkpoint import SumRecord


def plot(history: Sequence[SumRecord]) -> str:
    axes = new_axes(7, 3.5)
    points = [(each.steps, each.score, 2 * (each.score_noise or 0)) for each in history]
    steps, scores, reach = zip(*(each for each in points if each[1] is not None), strict=True)
    axes.errorbar(steps, scores, reach, fmt="o", markersize=3, color=BLUE, elinewidth=0.6)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Steps", ylabel="Held-out loss, with twice the noise's deviation")
    return svg(axes)
