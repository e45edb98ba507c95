"""The invariants that every pass must keep."""

from __future__ import annotations

from collections.abc import Iterator

from stretto.graph.core import Graph, Node, Value


def verify(graph: Graph, blame: str = "") -> None:
    """Raise ``AssertionError`` if the graph is malformed, which is the fault of the step named by ``blame``."""
    if fault := next(_faults(graph), None):
        raise AssertionError(f"invalid graph after {blame}: {fault}" if blame else f"invalid graph: {fault}")


def _faults(graph: Graph) -> Iterator[str]:
    defined: set[Value] = set()
    done: set[Node] = set()
    named: dict[str, Value] = {}

    def naming(value: Value) -> Iterator[str]:
        if named.setdefault(value.name, value) is not value:
            yield f"two values are named {value.name!r}"

    def definition(value: Value, producer: Node | None) -> Iterator[str]:
        if value in defined:
            yield f"{value.name!r} is defined twice"
        if value.producer is not producer:
            yield f"{value.name!r} links to the wrong producer"
        defined.add(value)
        yield from naming(value)

    def use(value: Value, reader: str) -> Iterator[str]:
        if value not in defined and (value.constant is None or value.producer is not None):
            yield f"{reader} reads {value.name!r} before it is defined"
        yield from naming(value)

    for value in graph.inputs:
        yield from definition(value, None)
    for node in graph.nodes:
        for value in node.reads:
            yield from use(value, f"node {node.name!r}")
        if not done.issuperset(node.control_deps):
            yield f"node {node.name!r} comes before a control dependency"
        for value in node.outputs:
            yield from definition(value, node)
        done.add(node)
    for value in graph.outputs:
        yield from use(value, "an output")
