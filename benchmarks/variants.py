"""Write the zoo's models at other sizes, as folders of their own: NAME@batch8, NAME@length16.

python variants.py batch8 resnet50 vit_base        # needs the environment of zoo.py
python variants.py length512 minilm bert_base
"""

import sys
from functools import partial

import numpy as np
import zoo


def in_batches(save, size: int, folder, samples: zoo.Samples) -> np.ndarray:
    """Save and leave the samples in batches, so that the model is exported for those."""
    for name, value in samples.items():
        count = min(len(value) // size, 12)
        samples[name] = value[: count * size].reshape(count, size, *value.shape[2:])
    save(folder, samples)
    return np.zeros(0, int)


def main(variant: str, names: list[str]) -> None:
    if variant.startswith("batch"):
        zoo.save_samples = partial(in_batches, zoo.save_samples, int(variant.removeprefix("batch")))
    else:
        zoo.paragraphs = partial(zoo.paragraphs, length=int(variant.removeprefix("length")))
    zoo.build({f"{name}@{variant}": (zoo.SUITE | zoo.OTHERS)[name] for name in names}, [])
    for name in names:
        (zoo.ZOO / f"{name}@{variant}" / "labels.npy").unlink(missing_ok=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
