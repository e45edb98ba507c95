"""``stretto convert``."""

from pathlib import Path
from typing import Annotated

import typer

from stretto.cli import arguments
from stretto.cli.display import say
from stretto.cli.shared import with_model
from stretto.origin import Origin


@with_model(nets={})
def convert(
    origin: Origin,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the ONNX file.")],
    shapes: arguments.Shapes = None,
) -> None:
    """Write an MXNet checkpoint as ONNX, with open sizes unless --shapes fixes them."""
    from stretto.formats.onnx_export import as_onnx
    from stretto.formats.onnx_writer import write_onnx
    from stretto.passes import infer_shape

    arguments.check_writable(output)
    graph = origin.read()
    if sizes := arguments.parse_shapes(shapes, graph):
        graph = Origin(infer_shape(origin.read_as_written(), sizes)).read()
    write_onnx(as_onnx(graph), output, {})
    say(f"Saved {output}")
