"""``If``, ``Loop`` and ``Scan``, and ``Rest``, which holds the layers that come after a size that depends on data.

Each one's flow is written once, over a function that calls a body: the reference evaluates it, and the routine runs
its program.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stretto.graph import Dim, Graph, Node, Shape, Value, dims
from stretto.ops.bodies import bind, bodies_of, common, results_of
from stretto.ops.evaluation import run_graph
from stretto.ops.fallback import CAPTURES
from stretto.ops.registry import FUSED, OPERATORS, Operator
from stretto.ops.unifier import Unifier, axis_of, content, integers

Call = Callable[[str, list[Any]], list[Any]]
"""Runs the body that has this role on these inputs."""
Symbols = Mapping[str, int]
Fitted = tuple[dict[str, Graph], Sequence[Value] | None]
"""A node's bodies, bound to its inputs, and what its outputs are like, if that can be told."""

BATCHED = "batched"  # Marks a Scan of opset 8, whose tensors have a batch axis and whose first input holds lengths.
# Nested loops multiply their rounds of inference, so they share this many. After that, ranks are left to the run.
MOST_ROUNDS = 100
_rounds: ContextVar[Iterator[int]] = ContextVar("rounds")


@dataclass(frozen=True)
class Flow:
    fit: Callable[[Node, Unifier], Fitted]
    run: Callable[[Node, list[Any], Call, Symbols], Sequence[Any]]


def taken_branch(node: Node) -> str | None:
    """The role of the branch that an ``If`` always takes."""
    condition = integers(node.input(0))
    return _role(condition[0]) if condition and len(condition) == 1 else None


def _role(condition: Any) -> str:
    return "then_branch" if condition else "else_branch"


def _bound(body: Graph, arguments: Sequence[Value], unifier: Unifier) -> Graph:
    return bind(body, arguments, unifier.symbols, unifier.guards)


def _captured(node: Node) -> list[Value]:
    return node.reads[len(node.reads) - len(node.attrs[CAPTURES]) :]


def _fit_if(node: Node, unifier: Unifier) -> Fitted:
    bodies = {role: _bound(body, _captured(node), unifier) for role, body in bodies_of(node).items()}
    # Exporters leave branches that are invalid for the shapes at which they are not taken.
    results = [found for role in bodies if taken_branch(node) in (role, None) and (found := results_of(bodies[role]))]
    return bodies, [common(*values) for values in zip(*results)] or None


def _run_if(node: Node, arrays: list[Any], call: Call, symbols: Symbols) -> Sequence[Any]:
    return call(_role(arrays[0].item()), arrays[1:])


def _fit_rest(node: Node, unifier: Unifier) -> Fitted:
    return {"body": _bound(node.attrs["body"], node.reads, unifier)}, None


def _fit_repeated(
    node: Node, unifier: Unifier, before: list[Value], states: list[Value], after: list[Value], first_state: int
) -> tuple[Graph, list[Value], list[Value] | None]:
    """A body bound to shapes that hold in every iteration, the states with those shapes, and the body's results."""
    states = [*map(common, states)]

    def bound() -> Graph:
        return _bound(node.attrs["body"], [*before, *states, *after, *_captured(node)], unifier)

    token = _rounds.set(rounds := _rounds.get(None) or iter(range(MOST_ROUNDS)))
    try:
        for _ in rounds:
            if (results := results_of(body := bound())) is None:
                return body, states, None
            widened = [*map(common, states, results[first_state:])]
            if all((a.shape, a.container) == (b.shape, b.container) for a, b in zip(states, widened)):
                return body, widened, results
            states = widened
    finally:
        _rounds.reset(token)
    states = [common(value, replace(value, shape=None)) for value in states]
    return bound(), states, None


def _stacked(value: Value, count: Dim | None, axis: int = 0) -> Value:
    if value.shape is None:
        return value
    axis = axis_of(axis, len(value.shape) + 1)
    return replace(value, shape=(*value.shape[:axis], count, *value.shape[axis:]))


def _stack(steps: Sequence[Any], axis: int, result: Value, symbols: Symbols) -> np.ndarray:
    if steps:
        return np.stack(steps, axis)
    shape = [dims.evaluate(size or 0, symbols) for size in result.shape or (0,)]
    return np.empty(shape, result.dtype or np.float32)


def _single(formal: Value, number: int, dtype: type) -> np.ndarray:
    """Bodies declare their counter and condition as scalars or as vectors of one."""
    return np.array(number, dtype, ndmin=len(formal.shape or ()))


def _fit_loop(node: Node, unifier: Unifier) -> Fitted:
    counter, condition, *_ = node.attrs["body"].inputs
    zero, true = _single(counter, 0, np.int64), _single(condition, 1, bool)
    before = [Value("", zero.dtype, zero.shape), Value("", true.dtype, true.shape, true)]
    initial = [node.input(index) for index in range(2, len(node.inputs) - len(node.attrs[CAPTURES]))]
    body, states, results = _fit_repeated(node, unifier, before, initial, [], first_state=1)
    if results is None:
        return {"body": body}, None
    limit = content(node.optional(0))
    never_breaks = integers(node.optional(1), [1]) == integers(results[0]) == (1,)
    count = dims.maximum(limit.item(), 0) if never_breaks and limit is not None else None
    return {"body": body}, [*states, *(_stacked(value, count) for value in results[1 + len(states) :])]


