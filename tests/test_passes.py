"""Each rewrite, and the near misses that it must leave alone. Every case is also checked against the reference."""

import math
import time

import numpy as np
import pytest
from hard_cases import CASES, DEFAULT_TOLERANCE, TOLERANCE, _Graph
from onnx import TensorProto

from stretto.errors import InputError
from stretto.formats.onnx_reader import read_onnx
from stretto.graph import Graph, Node, Value
from stretto.ops import run_reference
from stretto.ops.inference import infer_graph
from stretto.passes.elementwise import MAX_OPERANDS, MAX_TERMS
from stretto.passes.pipeline import optimize_graph


@pytest.fixture
def g(request):
    return _Graph(request.node.name, opset=17)


def checked(model, feeds, tolerance=DEFAULT_TOLERANCE):
    source = read_onnx(model)
    graph = optimize_graph(source)
    infer_graph(source)
    expected, actual = run_reference(source, feeds), run_reference(graph, feeds)
    assert list(actual) == list(expected)
    for name, array in expected.items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], array, *tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual[name], array, strict=True)
    assert len({node.name for node in graph.nodes}) == len(graph.nodes)
    return graph


def optimized(g, *outputs):
    return checked(*g.finish(list(outputs)))


def summary(graph):
    def label(node):
        formula = node.epilogue or node.attrs.get("formula")
        return f"{node.op}[{' '.join(formula.ops)}]" if formula else node.op

    return " ".join(map(label, graph.nodes))


def steps(g, *outputs):
    return summary(optimized(g, *outputs))


def nodes(graph, op):
    return [node for node in graph.nodes if node.op == op]


def linear(g, x, k, n):
    return g.Add(g.weight(n), g.MatMul(x, g.weight(k, n)))


@pytest.mark.parametrize("name", CASES)
def test_hard_cases_keep_their_results(name):
    graph = checked(*CASES[name](), TOLERANCE.get(name, DEFAULT_TOLERANCE))
    assert all(value.is_sized for node in graph.nodes for value in node.outputs)


class TestPipeline:
    def test_leaves_its_argument_alone_and_repeats_itself(self):
        source = read_onnx(CASES["bn_shared_weights"]()[0])
        before = repr(source)
        first, second = optimize_graph(source), optimize_graph(source)
        assert repr(source) == before
        assert repr(first) == repr(second)

    def test_accepts_its_own_result(self, g):
        model, feeds = g.finish([g.Mul(g.Relu(g.conv(g.input(1, 3, 4, 4), 3, 5)), g.const(2))])
        once = optimize_graph(read_onnx(model))
        assert repr(run_reference(optimize_graph(once), feeds)) == repr(run_reference(once, feeds))

    def test_shares_weights(self, g):
        source = read_onnx(g.finish([g.Gemm(g.input(2, 8), g.weight(5, 8), g.weight(5), transB=1)])[0])
        (layer,) = optimize_graph(source).nodes
        assert np.shares_memory(layer.input(1).constant, source.nodes[0].input(1).constant)

    def test_origins_name_the_replaced_nodes(self, g):
        (layer,) = optimized(g, g.Relu(g.batch_norm(g.conv(g.input(1, 3, 4, 4), 3, 5), 5))).nodes
        assert (layer.name, layer.origins) == ("conv0", ("conv0", "batchnormalization1", "relu2"))

    def test_fixes_shapes(self, g):
        source = read_onnx(g.finish([g.Relu(g.feed(g.normal(2, 3), ["n", 3]))])[0])
        assert optimize_graph(source, {"x0": (7, 3)}).outputs[0].shape == (7, 3)
        for shapes in ({"x0": (7, 4)}, {"x0": (7,)}, {"y": (7, 3)}):
            with pytest.raises(InputError, match="x0"):
                optimize_graph(source, shapes)

    def test_takes_seconds_for_thousands_of_layers(self):
        x = first = Value("x", np.dtype(np.float32), (4, 2))
        weights, layers = Value("w", constant=np.eye(2, dtype=np.float32)), []
        for index in range(1700):
            product, active, total = (Value(f"{name}{index}") for name in "pat")
            layers += [Node("MatMul", [x, weights], [product]), Node("Relu", [product], [active])]
            layers.append(Node("Add", [active, x], [total]))
            x = total
        layers.append(Node("Gather", [x, Value("row", constant=np.array([1]))], [Value("y")]))
        start = time.process_time()
        graph = optimize_graph(Graph([first], layers[-1].outputs, layers))
        assert time.process_time() - start < 10
        assert summary(graph) == "Gather" + " Linear[Relu Add]" * 1700


