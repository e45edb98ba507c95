"""Passes by name, with the graph attributes that they need and provide."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from stretto.errors import OptionError
from stretto.graph import Graph
from stretto.graph.copying import copy_graph

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Pass:
    """A function whose first parameter is a graph. A result that is not a graph is the first attribute it provides."""

    name: str
    function: Callable[..., Any]
    needs: tuple[str, ...]
    provides: tuple[str, ...]
    changes_structure: bool

    @property
    def parameters(self) -> list[inspect.Parameter]:
        _, *rest = inspect.signature(self.function).parameters.values()
        return [item for item in rest if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)]

    def check(self, graph: Graph) -> None:
        for key in self.needs:
            if key not in graph.attrs:
                providers = " or ".join(other.name for other in _PASSES.values() if key in other.provides)
                advice = f"; apply {providers} first" if providers else ""
                raise OptionError(f"the pass {self.name} needs the graph attribute {key!r}{advice}")

    def apply(self, graph: Graph, arguments: dict[str, Any]) -> Graph:
        self.check(graph)
        known = graph.attrs | arguments
        for parameter in self.parameters:
            if parameter.name not in known and parameter.default is parameter.empty:
                raise OptionError(f"the pass {self.name} needs {parameter.name!r}, as a keyword or a graph attribute")
        graph = copy_graph(graph)
        result = self.function(graph, **{item.name: known[item.name] for item in self.parameters if item.name in known})
        if not isinstance(result, Graph):
            if not self.provides:
                raise OptionError(f"the pass {self.name} must return a graph, or declare what it provides")
            result = replace(graph, attrs=graph.attrs | {self.provides[0]: result})
        if missing := [key for key in self.provides if key not in result.attrs]:
            raise OptionError(f"the pass {self.name} did not provide the graph attribute {missing[0]!r}")
        return result


_PASSES: dict[str, Pass] = {}


def register_pass(
    name: str | None = None, *, needs: Iterable[str] = (), provides: Iterable[str] = (), changes_structure: bool = False
) -> Callable[[Function], Function]:
    """Register the decorated function, by default under its own name. Called directly, it still checks its ``needs``.

    Where one that ``changes_structure`` does so, the old graph attributes but ``metadata`` are dropped.
    """

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def checked(*given: Any, **keywords: Any) -> Any:
            graph = given[0] if given else keywords.get(next(iter(inspect.signature(function).parameters)))
            if not isinstance(graph, Graph):
                raise OptionError(f"the pass {entry.name} takes a Graph, not a {type(graph).__name__}")
            entry.check(graph)
            before, outline = dict(graph.attrs), changes_structure and _outline(graph)
            if not isinstance(result := function(*given, **keywords), Graph):
                return result
            stale = {"source", "main"}  # Saving writes these back, which would undo the pass.
            if changes_structure and outline != _outline(result):
                stale |= {key for key in before if result.attrs.get(key) is before[key]} - {"metadata", *entry.provides}
            return replace(result, attrs={key: item for key, item in result.attrs.items() if key not in stale})

        entry = Pass(name or function.__name__, checked, tuple(needs), tuple(provides), changes_structure)
        if _PASSES.setdefault(_key(entry.name), entry) is not entry:
            raise OptionError(f"a pass named {entry.name} is already registered")
        return checked  # type: ignore[return-value]

    return register


def unregister_pass(name: str) -> None:
    del _PASSES[_key(_find(name).name)]


def registered_passes() -> dict[str, Pass]:
    return {entry.name: entry for entry in _PASSES.values()}


def apply_passes(graph: Graph, passes: str | Iterable[str], **arguments: Any) -> Graph:
    """Apply passes in order, each to a copy. Their parameters come from the keywords, else from graph attributes."""
    entries = [*map(_find, [passes] if isinstance(passes, str) else passes)]
    if unused := arguments.keys() - {parameter.name for entry in entries for parameter in entry.parameters}:
        raise OptionError(f"none of these passes has the parameter {min(unused)!r}")
    for entry in entries:
        graph = entry.apply(graph, arguments)
    return graph if entries else copy_graph(graph)


def _outline(graph: Graph) -> list[Any]:
    edges = ((node.op, len(node.control_deps), *(value.name for value in node.reads)) for node in graph.nodes)
    return [*edges, *(value.name for value in (*graph.inputs, *graph.outputs))]


def _find(name: str) -> Pass:
    if _key(name) not in _PASSES:
        raise OptionError(f"there is no pass {name!r}; the passes are {', '.join(sorted(registered_passes()))}")
    return _PASSES[_key(name)]


def _key(name: str) -> str:
    """``InferShape`` and ``infer_shape`` are one pass."""
    return name.replace("_", "").lower()
