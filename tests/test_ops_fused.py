import numpy as np
import pytest

from stretto import ops
from stretto.errors import InputError
from stretto.graph import Formula, Graph, Node, Term, Value, View, dims
from stretto.graph.verify import verify
from stretto.passes.inference import infer_node

N = dims.symbol("n")
SCALED_SUM = Formula(
    (
        Term("Operand", "float32", attrs=(("index", 0),)),
        Term("Operand", "float32", attrs=(("index", 1),)),
        Term("Add", "float32", (0, 1)),
        Term("Literal", "float32", attrs=(("value", 3.0),)),
        Term("Mul", "float32", (2, 3)),
        Term("LeakyRelu", "float32", (4,), (("alpha", 0.5),)),
    )
)


def scaled_sum(a, b):
    return np.where(a + b < 0, 1.5, 3) * (a + b)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def fused(op, arrays, output=None, **attrs):
    inputs = [Value(f"x{index}", array.dtype, array.shape, array) for index, array in enumerate(arrays)]
    node = Node(op, inputs, [output or Value("y")], attrs, op, "stretto")
    infer_node(Graph([], node.outputs, [node]), node)
    return node


def test_map_broadcasts_its_operands():
    node = fused("Map", [normal(3, 1), normal(4)], formula=SCALED_SUM)
    assert (node.output.dtype, node.output.shape) == (np.float32, (3, 4))
    np.testing.assert_allclose(ops.evaluate(node, {})[0], scaled_sum(normal(3, 1), normal(4)), rtol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_linear_with_epilogue_computes_in_the_given_type(dtype, tolerance):
    x, w, bias, extra = normal(2, 3, 4), normal(4, 5), normal(5), normal(3, 1)
    node = fused("Linear", [x, w, bias])
    node.epilogue, node.extras = SCALED_SUM, [Value("extra", constant=extra)]
    (y,) = ops.evaluate(node, {node.input(0): x.astype(dtype)})
    assert (y.dtype, y.shape) == (dtype, node.output.shape)
    np.testing.assert_allclose(y, scaled_sum(x.astype(np.float64) @ w + bias, extra), atol=tolerance, rtol=0)


def test_sizes_follow_the_symbols():
    node = fused("Sizes", [], Value("y", np.dtype(np.int32)), sizes=np.array([N // 2, 3], object))
    assert node.output.sizes.tolist() == [N // 2, 3]
    np.testing.assert_array_equal(ops.evaluate(node, {}, {"n": 9})[0], np.int32([4, 3]), strict=True)


def test_strided_stays_inside_its_input():
    node = fused("Strided", [np.arange(6)], view=View((N,), (-2,), 5))
    assert ops.evaluate(node, {}, {"n": 3})[0].tolist() == [5, 3, 1]
    with pytest.raises(InputError, match="beyond"):
        ops.evaluate(node, {}, {"n": 4})


@pytest.mark.parametrize("heads_last", [False, True])
def test_attention_over_packed_projections(heads_last):
    packed, mask = normal(2, 5, 3, 4, 6), np.zeros((5, 5), np.float32)
    mask[1] = -np.inf
    views = [View((2, 4, 5, 6), (360, 6, 72, 1), 24 * part) for part in range(3)]
    options = {"views": views, "scale": 0.5, "heads_last": heads_last, "zero_masked_rows": True}
    operands = (Term("Operand", "float32", attrs=(("index", index),)) for index in range(2))
    formula = Formula((*operands, Term("Add", "float32", (0, 1))))
    node = fused("FusedAttention", [packed, packed, packed, mask], scoring=formula, **options)
    q, k, v = packed.transpose(2, 0, 3, 1, 4)
    weights = np.exp(0.5 * q @ k.mT)
    expected = weights / weights.sum(-1, keepdims=True) @ v
    expected[:, :, 1] = 0
    (y,) = ops.evaluate(node, {})
    assert y.shape == node.output.shape
    np.testing.assert_allclose(y.swapaxes(1, 2) if heads_last else y, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: graph.nodes.reverse(), "before it is defined"),
        (lambda graph: graph.nodes.pop(), "an output reads"),
        (lambda graph: graph.nodes.append(graph.nodes[0]), "defined twice"),
        (lambda graph: setattr(graph.outputs[0], "producer", None), "wrong producer"),
        (lambda graph: setattr(graph.outputs[0], "name", "x"), "two values are named"),
        (lambda graph: graph.nodes[0].control_deps.append(graph.nodes[1]), "control dependency"),
    ],
)
def test_verifier_names_the_fault_and_the_culprit(damage, message):
    x, middle, y = Value("x"), Value("middle"), Value("y")
    graph = Graph([x], [y], [Node("Neg", [x], [middle]), Node("Neg", [middle], [y])])
    verify(graph)
    damage(graph)
    with pytest.raises(AssertionError, match=f"after fusion: .*{message}"):
        verify(graph, "fusion")
