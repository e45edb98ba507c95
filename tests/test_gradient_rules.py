"""Every gradient rule against finite differences in float64, before and after the pipeline's rewrites."""

import numpy as np
import onnxruntime
import pytest
from gradient_cases import CASES, build

import stretto
from stretto.formats.onnx_export import as_onnx
from stretto.formats.onnx_writer import write_onnx
from stretto.graph.verify import verify
from stretto.ops.evaluation import run_graph
from stretto.ops.variables import DEVICE_COPIES
from stretto.passes import gradient
from stretto.passes.gradients.rules import RULES
from stretto.passes.pipeline import optimize_graph

STEP = 1e-6


def run_wide(graph, feed):
    arrays = [np.asarray(feed[value.name], np.float64) for value in graph.inputs]
    sizes = {name: arrays[index].shape[axis] for name, (index, axis) in graph.symbols.items()}
    return run_graph(graph, arrays, sizes, wide=True)


def differentiated(name, is_open):
    """The case's graph, its gradient by all inputs, and a feed with seeds."""
    graph, feed = build(name, is_open)
    rng = np.random.default_rng(0)
    seeds = {f"dy{i}": np.float32(rng.standard_normal(y.shape)) for i, y in enumerate(run_wide(graph, feed))}
    return graph, gradient(graph, graph.outputs, list(feed), list(seeds)), feed, seeds


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_rule_matches_finite_differences(name, is_open):
    graph, backward, feed, seeds = differentiated(name, is_open)
    verify(backward)
    results, rng = run_wide(backward, feed | seeds), np.random.default_rng(1)
    for (key, x), result in zip(feed.items(), results, strict=True):
        assert result.shape == x.shape
        for direction in rng.standard_normal((2, *x.shape)):
            ahead, behind = (run_wide(graph, feed | {key: x + step * direction}) for step in np.array([STEP, -STEP]))
            slope = sum(np.vdot(seed, a - b) for seed, a, b in zip(seeds.values(), ahead, behind)) / (2 * STEP)
            assert np.vdot(result, direction) == pytest.approx(slope, abs=1e-6 * (1 + np.linalg.norm(result)))
    for rewritten, result in zip(run_wide(optimize_graph(backward), feed | seeds), results):
        np.testing.assert_allclose(rewritten, result, 1e-5, 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_onnx_runtime_runs_the_gradient(name, tmp_path):
    _, backward, feed, seeds = differentiated(name, is_open=True)
    write_onnx(as_onnx(backward), tmp_path / "gradient.onnx", {})
    arrays = {key: np.asarray(x) for key, x in (feed | seeds).items()}
    results = onnxruntime.InferenceSession(tmp_path / "gradient.onnx").run(None, arrays)
    for result, expected in zip(results, run_wide(backward, feed | seeds), strict=True):
        np.testing.assert_allclose(result, expected, 1e-4, 1e-4)


def test_the_cases_reach_every_rule():
    reached = {(node.domain, node.op) for name in CASES for node in build(name, False)[0].nodes}
    elsewhere = {("", "Dropout"), *(("stretto", op) for op in ("StopGradient", *DEVICE_COPIES))}  # In test_gradient.py.
    assert RULES.keys() - reached == elsewhere


@pytest.mark.parametrize(
    ("name", "is_open"), [("Conv-3", True), ("Conv-4", False), ("MaxPool-1", True), ("Gather-0", False)]
)
def test_gradient_runs_natively(name, is_open):
    _, backward, feed, seeds = differentiated(name, is_open)
    model = stretto.load(backward)
    assert not [step.op for step in model.plan.steps if step.routine.endswith("naive")]
    for result, expected in zip(model.run(feed | seeds).values(), run_wide(backward, feed | seeds)):
        np.testing.assert_allclose(result, expected, 1e-4, 1e-4)
