import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

from stretto import ops
from stretto.errors import ModelError, StrettoError
from stretto.formats import onnx_writer
from stretto.formats.onnx_reader import read_onnx
from stretto.formats.onnx_writer import write_onnx
from stretto.graph.fingerprint import fingerprint
from stretto.graph.verify import verify

WEIGHTS = np.arange(600, dtype=np.float32).reshape(2, 300)
X = np.float32([1, -2])


def parse(body, inputs="float[2] x", outputs="y", opset=17, ir=8, functions=""):
    header = f'<ir_version: {ir}, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }} {functions}")


def weighted(weights=WEIGHTS):
    model = parse("y = MatMul (x, w)")
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    helper.set_model_props(model, {"author": "someone", "plan": "old"})
    return model


def run(source, **feed):
    graph = read_onnx(source)
    verify(graph)
    return ops.run_reference(graph, {"x": X} | feed)["y"].tolist()


@pytest.fixture
def external(tmp_path):
    onnx.save(weighted(), tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    return tmp_path / "model.onnx"


def test_every_kind_of_source_reads_alike(external):
    model = weighted()
    sources = [model, model.SerializeToString(), external, str(external)]
    assert len({fingerprint(read_onnx(source)) for source in sources}) == 1
    assert run(external) == (X @ WEIGHTS).tolist()
    assert model == weighted()


def test_fingerprint_sees_weights_attributes_and_wiring():
    bodies = ["y = Elu (x)", "y = Elu <alpha = 2.0> (x)", "r = Relu (x) y = Sub (x, r)", "r = Relu (x) y = Sub (r, x)"]
    models = [weighted(), weighted(WEIGHTS + 1), *map(parse, bodies)]
    assert len({fingerprint(read_onnx(model)) for model in models}) == len(models)


def test_nodes_are_sorted_and_named():
    graph = read_onnx(parse("y = Neg (b) b = Neg (a) a = Neg (x)"))
    assert [node.output.name for node in graph.nodes] == ["a", "b", "y"]
    assert [node.origins for node in graph.nodes] == [("Neg",), ("Neg_1",), ("Neg_2",)]


def test_each_open_size_has_its_own_symbol():
    graph = read_onnx(parse("y = Neg (x)", "float[n, n, ?, -1] x, float[n_1, n] z"))
    sizes = [str(size) for value in graph.inputs for size in value.shape]
    assert len(set(sizes)) == 6 and (sizes[0], sizes[4]) == ("n", "n_1")
    assert graph.attrs["declared"] == {"x": ("n", "n", None, None), "z": ("n_1", "n"), "y": None}


@pytest.mark.parametrize(("ir", "inputs"), [(3, ["x"]), (4, ["x", "w"])])
def test_listed_initializer_is_a_default_from_ir_4(ir, inputs):
    graph = read_onnx(parse("y = Add (x, w)", "float[2] x, float[2] w = {1, 1}", opset=8, ir=ir))
    assert [value.name for value in graph.inputs] == inputs
    assert list(graph.defaults) == inputs[1:]
    assert ops.run_reference(graph, {"x": X})["y"].tolist() == [2, -1]


def test_sparse_initializer():
    model = parse("y = Add (x, w)")
    values, indices = numpy_helper.from_array(np.float32([5]), "w"), numpy_helper.from_array(np.int64([[1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    assert run(model) == [[1, -2], [6, -2]]


def test_local_functions_are_inlined():
    twice = '<domain: "local", opset_import: ["": 17]> Twice (a) => (b) { b = Add (a, a) }'
    assert run(parse("t = local.Twice (x) y = local.Twice (t)", functions=twice)) == [4, -8]


def test_subgraph_captures_become_inputs():
    branches = "then_branch = a () => (float[2] p) { p = Abs (n) }, else_branch = b () => (float[2] q) { q = Neg (x) }"
    model = parse(f"y = If (c) <{branches}> n = Add (x, x)", "float[2] x, bool c")
    assert [value.name for value in read_onnx(model).nodes[1].inputs] == ["c", "n", "x"]
    assert (run(model, c=True), run(model, c=False)) == ([2, 4], [-1, 2])


@pytest.mark.parametrize(("axis", "count"), [(1, 1), (-1, 1), (0, 4)])
def test_early_softmax_over_the_last_axis_stays_one_node(axis, count):
    graph = read_onnx(parse(f"r = Relu (x) y = Softmax <axis = {axis}> (r)", "float[n, 3] x", opset=11))
    assert len(graph.nodes[1:]) == count
    assert all(node.output.shape is None for node in graph.nodes)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "is empty"),
        (b"\x89PNG\r\n\x1a\n", "not an ONNX model"),
        (weighted().SerializeToString()[:1000], "truncated"),
        ("no/such/model.onnx", "cannot read no/such/model.onnx"),
        (parse("a = Foo (x) y = local.Bar (a)"), "Foo, local.Bar"),
        (parse("y = Add (x, z)"), "'z', which nothing produces"),
        (parse("z = Neg (x)"), "output 'y'"),
        (parse("y = Neg (x) y = Abs (x)"), "defined twice"),
        (parse("a = Neg (y) y = Add (x, a)"), "cycle"),
        (parse("y = Neg (x)", opset=999), "opset 999"),
        (parse("y = Add (x)"), "wrong number of inputs"),
        (parse("y = Cast (x)"), "lacks the attribute 'to'"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_model(source, message):
    with pytest.raises(ModelError, match=message):
        read_onnx(source)


def test_short_or_missing_weight_file(external):
    weights = external.with_name("weights.bin")
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"weights\.bin is too short"):
        read_onnx(external)
    weights.unlink()
    with pytest.raises(ModelError, match=r"cannot read the weight file .*weights\.bin"):
        read_onnx(external)


def test_weights_must_lie_inside_the_folder(external):
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    (inner := external.with_name("inner")).mkdir()
    (inner / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        read_onnx(inner / "model.onnx")


def test_written_model_is_the_source_with_new_metadata(external):
    graph = read_onnx(external)
    external.with_name("weights.bin").unlink()
    write_onnx(graph, external, {"plan": "new"})
    assert onnx.load(external).graph == weighted().graph
    again = read_onnx(external)
    assert again.attrs["metadata"] == {"author": "someone", "plan": "new"}
    assert fingerprint(again) == fingerprint(graph)
    assert list(external.parent.iterdir()) == [external]


def test_large_weights_go_to_a_file_of_their_own(external, monkeypatch):
    monkeypatch.setattr(onnx_writer, "LARGEST_FILE", 1000)
    graph, before = read_onnx(external), external.with_name("weights.bin").stat()
    write_onnx(graph, external, {})
    assert external.stat().st_size < 1000
    assert external.with_name("weights.bin").stat().st_mtime_ns == before.st_mtime_ns
    np.testing.assert_array_equal(numpy_helper.to_array(onnx.load(external).graph.initializer[0]), WEIGHTS)
    assert fingerprint(read_onnx(external)) == fingerprint(graph)


def test_failed_write_names_the_path(tmp_path):
    with pytest.raises(StrettoError, match=r"cannot write .*out\.onnx"):
        write_onnx(read_onnx(weighted()), tmp_path / "missing" / "out.onnx", {})
