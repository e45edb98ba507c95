"""Shape rules and references against ONNX Runtime with its optimizations off."""

import os

import hard_cases
import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

from stretto import ops
from stretto.errors import InputError, ModelError
from stretto.formats.onnx_reader import read_onnx
from stretto.graph import Node, Value, View, dims
from stretto.graph.verify import verify
from stretto.ops.inference import infer_graph
from stretto.ops.movement import is_view, view_of
from stretto.ops.windows import Window, window

os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")
ort = pytest.importorskip("onnxruntime")

END = 2**63 - 1


def oracle(model, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feed)


def inferred(model):
    graph = read_onnx(model)
    infer_graph(graph)
    verify(graph)
    return graph


def bound_symbols(graph, feed):
    return {name: feed[graph.inputs[index].name].shape[axis] for name, (index, axis) in graph.symbols.items()}


def guards_hold(graph, symbols):
    sizes = [(dims.evaluate(guard.size, symbols), guard.relation) for guard in graph.guards]
    return all(size == 0 or (size > 0 and relation == ">=") for size, relation in sizes)


def check_inference(graph, feed):
    symbols, arrays = bound_symbols(graph, feed), ops.trace_reference(graph, feed)
    assert guards_hold(graph, symbols)
    for value, array in arrays.items():
        assert (value.dtype, tuple(dims.evaluate(size, symbols) for size in value.dims)) == (array.dtype, array.shape)
        if value.sizes is not None:
            assert [dims.evaluate(size, symbols) for size in value.sizes.flat] == array.ravel().tolist()


def check_results(graph, feed, expected, tolerance=(1e-5, 1e-5)):
    for wide in (False, True):
        results = ops.run_reference(graph, feed, wide)
        for value, wanted in zip(graph.outputs, expected, strict=True):
            result = results[value.name]
            assert result.dtype == (np.float64 if wide and wanted.dtype == np.float32 else wanted.dtype)
            assert result.shape == wanted.shape
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(result, wanted, *tolerance)
            else:
                np.testing.assert_array_equal(result, wanted)


def build(opset, shape, body):
    """A model from ONNX text. ``[1, 2]`` after a ``#`` is a constant, and ``$[3, 4]`` random weights of that shape."""
    rng, constants = np.random.default_rng(0), []
    while (start := max(body.find("#["), body.find("$["))) >= 0:
        stop = body.index("]", start)
        numbers = [float(n) if "." in n else int(n) for n in body[start + 2 : stop].split(",")]
        array = rng.uniform(0.5, 1.5, numbers) if body[start] == "$" else np.array(numbers)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        constants.append(onnx.numpy_helper.from_array(array, f"c{len(constants)}"))
        body = f"{body[:start]}{constants[-1].name}{body[stop + 1 :]}"
    header = f'<ir_version: 10, opset_import: ["": {opset}]> g (float[{",".join(map(str, shape))}] x) => (y)'
    model = onnx.parser.parse_model(f"{header} {{ {body.replace(';', ' ')} }}")
    model.graph.initializer.extend(constants)
    return model


SHAPE = (2, 4, 7, 6)
UNARY = """Abs Neg Sign Reciprocal Sqrt Ceil Floor Round Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh
    Atanh Relu LeakyRelu ThresholdedRelu Elu Celu Selu Sigmoid HardSigmoid HardSwish Softplus Softsign Mish Shrink Erf
    Gelu IsNaN IsInf Identity Softmax LogSoftmax Hardmax LpNormalization GlobalAveragePool GlobalMaxPool GlobalLpPool
    Flatten Transpose Shape Size Trilu ArgMax ArgMin"""
BINARY = "Add Sub Mul Div Min Max Sum Mean PRelu Equal Less LessOrEqual Greater GreaterOrEqual"
REDUCTIONS = "Sum Mean Max Min Prod L1 L2 SumSquare LogSumExp"
COORDINATES = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"
SCALAR = "Constant <value_int: int = {}> ()"

