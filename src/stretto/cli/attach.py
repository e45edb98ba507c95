"""``stretto attach``."""

from pathlib import Path
from typing import Annotated

import typer

import stretto
from stretto.cli import arguments
from stretto.cli.display import say


def attach(
    model: arguments.ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the ONNX file. It may be MODEL.")],
    preprocess: arguments.Preprocess = None,
    postprocess: arguments.Postprocess = None,
) -> None:
    """Save a model with nets that take photos and give labels."""
    from stretto.formats.onnx_writer import write_onnx

    if not (preprocess or postprocess):
        raise stretto.OptionError("give --preprocess, --postprocess or both")
    arguments.check_writable(output)
    graph = stretto.read(model, preprocess=preprocess, postprocess=postprocess)
    write_onnx(graph, output, graph.attrs.get("nets", {}))
    say(f"Saved {output}")
