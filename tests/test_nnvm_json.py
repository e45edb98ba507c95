"""``load_json`` and ``save_json``."""

import json
import random
import re
from dataclasses import fields, is_dataclass, replace

import numpy as np
import onnx
import pytest
from hard_cases import CASES
from mxnet_files import PUBLIC, needs_public_files, small_net, symbol
from small_models import assert_close, onnxruntime_outputs
from test_control import BRANCHES

import stretto
from stretto.formats.onnx_export import as_onnx
from stretto.formats.onnx_writer import write_onnx
from stretto.graph import Graph, IndexedGraph, Node, Value
from stretto.origin import Origin
from stretto.passes import (
    GraphBuilder,
    apply_passes,
    infer_shape,
    infer_type,
    load_json,
    lower_mxnet,
    order_mutation,
    save_json,
)
from stretto.passes.pipeline import optimize_graph

SMALL = symbol(("y", "relu", ["x"], {}))
ROUNDS = 250


def content(item, is_link=False):
    """Everything in a graph, as data that == compares."""
    if isinstance(item, Graph):
        needed = IndexedGraph(item).node_ids
        nodes = [
            replace(node, outputs=[], origins=node.origins or (node.name,)) for node in item.nodes if node in needed
        ]
        values = [replace(value, producer=None) for value in item.values() if (value.producer or value) in needed]
        attrs = {key: attr for key, attr in item.attrs.items() if key != "source"}
        ends = content([item.inputs, item.outputs], True)
        return ends, content([nodes, values, item.defaults, item.guards, [*item.symbols.items()], attrs])
    if isinstance(item, Node | Value) and is_link:
        return item.name
    if is_dataclass(item):
        return type(item), [content(getattr(item, field.name), True) for field in fields(item)]
    if isinstance(item, np.ndarray):
        return item.dtype, item.shape, item.tolist() if item.dtype == object else item.tobytes()
    if isinstance(item, dict):
        return {key: content(each) for key, each in item.items()}
    return (type(item), [content(each, is_link) for each in item]) if isinstance(item, list | tuple) else repr(item)


def assert_survives(graph):
    text = save_json(graph)
    assert content(loaded := load_json(text)) == content(graph)
    assert save_json(loaded) == text


def changed(text, **entries):
    return json.dumps(json.loads(text) | entries)


def with_node(text, **entries):
    nodes = json.loads(text)["nodes"]
    return changed(text, nodes=[*nodes[:-1], nodes[-1] | entries])


@pytest.mark.parametrize("name", CASES)
def test_onnx_graphs_survive(name):
    assert_survives(stretto.read(CASES[name]()[0]))


@pytest.mark.parametrize("name", [*CASES][::4])
def test_graphs_without_their_source_are_written_as_onnx(name, tmp_path):
    source, feed = CASES[name]()
    write_onnx(as_onnx(load_json(save_json(stretto.read(source)))), tmp_path / "again.onnx", {})
    onnx.checker.check_model(again := onnx.load(tmp_path / "again.onnx"))
    assert_close(onnxruntime_outputs(again, feed), onnxruntime_outputs(source, feed))


def test_bodies_survive_in_json_and_in_onnx():
    assert_survives(graph := stretto.read(BRANCHES))
    again = as_onnx(load_json(save_json(graph)))
    assert [node.op for node in again.nodes] == [node.op for node in graph.nodes]


def test_a_fused_graph_survives_but_is_no_onnx():
    text, arrays = small_net()
    graph = lower_mxnet(infer_shape(load_json(text), {"w": (8, 3, 3, 3)}))
    for value in graph.inputs[1:]:
        value.constant = arrays.get(f"arg:{value.name}", arrays.get(f"aux:{value.name}"))
    fused = optimize_graph(replace(graph, inputs=graph.inputs[:1]))
    assert fused.guards and any(node.epilogue for node in fused.nodes)
    assert_survives(fused)
    with pytest.raises(stretto.ModelError, match="no form in ONNX"):
        as_onnx(fused)


def test_a_built_graph_survives_with_versions_and_control_dependencies():
    b = GraphBuilder()
    b.variable("unused", ["n", None], np.int64)
    x = b.variable("x", value=[1, np.nan], notes={"group": "a", "shape": (2,), "ctx_group": "Köln"})
    before = b.Clip(x, None, 3, name="clipped", notes={"group": "b"})
    b.assign(x, before + x)
    graph = order_mutation(b.graph(before + x, x))
    assert any(node.versions and node.control_deps for node in graph.nodes)
    assert_survives(graph)
    assert_survives(infer_type(infer_shape(graph)))


def test_graph_attributes_survive_and_have_nnvm_types_where_they_can():
    graph = load_json(SMALL)
    plain = {"int": -1, "size_t": 2**40, "str": "a", "list_int": [1], "list_str": ["a"], "list_shape": [(1, 2), ()]}
    plain |= {"dict_str_int": {"a": 1}}
    graph.attrs |= plain | {"others": [0.5, None, True, {1: b"x"}, np.float16(2), np.dtype("f4"), frozenset("ab")]}
    assert_survives(graph)
    assert [json.loads(save_json(graph))["attrs"][tag][0] for tag in plain] == [*plain]
    graph.attrs["function"] = print
    with pytest.raises(stretto.ModelError, match="cannot be saved"):
        save_json(graph)


