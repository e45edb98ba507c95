import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto.graph import View, dims

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def addresses(view):
    steps = (index * stride for index, stride in zip(np.indices(view.shape), view.strides))
    return sum(steps, np.full(view.shape, view.offset))


@st.composite
def views(draw):
    """A view, and an array of its addresses that NumPy made by the same steps."""
    shape = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=4)))
    axes, axis = draw(st.permutations(range(len(shape)))), draw(st.integers(0, len(shape) - 1))
    array = np.arange(math.prod(shape)).reshape(shape).transpose(axes)
    start, step = draw(st.integers(0, array.shape[axis] - 1)), draw(st.sampled_from([1, 1, 2, -1]))
    array = array[(*[slice(None)] * axis, slice(start, None, step))]
    view = View.dense(shape).transpose(axes).slice(axis, start, array.shape[axis], step)
    wider = (*draw(st.sampled_from([(), (2,)])), *(draw(st.integers(1, 2)) if n == 1 else n for n in array.shape))
    return view.broadcast(wider), np.broadcast_to(array, wider)


@seeded
@given(views())
def test_views_follow_numpy(pair):
    view, array = pair
    np.testing.assert_array_equal(addresses(view), array)


@seeded
@given(views(), st.data())
def test_reshape_succeeds_exactly_where_numpy_needs_no_copy(pair, data):
    (view, array), shape = pair, []
    for _ in range(data.draw(st.integers(0, 3))):
        left = array.size // math.prod(shape)
        shape.append(data.draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
    expected = array.reshape(*shape, -1)
    reshaped = view.reshape(expected.shape)
    assert (reshaped is not None) == np.shares_memory(expected, array)
    if reshaped is not None:
        np.testing.assert_array_equal(addresses(reshaped), expected)


@seeded
@given(st.permutations(range(4)))
def test_dense_nests_axes_in_order(order):
    view = View.dense((2, 3, 1, 4), order).transpose(order)
    assert addresses(view).ravel().tolist() == list(range(24))
    assert view.same_addresses(View.dense(view.shape))


def test_reshape_splits_open_sizes():
    n, s = dims.symbol("n"), dims.symbol("s")
    queries = View.dense((n, s, 36)).slice(2, 12, 12)
    assert queries.reshape((n, s, 3, 4)) == View((n, s, 3, 4), (36 * s, 36, 4, 1), 12)
    assert queries.reshape((n, s * 12)) is None
