"""Line plots for the console's pages. The macro `plot` adds the title and the legend."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# Okabe and Ito's, which stay apart for people who see fewer colours.
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
INK = "#17232b"


class Series(NamedTuple):
    name: str
    colour: str
    points: Sequence[tuple[float, float]]
    piece: int | None = None  # the line breaks after each so many points


class Plot(NamedTuple):
    title: str
    x_label: str
    series: list[Series]
    svg: str


def plot(
    title: str, x_label: str, series: Sequence[Series], *, whole: bool = False, floor: bool = False
) -> Plot | None:
    """`whole` is for an x that counts, and `floor` starts y at 0. None if there is no point."""
    if not (series := [line for line in series if line.points]):
        return None
    from covey.core.pages.plotting import new_axes, svg  # it loads matplotlib

    axes = new_axes(5.6, 2.9)
    for line in series:
        piece = line.piece or len(line.points)
        for start in range(0, len(line.points), piece):
            xs, ys = zip(*line.points[start : start + piece], strict=True)
            axes.plot(xs, ys, "." if len(xs) == 1 else "-", color=line.colour)
    if floor:
        axes.axhline(0, color=INK, linewidth=0.5)
    axes.locator_params("x", integer=whole, min_n_ticks=1 if whole else 2)
    axes.set_xlabel(x_label)
    axes.grid(axis="y", color="#dfe5e8")
    return Plot(title, x_label, series, _without_css(svg(axes)))


def _without_css(svg: str) -> str:
    """The console's content security policy blocks inline CSS. SVG has attributes for it."""

    def as_attributes(style: re.Match[str]) -> str:
        return re.sub(r"([\w-]+): ([^;]+);?", r'\1="\2"', style[1])

    return re.sub(r'style="([^"]*)"', as_attributes, re.sub("<style.*?</style>", "", svg))