VIEWS = [
    (21, "y = Reshape (x, #[0, -1, 3])"),
    (21, "y = Flatten <axis = -1> (x)"),
    (21, "y = Transpose <perm = [0, 2, 3, 1]> (x)"),
    (11, "u = Unsqueeze <axes = [-1, 1]> (x); y = Squeeze <axes = [1]> (u)"),
    (9, "y = Slice <starts = [1, -3], ends = [1000, -1], axes = [1, 3]> (x)"),
    (21, f"y = Slice (x, #[-1, 1], #[{-END}, {END}], #[2, 3], #[-2, 2])"),
    (21, "y = Slice (x, #[5], #[1], #[2], #[-3])"),
    (21, "y = Slice (x, #[3], #[2], #[2])"),
    (11, "a, y = Split <axis = 2, split = [3, 4]> (x)"),
    (11, "a, y = Split <axis = -1> (x)"),
    (21, "a, b, y = Split <axis = 2, num_outputs = 3> (x)"),
    (21, "y = Expand (x, #[3, 1, 1, 1, 1])"),
    (21, f"i = {SCALAR.format(-2)}; y = Gather <axis = 2> (x, i)"),
    (21, "y = Gather <axis = 1> (x, #[3])"),
]
OTHERS = [
    *((21, f"y = {op} (x)") for op in UNARY.split()),
    *((21, f"y = {op} (x, $[7, 1])") for op in BINARY.split()),
    *((11, f"y = Reduce{op} <axes = [1, -1], keepdims = 0> (x)") for op in REDUCTIONS.split()),
    *(
        (19, f'y = Resize <mode = "{mode}", coordinate_transformation_mode = "{how}"> (x, , #[1.0, 1.0, 1.5, 0.5])')
        for mode in ("nearest", "linear", "cubic")
        for how in COORDINATES.split()
    ),
    (19, 'y = Resize <mode = "linear", axes = [3, 2]> (x, , , #[9, 5])'),
    (7, "y = Upsample <scales = [1.0, 1.0, 2.0, 3.0]> (x)"),
    (9, 'y = Upsample <mode = "linear"> (x, #[1.0, 1.0, 2.0, 1.5])'),
    (10, "y = Resize (x, #[1.0, 1.0, 0.75, 1.5])"),
    (7, "y = Clip <min = -0.5> (x)"),
    (7, "y = Pad <pads = [0, 0, 1, -1, 0, 0, 2, 1], value = 3.0> (x)"),
    (18, 'y = Pad <mode = "reflect"> (x, #[1, 2], , #[-2])'),
    (7, "v, y = TopK <k = 3> (x)"),
    (9, "y = Softmax <axis = 2> (x)"),
    (9, "y = Hardmax (x)"),
    (10, "y, mask = Dropout (x)"),
    (13, "d, y = Dropout (x)"),
    (21, 'y = Gelu <approximate = "tanh"> (x)'),
    (21, "a = Abs (x); y = Pow (a, $[6])"),
    (21, "y = Mod <fmod = 1> (x, $[6])"),
    (21, "y = CastLike (x, #[1])"),
    (21, "y = Tile (x, #[1, 2, 1, 3])"),
    (21, "y = Concat <axis = -2> (x, x)"),
    (21, 'y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)'),
    (21, "d = DepthToSpace <blocksize = 2> (x); y = SpaceToDepth <blocksize = 2> (d)"),
    (21, "y = Gather <axis = 3> (x, #[5, -6, 2])"),
    (21, "i = ArgMax <axis = 2, select_last_index = 1> (x); y = GatherElements <axis = 2> (x, i)"),
    (21, "i = ArgMin <axis = 2> (x); m = ReduceMax (x, #[2]); y = ScatterElements <axis = 2> (x, i, m)"),
    (21, "y = GatherND (x, #[1, -1])"),
    (21, 'y = ScatterND <reduction = "add"> (x, #[1, 2], $[7, 6])'),
    (21, f"a = {SCALAR.format(2)}; y = CumSum <exclusive = 1, reverse = 1> (x, a)"),
    (21, "y = MatMul (x, $[4, 6, 5])"),
    (21, "y = MatMul ($[7], x)"),
    (21, "f = Flatten (x); y = Gemm <transA = 1, alpha = 2.0, beta = 0.5> (f, $[2, 3], $[3])"),
    (21, 'y = Conv <auto_pad = "SAME_LOWER", strides = [2, 3], group = 2> (x, $[6, 2, 2, 4], $[6])'),
    (21, "y = ConvTranspose <strides = [2, 3], dilations = [2, 1], pads = [1, 0, 2, 1]> (x, $[4, 3, 3, 2], $[3])"),
    (21, 'y = ConvTranspose <strides = [2, 2], auto_pad = "SAME_UPPER"> (x, $[4, 3, 3, 3])'),
    (21, "y = ConvTranspose <strides = [2, 2], output_shape = [14, 13]> (x, $[4, 3, 3, 3])"),
    (21, "m, y = MaxPool <kernel_shape = [2, 3], dilations = [2, 1], pads = [1, 1, 0, 1]> (x)"),
    (21, "y = AveragePool <kernel_shape = [3, 3], strides = [3, 2], ceil_mode = 1, count_include_pad = 1> (x)"),
    (21, 'y = LpPool <kernel_shape = [2, 2], p = 3, auto_pad = "SAME_UPPER"> (x)'),
    (9, "y = BatchNormalization (x, $[4], $[4], $[4], $[4])"),
    (21, "y = InstanceNormalization (x, $[4], $[4])"),
    (21, "y = GroupNormalization <num_groups = 2> (x, $[4], $[4])"),
    (21, "n, m, y = LayerNormalization <axis = 2> (x, $[7, 6])"),
    (23, "y = RMSNormalization (x, $[6])"),
    (21, "y = LRN <size = 3, alpha = 0.5> (x)"),
    (13, "s = Constant <value_float: float = 0.1> (); q = QuantizeLinear (x, s); y = DequantizeLinear (q, s)"),
    (21, 'y = Einsum <equation = "abcd,abed->abce"> (x, x)'),
    (21, "s = Shape (x); h = Div (s, #[1, 2, 1, 1]); t = Mul (h, #[1, 1, 2, 1]); y = Reshape (x, t)"),
    (21, "s = Shape (x); e = Equal (s, #[-1]); t = Where (e, #[1], s); y = ConstantOfShape (t)"),
    (21, "s = Shape <start = 3> (x); y = Slice (x, #[1], s, #[2])"),
    (21, f"n = Size (x); a = {SCALAR.format(3)}; b = {SCALAR.format(-5)}; y = Range (n, a, b)"),
]


