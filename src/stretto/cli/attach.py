"""``stretto attach``."""

from pathlib import Path
from typing import Annotated

import typer

import stretto
from stretto.cli import arguments
from stretto.cli.display import say
from stretto.cli.shared import with_model
from stretto.origin import Origin


@with_model()
def attach(
    origin: Origin,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the ONNX file. It may be MODEL.")],
) -> None:
    """Save a model with nets that take photos and give labels."""
    from stretto.formats.onnx_writer import write_onnx

    if not origin.nets:
        raise stretto.OptionError("give --preprocess, --postprocess or both")
    arguments.check_writable(output)
    graph = origin.read()
    write_onnx(graph, output, graph.attrs.get("nets", {}))
    say(f"Saved {output}")
