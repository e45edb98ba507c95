"""``stretto inspect``."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import stretto
from stretto.cli import arguments
from stretto.cli.display import say, show_facts, show_table
from stretto.cli.plans import saved_plan, target
from stretto.graph import Graph, Value
from stretto.origin import Origin
from stretto.signature import format_shape


def inspect(
    model: arguments.ModelPath,
    layers: Annotated[bool, typer.Option("--layers", help="Also list the numbered layers after fusion.")] = False,
) -> None:
    """Show a model's inputs, outputs, operators and parameters."""
    origin = Origin(model)
    graph = origin.read()
    opsets = graph.attrs["source"].skeleton.opset_import
    values = {*(value for node in graph.nodes for value in node.reads), *graph.outputs}
    weights = [*(value.constant for value in values if value.constant is not None), *graph.defaults.values()]
    counts = Counter(f"{node.domain}.{node.op}".lstrip(".") for node in graph.nodes)
    show_facts(
        {
            "Model": model,
            "Opset": ", ".join(f"{entry.domain} {entry.version}".strip() for entry in opsets),
            "Nodes": len(graph.nodes),
            "Parameters": f"{sum(w.size for w in weights):,} ({sum(w.nbytes for w in weights) / 2**20:.1f} MiB)",
            "Plan": _plan_state(origin, graph),
        }
    )
    for title, ends in (("Input", graph.inputs), ("Output", graph.outputs)):
        say()
        show_table((title, "Type", "Shape"), [_described(graph, value) for value in ends])
    say()
    show_table(("Operator", "Count"), counts.most_common(), ["Count"])
    if layers:
        say()
        _show_layers(graph)


def _plan_state(origin: Origin, graph: Graph) -> str:
    try:
        plan = saved_plan(origin, graph)
    except stretto.PlanError as error:
        return f"unusable: {error}"
    return f"tuned for {target(plan)}" if plan else "none"


def _described(graph: Graph, value: Value) -> tuple[str, str, str]:
    name = value.name + (" (optional)" if value.name in graph.defaults else "")
    return name, "?" if value.dtype is None else value.dtype.name, _shape(graph.attrs["declared"].get(value.name))


def _shape(sizes: Sequence[Any] | None) -> str:
    return "?" if sizes is None else format_shape(sizes)


def _show_layers(graph: Graph) -> None:
    from stretto.tuning.compiler import prepare
    from stretto.tuning.selection import operators_of

    rows = [
        (number, "+".join(operators_of(layer)), [_shape(v.shape) for v in layer.outputs], ", ".join(layer.origins))
        for number, layer in enumerate(prepare(graph).nodes)
    ]
    show_table(("Layer", "Op", "Result", "Source nodes"), rows, ["Layer"])
