"""``load_json`` and ``save_json``."""

from __future__ import annotations

from stretto.errors import OptionError
from stretto.formats.nnvm.reader import read_json
from stretto.formats.nnvm.writer import write_json
from stretto.graph import Graph
from stretto.passes.registry import register_pass


def load_json(json_str: str | bytes) -> Graph:
    """The graph in NNVM's JSON, as ``save_json`` or any version of MXNet writes it."""
    if not isinstance(json_str, str | bytes):
        raise OptionError(f"load_json takes the JSON text, not a {type(json_str).__name__}; stretto.read takes paths")
    return read_json(json_str)


@register_pass(provides=("json",))
def save_json(graph: Graph) -> str:
    """The graph as NNVM's JSON, with its constants and attributes. MXNet reads it if all its operators are MXNet's."""
    return write_json(graph)


@register_pass("load_json")
def _load_json_attribute(graph: Graph, json: str) -> Graph:
    return load_json(json)
