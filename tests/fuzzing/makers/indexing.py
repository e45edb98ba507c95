"""Gathers, scatters and selections, among them those whose size depends on data."""

import numpy as np

from fuzzing.growth import ANY, NUMBERS, extent, indices, maker, partner, replaced
from fuzzing.makers.elementwise import condition
from fuzzing.oracle import need
from fuzzing.tensors import is_fixed, least


@maker(2, dtypes=ANY)
def gather(g, x):
    axis, shape = g.axis(x), [g.size(6) for _ in range(g.one_of(0, 1, 1, 2))]
    if is_fixed(size := x.shape[axis]) and size and g.chance(0.1):
        return g.Gather(x, indices=list(range(size)), axis=axis)
    return g.Gather(x, indices(g, shape, size, g.one_of(np.int64, np.int32)), axis=axis)


@maker(1, (0, 1, 2, 2, 3), dtypes=("int64", "int32"))
def embedding(g, x):
    reach = max(int(abs(array.astype(float)).max(initial=0)) for array in x.arrays) + 1
    need(reach < 500 and g.opset >= 11)
    return g.Gather(g.weight(reach, g.width(70)), x) if g.chance(0.8) else g.OneHot(x, depth=reach, values=[0.0, 1.0])


@maker(1.5, dtypes=ANY, since=11)
def gather_points(g, x):
    if g.chance(0.5):
        axis = g.axis(x)
        shape = [size if g.chance(0.8) else min(least(size), 2) for size in x.shape]
        return g.GatherElements(x, indices(g, replaced(shape, axis, g.size(20)), x.shape[axis]), axis=axis)
    batch = g.randrange(x.rank) if g.opset >= 12 and g.chance(0.4) else 0
    depth = g.randint(1, x.rank - batch)
    shape = [*x.shape[:batch], *(g.size(5) for _ in range(g.randint(0, 2))), depth]
    return g.GatherND(x, indices(g, shape, min(map(least, x.shape[batch : batch + depth]))), batch_dims=batch or None)


@maker(1.5, dtypes=NUMBERS, since=11)
def scatter(g, x):
    """Places repeat only under a reduction, since the order of plain writes is not defined."""
    reduction, is_along_axis = g.one_of(None, None, "add", "mul", "max", "min"), g.chance(0.5)
    axis = g.axis(x) if is_along_axis else 0
    need((size := least(x.shape[axis])) > 0)
    count, is_negative = g.randint(1, size), g.chance(0.3)

    def places(shape, _=None):
        order = g.rng.random(replaced(shape, axis, size)).argsort(axis)
        return np.take(order, range(count), axis) // (2 if reduction else 1) - size * is_negative

    if is_along_axis:
        shape = replaced(x.shape, axis, count)
        updates = partner(g, shape, x.dtype, broadcasts=0)
        return g.ScatterElements(x, g.fed(shape, places), updates, axis=axis, reduction=reduction)
    where = places([count, 1])
    if x.rank > 1 and least(x.shape[1]) and g.chance(0.4):
        where = np.hstack([where, g.rng.integers(least(x.shape[1]), size=(count, 1))])
    updates = partner(g, [count, *x.shape[where.shape[1] :]], x.dtype, broadcasts=0)
    where = g.constant(where) if g.chance(0.5) else g.fed(where.shape, lambda *_: where)
    return g.ScatterND(x, where, updates, reduction=reduction)


@maker(1.5, dtypes=NUMBERS, is_smooth=False)
def position_of_extreme(g, x):
    need(all(array.size for array in x.arrays))
    options = {"keepdims": g.maybe(0), "select_last_index": g.maybe(1, 0.3)}
    return g.op(g.one_of("ArgMax", "ArgMin"), x, axis=g.axis(x), **options)


@maker(1.5, dtypes=NUMBERS, is_smooth=False)
def top_k(g, x):
    axis = g.one_of(x.rank - 1, g.axis(x))
    need((size := least(x.shape[axis])) > 0)
    k = g.randint(1, g.one_of(size, min(size, 5)))
    if g.opset >= 10:
        fed = g.fed([1], lambda *_: [g.randint(1, k)])
        k = g.one_of([k], [k], fed, extent(g, x, axis))
    return g.sample(g.TopK(x, k=k, axis=axis, largest=g.maybe(0, 0.3), results=2), g.randint(1, 2))


@maker(2, (1, 2, 2, 3, 4), dtypes=NUMBERS, since=11, is_smooth=False)
def selection(g, x):
    axis = g.axis(x)
    keep = g.input([x.shape[axis]], bool)
    return g.one_of(
        lambda: g.Compress(x, keep, axis=axis),
        lambda: g.Gather(x, g.Squeeze(g.NonZero(keep), axes=[0]), axis=axis),
        lambda: g.GatherND(x, g.Transpose(g.NonZero(condition(g, x)))),
        lambda: g.NonZero(x),
        lambda: g.Slice(x, starts=[0], ends=g.fed([1], lambda *_: [g.randint(0, 9)]), axes=[axis]),
    )()
