"""Axes for the report's charts, which map figures to the units of an SVG."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

LEFT, RIGHT, TOP, BOTTOM = 64, 20, 28, 44
MOST_TICKS = 7


@dataclass(frozen=True)
class Axis:
    """It runs from ``low`` to ``high``. Each tick is a figure and its label."""

    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    is_logarithmic: bool = False

    def share(self, figure: float) -> float:
        """How far along the axis a figure lies. One beyond an end lies at that end."""
        warp: Callable[[float], float] = math.log if self.is_logarithmic else float
        return (warp(min(max(figure, self.low), self.high)) - warp(self.low)) / (warp(self.high) - warp(self.low))


def linear(title: str, most: float, unit: float = 1.0, *, is_count: bool = False, is_tight: bool = False) -> Axis:
    """From 0 to ``most`` or, unless it ``is_tight``, to the next tick. Labels count the ``unit``."""
    count = most / unit or 1.0
    power = 10.0 ** math.floor(math.log10(max(count / MOST_TICKS, is_count)))
    step = next(power * multiple for multiple in (1, 2, 5, 10) if count / (power * multiple) <= MOST_TICKS)
    marks = [step * number for number in range((math.floor if is_tight else math.ceil)(count / step) + 1)]
    return Axis(title, 0, unit * max(count, marks[-1]), [(mark * unit, f"{mark:,g}") for mark in marks])


def logarithmic(title: str, figures: Iterable[float], unit: float = 1.0, form: str = ",g") -> Axis:
    """From the round number below these positive figures to the one above them."""
    counts = [figure / unit for figure in figures]
    least, most = min(counts) / 1.05, max(counts) * 1.05
    first, last = math.floor(math.log10(least)), math.ceil(math.log10(most))
    powers = range(first - 1, 2 * last - first + 2, math.ceil((last - first) / MOST_TICKS))
    marks = [multiple * 10.0**power for power in powers for multiple in ((1, 2, 5) if most < 500 * least else (1,))]
    marks = marks[bisect.bisect(marks, least) - 1 : bisect.bisect(marks, most) + 1]
    return Axis(title, unit * marks[0], unit * marks[-1], [(mark * unit, format(mark, form)) for mark in marks], True)


@dataclass(frozen=True)
class Chart:
    across: Axis
    up: Axis
    height: int
    width: int = 1120

    def x(self, figure: float) -> float:
        return round(LEFT + self.across.share(figure) * (self.width - LEFT - RIGHT), 2)

    def y(self, figure: float) -> float:
        return round(self.height - BOTTOM - self.up.share(figure) * (self.height - TOP - BOTTOM), 2)

    def box(self, left: float, right: float, top: float) -> dict[str, float]:
        """The attributes of a bar that stands on the horizontal axis."""
        width, height = self.x(right) - self.x(left), self.y(self.up.low) - self.y(top)
        return {"x": self.x(left), "y": self.y(top), "width": round(width, 2), "height": round(height, 2)}
