"""Text, figures and tables for a terminal or a pipe. No string is ever read as markup."""

import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

INDENT = "  "  # For each level of control flow.
PIPE_WIDTH = 1000  # A pipe gets unbroken lines, for the sake of grep.


def console(stderr: bool = False) -> Console:
    has_width = (sys.stderr if stderr else sys.stdout).isatty() or os.environ.get("COLUMNS", "").isdigit()
    return Console(stderr=stderr, width=None if has_width else PIPE_WIDTH, markup=False, emoji=False, highlight=False)


def printable(text: object) -> str:
    """With escapes in place of control characters, and of what the terminal cannot encode."""
    escaped = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def say(line: object = "", style: str = "") -> None:
    console().print(Text(printable(line), style), soft_wrap=True)


def notify(kind: str, message: object) -> None:
    """One line on the standard error."""
    print(f"{kind}: {printable(' '.join(str(message).splitlines()))}", file=sys.stderr)


def new_table(*headers: str, figures: Collection[str] = ()) -> Table:
    """Columns named in ``figures`` are aligned right, and never wrapped."""
    columns = [
        Column(h, justify="right" if h in figures else "left", no_wrap=h in figures, overflow="fold") for h in headers
    ]
    return Table(*columns, box=None, pad_edge=False, show_header=any(headers))


def add_row(table: Table, cells: Iterable[object], style: str = "") -> None:
    """A cell that is a list takes a line for each item."""
    texts = ["\n".join(map(printable, cell)) if isinstance(cell, list) else printable(cell) for cell in cells]
    table.add_row(*map(Text, texts), style=style)


def show_table(headers: Sequence[str], rows: Iterable[Iterable[object]], figures: Collection[str] = ()) -> None:
    table = new_table(*headers, figures=figures)
    for row in rows:
        add_row(table, row)
    console().print(table)


def show_facts(facts: Mapping[str, object]) -> None:
    show_table(("", ""), facts.items())


def unit_for(seconds: float) -> tuple[str, float]:
    """The name and the length of a unit that suits this time."""
    return ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)


def duration(seconds: float) -> str:
    name, length = unit_for(seconds)
    count = seconds / length
    return f"{count:.{2 if count < 10 else 1}f} {name}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spans(numbers: Iterable[int]) -> str:
    """Layer numbers as descriptors take them: ``1,3..7``."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}..{run[-1]}" if run[1:] else str(run[0]) for run in runs)
