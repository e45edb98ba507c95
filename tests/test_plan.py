import json
import warnings

import onnx
import pytest
from onnx import helper
from small_models import assert_close, assert_right, classifier, normal, onnxruntime_outputs, save

import stretto
from stretto.plan import METADATA_KEY

pytestmark = pytest.mark.filterwarnings("error::stretto.PlanWarning")

FEED = {"image": normal(1, 3, 8, 8)}


@pytest.fixture(scope="module")
def tuned():
    source = classifier()
    helper.set_model_props(source, {"author": "someone"})
    return stretto.tune(source, threads=2)


@pytest.fixture
def saved(tuned, tmp_path):
    tuned.save(tmp_path / "tuned.onnx")
    return tmp_path / "tuned.onnx"


def with_plan(source, text):
    helper.set_model_props(source, {METADATA_KEY: text})
    return source


def unsealed(plan):
    """Without the checksum, which any change would break."""
    return {key: value for key, value in json.loads(plan.to_json()).items() if key != "checksum"}


def test_saving_and_loading_keep_the_plan_and_the_results(tuned, saved):
    for _ in ("compiled", "cached"):
        loaded = stretto.load(saved, threads=2)
        assert loaded.plan == tuned.plan
        assert_close(loaded.run(FEED), tuned.run(FEED), 0, 0)


def test_a_tuned_file_is_ordinary_onnx(tuned, saved):
    onnx.checker.check_model(saved, full_check=True)
    proto = onnx.load(saved)
    assert proto.graph == classifier().graph
    assert [entry.key for entry in proto.metadata_props] == ["author", METADATA_KEY]
    assert_close(tuned.run(FEED), onnxruntime_outputs(proto, FEED))


@pytest.mark.parametrize("weight_file", [None, "weights.bin"])
def test_saving_over_the_source(tmp_path, weight_file):
    path = save(classifier(), tmp_path / "net.onnx", weight_file)
    for _ in ("untuned", "tuned"):
        model = stretto.tune(path)
        model.save(path)
        assert_right(model, classifier(), FEED)
    assert stretto.load(path).plan == model.plan
    assert [entry.key for entry in onnx.load(path).metadata_props] == [METADATA_KEY]


def test_a_default_plan_is_not_saved(tmp_path):
    stretto.load(classifier()).save(tmp_path / "copy.onnx")
    assert not onnx.load(tmp_path / "copy.onnx").metadata_props


def test_saving_into_a_missing_folder(tuned, tmp_path):
    with pytest.raises(stretto.StrettoError, match="cannot write"):
        tuned.save(tmp_path / "missing" / "tuned.onnx")


def test_changed_weights_drop_the_plan(tuned):
    source = with_plan(classifier(seed=1), tuned.plan.to_json()).SerializeToString()
    for _ in ("compiled", "cached"):
        with pytest.warns(stretto.PlanWarning, match="weights have changed"):
            model = stretto.load(source)
        assert model.plan.time is None
        assert_right(model, classifier(seed=1), FEED)


@pytest.mark.parametrize("damage", ["{", "[]", {"version": 99}, {"steps": [{}]}, {"threads": -1}, {"time": "short"}])
def test_a_damaged_plan_is_dropped(tuned, damage):
    text = damage if isinstance(damage, str) else json.dumps(unsealed(tuned.plan) | damage)
    with pytest.warns(stretto.PlanWarning, match="using the default plan"):
        model = stretto.load(with_plan(classifier(), text))
    assert_right(model, classifier(), FEED)


def test_parameters_that_no_routine_offers_are_replaced(tuned):
    data = unsealed(tuned.plan)
    for step in data["steps"]:
        step["params"] = dict.fromkeys(step["params"], 10**9)
    with pytest.warns(stretto.PlanWarning, match="steps use defaults"):
        model = stretto.load(with_plan(classifier(), json.dumps(data)), threads=2)
    assert_right(model, classifier(), FEED)


@pytest.mark.parametrize(("isa", "threads"), [("avx2", 2), ("generic", 2), (None, 1), (None, 3)])
def test_a_plan_under_other_settings(tuned, saved, isa, threads):
    with warnings.catch_warnings(action="ignore", category=stretto.PlanWarning):  # It depends on the winners.
        model = stretto.load(saved, isa=isa, threads=threads)
    assert_right(model, classifier(), FEED)
    assert model.plan.threads == threads
    # Times that were measured under other settings are not passed off as these.
    is_as_tuned = (model.plan.processor, threads) == (tuned.plan.processor, 2)
    assert (model.plan.time is not None) == is_as_tuned


def test_routines_override_a_saved_plan(saved):
    model = stretto.load(saved, routines=["cpu/naive"])
    assert all(step.routine.endswith("/naive") for step in model.plan.steps)
    assert_right(model, classifier(), FEED)
