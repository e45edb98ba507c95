"""Write the zoo's models at other sizes, as folders of their own: NAME@batch8, NAME@length16.

python variants.py batch8 resnet50 vit_base        # needs the environment of zoo.py
python variants.py length512 minilm bert_base
"""

import sys
from functools import partial

import numpy as np
import zoo


def in_batches(use, size: int, *args):
    """Call a function of zoo.py whose last argument is the samples."""
    *others, samples = args
    count = min(len(next(iter(samples.values()))) // size, 12)
    use(
        *others, {name: value[: count * size].reshape(count, size, *value.shape[2:]) for name, value in samples.items()}
    )
    return np.zeros(0, int)  # No labels are kept.


def main(variant: str, names: list[str]) -> None:
    if variant.startswith("batch"):
        size = int(variant.removeprefix("batch"))
        zoo.save_samples, zoo.export = (partial(in_batches, use, size) for use in (zoo.save_samples, zoo.export))
    else:
        zoo.paragraphs = partial(zoo.paragraphs, length=int(variant.removeprefix("length")))
    zoo.build({f"{name}@{variant}": (zoo.SUITE | zoo.OTHERS)[name] for name in names}, [])
    for name in names:
        (zoo.ZOO / f"{name}@{variant}" / "labels.npy").unlink(missing_ok=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
