"""Show which pixels decide a classifier's answer: the gradient of the top score by the picture.

python saliency.py classifier.onnx photo.jpg saliency.png
"""

import argparse
from pathlib import Path

import numpy as np
from pictures import as_input, read_picture
from PIL import Image, ImageOps

import stretto
from stretto.passes import gradient

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", type=Path)
parser.add_argument("picture", type=Path)
parser.add_argument("output", type=Path)
parser.add_argument("--samples", type=int, default=32, help="noisy copies of the picture to average over")
args = parser.parse_args()

graph = stretto.read(args.model)
image, scores = graph.inputs[0], graph.outputs[0]
picture = read_picture(args.picture, image.shape)
x = as_input(picture)

logits = stretto.load(graph).run({image.name: x})[scores.name]
wanted = (logits == logits.max()).astype(np.float32)
model = stretto.load(gradient(graph, ys=[scores], xs=[image], ys_out_grad=["wanted"]))

# A single gradient is speckled, so those of slightly noisy copies are averaged.
rng, heat = np.random.default_rng(0), 0
for _ in range(args.samples):
    (slopes,) = model.run({image.name: x + 0.4 * rng.standard_normal(x.shape, np.float32), "wanted": wanted}).values()
    heat += np.square(slopes[0]).sum(0)

brightness = Image.fromarray(np.uint8(255 * np.clip(heat / np.quantile(heat, 0.99), 0, 1)))
both = Image.new("RGB", (2 * picture.width, picture.height))
both.paste(picture)
both.paste(ImageOps.colorize(brightness, "black", "white", mid="orangered"), (picture.width, 0))
both.save(args.output)
print(f"class {logits.argmax()}: wrote {args.output}")
