"""The graphs inside control flow, and fitting them to the values that they are given.

A body is closed: its inputs are its own, then the outer values that it captures, which are also its node's trailing
inputs. It inherits the outer graph's symbols and guards, and has a symbol of its own for each size that was unknown.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from stretto.errors import ModelError
from stretto.graph import Graph, Guard, Node, Value, dims
from stretto.graph.copying import copy_graph
from stretto.graph.names import Names
from stretto.ops.inference import infer_graph
from stretto.ops.registry import FUSED


def bodies_of(node: Node) -> dict[str, Graph]:
    return {role: attr for role, attr in node.attrs.items() if isinstance(attr, Graph)}


def is_known(value: Value) -> bool:
    """Whether a body can have the value's content built in."""
    return value.constant is not None or value.sizes is not None


def bind(body: Graph, arguments: Sequence[Value], symbols: Iterable[str], guards: Iterable[Guard]) -> Graph:
    """A copy of a body whose inputs are like these values. It does not read the inputs that are known."""
    graph = copy_graph(body)
    graph.symbols, graph.guards = dict.fromkeys(symbols), list(guards)
    names = Names(value.name for value in graph.values())
    for index, (value, argument) in enumerate(zip(graph.inputs, arguments, strict=True)):
        if argument.dtype is not None or argument.container is not None:
            value.dtype, value.container = argument.dtype, argument.container
        value.shape, value.constant, value.sizes = argument.shape, argument.constant, None
        if is_known(argument):
            graph.inputs[index] = Value(names.fresh(value.name))
            if argument.constant is None:
                graph.nodes.insert(0, Node("Sizes", [], [value], {"sizes": argument.sizes}, value.name, FUSED))
        elif argument.shape is not None:
            open_unknown_sizes(graph, index)
    return graph


def open_unknown_sizes(graph: Graph, index: int) -> None:
    """Give an input a symbol for each size that is unknown."""
    value, names = graph.inputs[index], Names(graph.symbols)
    new = {axis: names.fresh(f"size_{index}_{axis}") for axis, size in enumerate(value.shape or ()) if size is None}
    graph.symbols |= {name: (index, axis) for axis, name in new.items()}
    value.shape = tuple(dims.symbol(new[axis]) if axis in new else size for axis, size in enumerate(value.shape or ()))


def results_of(bound: Graph) -> list[Value] | None:
    """A bound body's outputs, in terms of the outer graph's symbols. None if it cannot run on such inputs."""
    graph = copy_graph(bound)
    try:
        infer_graph(graph)
    except ModelError:
        return None
    own = {name for name, source in graph.symbols.items() if source is not None}
    for value in graph.outputs:
        if value.shape is not None:
            value.shape = tuple(None if size and own & dims.symbols_of(size) else size for size in value.shape)
    return graph.outputs


def common(first: Value, *others: Value) -> Value:
    """What is true of the type and shape of all these values."""
    dtype, shape, container = first.dtype, first.shape, first.container
    for other in others:
        if dtype is not None and other.dtype is not None and dtype != other.dtype:
            raise ValueError(f"{first.name!r} is {dtype}, but {other.name!r} is {other.dtype}")
        dtype = other.dtype if dtype is None else dtype
        container = container.joined(other.container) if container else other.container and other.container.joined(None)
        if shape is None or other.shape is None or len(shape) != len(other.shape):
            shape = None
        else:
            shape = tuple(a if a == b else None for a, b in zip(shape, other.shape))
    return Value(first.name, container=container) if container else Value(first.name, dtype, shape)
