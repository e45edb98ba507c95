"""``stretto tune``."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import stretto
from stretto.cli import arguments
from stretto.cli.display import console, duration, notify, say, show_facts
from stretto.cli.plans import summary
from stretto.origin import Origin
from stretto.plan_store import store_plan
from stretto.recording import recordings

if TYPE_CHECKING:
    from stretto.tuning.profiler import Progress


def tune(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An ONNX file, hf://OWNER/REPO/PATH, or a folder of recordings.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Where to write the tuned ONNX file. If left out, the plan is stored."),
    ] = None,
    samples: arguments.Samples = None,
    shapes: arguments.Shapes = None,
    threads: arguments.Threads = None,
    isa: arguments.Isa = None,
    routines: arguments.Routines = None,
    time_budget: arguments.TimeBudget = None,
) -> None:
    """Find the fastest plan on this machine, and save it in the model or store it for later loads."""
    options = {"threads": threads, "isa": isa, "routines": routines, "time_budget": time_budget}
    if os.path.isdir(model):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        if output or samples or shapes:
            raise stretto.OptionError(f"{model} is a folder; --output, --samples and --shapes apply to a single model")
        return _tune_recordings(Path(model), options)
    if output:
        arguments.check_writable(output)
    origin = Origin(model)
    digest, graph = origin.digest(), origin.read()
    tuned = tune_aloud(graph, samples=samples, shapes=arguments.parse_shapes(shapes, graph), **options)
    if output:
        tuned.save(output)
        say(f"Saved {output}")
    elif digest:
        say(f"Stored the plan in {store_plan(digest, tuned.options, tuned.plan)}")
    else:
        raise stretto.ModelError(f"{model} is not a plain file, so no plan can be stored for it; give --output")


def _tune_recordings(folder: Path, options: dict[str, Any]) -> None:
    """A model that fails does not keep the others from being tuned."""
    stretto.Options(**options)
    if not (found := recordings(folder)):
        raise stretto.ModelError(f"{folder} holds no recordings; stretto.onnxruntime.install(record=...) makes them")
    failed = []
    for recording in found:
        if not any(recording.feeds.glob("[!.]*.npz")):
            notify("warning", f"{recording.name} is skipped: no feed was recorded for it")
            continue
        say(recording.name, "bold")
        settings = options | {"threads": options["threads"] or recording.threads}
        try:
            tuned = tune_aloud(stretto.read(recording.model), samples=recording.feeds, **settings)
            say(f"Stored the plan in {store_plan(recording.digest, tuned.options, tuned.plan)}")
        except stretto.StrettoError as error:
            notify("warning", f"{recording.name}: {error}")
            failed.append(recording.name)
        say()
    if failed:
        raise stretto.PlanError(f"no plan was stored for {', '.join(failed)}")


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
