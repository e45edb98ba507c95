"""``plan_memory``: the arena's sharing of storage, applied to a graph's entries."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stretto.graph import Graph, IndexedGraph, Node, Value
from stretto.graph.copying import copy_graph
from stretto.graph.indexing import listed
from stretto.graph.lifetimes import Lifetime, assign_slots
from stretto.ops.registry import find
from stretto.passes.registry import register_pass

UNASSIGNED, EXTERNAL, DYNAMIC = -1, -2, -3
RESULTS = ("storage_id", "storage_inplace_index", "storage_allocated_bytes", "storage_num_not_allocated")


@dataclass(eq=False)
class _Buffer:
    """The storage of an entry, and of its identities. It may take the place of the ``overwritable`` inputs."""

    dtype: np.dtype
    size: int
    device: Hashable
    first: int
    last: int
    overwritable: dict[_Buffer, int] = field(default_factory=dict)


@register_pass(needs=("shape", "dtype"), provides=RESULTS)
def plan_memory(graph: Graph) -> Graph:
    """A copy that gives each entry a ``storage_id``, for running the nodes in the order of their ids.

    It is -2 for a variable, -3 where a size is open, and -1 where a size or the type is unknown.
    """
    graph = copy_graph(graph)
    index = IndexedGraph(graph)
    shapes, types = (dict(zip(index.entries, listed(graph, key, len(index.entries)))) for key in ("shape", "dtype"))
    devices = listed(graph, "device", len(index.nodes)) if "device" in graph.attrs else [0] * len(index.nodes)
    storage = {value: _no_storage(value, shapes[value], types[value]) for value in index.entries}
    buffers: dict[Value, _Buffer] = {}
    in_place: dict[Value, int] = {}
    for step, node in enumerate(index.nodes):
        if not isinstance(node, Node):
            continue
        for value in node.reads:
            if value in buffers:
                buffers[value].last = step
        for value in (value for value in node.outputs if storage[value] is None):
            dtype = np.dtype(types[value])
            buffers[value] = buffer = _Buffer(
                dtype, math.prod(shapes[value]) * dtype.itemsize, devices[step], step, step
            )
            if value is node.output and (inputs := _overwritable(node, buffer, buffers)):
                if node.op == "Identity":
                    buffers[value], in_place[value] = buffers[node.input(0)], 0
                else:
                    buffer.overwritable = inputs
    for value in graph.outputs:
        if value in buffers:
            buffers[value].last = len(index.nodes)
    slots = _slots([*dict.fromkeys(buffers.values())])
    capacities: dict[int, int] = defaultdict(int)
    for value, buffer in buffers.items():
        storage[value] = slot = slots[buffer]
        capacities[slot] = max(capacities[slot], buffer.size)
        in_place.setdefault(value, next((at for other, at in buffer.overwritable.items() if slots[other] == slot), -1))
    results = (
        [*storage.values()],
        [in_place.get(value, -1) for value in index.entries],
        sum(capacities.values()),
        sum(slot in (UNASSIGNED, DYNAMIC) for slot in storage.values()),
    )
    graph.attrs |= dict(zip(RESULTS, results))
    return graph


def _no_storage(value: Value, shape: Any, dtype: Any) -> int | None:
    if value.producer is None:
        return EXTERNAL
    if dtype is None or shape is None or None in shape:
        return UNASSIGNED
    return None if all(isinstance(size, int) for size in shape) else DYNAMIC


def _overwritable(node: Node, result: _Buffer, buffers: dict[Value, _Buffer]) -> dict[_Buffer, int]:
    """The inputs' buffers that the result could take over, with their positions."""
    allowed = operator.in_place if (operator := find(node)) else ()
    read = [(buffers[value], at) for at, value in enumerate(node.inputs) if value in buffers]
    barred = {buffer for buffer, at in read if at not in allowed}
    found: dict[_Buffer, int] = {}
    for buffer, at in read:
        if buffer not in barred and (buffer.size, buffer.dtype, buffer.device) == (
            result.size,
            result.dtype,
            result.device,
        ):
            found.setdefault(buffer, at)
    return found


def _slots(buffers: list[_Buffer]) -> dict[_Buffer, int]:
    by_device: dict[Hashable, dict[_Buffer, int]] = defaultdict(dict)
    for buffer in buffers:
        by_device[buffer.device][buffer] = len(by_device[buffer.device])
    slots: dict[_Buffer, int] = {}
    taken = 0
    for numbers in by_device.values():
        lifetimes = [Lifetime(b.size, b.first, b.last, tuple(numbers[x] for x in b.overwritable)) for b in numbers]
        assigned = assign_slots(lifetimes)
        slots.update((buffer, taken + slot) for buffer, slot in zip(numbers, assigned))
        taken += max(assigned) + 1
    return slots
