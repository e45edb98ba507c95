"""Showing which layers stayed wide under a tolerance, and why, in a few lines for a model of any size."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from stretto import Plan
from stretto.cli.display import duration, say, show_table
from stretto.cli.plans import layer_numbers
from stretto.widths import WideStep, wide_steps

MOST_NAMED, MOST_OPERATORS, NUMBERS_WIDTH = 5, 3, 24
REASONS = {
    "no faster": "narrow is no faster",
    "no routine": "no narrow routine",
    "not timed": "narrow types were not timed",
}


def show_wide_steps(plan: Plan) -> None:
    def wrapped(numbers: str) -> list[str]:
        return [line.replace(" ", "") for line in textwrap.wrap(numbers.replace(",", ", "), NUMBERS_WIDTH)]

    if plan.time is not None and (rows := [[wrapped(numbers), *others] for numbers, *others in wide_rows(plan)]):
        say()
        show_table(("Wide layers", "Op", "Share", "Why"), rows, ["Share"])


def wide_rows(plan: Plan) -> list[tuple[str, str, str, str]]:
    """For each group of layers: their numbers, their operators, their share of the time, and the reason."""
    total, rows = sum(step.time or 0 for step in plan.steps), []
    for group, reason in _groups(wide_steps(plan)):
        steps = [each.step for each in group]
        share = f"{sum(step.time or 0 for step in steps) / total:.0%}" if total else ""
        rows.append((layer_numbers(plan, steps), _operators(group), share, reason))
    return rows


def _groups(wide: Sequence[WideStep]) -> Iterator[tuple[Sequence[WideStep], str]]:
    """Those that would save the most at the price of an error are named singly."""
    costly = sorted((each for each in wide if each.reason == "error"), key=lambda each: -(each.saving or 0))
    for group in [*([each] for each in costly[:MOST_NAMED]), costly[MOST_NAMED:]]:
        if group:
            types = " or ".join(sorted({str(each.narrow_type) for each in group}))
            saving, error = sum(each.saving or 0 for each in group), math.hypot(*(each.error or 0 for each in group))
            yield group, f"error {error:.1e} in {types}, to save {duration(saving)}"
    for reason, text in REASONS.items():
        if group := [each for each in wide if each.reason == reason]:
            yield group, text


def _operators(group: Sequence[WideStep]) -> str:
    """The first of each step. Those that take the most time are listed."""
    names = [each.step.op.partition("+")[0] for each in group]
    counts, times = Counter(names), dict.fromkeys(names, 0.0)
    for name, each in zip(names, group):
        times[name] += each.step.time or 0
    ranked = sorted(times, key=lambda name: -times[name])
    named = ranked if len(ranked) <= MOST_OPERATORS + 1 else ranked[:MOST_OPERATORS]
    listed = [f"{counts[name]} {name}" if group[1:] else name for name in named]
    rest = len(group) - sum(counts[name] for name in named)
    return ", ".join(listed + ([f"{rest} others"] if rest else []))
