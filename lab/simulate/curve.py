"""The robots' own scores, round by round."""

from collections.abc import Sequence

from matplotlib.ticker import MaxNLocator

from covey.core.pages.plotting import BLUE, new_axes, svg
from covey.server.training.checkpoint import SumRecord


def plot(history: Sequence[SumRecord]) -> str:
    axes = new_axes(7, 3.5)
    points = [(record.steps, record.score, 2 * (record.score_noise or 0)) for record in history]
    steps, scores, reach = zip(*(point for point in points if point[1] is not None), strict=True)
    axes.errorbar(steps, scores, reach, fmt="o", markersize=3, color=BLUE, elinewidth=0.6)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Steps", ylabel="Held-out loss, with twice the noise's deviation")
    return svg(axes)
