"""Reading an MXNet checkpoint."""

from __future__ import annotations

import warnings
from pathlib import Path

from stretto.errors import ModelError
from stretto.formats.nnvm.params import read_params
from stretto.formats.nnvm.reader import read_json
from stretto.graph import Graph
from stretto.graph.core import symbols_in
from stretto.ops.mxnet import DEFINITIONS, MXNET

_LEARNT = "weight", "bias", "gamma", "beta", "moving_mean", "moving_var"


def read_checkpoint(path: Path, params: Path | None) -> Graph:
    """The graph in a JSON file, in which the variables that ``params`` holds are constants."""
    try:
        graph = read_json(path.read_bytes(), str(path))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if params is not None:
        _bind(graph, params)
    if missing := _unbound_weights(graph):
        if params is not None:
            others = f" and {len(missing) - 1} more of the graph's parameters" if missing[1:] else ""
            raise ModelError(f"{params} lacks {missing[0]!r}{others}; is it the file of another model?")
        warnings.warn(f"no .params file lies beside {path}, so its weights are inputs", stacklevel=2)
    return graph


def _bind(graph: Graph, params: Path) -> None:
    if not isinstance(stored := read_params(params), dict):
        raise ModelError(f"the arrays in {params} have no names, so they cannot be a model's parameters")
    arrays = {name[4:] if name.startswith(("arg:", "aux:")) else name: array for name, array in stored.items()}
    for value in graph.inputs:
        if (array := arrays.get(value.name)) is not None:
            value.dtype, value.shape, value.constant = array.dtype, array.shape, array
    graph.inputs = [value for value in graph.inputs if value.constant is None]
    graph.symbols = symbols_in(graph.inputs)


def _unbound_weights(graph: Graph) -> list[str]:
    unbound = {value for value in graph.inputs if value.name not in graph.defaults}
    return [
        value.name
        for node in graph.nodes
        if node.domain == MXNET
        for parameter, value in zip(DEFINITIONS[node.op].inputs, node.reads)
        if parameter.name in _LEARNT and value in unbound
    ]
