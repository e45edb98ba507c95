"""Operators that cut a signal into overlapping frames, or add frames up again."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from stretto.graph import Node, Shape, dims
from stretto.ops.movement import pad
from stretto.ops.registry import Array, declare, operator
from stretto.ops.schemas import numpy_type
from stretto.ops.unifier import Unifier, integers
from stretto.ops.windows import resolve, window_counts


def _stft_shape(node: Node, unifier: Unifier, x: Shape, _: Shape, window: Shape | None = None, *__: Any) -> Shape:
    (step,) = integers(node.input(1)) or unifier.unknowns(1)
    unifier.at_least(step, 1, "the step is too short")
    given = node.optional(3)
    (length,) = (window or x[1:2]) if given is None else unifier.elements(given) or unifier.unknowns(1)
    unifier.at_least(x[1], length, "the signal is shorter than a frame")
    return x[0], (x[1] - length) // step + 1, length // 2 + 1 if node.attrs["onesided"] else length, 2


@operator("STFT", _stft_shape)
def stft(x: Array, step: Array, window: Array | None = None, length: Array | None = None, *, onesided: int) -> Array:
    x = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    signal = x[..., 0] if x.shape[2] == 1 else x[..., 0] + 1j * x[..., 1]
    size = length.item() if length is not None else x.shape[1] if window is None else len(window)
    Unifier().at_least(step.item(), 1, "the step is too short")
    frames = np.lib.stride_tricks.sliding_window_view(signal, size, axis=1)[:, :: step.item()]
    transform = np.fft.rfft if onesided and x.shape[2] == 1 else np.fft.fft
    spectrum = transform(frames if window is None else frames * window)[..., : size // 2 + 1 if onesided else size]
    return np.stack([spectrum.real, spectrum.imag], axis=-1)


def _mel_shape(node: Node, unifier: Unifier, *_: Shape) -> Shape:
    (bands,), (length,) = (unifier.elements(node.input(index)) or unifier.unknowns(1) for index in range(2))
    return length // 2 + 1, bands


declare("MelWeightMatrix", _mel_shape, dtype=lambda node, types: numpy_type(node.attrs.get("output_datatype", 1)))


def _image_shape(node: Node, unifier: Unifier, x: Shape, *_: Shape) -> Shape | None:
    if (sizes := unifier.elements(node.input(1))) is None:
        return None
    block = integers(node.input(2))
    return x[0], unifier.unknown() if block is None else unifier.quotient(x[1], dims.product(block)), *sizes


@operator("Col2Im", _image_shape)
def columns_to_image(x: Array, sizes: Array, block: Array, *, node: Node) -> Array:
    shape = (len(x), x.shape[1] // block.prod(), *sizes.tolist())
    window: Any = resolve(node, shape, (0, 0, *block.tolist()))
    counts = window_counts(node, Unifier(), window, shape[2:])
    columns = x.reshape(*shape[:2], block.prod(), *counts)
    padded = np.zeros((*shape[:2], *(sizes + window.pads_begin + window.pads_end)), x.dtype)
    for index, tap in enumerate(window.taps(counts)):
        padded[tap] += columns[:, :, index]
    return pad(padded, -np.array([0, 0, *window.pads_begin, 0, 0, *window.pads_end]))
