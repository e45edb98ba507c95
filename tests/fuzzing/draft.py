"""A graph in the making. Each node is computed by the oracle as it is added, so makers need no shape rules."""

import functools
import itertools
import math
import random
from contextlib import contextmanager

import ml_dtypes
import numpy as np
from onnx import defs, helper

from fuzzing.oracle import Unfit, need, run_node
from fuzzing.tensors import Step, Tensor, graph_of, size_of

OPSETS = (7, 9, 10, 11, 12, 13, 13, 14, 16, 17, 17, 17, 18, 19, 20, 21, 21, 22, 23, 23, 24, 26)
WIDTHS = (1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 16, 17, 24, 31, 32, 33, 40, 48, 64, 64, 65, 72, 96, 100, 128, 130, 192)
MOST_ELEMENTS = 300_000
ROUNDING = 3e-5  # More than rounding moves a value by, relative to its tensor.

_DISCONTINUOUS = """ArgMax ArgMin Cast CastLike Ceil Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual Mod
    NonZero QuantizeLinear DynamicQuantizeLinear Round Shrink Sign ThresholdedRelu TopK"""
_EXACT = """Abs Cast Ceil Clip Compress Concat ConstantOfShape DepthToSpace Expand Flatten Floor Gather GatherElements
    GatherND Identity Max MaxPool Min Neg Pad ReduceMax ReduceMin Relu Reshape Round Sign Slice SpaceToDepth Split
    Squeeze Tile TopK Transpose Trilu Unsqueeze Where"""
DISCONTINUOUS, EXACT = set(_DISCONTINUOUS.split()), set(_EXACT.split())


