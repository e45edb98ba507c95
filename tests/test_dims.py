import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from stretto.graph import dims

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

FUNCTIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
SYMBOLS = {name: dims.symbol(name) for name in "abc"}

trees = st.recursive(
    st.sampled_from("abc") | st.integers(-6, 6),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, st.sampled_from([-3, 1, 2, 4, 6, ("+", "a", 1)]))
    ),
    max_leaves=8,
)
bindings = st.fixed_dictionaries({name: st.integers(0, 20) for name in "abc"})


def compute(tree, symbols, functions):
    if isinstance(tree, tuple):
        return functions[tree[0]](*(compute(side, symbols, functions) for side in tree[1:]))
    return symbols.get(tree, tree)


def size_of(tree):
    return compute(tree, SYMBOLS, FUNCTIONS | {"min": dims.minimum, "max": dims.maximum})


@seeded
@given(trees, bindings)
def test_sizes_evaluate_like_integers(tree, symbols):
    expected = compute(tree, symbols, FUNCTIONS | {"min": min, "max": max})
    assert dims.evaluate(size_of(tree), symbols) == expected
    assert expected >= 0 or not dims.is_nonnegative(size_of(tree))


@seeded
@given(trees, trees, trees)
def test_equal_polynomials_compare_equal(first, second, third):
    a, b, c = map(size_of, (first, second, third))
    assert (a + b) * c == c * b + a * c
    assert a + b - a == b


@seeded
@given(trees, trees)
def test_exact_quotient_undoes_a_product(first, second):
    a, b = size_of(first), size_of(second)
    assert dims.exact_quotient(a * b, b) == (None if b == 0 else a)
    quotient = dims.exact_quotient(a, b)
    assert quotient is None or quotient * b == a


def test_repeated_halving_has_one_form():
    a = SYMBOLS["a"]
    assert dims.ceil_div(dims.ceil_div(a, 2), 2) == dims.ceil_div(a, 4)
    assert dims.symbols_of(dims.minimum(a // 2, SYMBOLS["b"])) == {"a", "b"}