class TestFolding:
    def test_constants_and_dead_code(self, g):
        x = g.input(3)
        g.Exp(x)
        assert steps(g, g.Max(x, g.Neg(g.weight(3)))) == "Map[Max]"

    def test_shape_arithmetic(self, g):
        x = g.feed(g.normal(2, 6), ["n", 6])
        target = g.Concat(g.Gather(g.Shape(x), g.ints(0)), g.ints(2, 3), axis=0)
        assert steps(g, g.Reshape(x, target)) == "Sizes Reshape"

    def test_random_operators_are_neither_folded_nor_merged(self, g):
        model, _ = g.finish([g.Sub(g.RandomNormal(shape=[3]), g.RandomNormal(shape=[3]))])
        assert summary(optimize_graph(read_onnx(model))) == "RandomNormal RandomNormal Map[Sub]"

    def test_constants_do_not_become_huge(self, g):
        assert steps(g, g.Expand(g.weight(1024), g.ints(1024, 1024))) == "Expand"

    def test_equal_nodes_merge_but_outputs_stay_apart(self, g):
        x = g.input(3)
        assert steps(g, g.Softmax(x), g.Softmax(x)) == "Softmax Identity"

    def test_no_ops(self, g):
        x = g.Dropout(g.Cast(g.Identity(g.input(2, 3)), to=TensorProto.FLOAT))
        x = g.Expand(g.Reshape(g.Add(g.Mul(x, g.const(1)), g.const([0, 0, 0])), g.ints(2, 3)), g.ints(1, 3))
        x = g.Gather(g.Slice(x, g.ints(0), g.ints(9)), g.ints(0, 1))
        assert steps(g, g.Softmax(x)) == "Softmax"

    def test_reversal_is_no_no_op(self, g):
        x = g.Slice(g.input(3), g.ints(-1), g.ints(-9), g.ints(0), g.ints(-1))
        assert steps(g, x, g.Gather(g.input(2), g.ints(1, 0))) == "Slice Gather"

    def test_reshapes_and_transposes_merge(self, g):
        x = g.Transpose(g.Transpose(g.input(2, 3, 4), perm=[1, 0, 2]), perm=[0, 2, 1])
        assert steps(g, g.Unsqueeze(g.Flatten(x), g.ints(0))) == "Transpose Reshape"

    def test_broadcasting_replaces_expand(self, g):
        mask = g.Neg(g.Expand(g.input(1, 5), g.ints(4, 5)))
        assert steps(g, g.Add(g.input(4, 5), mask)) == "Map[Neg] Map[Add]"


