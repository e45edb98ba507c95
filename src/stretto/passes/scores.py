"""The way from a product of queries and keys to the input of a Softmax: scales, masks, caps and reshapes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from stretto.graph import Formula, Node, Shape, Term, Value
from stretto.passes.editor import Editor
from stretto.passes.patterns import scalar
from stretto.passes.queries import RESHAPES, aligned, covers, is_float32, is_sized, producer_of

_STEPS = ("Add", "Sub", "Mul", "Div", "Where", "Tanh", "Max", "Min")
_MOST_STEPS = 10


@dataclass(frozen=True)
class Scores:
    """``steps`` lead from ``dot`` to the logits. ``leading`` has the batch and the heads."""

    dot: Node
    steps: list[Node]
    leading: Shape

    def scale_and_formula(self) -> tuple[float, Formula | None, list[Value]]:
        """The first factors, what is done after them, and that formula's operands other than the scores."""
        scale, terms, scores = 1.0, [_operand(0, self.dot.output)], self.dot.output
        masks: list[Value] = []
        for step in self.steps:
            if len(terms) == 1 and (scaled := unscaled(step.output)):
                scale *= scaled[1]
            elif step.op in _STEPS:
                latest, args = len(terms) - 1, []
                for value in step.reads:
                    if (number := scalar(value)) is not None:
                        terms.append(Term("Literal", "float32", attrs=(("value", number),)))
                    elif value is not scores:
                        masks.append(value)
                        terms.append(_operand(len(masks), value))
                    args.append(latest if value is scores else len(terms) - 1)
                terms.append(Term(step.op, "float32", tuple(args)))
            scores = step.output
        return scale, Formula(tuple(terms)) if len(terms) > 1 else None, masks

    def by_head(self, edit: Editor, value: Value) -> Value:
        """An operand with an axis each for the batch and the heads, if the model merges them into one."""
        if len(value.dims) != 3 or value.dims[0] == 1 or self.leading == (1, value.dims[0]):
            return value
        if (turn := producer_of(value, "Transpose")) and turn.attrs["perm"] == (0, 2, 1):
            return edit.add("Transpose", self.by_head(edit, turn.input(0)), perm=(0, 1, 3, 2))
        return edit.reshape(_unmerged(value), (*self.leading, *value.dims[1:]))


def scores_of(logits: Value) -> Scores | None:
    if not is_float32(logits) or not 2 <= len(logits.dims) <= 4 or (path := _path(logits, _MOST_STEPS)) is None:
        return None
    dot, *steps = path
    shapes = {node.output.dims[:-2] for node in path}
    if len(shapes) == 1:
        (leading,), queries = shapes, _unmerged(dot.input(0))
        is_merged = len(leading) == 1 and len(queries.dims) == 4 and dot.input(0).dims[:-2] == leading
        return Scores(dot, steps, queries.dims[:2] if is_merged else aligned(leading, 2))
    # Beside the merged axes, an operand of three axes must not stand for the heads alone.
    unmerged = [node for node in path if len(node.output.dims) == 4 and node.op not in RESHAPES]
    if sorted(map(len, shapes)) != [1, 2] or any(len(value.dims) == 3 for node in unmerged for value in node.reads):
        return None
    return Scores(dot, steps, max(shapes, key=len))


def unscaled(value: Value) -> tuple[Value, float] | None:
    """The operand and the factor of a multiplication by a finite number."""
    if node := producer_of(value, "Mul"):
        for operand, factor in (node.reads, node.reads[::-1]):
            if (number := scalar(factor)) and math.isfinite(number) and operand.shape == value.shape:
                return operand, number
    return None


def _path(value: Value, most: int) -> list[Node] | None:
    node = producer_of(value, "MatMul", *RESHAPES, *_STEPS)
    if node is None or not most or not is_sized(node) or not is_float32(value):
        return None
    if node.op == "MatMul":
        return [node] if all(len(operand.dims) >= 2 for operand in node.reads) else None
    if node.op in RESHAPES:
        sources = [node.input(0)] if node.input(0).dims[-2:] == value.dims[-2:] else []
    else:
        sources = [operand for operand in dict.fromkeys(node.reads) if covers([operand.dims], value.dims)]
    return next(([*path, node] for source in sources if (path := _path(source, most - 1))), None)


def _unmerged(value: Value) -> Value:
    """The source of a Reshape that leaves the matrices as they are."""
    node = producer_of(value, *RESHAPES)
    return node.input(0) if node and is_sized(node) and node.input(0).dims[-2:] == value.dims[-2:] else value


def _operand(index: int, value: Value) -> Term:
    return Term("Operand", str(value.dtype), attrs=(("index", index),))
