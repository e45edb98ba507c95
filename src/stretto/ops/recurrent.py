"""LSTM, GRU and RNN. A cell's arithmetic is written over any kind of number: NumPy's arrays, or a kernel's vectors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stretto.graph import Node, Shape
from stretto.ops.elementwise import REFERENCES, Functions
from stretto.ops.registry import FUSED, Array, operator
from stretto.ops.schemas import defaults
from stretto.ops.unifier import Unifier

States = dict[str, Any]

_USUAL_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
_PARAMETERS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
}
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True)
class Gates:
    """What a step has for some units: each gate's share from the input and from the state, and the peepholes."""

    inputs: Sequence[Any]
    recurrent: Sequence[Any]
    peepholes: Sequence[Any]
    activations: Sequence[Callable[[Any], Any]]

    def activated(self, activation: int, gate: int, peeped: Any = None) -> Any:
        total = self.inputs[gate] + self.recurrent[gate]
        has_peephole = peeped is not None and len(self.peepholes)
        return self.activations[activation](total + self.peepholes[gate] * peeped if has_peephole else total)


@dataclass(frozen=True)
class Phase:
    """The state named ``source`` is multiplied by the weights of some gates, and ``update`` gives new states."""

    source: str
    gates: range
    update: Callable[[Gates, Callable[[str], Any]], States]


def _lstm(gates: Gates, state: Callable[[str], Any], is_coupled: bool) -> States:
    admit = gates.activated(0, 0, state("cell"))
    keep = 1.0 - admit if is_coupled else gates.activated(0, 2, state("cell"))
    cell = keep * state("cell") + admit * gates.activated(1, 3)
    return {"hidden": gates.activated(0, 1, cell) * gates.activations[2](cell), "cell": cell}


def _gru(gates: Gates, state: Callable[[str], Any]) -> States:
    candidate = gates.activations[1](gates.inputs[2] + gates.activated(0, 1) * gates.recurrent[2])
    return _blend(gates.activated(0, 0), state("hidden"), candidate)


def _gru_gates(gates: Gates, state: Callable[[str], Any]) -> States:
    return {"keep": gates.activated(0, 0), "reset": gates.activated(0, 1) * state("hidden")}


def _gru_candidate(gates: Gates, state: Callable[[str], Any]) -> States:
    return _blend(state("keep"), state("hidden"), gates.activated(1, 0))


def _blend(keep: Any, hidden: Any, candidate: Any) -> States:
    return {"hidden": (1.0 - keep) * candidate + keep * hidden}


class Cell:
    """The step of a recurrent layer, from its operator and attributes. ``states`` names those that it returns."""

    def __init__(self, op: str, attrs: Mapping[str, Any]) -> None:
        if attrs["direction"] not in _DIRECTIONS:
            raise ValueError(f"there is no direction {attrs['direction']!r}")
        self.reverses, self._clip = _DIRECTIONS[attrs["direction"]], attrs.get("clip")
        self.states = ("hidden", "cell") if op == "LSTM" else ("hidden",)
        if op == "LSTM":
            self.phases = [Phase("hidden", range(4), partial(_lstm, is_coupled=bool(attrs["input_forget"])))]
        elif op == "RNN":
            self.phases = [Phase("hidden", range(1), lambda gates, _: {"hidden": gates.activated(0, 0)})]
        elif attrs["linear_before_reset"]:
            self.phases = [Phase("hidden", range(3), _gru)]
        else:
            self.phases = [Phase("hidden", range(2), _gru_gates), Phase("reset", range(2, 3), _gru_candidate)]
        self.gate_count, usual = self.phases[-1].gates.stop, _USUAL_ACTIVATIONS[op]
        named, count = _named_activations(attrs, usual * len(self.reverses)), len(usual)
        self.activations = [named[start : start + count] for start in range(0, count * len(self.reverses), count)]

    def functions(self, direction: int, table: Functions) -> list[Callable[[Any], Any]]:
        """A direction's activations. ``clip`` bounds the gates, but not what an LSTM's third activation takes."""

        def function(number: int, name: str, parameters: dict[str, float]) -> Callable[[Any], Any]:
            def activate(x: Any) -> Any:
                if self._clip is not None and number < 2:
                    x = table["Clip"](x, -self._clip, self._clip)
                if name == "Affine":
                    return x * parameters["alpha"] + parameters["beta"]
                if name == "ScaledTanh":
                    return table["Tanh"](x * parameters["beta"]) * parameters["alpha"]
                return table[name](x, **parameters)

            return activate

        return [function(number, *entry) for number, entry in enumerate(self.activations[direction])]