class TestLowering:
    def test_gemm_with_constant_weights(self, g):
        assert steps(g, g.Gemm(g.input(2, 8), g.weight(5, 8), g.weight(5), transB=1, alpha=2.0, beta=0.5)) == "Linear"

    def test_gemm_without(self, g):
        assert steps(g, g.Gemm(g.input(8, 2), g.input(8, 5), g.input(5), transA=1)) == "Contraction[Add]"

    def test_global_pools(self, g):
        x = g.input(1, 3, 4, 5)
        assert steps(g, g.GlobalAveragePool(x), g.GlobalMaxPool(x)) == "ReduceMean ReduceMax"

    def test_batch_norm(self, g):
        assert steps(g, g.batch_norm(g.input(2, 3, 4), 3)) == "Map[Mul Add]"

    @pytest.mark.parametrize(
        ("widths", "fill", "expected"),
        [
            ((0, 0, 1, 2, 0, 0, 0, 1), 0, "Conv"),
            ((0, 0, 1, 1, 0, 0, 1, 1), 1, "Pad Conv"),
            ((1, 0, 1, 1, 0, 0, 1, 1), 0, "Pad Conv"),
            ((0, 0, -1, 1, 0, 0, 1, 1), 0, "Pad Conv"),
        ],
    )
    def test_padding(self, g, widths, fill, expected):
        assert steps(g, g.conv(g.Pad(g.input(1, 3, 5, 5), g.ints(*widths), g.const(fill)), 3, 4)) == expected

    @pytest.mark.parametrize(("divisor", "op"), [(3, "Mul"), (0, "Div"), (3e38, "Div")])
    def test_division(self, g, divisor, op):
        assert steps(g, g.Div(g.input(3), g.const(divisor))) == f"Map[{op}]"

    @pytest.mark.parametrize(("divisor", "op"), [(55, "Div"), (8, "Mul")])
    def test_a_quotient_that_is_rounded_stays_exact(self, g, divisor, op):
        quotient = g.Div(g.feed(divisor * np.arange(-9, 9, dtype=np.float32)), g.const(divisor))
        rounded, whole = g.Floor(g.Neg(quotient)), g.Cast(g.Div(g.input(3), g.const(divisor)), to=TensorProto.INT64)
        assert steps(g, rounded, whole) == f"Map[{op} Neg Floor] Map[{op} Cast]"

    @pytest.mark.parametrize(("exponent", "ops"), [(2, "Mul"), (3, "Mul Mul"), (4, "Pow"), ([[2]], "Pow")])
    def test_power(self, g, exponent, ops):
        assert steps(g, g.Pow(g.input(3), g.const(exponent))) == f"Map[{ops}]"

    def test_variadic_operators(self, g):
        xs = [g.input(3) for _ in range(3)]
        assert steps(g, g.Mean(*xs), g.Max(*xs)) == "Map[Add Add Mul] Map[Max Max]"

    def test_cast_like(self, g):
        assert steps(g, g.CastLike(g.input(3), g.ints(0))) == "Map[Cast]"


class TestScalesAndShifts:
    @staticmethod
    def affine(g, x, *shape):
        return g.Add(g.Mul(g.weight(*shape), x), g.weight(*shape))

    def test_after_a_layer(self, g):
        y = g.Sub(g.const(2), self.affine(g, g.conv(g.input(1, 4, 5, 5), 4, 6, group=2), 6, 1, 1))
        assert steps(g, y) == "Conv"

    def test_before_a_linear(self, g):
        assert steps(g, linear(g, self.affine(g, g.input(2, 4), 4), 4, 5)) == "Linear"

    def test_before_an_unpadded_conv(self, g):
        x = self.affine(g, g.input(1, 4, 5, 5), 4, 1, 1)
        assert steps(g, g.conv(x, 4, 6, group=2, pads=[0] * 4), g.conv(x, 4, 3, 1)) == "Conv Conv"

    def test_padding_keeps_the_shift(self, g):
        x = self.affine(g, g.input(1, 4, 5, 5), 4, 1, 1)
        assert steps(g, g.conv(x, 4, 6), g.conv(x, 4, 3, 1)) == "Map[Add] Conv Conv"

    def test_transposed_conv_keeps_the_shift(self, g):
        x = self.affine(g, g.input(1, 4, 5, 5), 4, 1, 1)
        assert steps(g, g.ConvTranspose(x, g.weight(4, 3, 3, 3), group=2, strides=[2, 2])) == "Map[Add] ConvTranspose"

    def test_zero_scale_before_padding_stays(self, g):
        x = g.Add(g.Mul(g.input(1, 2, 5, 5), g.const([[[0]], [[2]]])), g.const(1))
        assert steps(g, g.conv(x, 2, 3)) == "Map[Mul Add] Conv"

    def test_large_mean_is_subtracted_first(self, g):
        x = g.Mul(g.Sub(g.feed(g.normal(3, 64) + 1e5), g.const(1e5)), g.const(0.3))
        assert steps(g, linear(g, x, 64, 5)) == "Map[Add] Linear"

    def test_another_reader_prevents_it(self, g):
        x = self.affine(g, g.input(2, 4), 4)
        assert steps(g, linear(g, x, 4, 5), g.Softmax(x)) == "Map[Mul Add] Linear Softmax"


