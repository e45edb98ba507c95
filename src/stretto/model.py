"""A model that is ready to run."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from stretto.options import Options
from stretto.plan import METADATA_KEY, Plan
from stretto.runtime.program import Program
from stretto.runtime.variants import Variants
from stretto.signature import conform
from stretto.state import State

if TYPE_CHECKING:
    from stretto.graph import Graph


class Model:
    """Made by ``tune`` and ``load``. ``inputs`` and ``outputs`` give each one's ``name``, ``dtype`` and ``shape``."""

    def __init__(
        self,
        program: Program,
        plan: Plan,
        options: Options,
        source: Callable[[], Graph],
        state: Mapping[str, str] | None = None,
    ) -> None:
        self.plan, self.options = plan, options
        self.inputs, self.outputs = program.inputs, program.outputs
        self._state = None if state is None else State(program, state)
        self._variants = Variants(program, options.thread_count, functools.partial(_specialize, source, options, plan))
        self._program, self._source = program, source
        self._names, self._may_alias = [info.name for info in program.outputs], None in program.output_shapes

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the graph's order. They are the caller's, but those kept as state are read-only."""
        return self._run(feed) if self._state is None else self._state.advance(self._run, feed)

    def stream(self) -> Model:
        """A model with the same code and weights, and a fresh state of its own."""
        other = copy.copy(self)
        other._state = self._state and State(self._program, self._state.links)
        return other

    def reset(self) -> None:
        """Clear the state, and have routines forget what they keep from run to run."""
        if self._state:
            self._state.clear()
        self._variants.reset()

    def save(self, path: str | os.PathLike) -> None:
        """Write the source model as ordinary ONNX, with the plan in its metadata."""
        from stretto.formats.onnx_export import as_onnx
        from stretto.formats.onnx_writer import write_onnx
        from stretto.graph.fingerprint import fingerprint

        plan, graph = self.plan, as_onnx(source := self._source())
        if plan.fingerprint and graph is not source:
            plan = replace(plan, fingerprint=fingerprint(graph))
        write_onnx(graph, path, {METADATA_KEY: plan.to_json()} if plan.fingerprint else {})

    def _run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        arrays = conform(self.inputs, feed, self._program.defaults)
        results = self._variants.run(arrays)
        if self._may_alias:
            results = _unshared(results, {id(x) for item in arrays for x in (item if type(item) is list else [item])})
        return dict(zip(self._names, results))


def _unshared(result: Any, seen: set[int]) -> Any:
    """Stages in Python may pass an array on as it is."""
    if isinstance(result, list):
        return [_unshared(item, seen) for item in result]
    is_shared = id(result) in seen
    seen.add(id(result))
    return result.copy() if is_shared and isinstance(result, np.ndarray | dict) else result


def _specialize(source: Callable[[], Graph], options: Options, plan: Plan, *call: Any) -> Program:
    from stretto.tuning.compiler import specialize

    return specialize(source(), options, plan, *call)