def image():
    return {"x": np.random.default_rng(1).standard_normal(SHAPE).astype(np.float32)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("opset", "body"), VIEWS + OTHERS)
def test_operator_with_fixed_and_open_sizes(opset, body):
    expected = oracle(build(opset, SHAPE, body), image())
    for shape in (SHAPE, "nchw"):
        graph = inferred(build(opset, shape, body))
        check_results(graph, image(), expected, (1e-4, 1e-5))
        check_inference(graph, image())


@pytest.mark.parametrize("name", hard_cases.CASES)
def test_hard_case(name):
    model, feed = hard_cases.CASES[name]()
    by_reference = hard_cases.ORACLE.get(name, ("",))[0] == "reference"
    expected = ReferenceEvaluator(model).run(None, feed) if by_reference else oracle(model, feed)
    graph = inferred(model)
    check_results(graph, feed, expected, hard_cases.TOLERANCE.get(name, hard_cases.DEFAULT_TOLERANCE))
    check_inference(graph, feed)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("shape", [SHAPE, "nchw"])
@pytest.mark.parametrize(("opset", "body"), VIEWS)
def test_view_finds_the_elements(opset, body, shape, order):
    graph, feed = inferred(build(opset, shape, body)), image()
    view = View.dense(graph.inputs[0].dims, order)
    for node in graph.nodes:
        assert is_view(node)
        view = view_of(node, view, len(node.outputs) - 1)
    if view is None:
        assert node.op in ("Reshape", "Flatten") and order != (0, 1, 2, 3)
        return
    strided = Node("Strided", [storage := Value("storage")], [Value("y")], {"view": view}, domain="stretto")
    (found,) = ops.evaluate(strided, {storage: feed["x"].transpose(order)}, bound_symbols(graph, feed))
    np.testing.assert_array_equal(found, ops.run_reference(graph, feed)["y"], strict=True)


