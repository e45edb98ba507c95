"""Teach a classifier new classes, by training a new head with SGD that updates the weights in place.

python fine_tune.py classifier.onnx photos/ tuned.onnx        # photos/ has a folder of pictures for each class
"""

import argparse
from pathlib import Path

import numpy as np
from pictures import as_input, read_picture

import stretto
from stretto.passes import GraphBuilder, gradient

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", type=Path)
parser.add_argument("folder", type=Path)
parser.add_argument("output", type=Path)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--rate", type=float, default=1.0)
args = parser.parse_args()

graph = stretto.read(args.model)
image, old_head = graph.inputs[0], [node for node in graph.nodes if node.op in ("Gemm", "MatMul")][-1]
classes = sorted(path for path in args.folder.iterdir() if path.is_dir())
samples = [
    {image.name: as_input(read_picture(path, image.shape)), "label": np.array([[label]])}
    for label, folder in enumerate(classes)
    for path in sorted(folder.glob("[!.]*"))
]


def with_head(b, weights, bias):
    """Features of unit length make one learning rate suit any model."""
    return b.LogSoftmax(b.LpNormalization(b[old_head.input(0).name]) @ weights + bias, name="log_probabilities")


b = GraphBuilder(graph)
weights = b.variable("head_weights", value=np.zeros((b[old_head.input(0).name].fixed(-1), len(classes))))
bias = b.variable("head_bias", value=np.zeros(len(classes)))
picked = b.GatherElements(with_head(b, weights, bias), b.variable("label", (1, 1), np.int64), axis=1)
loss = b.Neg(b.ReduceSum(picked, keepdims=0), name="loss")

b = GraphBuilder(gradient(b.graph(loss), ys=[loss], xs=[weights, bias], keep=[loss]))
for name in ("head_weights", "head_bias"):
    b.assign(b[name], b[name] - args.rate * b[f"{name}_grad"])
trainer = stretto.load(b.graph("loss"))

rng = np.random.default_rng(0)
for epoch in range(1, args.epochs + 1):
    losses = [trainer.run(samples[index])["loss"] for index in rng.permutation(len(samples))]
    print(f"epoch {epoch}: loss {np.mean(losses):.3f}")

b = GraphBuilder(graph)
stretto.load(b.graph(with_head(b, trainer.variables["head_weights"], trainer.variables["head_bias"]))).save(args.output)
print(f"wrote {args.output}, whose classes are {', '.join(folder.name for folder in classes)}")
