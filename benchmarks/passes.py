"""The processor time of each public pass on chains of 10,000 and 100,000 nodes. Linear passes have a ratio near 10."""

import gc
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from stretto import Graph, passes


def chain(length: int, is_mutating: bool) -> Graph:
    """The device group changes every hundred nodes, where a mutating chain also writes to its input."""
    b = passes.GraphBuilder()
    y = x = b.variable("x", dtype=None, notes={"group": 0})
    for number in range(length - 1):
        if is_mutating and number % 100 == 99:
            y = b.assign(x, y, notes={"group": 0})
        else:
            notes = {"group": number // 100 % 2}
            y = b.Add(y, x, notes=notes) if number % 2 else b.Tanh(y, notes=notes)
    return b.graph(b.Neg(y, name="y"))


def cases(length: int) -> Iterator[tuple[str, Callable[[], Any]]]:
    graph, mutating = chain(length, False), chain(length, True)
    known = passes.infer_shape(passes.infer_type(graph, ["float32"]), [(8, 8)])
    text = passes.save_json(graph)
    yield "save_json", lambda: passes.save_json(graph)
    yield "load_json", lambda: passes.load_json(text)
    yield "print_graph_ir", lambda: passes.print_graph_ir(known, ["shape"])
    yield "infer_shape, forward", lambda: passes.infer_shape(graph, [(8, 8)])
    yield "infer_shape, backward", lambda: passes.infer_shape(graph, {"y": (8, 8)})
    yield "infer_type, backward", lambda: passes.infer_type(graph, {"y": "float32"})
    yield "order_mutation", lambda: passes.order_mutation(mutating)
    yield "place_device", lambda: passes.place_device(mutating, "group", {0: 0, 1: 1})
    yield "gradient", lambda: passes.gradient(known, ["y"], ["x"], ["seed"])
    yield "plan_memory", lambda: passes.plan_memory(known)


def seconds(function: Callable[[], Any]) -> float:
    gc.collect()
    began = time.process_time()
    function()
    return time.process_time() - began


length = int(sys.argv[1]) if sys.argv[1:] else 100_000
short, long = ({name: seconds(function) for name, function in cases(count)} for count in (length // 10, length))
print(f"| Pass | {length // 10:,} nodes | {length:,} nodes | Ratio |\n|---|---:|---:|---:|")
for name in short:
    print(f"| {name} | {short[name]:.2f} s | {long[name]:.1f} s | {long[name] / short[name]:.1f} |")