def test_mxnet_graphs_are_saved_as_mxnet_saves_them():
    text = small_net()[0].replace('"attrs": {},', "")
    saved = json.loads(save_json(graph=load_json(json_str=text)))
    assert saved.pop("node_row_ptr") == [*range(len(saved["nodes"]) + 1)]
    assert saved == json.loads(text)
    assert all([*node["attrs"]] == sorted(node["attrs"]) for node in saved["nodes"] if "attrs" in node)


def test_both_are_passes():
    saved = apply_passes(load_json(SMALL), "SaveJSON")
    assert save_json(apply_passes(saved, "LoadJSON")) == saved.attrs["json"]


def test_legacy_forms_and_upgrades():
    def node(op, name, inputs=(), **more):
        return {"op": op, "name": name, "inputs": [[x, 0] for x in inputs], "backward_source_id": -1, **more}

    nodes = [
        *(node("null", name, param={}, attr={"lr_mult": "2"}) for name in ("x", "g", "b")),
        node(
            "BatchNorm", "bn", [0, 1, 2], param={"eps": "1", "fix_gamma": "0"}, attr={"eps": "2", "beta_wd_mult": "3"}
        ),
        node("argmax", "best", [3], param={"axis": "-1"}, attr={"ctx_group": "one"}),
        node("relu", "unreachable", [0]),
    ]
    graph = load_json(json.dumps({"nodes": nodes, "arg_nodes": [0, 1, 2], "heads": [[4, 0]]}))
    norm, best = graph.nodes
    assert [value.name for value in graph.inputs] == ["x", "g", "b", "bn_moving_mean", "bn_moving_var"]
    assert (norm.attrs, norm.notes) == ({"eps": "2", "fix_gamma": "0"}, {})
    assert graph.inputs[2].notes == {"__lr_mult__": "2", "__wd_mult__": "3"}
    assert (best.attrs, best.notes) == ({}, {"__ctx_group__": "one"})
    assert load_json(symbol(("best", "argmax", ["x"], {"axis": -1}), version=905)).nodes[0].attrs == {"axis": "-1"}


def test_nodes_may_share_a_name():
    data = json.loads(symbol(("fwd", "relu", ["x"], {}), ("other", "exp", ["fwd"], {})).replace("other", "fwd"))
    assert_survives(graph := load_json(json.dumps(data)))
    assert len({value.name for value in graph.values()}) == 3


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-16-le"])
def test_a_byte_order_mark_and_crlf_change_nothing(encoding):
    text = "\ufeff" + SMALL.replace("\n", "\r\n")
    assert save_json(load_json(text.encode(encoding) if encoding else text)) == save_json(load_json(SMALL))


def test_a_long_chain_needs_no_recursion():
    layers = [(f"y{at + 1}", "relu", [f"y{at}"], {}) for at in range(3000)]
    assert len(load_json(save_json(load_json(symbol(*layers)))).nodes) == 3000


def nested(depth):
    data = {"nodes": [], "arg_nodes": [], "heads": []}
    for _ in range(depth):
        data = data | {"nodes": [{"op": "ai.onnx::If", "name": "if", "inputs": [], "subgraphs": [data]}]}
    return json.dumps(data)


FAULTS = {
    "cycle through 'y'": with_node(SMALL, inputs=[[1, 0]]),
    "has a cycle": with_node(SMALL, control_deps=[1]),
    "input of node 'y' .relu. has the dangling index 7": with_node(SMALL, inputs=[[7, 0]]),
    "dangling index -1": with_node(SMALL, inputs=[[-1, 0]]),
    "dangling index 1; the number of outputs of 'y' is 1": changed(SMALL, heads=[[1, 1]]),
    "arg_nodes lists node 'y'": changed(SMALL, arg_nodes=[1]),
    "does not know: Warp": with_node(SMALL, op="Warp"),
    "'heads' of the graph must be an array": changed(SMALL, heads=None),
    "'p' of node 1 must be a string": with_node(SMALL, attrs={"p": 1}),
    "must be .type, value.": changed(SMALL, attrs={"a": 1}),
    "cannot have 1000000000 outputs": with_node(SMALL, op="split", attrs={"num_outputs": "1000000000"}),
    "not JSON, or is truncated": SMALL[:50],
    "nested too deeply": "[" * 100_000,
    "graphs are nested is 17": nested(17),
    "number of nodes is 500,001": changed(SMALL, nodes=[0] * 500_001),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(message):
    with pytest.raises(stretto.ModelError, match=message):
        load_json(FAULTS[message])


@pytest.mark.filterwarnings("ignore:no .params file")
def test_damage_gives_only_our_errors(tmp_path):
    texts, rng, refused = [small_net()[0], save_json(stretto.read(BRANCHES))], random.Random(0), 0
    texts.append(save_json(lower_mxnet(load_json(texts[0]))))
    for _ in range(ROUNDS):
        words = re.findall(r"\w+|\W", rng.choice(texts))
        places = [at for at, word in enumerate(words) if word.isalnum()]
        words[rng.choice(places)] = rng.choice([words[rng.choice(places)], "0", "-1", "null", "[]", "1e9", "9" * 12])
        (path := tmp_path / "net.json").write_text("".join(words))
        try:
            Origin(path).read()
        except stretto.StrettoError:
            refused += 1
    assert ROUNDS / 2 < refused < ROUNDS


@needs_public_files
@pytest.mark.filterwarnings("ignore:no .params file")
def test_public_graphs_load_and_saving_is_a_fixed_point():
    paths = sorted(PUBLIC.glob("*.json"))
    assert len(paths) == 7
    for path in paths:
        text = save_json(load_json(path.read_text()))
        assert save_json(load_json(text)) == text
        assert Origin(path).read().inputs[0].name == "data"
