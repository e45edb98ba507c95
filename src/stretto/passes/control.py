"""Inlining the branches that are always taken, and setting apart what follows a size that depends on data."""

from __future__ import annotations

from stretto.graph import Graph, Node, Value
from stretto.graph.copying import copy_graph
from stretto.graph.names import Names
from stretto.ops.bodies import bodies_of
from stretto.ops.control import taken_branch
from stretto.ops.fallback import CAPTURES
from stretto.ops.inference import infer_graph
from stretto.ops.registry import FUSED, find
from stretto.ops.schemas import schema_of
from stretto.passes.editor import Editor
from stretto.passes.folding import fold_constants, fold_sizes
from stretto.passes.queries import is_op, is_sized

DEPTH = "depth"
MOST_DEPTH = 24  # Each level compiles the whole remainder again. Deeper layers stay in NumPy.


def settle_control(graph: Graph) -> None:
    """Leave an inferred graph with only the control flow and the unknown sizes that data decides."""
    while any(bodies_of(node) or not is_sized(node) for node in graph.nodes):
        Editor(graph).sweep([fold_sizes, fold_constants])
        has_inlined = _inline_taken_branches(graph)
        infer_graph(graph)
        if not has_inlined:
            return _set_apart(graph)


def lacks_sizes(node: Node) -> list[Value]:
    """The tensors whose sizes a node would have to know in order to run natively."""
    unsized = [value for value in node.reads if not value.is_sized]
    if not unsized or not find(node):
        return []
    constraints = schema.type_constraints if (schema := schema_of(node.op, node.domain)) else []
    takes_containers = any(not name.startswith("tensor") for each in constraints for name in each.allowed_type_strs)
    return [] if takes_containers else unsized


def _inline_taken_branches(graph: Graph) -> bool:
    names, nodes = Names(value.name for value in graph.values()), []
    for node in graph.nodes:
        if not (is_op(node, ("If",)) and (role := taken_branch(node))):
            nodes.append(node)
            continue
        branch = copy_graph(node.attrs[role], dict(zip(node.attrs[role].inputs, node.reads[1:])))
        outer = set(branch.inputs)
        for value in branch.values():
            value.name = value.name if value in outer else names.fresh(value.name)
        nodes += branch.nodes
        nodes += [
            Node("Identity", [result], [value], name=node.name, origins=node.origins)
            for result, value in zip(branch.outputs, node.outputs)
        ]
    has_inlined, graph.nodes = nodes != graph.nodes, nodes
    return has_inlined


def _set_apart(graph: Graph) -> None:
    """Move the layers that lack sizes, and all that follow them, into a body. There, those sizes are symbols."""
    made: set[Value] = set()
    head, rest = [], []
    for node in graph.nodes:
        if lacks_sizes(node) or not made.isdisjoint(node.reads):
            rest.append(node)
            made.update(node.outputs)
        else:
            head.append(node)
    if not rest or (depth := graph.attrs.get(DEPTH, 0)) >= MOST_DEPTH:
        return
    inputs = [*{value: None for node in rest for value in node.reads if value not in made and value.constant is None}]
    outputs = [value for value in dict.fromkeys(graph.outputs) if value in made]
    body = copy_graph(Graph(inputs, outputs, rest, attrs={DEPTH: depth + 1}))
    attrs = {"body": body, CAPTURES: tuple(value.name for value in inputs)}
    origins = tuple(origin for node in rest for origin in node.origins)
    graph.nodes = [*head, Node("Rest", [*inputs], outputs, attrs, "rest", FUSED, origins=origins)]
