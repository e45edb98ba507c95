"""Numbers for a graph's nodes and values, by which graph attributes are indexed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from stretto.errors import InputError, ModelError
from stretto.graph.core import Graph, Node, Value

Vertex: TypeAlias = Node | Value
"""What has a node id: an operator's node, or a variable."""
Item = TypeVar("Item", bound=Hashable)


def post_order(roots: Iterable[Item], needs: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """All that the roots need, depth first, each after what it needs."""
    order: list[Item] = []
    is_done: dict[Item, bool] = {}
    path: list[Item] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in is_done:
                is_done[item] = False
                path.append(item)
                pending.append(iter(needs(item)))
                break
            if not is_done[item]:
                raise ModelError(f"the graph has a cycle through {getattr(item, 'name', item)!r}")
        else:
            pending.pop()
            if path:
                is_done[path[-1]] = True
                order.append(path.pop())
    return order


def vertex_of(value: Value) -> Vertex:
    return value.producer or value


def entries_of(vertex: Vertex) -> list[Value]:
    return vertex.outputs if isinstance(vertex, Node) else [vertex]


def note_of(vertex: Vertex, key: str) -> Any:
    """MXNet spells the user's attributes ``__key__``."""
    return vertex.notes.get(key, vertex.notes.get(f"__{key}__"))


def predecessors(vertex: Vertex) -> list[Vertex]:
    return [*map(vertex_of, vertex.reads), *vertex.control_deps] if isinstance(vertex, Node) else []


def value_named(graph: Graph) -> Callable[[Value | str], Value]:
    """Finds the graph's values by their names, by the names of their nodes, or from their twins in another copy."""
    table = {node.name: node.output for node in graph.nodes if node.outputs} | {x.name: x for x in graph.values()}

    def find(key: Value | str) -> Value:
        if (name := key if isinstance(key, str) else getattr(key, "value", key).name) not in table:
            raise InputError(f"the graph has no value {name!r}")
        return table[name]

    return find


def listed(graph: Graph, key: str, count: int) -> Sequence[Any]:
    """A graph attribute that has an item for each of so many nodes or entries."""
    if key not in graph.attrs:
        raise InputError(f"the graph has no attribute {key!r}; it has {', '.join(map(repr, graph.attrs)) or 'none'}")
    if not isinstance(items := graph.attrs[key], list | tuple) or len(items) != count:
        raise InputError(f"the graph attribute {key!r} must be a list of {count} items")
    return items


class IndexedGraph:
    """Node ids follow a depth-first walk from the outputs, with inputs before control dependencies. Writes to variables
    and inputs that it misses come last, and other nodes that nothing needs have none. An *entry* is a node's output."""

    def __init__(self, graph: Graph) -> None:
        roots = [*map(vertex_of, graph.outputs), *(node for node in graph.nodes if node.mutates), *graph.inputs]
        self.nodes: list[Vertex] = post_order(roots, predecessors)
        self.entries = [value for vertex in self.nodes for value in entries_of(vertex)]
        self.node_row_ptr = [*itertools.accumulate((len(entries_of(vertex)) for vertex in self.nodes), initial=0)]
        self.node_ids = {vertex: index for index, vertex in enumerate(self.nodes)}
        self.entry_ids = {value: index for index, value in enumerate(self.entries)}
        self.find = value_named(graph)

    @property
    def operators(self) -> list[Node]:
        return [vertex for vertex in self.nodes if isinstance(vertex, Node)]

    def node_id(self, key: Value | str) -> int:
        """Of the variable, or of the node that produces the value."""
        return self.entry(self._needed(key))[0]

    def entry_id(self, key: Value | str) -> int:
        return self.entry_ids[self._needed(key)]

    def entry(self, value: Value) -> tuple[int, int]:
        """A value's node id and its position among that node's outputs."""
        node_id = self.node_ids[vertex_of(value)]
        return node_id, self.entry_ids[value] - self.node_row_ptr[node_id]

    def _needed(self, key: Value | str) -> Value:
        if (value := self.find(key)) not in self.entry_ids:
            raise InputError(f"no output of the graph depends on {value.name!r}, so it has no id")
        return value
