"""Compare Stretto with MXNet on one model of each family in Gluon's vision model zoo, with random weights.

    python benchmarks/mxnet_zoo.py ORACLE

ORACLE is a Python that has ``mxnet==1.9.1`` and ``numpy==1.23``. It runs this file too, to export the models and
to load what ``save_json`` writes for them.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

SIDES = {
    "alexnet": 67, "densenet121": 224, "inceptionv3": 299, "mobilenet0.25": 96, "mobilenetv2_0.25": 96,
    "resnet18_v1": 64, "resnet18_v2": 64, "squeezenet1.1": 224, "vgg11_bn": 32,
}  # fmt: skip


def random_array(name, shape, rng):
    """Scaled so that activations neither die out nor overflow."""
    if name.endswith(("gamma", "var")):
        return rng.uniform(0.7, 1.3, shape)
    width = (20 / np.prod(shape[1:])) ** 0.5 if name.endswith("weight") else 0.4
    return rng.uniform(-width / 2, width / 2, shape)


def export(folder):
    import mxnet

    rng = np.random.default_rng(0)
    for name, side in SIDES.items():
        net = mxnet.gluon.model_zoo.vision.get_model(name, classes=50)
        data = mxnet.nd.array(rng.standard_normal((1, 3, side, side)))
        net.initialize(mxnet.init.Zero())
        net.hybridize()
        net(data)  # This settles the weights' shapes.
        for key, parameter in net.collect_params().items():
            parameter.set_data(mxnet.nd.array(random_array(key, parameter.shape, rng)))
        np.savez(folder / f"{name}.npz", data=data.asnumpy(), output=net(data).asnumpy())
        net.export(str(folder / name))


def reload(folder):
    import mxnet

    for name in SIDES:
        ours, theirs = (mxnet.sym.load(str(folder / f"{name}-{kind}.json")).tojson() for kind in ("saved", "symbol"))
        assert ours == theirs, f"MXNet reads another graph from what save_json wrote for {name}"


def compare(oracle, folder):
    import stretto
    from stretto.metrics import relative_error
    from stretto.passes import load_json, save_json

    subprocess.run([oracle, __file__, "export", folder], check=True)
    print("| Model | Relative error | MXNet's nodes | Steps | Steps in NumPy |\n|---|--:|--:|--:|--:|")
    for name in SIDES:
        path, sample = folder / f"{name}-symbol.json", np.load(folder / f"{name}.npz")
        graph, model = load_json(path.read_text()), stretto.load(path)
        (folder / f"{name}-saved.json").write_text(save_json(graph))
        error = relative_error(*model.run({"data": sample["data"]}).values(), sample["output"])
        steps = ["naive" in step.routine for step in model.plan.steps]
        print(f"| {name} | {error:.1e} | {len(graph.nodes)} | {len(steps)} | {sum(steps)} |", flush=True)
    subprocess.run([oracle, __file__, "reload", folder], check=True)
    print("MXNet reads the same graphs from what save_json wrote.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["export" | "reload" as job, folder]:
            {"export": export, "reload": reload}[job](Path(folder))
        case [oracle]:
            with tempfile.TemporaryDirectory() as folder:
                compare(oracle, Path(folder))
        case _:
            sys.exit(__doc__)
