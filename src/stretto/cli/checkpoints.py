"""MXNet's checkpoints on the command line: ``--params`` and ``stretto convert``."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from stretto.cli import arguments
from stretto.cli.display import say
from stretto.formats.nnvm.files import Checkpoint
from stretto.origin import Origin

Params = Annotated[
    str | None, typer.Option(metavar="FILE", help="An MXNet graph's .params file, if it is not the only one beside it.")
]


def with_params(command: Callable[..., None]) -> Callable[..., None]:
    """Give ``--params`` to a command that takes a model. The two reach it as one ``Checkpoint``."""
    own = inspect.signature(command, eval_str=True).parameters
    if "model" not in own:
        return command

    @functools.wraps(command)
    def paired(model: str, params: str | None, **others: Any) -> None:
        command(model=model if params is None else Checkpoint(model, params), **others)

    option = inspect.Parameter("params", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Params)
    paired.__signature__ = inspect.Signature([*own.values(), option])  # type: ignore[attr-defined]
    paired.__annotations__ = {name: item.annotation for name, item in inspect.signature(paired).parameters.items()}
    return paired


def convert(
    model: arguments.ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the ONNX file.")],
    shapes: arguments.Shapes = None,
) -> None:
    """Write an MXNet checkpoint as ONNX, with open sizes unless --shapes fixes them."""
    from stretto.formats.onnx_export import as_onnx
    from stretto.formats.onnx_writer import write_onnx
    from stretto.passes import infer_shape

    arguments.check_writable(output)
    origin = Origin(model)
    graph = origin.read()
    if sizes := arguments.parse_shapes(shapes, graph):
        graph = Origin(infer_shape(origin.read_as_written(), sizes)).read()
    write_onnx(as_onnx(graph), output, {})
    say(f"Saved {output}")
