"""The flags that stand for fields of ``Options``."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from stretto.cli import arguments
from stretto.errors import OptionError
from stretto.options import SHAPE_METHODS, Options


def _switch(*names: str, help: str) -> Any:
    return Annotated[bool | None, typer.Option(*names, help=help)]


FLAGS: dict[str, Any] = {
    "threads": arguments.Threads,
    "isa": arguments.Isa,
    "routines": arguments.Routines,
    "reduce_fp32_to_fp16": _switch("--reduce-fp32-to-fp16", "--fp16", help="Use float16 in every layer that can."),
    "reduce_fp32_to_bf16": _switch("--reduce-fp32-to-bf16", "--bf16", help="Use bfloat16 in every layer that can."),
    "shape_inference_method": Annotated[
        str | None, typer.Option(metavar="METHOD", help=f"How declared shapes are checked: {', '.join(SHAPE_METHODS)}.")
    ],
    "allow_expanded_dims": _switch("--allow-expanded-dims", help="Accept shapes that differ only by sizes of 1."),
    "model_options": Annotated[
        list[str] | None,
        typer.Option("--model-option", metavar="BACKEND.NAME=VALUE", help="As in cpu.fast_math=false. Repeatable."),
    ],
}
DEBUG_FLAGS: dict[str, Any] = {
    "debug": _switch("--debug", help="Print a line of JSON about each layer's output."),
    "debug_to_file": Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write each layer's output there, with an index.")
    ],
}


def with_options(more: dict[str, Any] | None = None) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the shared flags, and any more, in place of its parameter ``options``."""
    flags = FLAGS | (more or {})

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def flagged(**given: Any) -> None:
            keywords = {name: value for name in flags if (value := given.pop(name)) is not None}
            keywords["model_options"] = _model_options(keywords.get("model_options", ()))
            command(**given, options=Options(**keywords))

        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [parameter for parameter in own if parameter.name != "options"] + [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in flags.items()
        ]
        flagged.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        flagged.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return flagged

    return decorate


def _model_options(items: Sequence[str]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for item in items:
        key, equals, value = item.partition("=")
        backend, dot, name = key.partition(".")
        if not (dot and equals):
            raise OptionError(f"--model-option {item!r}: write BACKEND.NAME=VALUE, as in cpu.fast_math=false")
        groups.setdefault(backend, {})[name] = {"true": True, "false": False}.get(value.lower(), value)
    return groups
