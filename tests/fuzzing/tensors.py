"""Tensors that know their values in every trial, and the ONNX graphs that compute them."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fuzzing.oracle import need, type_code


@dataclass(eq=False)
class Step:
    node: onnx.NodeProto
    reads: list


def _operator(op, is_reflected=False):
    return lambda self, other: self.draft.op(op, *((other, self) if is_reflected else (self, other)))


@dataclass(eq=False)
class Tensor:
    """An input, a constant or a step's result. It ``is_exact`` if every engine must get the very same bits."""

    draft: object
    number: int
    by_trial: list
    step: Step | None = None
    is_constant: bool = False
    is_exact: bool = True

    __array_ufunc__ = None
    __add__, __sub__, __mul__, __truediv__, __matmul__ = map(_operator, ("Add", "Sub", "Mul", "Div", "MatMul"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(op, True) for op in ("Add", "Sub", "Mul", "Div"))

    @property
    def name(self):
        return f"{'c' if self.is_constant else 't' if self.step else 'x'}{self.number}"

    @property
    def arrays(self):
        return [self.by_trial[trial] for trial in self.draft.trials]

    @property
    def dtype(self):
        return self.by_trial[0].dtype

    @property
    def shape(self):
        """A size is a number or, where the trials differ, a tuple with one for each."""
        need(len({array.ndim for array in self.arrays}) == 1)
        return [*map(size_of, zip(*(array.shape for array in self.arrays)))]

    @property
    def rank(self):
        return len(self.shape)

    def info(self, dims):
        return helper.make_tensor_value_info(self.name, type_code(self.dtype), dims)


def size_of(counts):
    return int(counts[0]) if len(set(counts)) == 1 else tuple(map(int, counts))


def is_fixed(*sizes):
    return not any(isinstance(size, tuple) for size in sizes)


def least(size):
    return int(np.min(size))


def ancestry(results, is_given):
    """The tensors that the results depend on, oldest first, back to those that are given."""
    found, pending = set(), list(results)
    while pending:
        if (tensor := pending.pop()) not in found:
            found.add(tensor)
            pending += tensor.step.reads if tensor.step and not is_given(tensor) else []
    return sorted(found, key=lambda tensor: tensor.number)


def graph_of(results, is_given):
    """A graph without inputs or outputs yet, and the tensors that it must be given."""
    graph, given, steps = onnx.GraphProto(name=f"to_{results[0].name}"), [], {}
    for tensor in ancestry(results, is_given):
        if is_given(tensor) or not (tensor.step or tensor.is_constant):
            given.append(tensor)
        elif tensor.step:
            steps[tensor.step] = tensor.step.node
        else:
            graph.initializer.append(numpy_helper.from_array(tensor.by_trial[0], tensor.name))
    graph.node.extend(steps.values())
    return graph, given
