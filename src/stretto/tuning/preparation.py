"""The graph that is compiled: after all passes, and with as few open sizes pinned as some inputs need."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stretto.errors import InputError, ModelError
from stretto.graph import Dim, Graph, Guard, Node, Value, dims
from stretto.graph.copying import copy_graph
from stretto.ops.bodies import open_unknown_sizes
from stretto.passes.control import lacks_sizes
from stretto.passes.inference import inferred_copy
from stretto.passes.pipeline import optimize_graph
from stretto.routines.layout import is_plain
from stretto.signature import format_shape
from stretto.tuning.assembly import occupancy

PINNED, INTERFACE, IS_BODY = "pinned", "interface", "is_body"
# Without samples, kernels are chosen for a batch of 1, this side for an image, and this size for anything else.
TYPICAL_SIDE, TYPICAL_SIZE = 512, 128


class Sample(NamedTuple):
    """A graph's inputs in order, and the values of all its symbols."""

    inputs: Sequence[Any]
    sizes: Mapping[str, int]

    @staticmethod
    def of(graph: Graph, inputs: Sequence[Any], inherited: Sequence[int] = ()) -> Sample:
        own = (inputs[source[0]].shape[source[1]] for source in graph.symbols.values() if source)
        return Sample(inputs, dict(zip(graph.symbols, [*inherited, *own], strict=True)))

    def inherited(self, graph: Graph) -> list[int]:
        return [self.sizes[name] for name, source in graph.symbols.items() if source is None]


def prepare(source: Graph, pins: Mapping[str, int] | None = None) -> Graph:
    """The graph after all passes, with each output listed once and produced by a layer."""
    pinning = [Guard(dims.symbol(name) - size, "==") for name, size in (pins or {}).items()]
    graph = optimize_graph(replace(source, guards=[*source.guards, *pinning]))
    graph.attrs |= {PINNED: tuple(pins or ()), INTERFACE: source.inputs}
    graph.outputs = list({value.name: value for value in graph.outputs}.values())
    for index, value in enumerate(graph.outputs):
        if value.producer is None:
            graph.outputs[index] = Value(value.name, value.dtype, value.shape, container=value.container)
            graph.nodes.append(Node("Identity", [value], [graph.outputs[index]], name=value.name))
    return graph


def prepare_for(source: Graph, sample: Sample, is_exact: bool = False) -> Graph:
    """A prepared graph that takes the sample. Sizes of 0 and 1 are pinned first: they break most assumptions, and
    with them pinned the program still serves every other size."""
    graph, sizes = prepare(source), sample.sizes
    if is_exact or broken_guards(graph, sizes):
        _validate(source, sample)
    pins = dict(sizes) if is_exact else {}
    graph = prepare(source, pins) if pins else graph
    while (broken := broken_guards(graph, sizes)) and len(pins) < len(sizes):
        involved = {name for guard in broken for name in dims.symbols_of(guard.size)}
        suspects = [name for name in sizes if name in involved and name not in pins]
        pins |= {name: sizes[name] for name in [name for name in suspects if sizes[name] <= 1] or suspects or sizes}
        graph = prepare(source, pins)
    return graph


def prepare_fixed(source: Graph, shapes: Mapping[str, tuple[int, ...]]) -> Graph:
    """A prepared graph without symbols, for inputs of just these shapes."""
    return prepare(replace(_with_shapes(source, shapes), symbols={}))


def broken_guards(graph: Graph, sizes: Mapping[str, int]) -> list[Guard]:
    guards = list(graph.guards)
    for layer in graph.nodes:
        if layer.op != "Concat" and all(map(is_plain, (*layer.reads, *layer.outputs))):
            guards += occupancy(layer.reads, layer.outputs)[1]
    found = ((guard, dims.evaluate(guard.size, sizes)) for guard in dict.fromkeys(guards))
    return [guard for guard, size in found if size < 0 or (size and guard.relation == "==")]


def open_sizes(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The value of each of the graph's own symbols, for inputs of these shapes."""

    def typical(value: Value, axis: int) -> int:
        shape = value.shape or ()
        is_image = len(shape) == 4 and axis > 0 and sum(not isinstance(size, int) for size in shape[1:]) == 2
        return 1 if axis == 0 and IS_BODY not in graph.attrs else TYPICAL_SIDE if is_image else TYPICAL_SIZE

    sources = ((name, graph.inputs[source[0]], source[1]) for name, source in graph.symbols.items() if source)
    return {name: shapes[x.name][axis] if x.name in shapes else typical(x, axis) for name, x, axis in sources}


def awaited(body: Graph) -> set[Value]:
    """The inputs of a body whose type or rank must be seen before it can be compiled."""
    return {value for node in body.nodes for value in lacks_sizes(node)}.intersection(body.inputs)


def observed(body: Graph, inputs: Sequence[Any], inherited: Sequence[int]) -> Graph:
    """A copy of a body in which inputs are as these arrays are, where that was unknown or is not as inferred."""
    graph = copy_graph(body)
    sizes: dict[str, Dim] = dict(zip(graph.symbols, inherited))
    unknown = awaited(graph)
    for index, (value, array) in enumerate(zip(graph.inputs, inputs)):
        if not isinstance(array, np.ndarray) or not (value.is_sized or value in unknown):
            continue
        own = [name for name, source in graph.symbols.items() if source and source[0] == index]
        shape = _evaluated(value.dims, sizes | dict.fromkeys(own, -1)) if value.is_sized else None
        if shape is None or len(shape) != array.ndim or any(a not in (b, -1) for a, b in zip(shape, array.shape)):
            graph.symbols = {name: source for name, source in graph.symbols.items() if name not in own}
            value.dtype, value.shape = array.dtype, (None,) * array.ndim
            open_unknown_sizes(graph, index)
    return graph


def _evaluated(shape: Iterable[Dim], sizes: Mapping[str, Dim]) -> tuple[int, ...]:
    return tuple(dims.evaluate(size, sizes) for size in shape)


def _validate(source: Graph, sample: Sample) -> None:
    _with_shapes(source, {x.name: _evaluated(x.dims, sample.sizes) for x in source.inputs if x.is_sized})


def _with_shapes(source: Graph, shapes: Mapping[str, tuple[int, ...]]) -> Graph:
    try:
        return inferred_copy(replace(source, guards=[]), shapes)
    except ModelError as error:
        given = ", ".join(f"{name!r} {format_shape(shape)}" for name, shape in shapes.items())
        raise InputError(f"the model cannot take the shapes {given}: {error}") from error
