"""Variables that are updated in place: their order, and models that keep them."""

import pickle
import random
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import stretto
import stretto.onnxruntime
from stretto import InputError, ModelError
from stretto.graph import IndexedGraph, Node
from stretto.graph.indexing import predecessors
from stretto.ops import evaluate
from stretto.passes import GraphBuilder, infer_shape, load_json, order_mutation, place_device, save_json


def test_a_write_follows_the_reads_before_it_and_precedes_those_after_it():
    b = GraphBuilder()
    x = b.variable("x", (1, 1, 4))
    a = b.Add(b.Conv(x, np.ones((1, 1, 1), "f"), name="c"), x, name="a")
    write = b.assign(x, a, name="write")
    graph = order_mutation(infer_shape(b.graph(write, b.Add(a, x, name="t"))))
    deps = {node.name: [other.name for other in node.control_deps] for node in graph.nodes}
    assert deps == {"c": [], "a": [], "write": ["c", "a"], "t": ["write"]}
    assert graph.outputs[0].producer.versions == {0: 1} and not graph.attrs


def test_a_graph_without_writes_keeps_its_attributes():
    b = GraphBuilder()
    assert "shape" in order_mutation(infer_shape(b.graph(-b.variable("x", (2,))))).attrs


def test_only_a_variable_can_be_written_and_only_with_what_fits():
    b = GraphBuilder()
    x = b.variable("x", (2,), notes={"group": "one"})
    for target, content, message in [
        (-x, x, "can only write to a variable"),
        (x, np.ones(3, "f"), "sizes 2 and 3 must be equal"),
        (x, np.ones(2, "i"), "float32 cannot hold int32"),
    ]:
        with pytest.raises(ModelError, match=message):
            b.assign(target, content)
    graph = b.graph(b.assign(x, -x, name="write", notes={"group": "two"}))
    with pytest.raises(ModelError, match=r"'write'.* on device 1 and writes to 'x' on device 0"):
        place_device(graph, "group", {"one": 0, "two": 1})


def random_program(seed):
    """A graph, and a function that runs its statements in order on a dict of variables."""
    rng, b = random.Random(seed), GraphBuilder()
    start = np.random.default_rng(seed).uniform(-1, 1, (3, 4, 4)).astype("f")
    names = [b.variable(f"v{i}", value=start[i], notes={"group": 0}).value.name for i in range(3)]
    names.append(b.variable("x", (4, 4)).value.name)
    functions = {"Add": np.add, "Mul": np.multiply, "MatMul": np.matmul, "Tanh": np.tanh, "Transpose": np.transpose}
    statements = []
    for number in range(rng.randint(4, 16)):
        op, name = rng.choice([*functions, "Assign", "Assign", "Tanh"]), f"t{number}"
        operands = [rng.choice(names[:3] if op == "Assign" else names), rng.choice(names)]
        operands = operands[:1] if op in ("Tanh", "Transpose") else operands
        inputs, notes = [b[operand] for operand in operands], {"group": 0 if op == "Assign" else rng.randint(0, 1)}
        b.assign(*inputs, name=name, notes=notes) if op == "Assign" else b.apply(op, *inputs, name=name, notes=notes)
        statements.append((op, name, operands))
        names.append(name)
    outputs = rng.sample(names, 3)

    def run_in_order(variables):
        for op, name, operands in statements:
            arrays = [variables[operand] for operand in operands]
            if op == "Assign":
                variables[operands[0]] = arrays[1]
            variables[name] = arrays[1] if op == "Assign" else functions[op](*arrays)
        return {name: variables[name] for name in outputs}

    graph = b.graph(*outputs)
    return place_device(graph, "group", {0: 0, 1: 1}) if seed % 3 == 0 else graph, run_in_order


def run_in_any_order(graph, variables, rng):
    """Writes really overwrite the variable's storage."""
    arrays = {value: variables[value.name].copy() for value in graph.inputs}
    waiting = {node: {x for x in predecessors(node) if isinstance(x, Node)} for node in IndexedGraph(graph).operators}
    while waiting:
        del waiting[node := rng.choice([node for node, needs in waiting.items() if needs.isdisjoint(waiting)])]
        arrays[node.output] = evaluate(node, arrays)[0].copy()
        if node.mutates:
            arrays[node.input(0)][...] = arrays[node.output]
    return {value.name: arrays[value] for value in (*graph.outputs, *graph.inputs)}


def assert_like(results, expected):
    for name, array in results.items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


X = np.linspace(-1, 1, 16, dtype="f").reshape(4, 4)