class Draft(random.Random):
    """``g.Relu(x)`` adds a node. A keyword becomes an attribute or an input, whichever it is in the draft's opset.

    The graph is run in two or three trials, which differ in their data and in the open sizes.
    """

    def __init__(self, seed):
        super().__init__(seed)
        self.rng, self._numbers = np.random.default_rng(seed), itertools.count()
        self.opset, self.is_open = self.choice(OPSETS), self.chance(0.5)
        self.trials = list(range(3 if self.is_open else 2))
        self.has_empty_trial = self.is_open and self.chance(0.1)
        self.weight_type = self.one_of(*[np.float32] * 8, np.float16, ml_dtypes.bfloat16)  # As they were trained.
        self.pool, self.open_sizes, self.depth = [], [], 0

    def chance(self, probability):
        return self.random() < probability

    def one_of(self, *options):
        return self.choice(options)

    def maybe(self, value, probability=0.5):
        return value if self.chance(probability) else None

    def axis(self, x, among=None):
        """One of a tensor's axes, counted from either end where the opset allows that."""
        need(x.rank if among is None else among)
        axis = self.choice(among or range(x.rank))
        return axis - x.rank if self.opset >= 11 and self.chance(0.4) else axis

    def width(self, most=200):
        return self.choice([width for width in WIDTHS if width <= most])

    def size(self, most, openness=0.7):
        """A size of up to ``most``, which may be open, and may be one that other inputs have."""
        if not (self.is_open and self.chance(openness)):
            return self.randint(1, most)
        if (known := [size for size in self.open_sizes if np.max(size) <= most]) and self.chance(0.3):
            counts = np.broadcast_to(self.choice(known), len(self.trials)).tolist()
        else:
            counts = [1 if self.chance(0.15) else self.randint(min(2, most), most) for _ in self.trials]
            counts[-1] *= not (self.has_empty_trial and self.chance(0.5))
            self.open_sizes.append(size_of(counts))
        return size_of([counts[trial] for trial in self.trials])

    def data(self, shape, dtype=np.float32, style="normal"):
        """Floats are dense, or sparse as after a ReLU if the style is a density, or whole so that they tie."""
        dtype = np.dtype(dtype)
        need(math.prod(shape) <= MOST_ELEMENTS)
        if dtype.kind == "b":
            return np.asarray(self.rng.random(shape) < 0.6)
        if dtype.kind in "iu" or style == "whole":
            reach = 100 if style == 1.0 or dtype.kind == "f" else 6
            return np.asarray(self.rng.integers(0 if dtype.kind == "u" else -reach, reach + 1, shape), dtype)
        values = self.rng.standard_normal(shape, np.float32)
        return np.asarray(values if style == "normal" else abs(values) * (self.rng.random(shape) < style), dtype)

    def input(self, shape, dtype=np.float32, style=None):
        style = style or self.one_of("normal", "normal", "normal", "normal", 0.05, 0.5, 0.82, 1.0)
        return self.fed(shape, lambda sizes, _: self.data(sizes, dtype, style))

    def fed(self, shape, fill):
        """An input whose array is ``fill(sizes, trial)``."""
        shapes = [[n if isinstance(n, int) else n[trial] for n in shape] for trial in range(len(self.trials))]
        need(max(map(math.prod, shapes)) <= MOST_ELEMENTS)
        return Tensor(self, next(self._numbers), [np.asarray(fill(sizes, i)) for i, sizes in enumerate(shapes)])

    def constant(self, value, dtype=None):
        array = np.array(value, dtype, order="C")
        array = array.astype(np.float32) if dtype is None and array.dtype == np.float64 else array
        return Tensor(self, next(self._numbers), [array] * len(self.trials), is_constant=True)

    def weight(self, *shape, terms=1):
        """Scaled so that a sum of that many terms stays near one. Now and then it is an input."""
        array = (self.data(shape) / math.sqrt(max(terms, 1))).astype(self.weight_type).astype(np.float32)
        return self.fed(shape, lambda *_: array) if self.chance(0.02) else self.constant(array)

    def op(self, kind, *inputs, results=1, captures=(), **keywords):
        attributes, formals = (keywords, []) if "domain" in keywords else _signature(kind, self.opset)
        like = next((x.dtype for x in reversed(inputs) if isinstance(x, Tensor)), None)
        inputs = [x if x is None or isinstance(x, Tensor) else self.constant(x, like) for x in inputs]
        keywords = {name: value for name, value in keywords.items() if value is not None}
        for name in [name for name in keywords if name not in attributes]:
            need(name.lower() in formals)
            value, place = keywords.pop(name), formals.index(name.lower())
            inputs += [None] * (place + 1 - len(inputs))
            inputs[place] = (
                value if isinstance(value, Tensor) else self.constant(value, None if np.size(value) else int)
            )
        need(not any(isinstance(value, Tensor) or np.size(value) == 0 for value in keywords.values()))
        step = Step(None, [x for x in (*inputs, *captures) if x])
        outputs = [Tensor(self, next(self._numbers), [], step) for _ in range(results)]
        step.node = helper.make_node(kind, [x.name if x else "" for x in inputs], [y.name for y in outputs], **keywords)
        is_exact = all(x.is_exact for x in step.reads) and (kind in EXACT or _is_whole_arithmetic(step))
        for y, arrays in zip(outputs, zip(*self._results(step))):
            need(max(array.size for array in arrays) <= MOST_ELEMENTS)
            y.by_trial, y.is_exact = list(arrays), is_exact or arrays[0].dtype.kind != "f"
        return outputs[0] if results == 1 else outputs

    def __getattr__(self, kind):
        if not kind[0].isupper():
            raise AttributeError(kind)
        return functools.partial(self.op, kind)

    @contextmanager
    def body(self, is_taken=None):
        """Yields a function that turns what was added meanwhile into a subgraph, and lists what that captures.

        Trials that do not take a branch borrow the values of one that does, so it need only suit the latter.
        """
        start, outer = next(self._numbers), (self.pool, self.trials, self.depth)
        if is_taken and any(is_taken):
            self.trials = [self.trials[i if taken else is_taken.index(True)] for i, taken in enumerate(is_taken)]
        self.pool, self.depth = list(self.pool), self.depth + 1

        def close(arguments, results):
            results = [y if y.step and y.number > start else self.Identity(y) for y in results]
            results = [self.Identity(y) if y in results[:i] else y for i, y in enumerate(results)]
            graph, given = graph_of(results, lambda tensor: tensor.number < start)
            graph.input.extend(x.info(self.maybe([None] * x.rank) if x.rank else []) for x in arguments)
            graph.output.extend(y.info([None] * y.rank) for y in results)
            return graph, [x for x in given if x not in arguments]

        try:
            yield close
        finally:
            self.pool, self.trials, self.depth = outer

    def _results(self, step):
        """For each trial. Where rounding of the operands could tip a result over, the node is unfit."""
        feeds = [{x.name: x.by_trial[trial] for x in step.reads} for trial in self.trials]
        rounded = [x.name for x in step.reads if not x.is_exact]
        if step.node.op_type not in DISCONTINUOUS or not rounded:
            return run_node(step.node, self.opset, feeds)
        nudged = [[], []]
        for feed in feeds:
            noise = {name: ROUNDING * magnitude(feed[name]) * np.sign(self.data(feed[name].shape)) for name in rounded}
            for sign, found in zip((1, -1), nudged):
                found.append(feed | {k: np.asarray(feed[k] + sign * noise[k], feed[k].dtype) for k in rounded})
        results = run_node(step.node, self.opset, [*feeds, *nudged[0], *nudged[1]])
        for own, moved in zip(itertools.cycle(results[: len(feeds)]), results[len(feeds) :]):
            for a, b in zip(own, moved):
                need(a.shape == b.shape and np.allclose(a, b, 0, 2 * ROUNDING * magnitude(a) * (a.dtype.kind == "f")))
        return results[: len(feeds)]


def magnitude(array):
    """The size that errors are relative to. Operands are near one, so a much smaller result has lost digits."""
    return max(float(np.sqrt(np.square(array, dtype=np.float64).sum() / max(array.size, 1))), 0.05)


def _is_whole_arithmetic(step):
    is_basic = step.node.op_type in ("Add", "Sub", "Mul", "Div")
    return is_basic and all((array == np.rint(array)).all() for x in step.reads for array in x.arrays)


@functools.cache
def _signature(kind, opset):
    try:
        schema = defs.get_schema(kind, opset)
    except defs.SchemaError as error:
        raise Unfit from error
    need(not schema.deprecated)
    return set(schema.attributes), [formal.name.lower() for formal in schema.inputs]