class TestIdioms:
    @pytest.mark.parametrize("bracketing", range(3))
    def test_gelu(self, g, bracketing):
        x = g.input(9)
        factors = [x, g.const(0.5), g.Add(g.const(1), g.Erf(g.Div(x, g.const(math.sqrt(2)))))]
        assert steps(g, g.Mul(factors.pop(bracketing), g.Mul(*factors))) == "Map[Gelu]"

    @pytest.mark.parametrize(("cubic", "is_gelu"), [(0.044715, True), (0.05, False)])
    def test_tanh_gelu(self, g, cubic, is_gelu):
        x = g.input(9)
        inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, g.const(3)), g.const(cubic))), g.const(math.sqrt(2 / math.pi)))
        y = g.Mul(g.Mul(x, g.const(0.5)), g.Add(g.Tanh(inner), g.const(1)))
        assert (steps(g, y) == "Map[Gelu]") == is_gelu

    @pytest.mark.parametrize(("top", "expected"), [(6, "HardSwish"), (5, "Add Clip Mul Mul")])
    def test_hard_swish(self, g, top, expected):
        x = g.feed(g.normal(20) * 4)
        y = g.Div(g.Mul(x, g.Clip(g.Add(x, g.const(3)), g.const(0), g.const(top))), g.const(6))
        assert steps(g, y) == f"Map[{expected}]"

    @pytest.mark.parametrize(("alpha", "expected"), [(1 / 6, "HardSwish"), (0.2, "HardSigmoid Mul")])
    def test_gated_hard_sigmoid(self, g, alpha, expected):
        x = g.input(20)
        assert steps(g, g.Mul(g.HardSigmoid(x, alpha=alpha), x)) == f"Map[{expected}]"

    @pytest.mark.parametrize(("axes", "shape"), [([-1], (5,)), ([1, 2], (4, 5))])
    def test_layer_norm(self, g, axes, shape):
        x = g.input(3, 4, 5)
        centred = g.Sub(x, g.ReduceMean(x, axes=axes))
        root = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, g.const(2)), axes=axes), g.const(0.1)))
        assert steps(g, g.Add(g.Mul(g.Div(centred, root), g.weight(*shape)), g.weight(5))) == "LayerNormalization"

    def test_rms_norm(self, g):
        x = g.input(3, 5)
        root = g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), axes=[1]), g.const(0.1)))
        y = g.Add(g.Mul(g.weight(5), g.Mul(x, g.Div(g.const(1), root))), g.weight(5))
        assert steps(g, y) == "RMSNormalization Map[Add]"

    @pytest.mark.parametrize(("rows", "expected"), [(1, "Map[Add] Map[Mul]"), (4, "Map[Mul Add]")])
    def test_gate_with_shortcut(self, g, rows, expected):
        x = g.input(4, 5)
        assert steps(g, g.Add(g.Mul(g.input(rows, 5), x), x)) == expected


def attention(g, q, k, v, mask=None, axis=-1):
    scores = g.Div(g.MatMul(q, k), g.const(2))
    return g.MatMul(g.Softmax(g.Add(mask, scores) if mask else scores, axis=axis), v)


def self_attention(g, x, mask=None):
    """Two heads of 4 over an input with 8 channels."""
    perms = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    heads = (g.Transpose(g.Reshape(linear(g, x, 8, 8), g.ints(0, 0, 2, 4)), perm=perm) for perm in perms)
    return g.Reshape(g.Transpose(attention(g, *heads, mask), perm=[0, 2, 1, 3]), g.ints(0, 0, 8))


