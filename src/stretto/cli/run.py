"""``stretto run``."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import stretto
from stretto.cli import arguments
from stretto.cli.display import counted, say, show_table
from stretto.cli.shared import DEBUG_FLAGS, with_model, with_options
from stretto.origin import Origin
from stretto.signature import format_shape


@with_model()
@with_options(DEBUG_FLAGS)
def run(
    origin: Origin,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INPUT]...", help="feed.npz, NAME=array.npy, array.npy for an only input, or photos."),
    ] = None,
    inputs: Annotated[
        list[str] | None, typer.Option("--input", "-i", metavar="INPUT", help="Another way to give an INPUT.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="An .npz file, or .npy for an only output. If left out, show a summary."),
    ] = None,
    *,
    options: stretto.Options,
) -> None:
    """Run a model once on inputs from NumPy files, or on each of some photos."""
    from stretto.answers import answers_in
    from stretto.formats.array_files import write_outputs

    if output:
        arguments.check_writable(output)
    loaded = stretto.load(origin, options=options)
    rows = []
    for photo, feed in _feeds(loaded, (files or []) + (inputs or []), is_single=output is not None):
        outputs = loaded.run(feed)
        if output:
            write_outputs(output, outputs)
            say(f"Saved {counted(len(outputs), 'output')} in {output}")
        elif loaded.nets.postprocess:
            for number, answers in enumerate(answers_in(loaded, outputs)):
                names = [photo or number, *[""] * len(answers)]
                rows += [(name, f"{each.score:.4g}", each.number, each.label) for name, each in zip(names, answers)]
        else:
            if photo:
                say(photo, "bold")
            show_outputs(outputs)
    if rows:
        show_table(("Input", "Score", "Class", "Label"), rows, ("Score", "Class"))


def _feeds(model: stretto.Model, items: Sequence[str], is_single: bool) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Each photo with its feed, which also has the arrays of the other items; or just those."""
    from stretto.answers import photo_feed
    from stretto.formats.array_files import read_feed
    from stretto.formats.photos import is_photo_file

    def is_photo(item: str) -> bool:
        return not item.lower().endswith((".npy", ".npz")) if model.nets.preprocess else is_photo_file(item)

    photos, names = [*filter(is_photo, items)], [info.name for info in model.inputs]
    if is_single and photos[1:]:
        raise stretto.OptionError("--output holds the outputs for one photo")
    arrays = read_feed([item for item in items if not is_photo(item)], names[bool(photos) :])
    for photo in photos or [""]:
        yield photo, arrays | (photo_feed(model, photo) if photo else {})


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