def test_every_schedule_gives_the_result_of_sequential_execution():
    needs_order = 0
    for seed in range(150):
        graph, run_in_order = random_program(seed)
        start = {**graph.defaults, "x": X}
        run_in_order(expected := dict(start))
        ordered, rng = order_mutation(graph), random.Random(seed)
        for _ in range(5):
            assert_like(run_in_any_order(ordered, start, rng), expected)
        unordered = run_in_any_order(graph, start, rng)
        needs_order += any(not np.allclose(array, expected[name], atol=1e-5) for name, array in unordered.items())
    assert needs_order > 50


@pytest.mark.parametrize("seed", range(12))
def test_compiled_programs_give_the_result_of_sequential_execution(seed):
    graph, run_in_order = random_program(seed)
    variables = {**graph.defaults, "x": X}
    if seed % 2:  # Versions decide, not the order of the list.
        graph = replace(graph, nodes=IndexedGraph(graph).operators)
    model = stretto.load(graph, threads=1)
    for _ in range(2):
        results, expected = model.run({"x": X}), run_in_order(variables)
        assert [*results] == [*expected] == [info.name for info in model.outputs]
        assert_like(results, expected)
        assert_like(model.variables, variables)


def accumulator():
    b = GraphBuilder()
    x, total, count = b.variable("x", ("n", 3)), b.variable("total", value=[1, 2, 3]), b.variable("count", (), "i8")
    b.assign(total, total + b.ReduceSum(x, [0], keepdims=0))
    b.assign(count, count + 1)
    return b.graph(b.Mul(total, 2, name="y"))


def test_a_model_keeps_its_variables_until_it_is_reset():
    model, feed = stretto.load(accumulator()), {"x": np.ones((2, 3))}

    def contents(model):
        return {name: array.tolist() for name, array in model.variables.items()}

    assert not any(step.routine.endswith("naive") for step in model.plan.steps)
    assert contents(model) == (start := {"total": [1, 2, 3], "count": 0})
    assert model.run(feed)["y"].tolist() == [6, 8, 10]
    earlier = model.variables["total"]
    with pytest.raises(InputError):
        model.run({"x": np.ones(2)})
    assert model.run(feed)["y"].tolist() == [10, 12, 14]
    assert contents(model) == {"total": [5, 6, 7], "count": 2} and contents(model.stream()) == start
    assert earlier.tolist() == [3, 4, 5] and not earlier.flags.writeable
    assert model.run(feed | {"total": np.zeros(3)})["y"].tolist() == [4, 4, 4]
    model.reset()
    assert contents(model) == start


@pytest.mark.filterwarnings("error")
def test_a_saved_model_goes_on_from_its_variables(tmp_path):
    feed = {"x": np.ones((2, 3), "f")}
    model = stretto.tune(accumulator(), feed, time_budget=0)
    for count in (1, 2):
        model.run(feed)
        model.save(path := tmp_path / f"after{count}.onnx")
        onnx.checker.check_model(path, full_check=True)
        for _ in ("compiled", "from the cache"):
            model = stretto.load(path)
            assert model.variables["count"] == count and model.plan.fingerprint
            assert model.stream().run(feed).keys() == {"y"}
    assert model.run(feed)["y"].tolist() == [14, 16, 18]


def test_other_runtimes_take_a_saved_model_as_one_step(tmp_path):
    stretto.load(accumulator()).save(path := tmp_path / "step.onnx")
    for runtime in (onnxruntime, stretto.onnxruntime):
        session = runtime.InferenceSession(path)
        for _ in range(2):
            assert [y.tolist() for y in session.run(None, {"x": np.ones((2, 3), "f")})] == [[6, 8, 10], [3, 4, 5], 1]
    helper.set_model_props(damaged := onnx.load(path), {"stretto.variables": '{"updates": 3}'})
    with pytest.raises(ModelError, match=r"stretto\.variables is damaged"):
        stretto.load(damaged)


def test_variables_survive_json_and_pickling():
    model, feed = stretto.load(load_json(save_json(accumulator()))), {"x": np.ones((2, 3))}
    model.run(feed)
    assert pickle.loads(pickle.dumps(model)).run(feed)["y"].tolist() == [10, 12, 14]


def test_a_weight_of_an_onnx_model_becomes_a_variable():
    text = '<ir_version: 9, opset_import: ["": 17]> g (float[2] x) => (float[2] y) <float[2] w = {1, 2}>'
    b = GraphBuilder(graph := stretto.read(onnx.parser.parse_model(text + "{ y = Mul(x, w) }")))
    b.assign(b["w"], b["y"])
    model = stretto.load(b.graph("y"))
    assert [model.run({"x": [2, 3]})["y"].tolist() for _ in range(2)] == [[2, 6], [4, 18]]
    assert len(graph.inputs) == 1 and stretto.load(graph).variables == {}
