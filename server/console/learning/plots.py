"""The geometry of a plot. A macro draws it as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Okabe and Ito's, which stay apart for people who see fewer colours.
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
INK = "#17232b"
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 404, 10, 180


class Series(NamedTuple):
    name: str
    colour: str
    points: Sequence[tuple[float, float]]
    piece: int | None = None  # the line breaks after each so many points


class Drawn(NamedTuple):
    name: str
    colour: str
    path: str
    dots: list[tuple[float, float]]


@dataclass(frozen=True)
class Plot:
    title: str
    across: str
    series: list[Drawn]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def plot(
    title: str, across: str, series: Sequence[Series], *, whole: bool = False, floor: bool = False
) -> Plot | None:
    """`whole` is for an x that counts, and `floor` starts y at 0. None if there is no point."""
    if not (points := [point for line in series for point in line.points]):
        return None
    xs = ticks([x for x, _ in points], least=whole)
    ys = ticks([y for _, y in points] + [0] * floor, all(isinstance(y, int) for _, y in points))

    def place(x: float, y: float) -> tuple[float, float]:
        return _along(x, xs, _LEFT, _RIGHT), _along(y, ys, _BOTTOM, _TOP)

    drawn = []
    for line in series:
        placed, piece = [place(*point) for point in line.points], line.piece or len(line.points)
        path = "".join(f"{'L' if at % piece else 'M'}{x} {y}" for at, (x, y) in enumerate(placed))
        if placed:
            drawn.append(Drawn(line.name, line.colour, path, placed if piece == 1 else []))
    return Plot(
        title,
        across,
        drawn,
        [(place(x, ys[0])[0], f"{x:.5g}") for x in xs],
        [(place(xs[0], y)[1], f"{y:.5g}") for y in ys],
    )


def ticks(values: Sequence[float], least: float = 0) -> list[float]:
    """Round numbers that span the values, at least `least` apart."""
    low, high = min(values), max(values)
    if high - low <= (size := max(abs(low), abs(high))) * 1e-4 + 1e-12:
        low, high = low - max(size, 1) / 10, high + max(size, 1) / 10
    rough = max((high - low) / 5, least)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(multiple * power for multiple in (1, 2, 5, 10, 20) if multiple * power >= rough)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _along(value: float, marks: Sequence[float], start: int, end: int) -> float:
    return round(start + (end - start) * (value - marks[0]) / (marks[-1] - marks[0]), 1)
