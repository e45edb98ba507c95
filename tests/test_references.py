"""Stretto's own references for operators that onnx.reference lacks, gets wrong or computes slowly."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from test_ops import oracle

import stretto
from stretto import InputError

ML = "ai.onnx.ml"
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def octets(*shape):
    return rng.integers(0, 256, shape, np.uint8)


def words(*items):
    return np.array(items, object)


def single(op, arrays, outputs=1, opset=21, domain="", **attrs):
    """A model of one node, and its feed. The first axis of the first input is open."""
    feed = {f"x{index}": np.asarray(array) for index, array in enumerate(arrays) if array is not None}
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), ["n", *x.shape[1:]] if name == "x0" else x.shape
        )
        for name, x in feed.items()
    ]
    names, results = [f"x{i}" * (x is not None) for i, x in enumerate(arrays)], [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op, names, results, domain=domain, **attrs)
    graph = helper.make_graph([node], op, inputs, [*map(helper.make_empty_tensor_value_info, results)])
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(ML, 3)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def regions(count):
    corner = rng.uniform(-4, 20, (count, 2))
    return np.hstack([corner, corner + rng.uniform(0, 18, (count, 2))]).astype(np.float32)


def forest(prefix, targets, low=-1.0, trees=7, depth=3):
    """Complete trees with every kind of test, whose thresholds the features sometimes meet exactly."""
    ids = np.tile(np.arange(2 ** (depth + 1) - 1), trees)
    owners, is_leaf = np.repeat(np.arange(trees), len(ids) // trees), ids >= 2**depth - 1
    tests = [f"BRANCH_{test}" for test in rng.choice(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"], len(ids))]
    columns = {
        "nodes_treeids": owners,
        "nodes_nodeids": ids,
        "nodes_featureids": rng.integers(0, 4, len(ids)),
        "nodes_values": rng.integers(-1, 2, len(ids)).astype(float),
        "nodes_modes": np.where(is_leaf, "LEAF", tests),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * ids + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * ids + 2),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, len(ids)),
        f"{prefix}_treeids": owners[is_leaf].repeat(targets),
        f"{prefix}_nodeids": ids[is_leaf].repeat(targets),
        f"{prefix}_ids": np.tile(np.arange(targets), is_leaf.sum()),
        f"{prefix}_weights": rng.uniform(low, 1, is_leaf.sum() * targets) / trees,
    }
    return {"domain": ML} | {name: column.tolist() for name, column in columns.items()}


def support_vectors(kernel):
    vectors = normal(6 * 4).tolist()
    return {"domain": ML, "kernel_type": kernel, "kernel_params": [0.3, 0.5, 2.0], "support_vectors": vectors}


ROWS = rng.choice(np.array([-1, 0, 0.5, 1, 2, np.nan], np.float32), (40, 4))
LIMITS = np.int64(150), np.float32(0.3), np.float32(-1)
BOXES = np.stack([regions(700), regions(700)[:, ::-1]])
LEVELS, STEPS = (np.float32(0.5), np.uint8(100)), np.float32([1, 2, 3, 4]) / 1024
PICTURES, OWNERS = normal(2, 3, 11, 13), rng.integers(0, 2, 30)
CASES = {
    "suppression": single("NonMaxSuppression", [BOXES, normal(2, 3, 700).round(1), *LIMITS]),
    "suppression of centred boxes": single(
        "NonMaxSuppression", [abs(BOXES), normal(2, 3, 700), np.int64(5), LIMITS[1]], center_point_box=1
    ),
    "suppression of everything": single("NonMaxSuppression", [BOXES, normal(2, 3, 700)]),
    **{
        f"alignment {opset} {mode} {ratio}": single(
            "RoiAlign",
            [PICTURES, regions(30), OWNERS],
            opset=opset,
            mode=mode,
            sampling_ratio=ratio,
            spatial_scale=0.5,
            output_height=3,
            output_width=2,
        )
        for opset, mode, ratio in [(10, "avg", 0), (16, "avg", 0), (16, "avg", 2), (16, "max", 0), (10, "max", 3)]
    },
    "pool of regions": single(
        "MaxRoiPool",
        [PICTURES, np.column_stack([OWNERS, regions(30)]).astype(np.float32)],
        pooled_shape=[2, 4],
        spatial_scale=0.5,
    ),
    "deformed convolution": single(
        "DeformConv",
        [normal(2, 4, 7, 6), normal(6, 2, 3, 2), 2 * normal(2, 24, 4, 5), normal(6), normal(2, 12, 4, 5)],
        opset=19,
        group=2,
        offset_group=2,
        strides=[2, 1],
        dilations=[1, 2],
        pads=[1, 0, 1, 1],
    ),
    "windowed transform": single("STFT", [normal(2, 100, 1), np.int64(7), normal(16)]),
    "complex transform": single("STFT", [normal(1, 100, 2), np.int64(7), None, np.int64(16)], onesided=0),
    "affine grid": single("AffineGrid", [normal(1, 2, 3), [1, 1, 4, 5]]),
    "affine volume": single("AffineGrid", [normal(2, 3, 4), [2, 1, 2, 4, 5]], align_corners=1),
    "saturation": single("QuantizeLinear", [np.float32([1e20, -np.inf, 2.5]), np.float32(1), np.int8(1)], opset=13),
    "scaled product": single(
        "QLinearMatMul", [octets(2, 3, 9), *LEVELS, octets(9, 4), STEPS, octets(4), *LEVELS], opset=13
    ),
    "scaled convolution": single(
        "QLinearConv",
        [octets(1, 4, 9), *LEVELS, octets(4, 2, 3), STEPS, LEVELS[1], *LEVELS, np.int32(range(4))],
        group=2,
    ),
    "numbers as text": single("Cast", [np.float32([1, 0.1, 1e-7, 3e20, np.nan, -np.inf])], to=TensorProto.STRING),
    "truth as text": single("Cast", [[True, False]], to=TensorProto.STRING),
    "text as integers": single("Cast", [words("9007199254740993", "-5", "1.5")], to=TensorProto.INT64),
    "text as floats": single("Cast", [words("1e3", "+INF", "NaN")], to=TensorProto.FLOAT),
    "text as truth": single("Cast", [words("0", "1")], to=TensorProto.BOOL),
    "word characters": single("RegexFullMatch", [words("ab", "é", "a\n")], pattern=r"\w+"),
    "columns": single(
        "Col2Im", [normal(2, 12, 20), [7, 6], [3, 2]], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 1, 1]
    ),
    **{
        f"regression {how} {transform}": single(
            "TreeEnsembleRegressor",
            [ROWS],
            n_targets=2,
            aggregate_function=how,
            post_transform=transform,
            base_values=[0.5, -2.0],
            **forest("target", 2),
        )
        for how, transform in [("SUM", "NONE"), ("AVERAGE", "LOGISTIC"), ("MIN", "SOFTMAX"), ("MAX", "SOFTMAX_ZERO")]
    },
    "three classes": single(
        "TreeEnsembleClassifier",
        [ROWS],
        2,
        classlabels_strings=["a", "b", "ü"],
        post_transform="SOFTMAX",
        base_values=[0.1, 0.0, -0.1],
        **forest("class", 3),
    ),
    "votes for two classes": single(
        "TreeEnsembleClassifier", [ROWS], 2, classlabels_int64s=[0, 1], **forest("class", 1, low=0)
    ),
    "boosting for two classes": single(
        "TreeEnsembleClassifier",
        [ROWS],
        2,
        classlabels_int64s=[0, 1],
        post_transform="LOGISTIC",
        base_values=[0.1],
        **forest("class", 1),
    ),
    **{
        f"{len(counts)} classes by {kernel} support vectors": single(
            "SVMClassifier",
            [normal(40, 4)],
            2,
            classlabels_ints=list(range(len(counts))),
            vectors_per_class=counts,
            coefficients=normal(6 * len(counts) - 6).tolist(),
            rho=normal(pairs).tolist(),
            **support_vectors(kernel),
            **({"prob_a": [-2.0] * pairs, "prob_b": [0.1] * pairs} if is_calibrated else {}),
        )
        for counts, pairs, kernel, is_calibrated in [
            ([2, 4], 1, "LINEAR", False),
            ([3, 3], 1, "POLY", True),
            ([1, 2, 1, 2], 6, "SIGMOID", False),
            ([1, 2, 3], 3, "RBF", True),
        ]
    },
    "regression by support vectors": single(
        "SVMRegressor",
        [normal(9, 4)],
        n_supports=6,
        coefficients=normal(6).tolist(),
        rho=[1.0],
        **support_vectors("RBF"),
    ),
    **{f"norm {norm}": single("Normalizer", [normal(9, 3)], domain=ML, norm=norm) for norm in ("MAX", "L1", "L2")},
    **{
        f"categories from {x.dtype}": single("CategoryMapper", [x], domain=ML, cats_strings=["a"], cats_int64s=[4])
        for x in (np.array([[4, 5]]), np.array(["b", "a"], object))
    },
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name):
    model, feed = CASES[name]
    for result, expected in zip(stretto.load(model).run(feed).values(), oracle(model, feed), strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(result, expected, 1e-4, 2e-5, strict=True)
        else:
            np.testing.assert_array_equal(result, expected, strict=True)


def test_stop_words_are_whole_strings_and_accents_stay():
    texts = words("Café the", "THE", "Über")
    model, feed = single("StringNormalizer", [texts], case_change_action="LOWER", stopwords=["the"])
    assert stretto.load(model).run(feed)["y0"].tolist() == ["café the", "über"]


def run_map(op, data, key, item, **attrs):
    model, _ = single(op, [[0]], domain=ML, **attrs)
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(key, helper.make_tensor_type_proto(item, [])))
    return stretto.load(model).run({"x0": data})["y0"]


def test_maps_become_tensors():
    types, data = (TensorProto.INT64, TensorProto.FLOAT), {3: 1.5, 1: -2.0}
    assert run_map("CastMap", data, *types).tolist() == [[-2, 1.5]]
    assert run_map("CastMap", data, *types, cast_to="TO_INT64", map_form="SPARSE", max_map=4).tolist() == [
        [0, -2, 0, 1]
    ]
    counts = run_map("DictVectorizer", {"b": 2, "z": 1}, TensorProto.STRING, types[1], string_vocabulary=["a", "b"])
    np.testing.assert_array_equal(counts, np.array([[0, 2]], np.float32), strict=True)
    with pytest.raises(InputError, match=r"'x0 \(keys\)' holds strings, but the model expects int64"):
        run_map("CastMap", {"a": 1.0}, *types)


def test_scores_become_maps():
    model, feed = single("ZipMap", [normal(3, 2)], domain=ML, classlabels_strings=["no", "yes"])
    loaded = stretto.load(model)
    assert loaded.run(feed)["y0"] == [dict(zip(["no", "yes"], row)) for row in feed["x0"].tolist()]
    assert str(loaded.outputs[0].container) == "sequence(map(string, float32))"


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (single("RoiAlign", [PICTURES, regions(1), [2]]), "lies in image 2, but there are 2"),
        (single("NonMaxSuppression", [BOXES, normal(2, 1, 5)]), "do not suit scores"),
        (single("TreeEnsembleRegressor", [ROWS[:, :2]], **forest("target", 1)), "read feature 3, but there are 2"),
        (single("Cast", [words("many")], to=TensorProto.FLOAT), "'many'"),
        (single("Multinomial", [np.full((1, 2), -np.inf, np.float32)]), "no distribution"),
    ],
)
def test_bad_data_is_named(case, message):
    with pytest.raises(InputError, match=message):
        stretto.load(case[0]).run(case[1])


@pytest.mark.parametrize(
    ("op", "x", "attrs", "mean", "spread"),
    [
        ("RandomNormalLike", normal(20000), {"mean": 2.0, "scale": 3.0}, 2, 3),
        ("RandomUniformLike", normal(20000), {"low": 1.0, "high": 4.0}, 2.5, 3 / 12**0.5),
        ("Bernoulli", np.full(20000, 0.2, np.float32), {}, 0.2, 0.4),
        ("Multinomial", np.array([[0, -np.inf, np.log(4)]], np.float32), {"sample_size": 20000}, 1.6, 0.8),
    ],
)
def test_seed_fixes_a_series_with_the_right_distribution(op, x, attrs, mean, spread):
    model, feed = single(op, [x], seed=1.0, **attrs)
    first, second = ([loaded.run(feed)["y0"] for _ in range(2)] for loaded in map(stretto.load, [model] * 2))
    assert np.array_equal(first, second) and not np.array_equal(*first)
    assert (first[0].mean(), first[0].std()) == pytest.approx((mean, spread), rel=0.05)