def _run_loop(node: Node, arrays: list[Any], call: Call, symbols: Symbols) -> Sequence[Any]:
    counter, condition, *_ = node.attrs["body"].inputs
    end = len(arrays) - len(node.attrs[CAPTURES])
    limit, goes_on, *states = arrays[:end]
    true, steps = _single(condition, 1, bool), []
    for number in itertools.count() if limit is None else range(limit.item()):
        if goes_on is not None and not goes_on.item():
            break
        goes_on, *results = call("body", [_single(counter, number, np.int64), true, *states, *arrays[end:]])
        states = results[: len(states)]
        if scanned := results[len(states) :]:
            steps.append(scanned)
    scans = enumerate(node.outputs[len(states) :])
    return [*states, *(_stack([step[index] for step in steps], 0, value, symbols) for index, value in scans)]


def _per_scan(node: Node, name: str) -> Any:
    return node.attrs.get(name) or itertools.repeat(0)


def _fit_scan(node: Node, unifier: Unifier) -> Fitted:
    is_batched = BATCHED in node.attrs
    own = [node.input(index) for index in range(is_batched, len(node.inputs) - len(node.attrs[CAPTURES]))]
    own = [_sliced(value, 0) for value in own] if is_batched else own
    split = len(own) - node.attrs["num_scan_inputs"]
    scanned = list(zip(own[split:], _per_scan(node, "scan_input_axes")))
    slices = [_sliced(value, axis) for value, axis in scanned]
    body, states, results = _fit_repeated(node, unifier, [], own[:split], slices, first_state=0)
    if results is None or is_batched:
        return {"body": body}, results and [Value("", value.dtype) for value in results]
    count = next((value.shape[axis] for value, axis in scanned if value.shape), None)
    axes = _per_scan(node, "scan_output_axes")
    return {"body": body}, [*states, *(_stacked(value, count, axis) for value, axis in zip(results[split:], axes))]


def _sliced(value: Value, axis: int) -> Value:
    if (shape := value.shape) is None:
        return common(value)
    axis = axis_of(axis, len(shape))
    return Value(value.name, value.dtype, (*shape[:axis], *shape[axis + 1 :]))


def _run_scan(node: Node, arrays: list[Any], call: Call, symbols: Symbols) -> Sequence[Any]:
    end = len(arrays) - len(node.attrs[CAPTURES])
    split = end - node.attrs["num_scan_inputs"]

    def scan(states: list[Any], scanned: list[Any]) -> list[Any]:
        backward = node.attrs.get("directions") or _per_scan(node, "scan_input_directions")
        layout = zip(scanned, _per_scan(node, "scan_input_axes"), backward)
        sequences = [np.moveaxis(array, axis, 0)[:: -1 if is_backward else 1] for array, axis, is_backward in layout]
        if len({len(sequence) for sequence in sequences}) > 1:
            raise ValueError(f"the scanned inputs have different lengths, {[*map(len, sequences)]}")
        steps = []
        for number in range(len(sequences[0])):
            results = call("body", [*states, *(sequence[number, ...] for sequence in sequences), *arrays[end:]])
            states = results[: len(states)]
            steps.append(results[len(states) :])
        axes, prepends = _per_scan(node, "scan_output_axes"), _per_scan(node, "scan_output_directions")
        return states + [
            _stack([step[index] for step in steps[:: -1 if prepend else 1]], axis, value, symbols)
            for index, (value, axis, prepend) in enumerate(zip(node.outputs[len(states) :], axes, prepends))
        ]

    if BATCHED not in node.attrs:
        return scan(arrays[:split], arrays[split:end])
    states, scanned = arrays[1:split], arrays[split:end]
    batch, longest = scanned[0].shape[:2]
    rows = []
    for row, length in enumerate([longest] * batch if arrays[0] is None else arrays[0].tolist()):
        results = scan([state[row, ...] for state in states], [array[row, :length] for array in scanned])
        padded = [np.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[len(states) :]]
        rows.append(results[: len(states)] + padded)
    return [np.stack(column) for column in zip(*rows)]


FLOWS = {
    ("", "If"): Flow(_fit_if, _run_if),
    ("", "Loop"): Flow(_fit_loop, _run_loop),
    ("", "Scan"): Flow(_fit_scan, _run_scan),
    (FUSED, "Rest"): Flow(_fit_rest, lambda node, arrays, call, symbols: call("body", arrays)),
}


def flow_of(node: Node) -> Flow:
    return FLOWS[node.domain, node.op]


def _shapes(node: Node, unifier: Unifier, *_: Shape | None) -> Any:
    results = flow_of(node).fit(node, unifier)[1]
    for value, result in zip(node.outputs, results or ()):
        value.dtype, value.shape = value.dtype if result.dtype is None else result.dtype, None
        value.container = result.container or value.container
        for size in result.shape or ():  # A body's sizes rest on its own guards, so outside it they may be negative.
            unifier.at_least(size or 0, 0)
    return results and [unifier.shape(result) for result in results]


def _reference(*arrays: Any, node: Node, symbols: Symbols, wide: bool) -> tuple[Any, ...]:
    def call(role: str, inputs: list[Any]) -> list[Any]:
        return run_graph(node.attrs[role], inputs, symbols, wide)

    return tuple(flow_of(node).run(node, list(arrays), call, symbols))


OPERATORS.update(dict.fromkeys(FLOWS, Operator(_shapes, _reference, lambda *_: None, moves=True, any_rank=True)))
