"""Views, joins and arithmetic on shapes."""

import math

import numpy as np
from onnx import numpy_helper

from fuzzing.growth import ANY, extent, maker, partner, replaced, sizes
from fuzzing.makers.images import divisor
from fuzzing.oracle import need, type_code
from fuzzing.tensors import is_fixed, least

END = 2**63 - 1


@maker(3, (2, 3, 3, 4, 4, 4, 5), dtypes=ANY)
def transpose(g, x):
    channels = [[0, *range(2, x.rank), 1], [0, x.rank - 1, *range(1, x.rank - 1)]]
    return g.Transpose(x, perm=g.one_of(None, *channels, *[g.sample(range(x.rank), x.rank)] * 3))


@maker(3, dtypes=ANY)
def reshape(g, x):
    """Neighbouring axes are merged, or one is split. Sizes are given as numbers, as 0 or -1, or computed."""
    shape, wanted, axis = x.shape, [], 0

    def size_of(axis):
        return shape[axis] if is_fixed(shape[axis]) and shape[axis] and g.chance(0.8) else extent(g, x, axis)

    while axis < len(shape):
        if axis + 1 < len(shape) and g.chance(0.3):
            wanted.append(size_of(axis) * size_of(axis + 1))
            axis += 1
        elif is_fixed(shape[axis]) and g.chance(0.35):
            wanted += [factor := divisor(g, shape[axis]), shape[axis] // factor]
        else:
            wanted.append(0 if len(wanted) == axis and g.chance(0.4) else size_of(axis))
        axis += 1
    if g.chance(0.5) and all(array.size for array in x.arrays):
        wanted[g.randrange(len(wanted))] = -1
    return g.Reshape(x, sizes(g, *wanted))


@maker(2, (0, 1, 2, 3, 4), dtypes=ANY)
def change_rank(g, x):
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    if ones and g.chance(0.6):
        return g.Squeeze(x, axes=g.maybe(sorted(g.sample(ones, g.randint(1, len(ones)))), 0.8))
    if g.chance(0.3):
        return g.Flatten(x, axis=g.randint(0, x.rank))
    count = g.randint(1, 2)
    return g.Unsqueeze(x, axes=g.sample(range(-x.rank - count, 0) if g.chance(0.3) else range(x.rank + count), count))


@maker(3, dtypes=ANY)
def slicing(g, x):
    axes = g.sample(range(x.rank), g.randint(1, min(2, x.rank)))
    steps = [g.one_of(1, 1, 1, 1, 2, 3, -1, -2) if g.opset >= 10 else 1 for _ in axes]
    starts, ends = [], []
    for axis, step in zip(axes, steps):
        size = max(least(x.shape[axis]), 1) + 2 * g.chance(0.15)
        low = g.randrange(size)
        first, last = g.one_of(0, low, low, -low - 1), g.one_of(END, END, g.randint(low + 1, size), -1, 1000)
        starts.append(first if step > 0 else g.one_of(-1, 1000, low))
        ends.append(last if step > 0 else g.one_of(-END, -1000, 0))
    if g.opset >= 10 and g.chance(0.25):
        computed = g.one_of(starts, ends)
        computed[0] = g.one_of(lambda n: n / 2, lambda n: n - 1, lambda n: 1 - n)(extent(g, x, g.one_of(axes[0], 0)))
        starts, ends = sizes(g, *starts), sizes(g, *ends)
    steps = None if {*steps} == {1} and (g.opset < 10 or g.chance(0.5)) else steps
    y = g.Slice(x, starts=starts, ends=ends, axes=[g.axis(x, [axis]) for axis in axes], steps=steps)
    need(y.arrays[0].size or g.chance(0.1))
    return y


@maker(1.5, dtypes=ANY)
def split(g, x):
    axis, count = g.axis(x), g.randint(2, 3)
    if is_fixed(size := x.shape[axis]) and size >= count and g.chance(0.7):
        lengths = np.diff([0, *sorted(g.sample(range(1, size), count - 1)), size]).tolist()
        parts = g.Split(x, split=lengths, axis=axis, results=count)
    else:
        parts = g.Split(x, num_outputs=count if g.opset >= 18 else None, axis=axis, results=count)
    return g.sample(parts, g.randint(1, count))


@maker(3, dtypes=ANY)
def concat(g, x):
    axis = g.axis(x) if x.rank != 4 or g.chance(0.5) else 1
    fitting = [y for y in g.pool if y.dtype == x.dtype and y.rank == x.rank]
    fitting = [y for y in fitting if replaced(y.shape, axis, 0) == replaced(x.shape, axis, 0)]

    def part():
        if fitting and g.chance(0.6):
            return g.choice(fitting)
        return partner(g, replaced(x.shape, axis, g.one_of(0, *[g.size(20)] * 15)), x.dtype, broadcasts=0)

    parts = [x, *(part() for _ in range(g.one_of(0, 1, 1, 1, 2, 3)))]
    return g.Concat(*g.sample(parts, len(parts)), axis=axis)


@maker(1.5, (0, 1, 2, 3, 4), dtypes=ANY, since=8)
def repeat(g, x):
    if x.rank and g.chance(0.3):
        return g.Tile(x, repeats=g.choices([1, 1, 2, 3], k=x.rank))
    x = g.Unsqueeze(x, axes=[g.randint(0, x.rank)]) if g.chance(0.6) else x
    donor = g.choice(g.pool or [x])

    def count():
        return extent(g, donor, g.randrange(donor.rank)) if donor.rank and g.chance(0.3) else g.randint(1, 5)

    wanted = [count() if size == 1 else g.one_of(1, extent(g, x, axis)) for axis, size in enumerate(x.shape)]
    return g.Expand(x, sizes(g, *[2] * g.chance(0.2), *wanted))


@maker(2, dtypes=ANY)
def pad(g, x):
    mode = g.one_of(None, None, "reflect", "edge", "wrap" if g.opset >= 19 else "edge")
    axes = sorted(g.sample(range(x.rank), g.randint(1, min(x.rank, 3))))
    lowest = -1 if mode is None and g.chance(0.2) else 0

    def margin(axis):
        size = least(x.shape[axis])
        need(size > 1 or not (lowest or size == 0))
        return g.randint(lowest, 3 if mode in (None, "edge") else min(size - 1, 9))

    fill = g.maybe(g.one_of(g.constant(2, x.dtype), g.input([], x.dtype)), 0.5 * (g.opset >= 11 and not mode))
    if g.opset >= 18 and g.chance(0.3):
        return g.Pad(x, pads=[*map(margin, axes * 2)], axes=[g.axis(x, [a]) for a in axes], mode=mode)
    margins = [margin(axis) if axis in axes else 0 for axis in [*range(x.rank)] * 2]
    if g.opset >= 11 and g.chance(0.2):
        margins[x.rank + axes[0]] = g.Mod(0 - extent(g, x, axes[0]), 2)
        margins = sizes(g, *margins)
    return g.Pad(x, pads=margins, constant_value=fill, mode=mode)


@maker(0.7, (4,), fixed=(1,))
def shuffle_pixels(g, x):
    if g.chance(0.3):
        return g.SpaceToDepth(g.Tile(x, repeats=[1, 1, 2, 2]), blocksize=2)
    if g.chance(0.5):
        return g.DepthToSpace(x, blocksize=g.one_of(2, 2, 3), mode=g.maybe("CRD"))
    groups = g.Reshape(x, sizes(g, 0, divisor(g, x.shape[1]), -1, extent(g, x, 2), extent(g, x, 3)))
    return g.Reshape(g.Transpose(groups, perm=[0, 2, 1, 3, 4]), g.Shape(x))


@maker(2, dtypes=ANY, since=9, is_smooth=False)
def from_sizes(g, x):
    """Tensors that depend only on a shape."""
    size = extent(g, x, g.axis(x))
    for _ in range(g.randint(0, 2)):
        other = g.one_of(g.randint(1, 4), extent(g, x, g.axis(x)) + 1)
        size = g.op(g.one_of("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min"), size, other)
    need(all(abs(array).max() < 200 for array in size.arrays))
    value = numpy_helper.from_array(np.ones(1, g.one_of(np.float32, np.int64, bool)))
    return g.one_of(
        lambda: size,
        lambda: g.one_of(g.Shape, g.Size)(x),
        lambda: g.ConstantOfShape(g.one_of(g.Shape(x), sizes(g, 2, size)), value=g.maybe(value)),
        lambda: g.Range(g.one_of(0, 0, 1, -2), g.Squeeze(size, axes=[0]), g.one_of(1, 1, 2, -1)),
        lambda: x / g.Sqrt(g.Cast(g.Abs(size) + 1, to=type_code(np.float32))),
        lambda: g.Cast(g.Floor(g.Cast(size, to=type_code(np.float32)) / math.ceil(g.uniform(1, 7))), to=type_code(int)),
        lambda: g.Expand(x, g.Where(g.Equal(g.Shape(x), 1), size, g.Shape(x))),
    )()


@maker(0.5, (2, 3, 4), dtypes=ANY, since=14)
def triangle(g, x):
    return g.Trilu(x, k=g.maybe(g.randint(-2, 2)), upper=g.maybe(0))