class TestAttention:
    @pytest.mark.parametrize("is_open", [False, True])
    def test_projections_merge_and_heads_need_no_copy(self, g, is_open):
        x = g.feed(g.normal(2, 5, 8), ["b", "s", 8] if is_open else None)
        mask = g.feed(g.normal(2, 1, 1, 5), ["b", 1, 1, "s"] if is_open else None)
        assert steps(g, self_attention(g, x, mask)).replace("Sizes ", "") == "Linear FusedAttention Reshape"

    def test_scales_on_split_operands_and_the_nan_guard(self, g):
        q, k, v = g.Split(g.input(1, 2, 5, 12), axis=3, results=3)
        scores = g.MatMul(g.Mul(q, g.const(0.7)), g.Transpose(g.Mul(k, g.const(0.6)), perm=[0, 1, 3, 2]))
        mask = np.zeros((5, 5))
        mask[2] = -np.inf
        weights = g.Softmax(g.Add(scores, g.const(mask)))
        assert steps(g, g.MatMul(g.Where(g.IsNaN(weights), g.const(0), weights), v)) == "FusedAttention"

    def test_without_a_head_axis(self, g):
        k = g.Transpose(g.input(2, 6, 4), perm=[0, 2, 1])
        y = attention(g, g.input(2, 5, 4), k, g.input(2, 6, 3), g.input(2, 5, 6))
        assert steps(g, g.Transpose(y, perm=[1, 0, 2])) == "FusedAttention Reshape"

    def test_keys_stored_transposed_are_copied(self, g):
        y = attention(g, g.input(1, 2, 5, 4), g.input(1, 1, 4, 6), g.input(6, 3))
        assert steps(g, y) == "Strided FusedAttention"

    def test_softmax_over_queries_is_not_attention(self, g):
        assert "Fused" not in steps(g, attention(g, *(g.input(2, 4, 4) for _ in range(3)), axis=1))

    def test_mask_that_enlarges_the_scores(self, g):
        assert "Fused" not in steps(g, attention(g, *(g.input(1, 4, 4) for _ in range(3)), g.input(3, 4, 4)))

    def test_probabilities_that_are_an_output(self, g):
        weights = g.Softmax(g.MatMul(g.input(4, 4), g.input(4, 4)))
        assert steps(g, g.MatMul(weights, g.input(4, 4)), weights) == "Strided FusedAttention Reshape MatMul"

    def test_masks_and_caps_become_its_formula(self, g):
        scores = g.MatMul(g.input(2, 3, 5, 4), g.Transpose(g.input(2, 3, 6, 4), perm=[0, 1, 3, 2]))
        kept = g.Where(g.feed(g.normal(5, 6) > 0.5), g.Mul(g.Tanh(scores), g.const(3)), g.const(-4))
        logits = g.Add(g.input(2, 1, 1, 6), g.Add(kept, g.input(3, 5, 6)))
        assert steps(g, g.MatMul(g.Softmax(logits), g.input(2, 3, 6, 4))) == "FusedAttention"

    @pytest.mark.parametrize("mask_shape", [(2, 1, 5, 5), (3, 5, 5)])
    def test_heads_merged_with_the_batch(self, g, mask_shape):
        q, k, v = (g.Reshape(g.Transpose(g.input(2, 5, 3, 4), perm=[0, 2, 1, 3]), g.ints(6, 5, 4)) for _ in range(3))
        scores = g.Reshape(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), g.ints(2, 3, 5, 5))
        logits = g.Reshape(g.Add(scores, g.input(*mask_shape)), g.ints(6, 5, 5))
        assert (steps(g, g.MatMul(g.Softmax(logits), v)) == "FusedAttention Reshape") == (len(mask_shape) == 4)

    def test_repeated_heads_are_not_copied(self, g):
        cache = [g.Concat(g.input(2, 2, 3, 4), g.input(2, 2, 1, 4), axis=2) for _ in range(2)]
        k, v = (g.Reshape(g.Expand(g.Unsqueeze(x, g.ints(2)), g.ints(3, 1, 1)), g.ints(2, 6, 4, 4)) for x in cache)
        y = attention(g, g.input(2, 6, 1, 4), g.Transpose(k, perm=[0, 1, 3, 2]), v)
        assert steps(g, y, *cache) == "Concat Concat FusedAttention"


