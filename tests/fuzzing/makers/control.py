"""If, Loop and Scan, whose bodies grow like the graph and read its tensors."""

import numpy as np

from fuzzing.growth import ANY, extent, grow, maker, partner
from fuzzing.makers.elementwise import arithmetic, unary
from fuzzing.makers.rows import project, softmax
from fuzzing.oracle import need, type_code
from fuzzing.tensors import is_fixed


def argument(g, arrays):
    """An input of a body, with the values of its first turn."""
    x = g.fed([], lambda _, trial: arrays[trial])
    x.is_exact = x.dtype.kind != "f"
    return x


def grown_from(g, x, smooth_only=False):
    """Only the first turn of a loop is seen, so nothing in one may depend on values staying clear of a threshold."""
    g.pool.append(x)
    return grow(g, smooth_only)[-1]


def next_state(g, x):
    """Of the same shape, and bounded."""
    projected = [lambda g, x: project(g, x, x.shape[-1])] * (x.rank and is_fixed(x.shape[-1]))
    y = g.Tanh(g.one_of(unary, arithmetic, softmax, *projected)(g, x))
    need(y.shape == x.shape)
    return y


def count_of(g, x):
    return g.one_of(
        lambda: g.constant(g.randint(1, 4)),
        lambda: g.fed([], lambda *_: g.randint(1, 4)),
        lambda: g.Squeeze(extent(g, x, g.axis(x)), axes=[0]),
    )()


@maker(1.5, dtypes=ANY, since=11, is_smooth=False)
def branch(g, x):
    need(g.depth < 2)
    size = g.Squeeze(extent(g, x, g.axis(x)), axes=[0])
    test = g.one_of(
        lambda: g.input(g.one_of([], [1]), bool),
        lambda: g.constant(g.chance(0.5)),
        lambda: g.op(g.one_of("Equal", "Greater"), size, int(g.choice(size.arrays))),
    )()
    if g.chance(0.3):  # Branches that agree give the outer graph sizes that rest on their assumptions.
        with g.body() as close:
            both, captures = close([], [grown_from(g, x)])
        return g.If(test, captures=captures, then_branch=both, else_branch=both)
    branches, captures, has_two = {}, [], g.chance(0.3)
    for name, wanted in (("then_branch", True), ("else_branch", False)):
        with g.body([bool(array.item()) == wanted for array in test.arrays]) as close:
            y = grown_from(g, x) if g.chance(0.8) else x
            need(y.dtype == x.dtype and y.rank == x.rank)
            branches[name], read = close([], [y, *[partner(g, x.shape, broadcasts=0)] * has_two])
        captures += read
    return g.If(test, results=1 + has_two, captures=captures, **branches)


@maker(1, (1, 2, 3, 4), since=11, is_smooth=False)
def loop(g, x):
    need(g.depth < 2)
    count, ends_itself, has_scan = count_of(g, x), g.chance(0.4), g.chance(0.6)
    need(all(0 < array <= 12 for array in count.arrays))
    with g.body() as close:
        turn, goes_on = (argument(g, [np.array(value)] * len(g.trials)) for value in (0, True))
        state = argument(g, x.arrays)
        following = g.one_of(
            lambda: next_state(g, state),
            lambda: next_state(g, state) + g.Cast(turn, to=type_code(np.float32)) * 0.1,
            lambda: g.Concat(state, g.Tanh(x), axis=0),
        )()
        need(following.shape == x.shape or not has_scan)
        scanned = [grown_from(g, g.one_of(state, following), smooth_only=True)] if has_scan else []
        test = g.Less(turn + 1, count) if ends_itself else goes_on
        body, captures = close([turn, goes_on, state], [test, following, *scanned])
    limit, start = g.maybe(g.constant(3)) if ends_itself else count, g.constant(True)
    return g.Loop(limit, start, x, body=body, captures=captures, results=1 + has_scan)


@maker(0.7, (1, 2, 3, 4), since=11, is_smooth=False)
def scan(g, x):
    axis = g.one_of(0, g.randrange(x.rank))
    need(g.depth < 2 and all(array.size and array.shape[axis] <= 40 for array in x.arrays))
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    initial = partner(g, shape, broadcasts=0)
    with g.body() as close:
        state, item = argument(g, initial.arrays), argument(g, [np.take(array, 0, axis) for array in x.arrays])
        following = next_state(g, state * 0.5 + item)
        scanned = grown_from(g, following, smooth_only=True) if g.chance(0.5) else following
        body, captures = close([state, item], [following, scanned])
    options = {"scan_input_axes": [axis], "scan_output_axes": g.maybe([g.randint(0, scanned.rank)])}
    options |= {f"scan_{side}_directions": g.maybe([1], 0.3) for side in ("input", "output")}
    return g.Scan(initial, x, body=body, num_scan_inputs=1, captures=captures, results=2, **options)