def _named_activations(attrs: Mapping[str, Any], usual: Sequence[str]) -> list[tuple[str, dict[str, float]]]:
    """Each activation that has an alpha or a beta takes the next one that is given."""
    given = {name: iter(attrs.get(f"activation_{name}") or ()) for name in ("alpha", "beta")}
    spellings = {name.lower(): name for name in _PARAMETERS}
    written = attrs.get("activations") or usual
    if len(written) < len(usual) or not all(name.lower() in spellings for name in written):
        raise ValueError(f"it needs {len(usual)} activations out of {', '.join(_PARAMETERS)}, not {list(written)}")
    names = [spellings[name.lower()] for name in written]
    return [(name, {key: next(given[key], usual) for key, usual in _PARAMETERS[name].items()}) for name in names]


def _steps_shape(node: Node, unifier: Unifier, projected: Shape, r: Shape, *_: Shape | None) -> Shape:
    return projected[0] + len(Cell(node.attrs["cell"], node.attrs).states), projected[1], r[0], r[2]


@operator("Recurrence", _steps_shape, FUSED)
def recurrence(
    projected: Array, r: Array, bias: Array, peepholes: Array | None, lengths: Array | None, *initial: Any, node: Node
) -> Array:
    """The steps of a layer whose inputs are already multiplied, as ``[step, sample, direction · gate · unit]``.

    The result is ``[step, sample, direction, unit]``, with the final states as further steps.
    """
    return _recur(Cell(node.attrs["cell"], node.attrs), projected, r, bias, peepholes, lengths, initial)


def _recur(
    cell: Cell, projected: Array, r: Array, bias: Array, peepholes: Any, lengths: Any, initial: Sequence[Any]
) -> Array:
    (steps, batch, _), (directions, _, units) = projected.shape, r.shape
    lengths = np.full((batch, 1), steps) if lengths is None else lengths.reshape(batch, 1)
    if (lengths < 0).any() or (lengths > steps).any():
        raise IndexError(f"a sequence's length is out of range for {steps} steps")
    inputs = projected.reshape(steps, batch, directions, cell.gate_count, units).transpose(2, 0, 3, 1, 4)
    weights, bias = r.reshape(directions, -1, units, units).mT, bias.reshape(directions, -1, 1, units)
    result = np.zeros((steps + len(cell.states), batch, directions, units), projected.dtype)
    for direction, is_reversed in enumerate(cell.reverses):
        states = dict.fromkeys(cell.states, np.zeros((batch, units), projected.dtype))
        states |= {name: given[direction] for name, given in zip(cell.states, initial) if given is not None}
        peeps = () if peepholes is None else peepholes[direction].reshape(3, units)
        activations = cell.functions(direction, REFERENCES)
        for step in range(steps)[:: -1 if is_reversed else 1]:
            for phase in cell.phases:
                own = slice(phase.gates.start, phase.gates.stop)
                recurrent = states[phase.source] @ weights[direction, own] + bias[direction, own]
                gates = Gates([*inputs[direction, step, own]], recurrent, peeps, activations)
                for name, new in phase.update(gates, states.__getitem__).items():
                    states[name] = np.where(step < lengths, new, states[name]) if name in cell.states else new
            result[step, :, direction] = np.where(step < lengths, states["hidden"], 0)
        result[steps:, :, direction] = [np.where(lengths > 0, states[name], 0) for name in cell.states]
    return result


def _layer_shape(node: Node, unifier: Unifier, x: Shape, w: Shape, r: Shape, *others: Shape | None) -> list[Shape]:
    cell, is_batch_first = Cell(node.op, node.attrs), node.attrs["layout"]
    if len(x) != 3:
        raise ValueError("its input must have three axes")
    steps, batch = x[1::-1] if is_batch_first else x[:2]
    directions, units = len(cell.reverses), unifier.same(r[-1], node.attrs.get("hidden_size") or r[-1])
    state = (batch, directions, units) if is_batch_first else (directions, batch, units)
    rows = cell.gate_count * units
    weights = (directions, rows, x[2]), (directions, rows, units), (directions, 2 * rows)
    for given, wanted in zip((w, r, *others), (*weights, (batch,), state, state, (directions, 3 * units))):
        if given is not None:
            unifier.same_shapes(given, wanted)
    return [(batch, steps, directions, units) if is_batch_first else (steps, directions, batch, units), state, state]


def _layer(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    memory: Array | None = None,
    peepholes: Array | None = None,
    *,
    layout: int,
    node: Node,
) -> tuple[Array, ...]:
    cell = Cell(node.op, {**defaults(node.op), **node.attrs})
    initial = [state.swapaxes(0, 1) if layout and state is not None else state for state in (hidden, memory)]
    input_bias, bias = np.split(np.zeros((len(w), 2 * w.shape[1]), w.dtype) if b is None else b, 2, axis=1)
    projected = (x.swapaxes(0, 1) if layout else x) @ w.reshape(-1, w.shape[2]).T + input_bias.ravel()
    y, finals = np.split(_recur(cell, projected, r, bias, peepholes, lengths, initial), [len(projected)])
    return (y.swapaxes(0, 1), *finals) if layout else (y.swapaxes(1, 2), *finals.swapaxes(1, 2))


for _op in _USUAL_ACTIVATIONS:
    operator(_op, _layer_shape)(_layer)
