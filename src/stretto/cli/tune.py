"""``stretto tune``."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import stretto
from stretto.cli import arguments
from stretto.cli.display import console, duration, say, show_facts
from stretto.cli.plans import summary

if TYPE_CHECKING:
    from stretto.tuning.profiler import Progress


def tune(
    model: arguments.ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the tuned ONNX file.")],
    samples: arguments.Samples = None,
    shapes: arguments.Shapes = None,
    threads: arguments.Threads = None,
    isa: arguments.Isa = None,
    routines: arguments.Routines = None,
    time_budget: arguments.TimeBudget = None,
) -> None:
    """Find the fastest plan on this machine, and save it in the model."""
    arguments.check_writable(output)
    graph = stretto.read(model)
    options = {"threads": threads, "isa": isa, "routines": routines, "time_budget": time_budget}
    tune_aloud(graph, samples=samples, shapes=arguments.parse_shapes(shapes, graph), **options).save(output)
    say(f"Saved {output}")


def tune_aloud(graph: stretto.Graph, **keywords: Any) -> stretto.Model:
    """``stretto.tune`` with a progress bar, then a summary."""
    started = time.monotonic()
    with _progress_bar() as progress:
        model = stretto.tune(graph, progress=progress, **keywords)
    show_facts(summary(model.plan) | {"Tuning took": duration(time.monotonic() - started)})
    return model


@contextmanager
def _progress_bar() -> Iterator["Progress"]:
    from rich import progress

    terminal = console(stderr=True)
    columns = ("{task.description}", progress.BarColumn(), progress.TaskProgressColumn())
    # A thread that redraws the bar would disturb the timings, so only progress redraws it.
    with progress.Progress(
        *columns, console=terminal, auto_refresh=False, transient=True, disable=not terminal.is_interactive
    ) as bar:
        task = bar.add_task("Preparing the graph")
        yield lambda text, done, total: bar.update(task, description=text, completed=done, total=total, refresh=True)