@pytest.mark.parametrize("step", [-2, -1, 1, 3])
def test_slice_shape_is_right_wherever_its_guards_hold(step):
    bounds, checked = [-END, -300, -4, -1, 0, 2, 300, END], 0
    for start in bounds:
        for end in bounds:
            graph = inferred(build(21, "n", f"y = Slice (x, #[{start}], #[{end}], #[0], #[{step}])"))
            for size in (0, 1, 3, 6, 300, 301, 700):
                if guards_hold(graph, {"n": size}):
                    check_inference(graph, {"x": np.zeros(size, np.float32)})
                    checked += 1
    assert checked > 200


def test_window_has_explicit_pads():
    graph = inferred(build(21, SHAPE, 'y = Conv <auto_pad = "SAME_LOWER", strides = [2, 2]> (x, $[3, 4, 3, 3])'))
    assert window(graph.nodes[0]) == Window((3, 3), (2, 2), (1, 1), (1, 1), (1, 0))


def test_resize_scales_cover_every_axis():
    by_scale = inferred(build(19, SHAPE, "y = Resize <axes = [2]> (x, , #[1.5])"))
    by_size = inferred(build(19, SHAPE, "y = Resize <axes = [2]> (x, , , #[9])"))
    assert ops.resize.scales(by_scale.nodes[0]) == (1, 1, 1.5, 1)
    assert ops.resize.scales(by_size.nodes[0]) == (1, 1, None, 1)


def test_early_group_norm_scales_whole_groups():
    body = "y = GroupNormalization <num_groups = 2> (x, #[{}], #[{}])"
    expected = oracle(build(21, SHAPE, body.format("2.0, 2.0, 3.0, 3.0", "1.0, 1.0, 0.0, 0.0")), image())
    check_results(inferred(build(18, SHAPE, body.format("2.0, 3.0", "1.0, 0.0"))), image(), expected)


def test_index_out_of_range_is_an_input_error():
    graph = inferred(build(21, [2], "i = Cast <to = 7> (x); y = Gather ($[5], i)"))
    with pytest.raises(InputError, match="index 5 is out of range"):
        ops.run_reference(graph, {"x": [0, 5]})


@pytest.mark.parametrize("body", ["y = Add (x, $[5])", "y = Reshape (x, #[5, -1])", "y = Conv (x, $[1, 4, 8, 1])"])
def test_contradiction_names_the_node(body):
    with pytest.raises(ModelError, match=f"node '{body.split()[2]}'"):
        inferred(build(21, SHAPE, body))


def test_wrong_assumption_is_not_blamed_on_the_model():
    graph = inferred(build(21, ["n", 3], "s = Squeeze (x); y = Concat <axis = 0> (s, $[2])"))
    assert graph.outputs[0].shape is None
    assert not guards_hold(graph, {"n": 1})


def test_sizes_that_depend_on_data_are_unknown():
    graph = inferred(build(21, SHAPE, "i = NonZero (x); t = Transpose (i); y = Add (t, t)"))
    assert graph.outputs[0].shape == (None, 4)
    assert not graph.guards


def test_equal_symbols_become_the_earliest():
    header = '<ir_version: 10, opset_import: ["": 21]> g (float[n] a, float[m] b) => (y)'
    graph = inferred(onnx.parser.parse_model(header + "{ r = Relu (b) y = Add (r, a) }"))
    assert [node.output.shape for node in graph.nodes] == [(dims.symbol("n"),)] * 2
    assert guards_hold(graph, {"n": 2, "m": 2}) and not guards_hold(graph, {"n": 2, "m": 1})