class TestElementwise:
    def test_diamond_with_literals(self, g):
        x = g.Exp(g.input(5))
        (node,) = optimized(g, g.Mul(g.Clip(x, g.const(1)), g.Sub(g.const([2]), x))).nodes
        literals = [term.attr("value") for term in node.attrs["formula"].terms if term.op == "Literal"]
        assert (len(node.inputs), literals) == (1, [1, math.inf, 2])

    def test_constant_that_raises_the_rank_is_an_operand(self, g):
        (node,) = optimized(g, g.Mul(g.input(5), g.const([[2]]))).nodes
        assert len(node.inputs) == 2

    def test_value_seen_outside_ends_a_map(self, g):
        x = g.Exp(g.input(5))
        assert steps(g, g.Neg(x), g.Softmax(x)) == "Map[Exp] Map[Neg] Softmax"

    def test_smaller_producer_is_not_repeated(self, g):
        assert steps(g, g.Mul(g.input(4, 5), g.Exp(g.input(5)))) == "Map[Exp] Map[Mul]"

    def test_formulas_are_bounded(self, g):
        x = g.input(5)
        for index in range(60):
            x = g.Tanh(g.Add(x, g.input(5)) if index < 20 else x)
        maps = optimized(g, x).nodes
        assert max(len(node.inputs) for node in maps) == MAX_OPERANDS
        assert max(len(node.attrs["formula"].terms) for node in maps) == MAX_TERMS

    def test_epilogue_goes_to_the_later_layer(self, g):
        x = g.input(1, 3, 4, 4)
        early, late = g.conv(x, 3, 5), g.conv(x, 3, 5, 1)
        graph = optimized(g, g.Relu(g.Sub(early, late)))
        assert summary(graph) == "Conv Conv[Sub Relu]"
        assert [value.name for value in graph.nodes[1].extras] == [early]

    def test_epilogue_reaches_a_linear_on_flattened_rows(self, g):
        x = g.input(2, 3, 4)
        y = g.Gemm(g.Reshape(x, g.ints(-1, 4)), g.weight(4, 4), g.weight(4))
        assert steps(g, g.Add(g.Reshape(y, g.ints(2, 3, 4)), x)) == "Linear[Add]"

    def test_epilogue_keeps_type_and_shape(self, g):
        positive = g.Greater(linear(g, g.input(1, 4), 4, 5), g.const(0))
        larger = g.Add(linear(g, g.input(1, 4), 4, 5), g.input(3, 5))
        assert steps(g, positive, larger) == "Linear Map[Greater] Linear Map[Add]"


