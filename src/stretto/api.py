"""``read``, ``load`` and ``tune``. A load that the cache answers imports neither ONNX nor the compiler."""

from __future__ import annotations

import functools
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import xxhash

from stretto import system
from stretto.codegen.cpu import host
from stretto.errors import ModelError, OptionError, PlanWarning
from stretto.graph import Graph
from stretto.model import Model
from stretto.options import Options
from stretto.plan import Plan
from stretto.runtime import cache
from stretto.runtime.stored import fetch_program, store_program

if TYPE_CHECKING:
    import onnx

    from stretto.tuning.profiler import Progress

Source: TypeAlias = "str | os.PathLike | bytes | onnx.ModelProto | Graph"


def read(source: Source) -> Graph:
    """The graph of an ONNX model, given as a path, bytes or a ``ModelProto``."""
    from stretto.formats.onnx_reader import read_onnx

    return source if isinstance(source, Graph) else read_onnx(source)


def load(source: Source, plan: Plan | None = None, **options: Any) -> Model:
    """A model with the given plan, else the one saved in it, else a default plan. Nothing is timed."""
    settings = Options.from_keywords(options)
    if settings.time_budget is not None:
        raise OptionError("time_budget applies to tune; load does no tuning")
    if not isinstance(plan, Plan | None):
        raise OptionError(f"plan must be a Plan, not a {type(plan).__name__}")
    digest = _digest(source)
    key = cache.key_of("program", digest, plan, host(settings.isa), settings.thread_count, settings.routines)
    entry = fetch_program(key) if digest else None
    if entry and entry[1]["weight_files"] == _weight_digests(source, entry[1]["weight_files"]):
        program, notes = entry
        source = source if isinstance(source, bytes) else Path(source).absolute()  # type: ignore[arg-type]
        graph_again = functools.partial(_read_unchanged, source, digest, notes["weight_files"])
        model = Model(program, Plan.from_json(notes["plan"]), settings, graph_again)
    else:
        from stretto.tuning.compiler import compile_graph

        graph = read(source)
        program, applied, notices = compile_graph(graph, settings, plan)
        notes = {"plan": applied.to_json(), "notices": notices}
        if digest and digest == _digest(source):
            notes["weight_files"] = _weight_digests(source, graph.attrs["source"].weight_files)
            store_program(key, program, notes)
        model = Model(program, applied, settings, lambda: graph)
    for notice in notes["notices"]:
        warnings.warn(notice, PlanWarning, stacklevel=2)
    return model


def tune(
    source: Source,
    samples: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Model:
    """Time the candidates for each layer on this machine, and return the model with the fastest plan.

    ``progress(description, done, total)`` is called as the work advances.
    """
    started, settings = time.monotonic(), Options.from_keywords(options)
    from stretto.tuning.optimizer import Optimizer
    from stretto.tuning.profiler import Profiler

    graph = read(source)
    with Optimizer(Profiler(graph, settings, samples, shapes, progress, started)) as optimizer:
        plan = optimizer.optimize()
        return Model(optimizer.program, plan, settings, lambda: graph)


def _digest(source: object) -> str | None:
    """Of a file's content. Objects in memory can change, and a file that cannot be read gets its error later."""
    if isinstance(source, bytes):
        return xxhash.xxh3_128_hexdigest(source)
    if isinstance(source, str | os.PathLike):
        with suppress(OSError, ValueError):
            return xxhash.xxh3_128_hexdigest(system.map_file(Path(source)).data)
    return None


def _weight_digests(source: Any, locations: Sequence[str]) -> dict[str, str | None]:
    return {name: None if isinstance(source, bytes) else _digest(Path(source).parent / name) for name in locations}


def _read_unchanged(source: Path | bytes, digest: str | None, weight_digests: Any) -> Graph:
    graph = read(source)
    if _digest(source) != digest or _weight_digests(source, weight_digests) != weight_digests:
        raise ModelError(f"{source!s} has changed since it was loaded; load it again")
    return graph
