"""``stretto run``."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import stretto
from stretto.cli import arguments
from stretto.cli.display import counted, say, show_table
from stretto.signature import format_shape


def run(
    model: arguments.ModelPath,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INPUT]...", help="feed.npz, NAME=array.npy, or array.npy for an only input."),
    ] = None,
    inputs: Annotated[
        list[str] | None, typer.Option("--input", "-i", metavar="INPUT", help="Another way to give an INPUT.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="An .npz file, or .npy for an only output. If left out, show a summary."),
    ] = None,
    threads: arguments.Threads = None,
    isa: arguments.Isa = None,
    routines: arguments.Routines = None,
) -> None:
    """Run a model once on inputs from NumPy files."""
    from stretto.formats.samples import read_feed, write_outputs

    if output:
        arguments.check_writable(output)
    loaded = stretto.load(model, threads=threads, isa=isa, routines=routines)
    outputs = loaded.run(read_feed((files or []) + (inputs or []), [info.name for info in loaded.inputs]))
    if output:
        write_outputs(output, outputs)
        say(f"Saved {counted(len(outputs), 'output')} in {output}")
    else:
        show_outputs(outputs)


def show_outputs(outputs: Mapping[str, Any]) -> None:
    figures = ("Min", "Mean", "Max")
    rows = [(name, *_described(output)) for name, output in outputs.items()]
    show_table(("Output", "Type", "Shape", *figures), rows, figures)


def _described(output: Any) -> list[str]:
    if not isinstance(output, np.ndarray | np.generic):
        return [type(output).__name__]
    cells = [output.dtype.name, format_shape(output.shape)]
    if output.size and np.can_cast(output.dtype, np.float64):
        with np.errstate(all="ignore"):
            cells += [
                f"{figure:.4g}" for figure in (float(output.min()), output.mean(dtype=float), float(output.max()))
            ]
    return cells
