"""From a photo to a model's feed, and from its outputs to labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stretto.errors import InputError, ModelError
from stretto.formats.photos import NO_PREPROCESS, Photo, read_photo

if TYPE_CHECKING:
    from stretto.model import Model


class Answer(NamedTuple):
    """A class. If the model has no labels, its ``label`` is its ``number`` spelled out."""

    label: str
    score: float
    number: int


def photo_feed(model: Model, photo: Photo) -> dict[str, np.ndarray]:
    if not model.nets.preprocess:
        raise InputError(f"a photo was given, but {NO_PREPROCESS}")
    resize = model.nets.settings("resize")
    return {model.inputs[0].name: read_photo(photo, int(np.max(resize["size"])) if resize["draft"] else 0)}


def answers_in(model: Model, outputs: Mapping[str, Any]) -> list[list[Answer]]:
    """For each item of the batch, the best first."""
    if not model.nets.postprocess:
        raise ModelError("the model has no postprocess net to rank its classes; attach one with postprocess=")
    labels = model.nets.settings("labels")["labels"]
    scores, classes = (outputs[info.name].tolist() for info in model.outputs[-2:])
    return [
        [Answer(labels[number] if labels else str(number), score, number) for score, number in zip(*row)]
        for row in zip(scores, classes)
    ]
