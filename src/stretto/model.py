"""A model that is ready to run."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from stretto.options import Options
from stretto.plan import METADATA_KEY, Plan
from stretto.runtime.executable import Executable, ShapeNotCovered
from stretto.runtime.program import Program
from stretto.signature import conform

if TYPE_CHECKING:
    from stretto.graph import Graph

SPECIAL_SHAPES = 4  # How many programs are kept for shapes that the general one does not cover.


class Model:
    """Made by ``tune`` and ``load``. ``inputs`` and ``outputs`` give each one's ``name``, ``dtype`` and ``shape``."""

    def __init__(self, program: Program, plan: Plan, options: Options, source: Callable[[], Graph]) -> None:
        self.plan, self.options = plan, options
        self.inputs, self.outputs = program.inputs, program.outputs
        self._executable = Executable(program, options.thread_count)
        self._defaults, self._names = program.defaults, [info.name for info in program.outputs]
        self._source = source
        self._special = functools.lru_cache(SPECIAL_SHAPES)(functools.partial(_specialize, source, options))

    def run(self, feed: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The outputs by name, in the graph's order. They are the caller's to keep or change."""
        arrays = conform(self.inputs, feed, self._defaults)
        try:
            results = self._executable.run(arrays)
        except ShapeNotCovered:
            shapes = tuple((info.name, a.shape) for info, a in zip(self.inputs, arrays) if info.dtype is not None)
            results = self._special(shapes).run(arrays)
        return dict(zip(self._names, results))

    def reset(self) -> None:
        """Have routines forget what they keep from run to run."""
        for reset in self._executable.program.resets:
            reset()

    def save(self, path: str | os.PathLike) -> None:
        """Write the source model as ordinary ONNX, with the plan in its metadata."""
        from stretto.formats.onnx_writer import write_onnx

        write_onnx(self._source(), path, {METADATA_KEY: self.plan.to_json()} if self.plan.fingerprint else {})


def _specialize(source: Callable[[], Graph], options: Options, shapes: tuple[tuple[str, tuple], ...]) -> Executable:
    """A program for just these shapes, which are unusual (empty, or broadcast where sizes are open) or invalid."""
    from stretto.tuning.compiler import compile_for_shapes

    return Executable(compile_for_shapes(source(), options, dict(shapes)), options.thread_count)
