import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from stretto.cli.demo_network import IMAGE_SHAPE, demo_network


def test_the_network_is_valid_and_always_the_same():
    onnx.checker.check_model(demo_network(), full_check=True)
    assert demo_network() == demo_network()


def test_activations_stay_near_one():
    model = demo_network()
    image = np.random.default_rng(0).standard_normal(IMAGE_SHAPE, np.float32)
    values = ReferenceEvaluator(model).run(None, {"image": image}, intermediate=True)
    sizes = {node.name: np.sqrt(np.mean(values[node.output[0]] ** 2)) for node in model.graph.node}
    assert {name: size for name, size in sizes.items() if not 0.2 < size < 4} == {}