class TestLessArithmetic:
    @pytest.mark.parametrize("is_open", [False, True])
    @pytest.mark.parametrize("by", ["Gather", "Slice"])
    def test_only_needed_rows_of_a_block(self, g, by, is_open):
        x = g.feed(g.normal(2, 5, 8), ["b", "s", 8] if is_open else None)
        mask = g.feed(g.normal(5, 5), ["s", "s"] if is_open else None)
        y = g.Add(x, linear(g, self_attention(g, x, mask), 8, 8))
        y = g.Add(y, g.Relu(linear(g, g.LayerNormalization(y, g.weight(8)), 8, 8)))
        row = g.Gather(y, g.const(-2, np.int64), axis=1) if by == "Gather" else g.Slice(y, *map(g.ints, (3, 4, 1)))
        graph = optimized(g, row)
        widths = [(node.output.dims[1] == 1, node.output.dims[2]) for node in nodes(graph, "Linear")]
        assert sorted(widths) == [(False, 16), (True, 8), (True, 8), (True, 8)]

    def test_rows_through_a_transpose(self, g):
        y = g.Transpose(linear(g, g.input(6, 4), 4, 5))
        assert steps(g, g.Gather(y, g.ints(4, 1), axis=1)) == "Gather Linear Transpose"

    def test_normalized_axis_is_needed_whole(self, g):
        y = g.LayerNormalization(g.input(3, 8), g.weight(8))
        assert steps(g, g.Gather(y, g.ints(0), axis=1)) == "LayerNormalization Gather"

    def test_rows_that_others_need(self, g):
        y = linear(g, g.input(3, 8), 8, 4)
        assert steps(g, g.Gather(y, g.ints(0)), y) == "Linear Gather"

    @pytest.mark.parametrize(("middle", "expected"), [(6, "Linear"), (2, "Linear Linear")])
    def test_linears_merge_unless_they_form_a_bottleneck(self, g, middle, expected):
        assert steps(g, linear(g, linear(g, g.input(3, 8), 8, middle), middle, 8)) == expected

    @pytest.mark.parametrize(
        ("first", "second", "pad", "expected"),
        [(3, 1, 0, "Conv"), (1, 3, 0, "Conv"), (1, 3, 1, "Conv Conv"), (3, 3, 0, "Conv Conv")],
    )
    def test_convolutions_merge(self, g, first, second, pad, expected):
        y = g.conv(g.conv(g.input(1, 4, 6, 6), 4, 8, first), 8, 5, second, pads=[pad] * 4)
        assert steps(g, y) == expected

    def test_mean_moves_before_a_widening_conv(self, g):
        wide = g.conv(g.input(1, 3, 5, 5), 3, 12, 1)
        gate = g.Sigmoid(g.conv(g.Relu(g.conv(g.GlobalAveragePool(wide), 12, 4, 1)), 4, 12, 1))
        assert steps(g, g.Add(wide, g.Mul(wide, gate))) == "ReduceMean Conv[Relu] Conv[Sigmoid Add] Conv[Mul]"

    def test_mean_stays_after_a_narrowing_conv(self, g):
        assert steps(g, g.GlobalAveragePool(g.conv(g.input(1, 12, 5, 5), 12, 3, 1))) == "Conv ReduceMean"


class TestUpsampledConvolution:
    @staticmethod
    def upsampled(g, down, across, **attributes):
        return g.Resize(g.input(2, 3, 24 // down, 24 // across), "", g.const([1, 1, down, across]), **attributes)

    @pytest.mark.parametrize(("factor", "classes"), [((4, 4), 9), ((8, 3), 9), ((2, 8), 6)])
    def test_one_input(self, g, factor, classes):
        graph = optimized(g, g.Relu(g.conv(self.upsampled(g, *factor), 3, 5)))
        assert summary(graph) == "Conv Spread[Relu]"
        assert graph.nodes[0].output.dims[1] == classes * 5

    def test_size_given_instead_of_scale(self, g):
        assert steps(g, g.conv(g.Resize(g.input(1, 3, 2, 3), "", "", g.ints(1, 3, 8, 12)), 3, 5)) == "Conv Spread"

    def test_small_factors_stay_in_a_concat(self, g):
        parts = [self.upsampled(g, 2, 2), self.upsampled(g, 8, 8), g.input(2, 3, 24, 24)]
        assert steps(g, g.conv(g.Concat(*parts, axis=1), 9, 5)) == "Resize Conv Spread Concat Conv[Add]"

    @pytest.mark.parametrize(
        "attributes",
        [{"mode": "linear"}, {"nearest_mode": "floor"}, {"coordinate_transformation_mode": "align_corners"}],
    )
    def test_other_resampling_stays(self, g, attributes):
        assert steps(g, g.conv(self.upsampled(g, 4, 4, **attributes), 3, 5)) == "Resize Conv"

    def test_other_windows_stay(self, g):
        assert steps(g, g.conv(self.upsampled(g, 4, 4), 3, 5, strides=[2, 2])) == "Resize Conv"


@pytest.mark.parametrize(("stride", "op"), [(2, "Conv"), (8, "ConvTranspose")])
def test_depthwise_upsampling_convolves_zeros_only_at_small_strides(g, stride, op):
    y = g.ConvTranspose(g.input(1, 4, 3, 3), g.weight(4, 1, 2 * stride, 2 * stride), group=4, strides=[stride] * 2)
    assert nodes(optimized(g, y), op)
