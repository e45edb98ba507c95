"""Attention, rotary embedding and ONNX Runtime's fusions: against ONNX Runtime, with fixed sizes and open ones."""

import numpy as np
import onnx
import pytest
from hard_cases import _Graph
from onnx import helper

import stretto
from stretto.errors import ModelError

onnxruntime = pytest.importorskip("onnxruntime")

CASES = {}
BATCH, LENGTH, PAST, HEADS, DEPTH = 2, 5, 7, 4, 16
HIDDEN, TOTAL = HEADS * DEPTH, PAST + LENGTH
OPEN = {BATCH: "batch", LENGTH: "length", PAST: "past", TOTAL: "total"}


class Builder(_Graph):
    def __init__(self, name, is_open=False):
        super().__init__(name, 24)
        self.is_open = is_open

    def feed(self, value, dims=None):
        return super().feed(value, dims or [OPEN.get(size, size) if self.is_open else size for size in value.shape])

    def microsoft(self, op, *inputs, **attributes):
        return self.op(op, *inputs, domain="com.microsoft", **attributes)

    def tables(self, pairs):
        angles = self.normal(20, pairs)
        return self.const(np.cos(angles)), self.const(np.sin(angles))

    def positions(self, dtype=np.int64):
        return self.feed(self.rng.integers(0, 20, (BATCH, LENGTH)).astype(dtype))

    def padding(self, length):
        return self.feed((np.arange(length) < [[length], [length - 2]]).astype(np.int32))

    def model(self, outputs):
        infos = [helper.make_empty_tensor_value_info(name) for name in np.ravel(outputs).tolist()]
        graph = helper.make_graph(self.nodes, self.name, self.inputs, infos, self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def case(*variants):
    def register(fill):
        for variant in variants or [None]:
            args = () if variant is None else (variant,)
            CASES["-".join([fill.__name__, *map(str, args)])] = lambda g, args=args: fill(g, *args)

    return register


@case("causal", "boolean", "softcap")
def standard_attention(g, form):
    q, k, v = g.input(BATCH, LENGTH, HIDDEN), *(g.input(BATCH, LENGTH, DEPTH) for _ in range(2))
    keep = g.rng.random((BATCH, 1, LENGTH, TOTAL)) < 0.7
    keep[1, 0, 2] = False
    mask = "" if form == "causal" else g.feed(keep) if form == "boolean" else g.input(LENGTH, TOTAL)
    options = {"softcap": 0.7, "scale": 0.4} if form == "softcap" else {"is_causal": 1}
    past = (g.input(BATCH, 1, PAST, DEPTH) for _ in range(2))
    return g.Attention(q, k, v, mask, *past, results=3, q_num_heads=HEADS, kv_num_heads=1, **options)


@case(0, 1)
def rotary(g, interleaved):
    flat, by_head = g.input(BATCH, LENGTH, HIDDEN), g.input(BATCH, HEADS, LENGTH, DEPTH)
    whole, part, options = g.tables(DEPTH // 2), g.tables(3), {"interleaved": interleaved}
    return [
        g.RotaryEmbedding(flat, *whole, g.positions(), num_heads=HEADS, **options),
        g.RotaryEmbedding(by_head, *part, g.positions(), rotary_embedding_dim=6, **options),
        g.microsoft("RotaryEmbedding", flat, g.feed(np.array([3])), *whole, **options),
        g.microsoft("RotaryEmbedding", by_head, g.positions(), *whole, **options),
    ]


@case("ends", "starts", "keys", "pairs", "past")
def packed_attention(g, form):
    x, weights, bias = g.input(BATCH, LENGTH, 24), g.weight(24, 3 * HIDDEN), g.weight(3 * HIDDEN)
    if form == "past":
        past = g.feed(
            g.normal(2, BATCH, HEADS, PAST, DEPTH), [2, *["batch" if g.is_open else BATCH], HEADS, PAST, DEPTH]
        )
        options = {"num_heads": HEADS, "unidirectional": 1, "results": 2}
        return g.microsoft("Attention", x, weights, bias, g.padding(TOTAL), past, **options)
    masks = {
        "ends": np.array([5, 3]),
        "starts": np.array([5, 4, 2, 0]),
        "keys": np.array([[1, 0, 1, 1, 0], [0, 0, 0, 1, 0]]),
        "pairs": np.tril(np.ones((BATCH, LENGTH, LENGTH))),
    }
    inputs = x, weights, bias, g.feed(masks[form].astype(np.int32)), "", g.input(1, HEADS, LENGTH, LENGTH)
    return g.microsoft("Attention", *inputs, num_heads=HEADS, qkv_hidden_sizes=[80, 80, 32], scale=0.3)


@case("self", "cross", "cached")
def multi_head_attention(g, form):
    q, bias = g.input(BATCH, LENGTH, HIDDEN), g.weight(3 * HIDDEN)
    cache = [g.input(BATCH, HEADS, PAST, DEPTH) for _ in range(2)] if form != "cross" else []
    if form == "cached":
        return g.microsoft("MultiHeadAttention", q, *cache, bias, num_heads=HEADS)
    k, v = (g.input(BATCH, LENGTH if cache else PAST, HIDDEN) for _ in range(2))
    inputs = q, k, v, bias, g.padding(TOTAL if cache else PAST), "", *cache
    return g.microsoft("MultiHeadAttention", *inputs, num_heads=HEADS, unidirectional=len(cache) // 2, results=3)


@case("prompt", "step", "reserved", "chunk")
def group_query_attention(g, form):
    batch, length, room, lasts = {
        "prompt": (BATCH, LENGTH, 0, [LENGTH - 1, LENGTH - 1]),
        "step": (BATCH, 1, PAST, [PAST, PAST - 3]),
        "reserved": (BATCH, 1, TOTAL, [3, 6]),
        "chunk": (1, LENGTH, PAST, [TOTAL - 1]),
    }[form]
    is_packed = form == "step"
    qkv = [g.input(batch, length, n) for n in ([HIDDEN + 2 * DEPTH] if is_packed else [HIDDEN, DEPTH, DEPTH])]
    past = [g.input(batch, 1, room, DEPTH) for _ in range(2)]
    lengths = g.feed(np.array(lasts, np.int32)), g.const(max(lasts) + 1, np.int32)
    options = {"local_window_size": 3, "softcap": 2.0, "rotary_interleaved": 1} if form == "chunk" else {}
    inputs = *qkv, *[""] * 2 * is_packed, *past, *lengths, *g.tables(DEPTH // 2)
    return g.microsoft(
        "GroupQueryAttention", *inputs, num_heads=HEADS, kv_num_heads=1, do_rotary=1, results=3, **options
    )


@case()
def norms(g):
    x, skip, (gain, shift, bias) = g.input(BATCH, LENGTH, 24), g.input(BATCH, LENGTH, 24), (g.weight(24) for _ in "123")
    layer = g.microsoft("SkipLayerNormalization", x, skip, gain, shift, bias, results=4)
    simplified = g.microsoft("SkipSimplifiedLayerNormalization", x, skip, gain, epsilon=0.1, results=4)
    tables = (g.weight(20, 24) for _ in range(3))
    inputs = g.positions(np.int32), g.positions(np.int32), *tables, gain, shift, g.padding(LENGTH)
    embedded = g.microsoft("EmbedLayerNormalization", *inputs, results=3)
    return [*layer[::3], *simplified[::3], *embedded, g.SimplifiedLayerNormalization(x, gain, epsilon=0.2)]


@case()
def activations(g):
    x, bias = g.input(BATCH, 24), g.weight(24)
    forms = [("Gelu", x), ("BiasGelu", x, bias), ("FastGelu", x), ("FastGelu", x, bias), ("QuickGelu", x)]
    return [*(g.microsoft(*form) for form in forms), g.microsoft("QuickGelu", x, alpha=1.0)]


@case()
def products(g):
    image, filters = g.input(BATCH, 3, 6, 6), (g.weight(8, 3, 3, 3), g.weight(8))
    leaky = {"activation": "LeakyRelu", "activation_alpha": 0.3}
    return [
        g.microsoft("FusedMatMul", g.input(BATCH, 6, 3), g.input(BATCH, 8, 6), transA=1, transB=1, alpha=0.5),
        g.microsoft("FusedMatMul", g.input(3, BATCH, 6), g.input(8, BATCH, 6), transBatchA=1, transBatchB=1, transB=1),
        g.microsoft("FusedGemm", g.input(BATCH, 6), g.weight(8, 6), g.weight(8), transB=1, beta=2.0, **leaky),
        g.microsoft("FusedConv", image, *filters, pads=[1] * 4, activation="Clip", activation_params=[-0.5, 0.7]),
        g.microsoft("FusedConv", image, *filters, g.input(BATCH, 8, 4, 4), activation="Relu"),
        g.microsoft("FusedConv", image, *filters, activation="HardSigmoid", activation_params=[0.3, 0.4]),
    ]


@case(4, 8)
def packed_weights(g, bits):
    def codes(*shape):
        return g.const(g.rng.integers(0, 256, shape), np.uint8)

    inputs = g.input(BATCH, 90), codes(6, 3, 4 * bits), g.const(g.normal(6, 3) / 2**bits)
    options = {"K": 90, "N": 6, "bits": bits, "block_size": 32}
    extras = [(), (codes(6, -(-3 * bits // 8)), "", g.weight(6))]
    return [g.microsoft("MatMulNBits", *inputs, *extra, **options) for extra in extras]


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_runs_natively_and_matches_onnxruntime(name, is_open):
    g = Builder(name, is_open)
    source = g.model(CASES[name](g))
    model = stretto.load(source)
    expected = onnxruntime.InferenceSession(source).run(None, g.feeds)
    for actual, wanted in zip(model.run(g.feeds).values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-4, 2e-5, strict=True)
    assert not [step.op for step in model.plan.walk() if step.routine.endswith("naive")]
    assert any(step.routine.endswith("attention") for step in model.plan.walk()) == ("attention" in name)


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        (3, {"num_heads": 2, "do_rotary": 1}, "do_rotary=1, which Stretto does not support"),
        (7, {"num_heads": 2}, "input 6, which Stretto does not support"),
        (3, {}, "lacks the attribute 'num_heads'"),
        (1, {"num_heads": 2}, "lacks input 1"),
        (3, {"num_heads": 5}, "attention0/Reshape"),
    ],
)
def test_other_forms_get_a_clear_error(inputs, attributes, message):
    g = Builder("refused")
    given = [g.input(1, 3, 8), g.weight(8, 24), g.weight(24), "", "", "", g.ints(0)][:inputs]
    with pytest.raises(ModelError, match=message):
        stretto.load(g.model(g.microsoft("Attention", *given, **attributes)))


def test_a_model_that_onnxruntime_saved(tmp_path):
    g = Builder("saved", is_open=True)
    x = g.input(BATCH, LENGTH, 24)
    scores = g.Div(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])), g.const(3))
    y = g.LayerNormalization(g.Add(g.MatMul(g.Softmax(scores), x), x), g.weight(24), g.weight(24))
    y = g.Gelu(g.Add(g.MatMul(y, g.weight(24, 32)), g.weight(32)))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(tmp_path / "saved.onnx")
    (expected,) = onnxruntime.InferenceSession(g.model(g.Mul(y, g.Sigmoid(y))), options).run(None, g.feeds)
    assert {"FusedMatMul", "QuickGelu"} <= {node.op_type for node in onnx.load(path).graph.node}
    (actual,) = stretto.load(path).run(g.feeds).values()
    np.testing.assert_allclose(actual, expected, 1e-4, 2e-5)
