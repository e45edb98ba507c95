"""What a model was made from, so that its graph can be read again and another process can load it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from stretto.errors import ModelError
from stretto.graph import Graph
from stretto.model import Model
from stretto.options import Options
from stretto.origin import Digests, Origin
from stretto.plan import Plan


@dataclass
class Provenance:
    """``load`` is ``api.load_origin``, and ``plan`` the one that it was given.

    A model from the cache has no ``held`` graph, and one from an object in memory has no ``digest``.
    """

    load: Callable[..., Any]
    origin: Origin
    digest: str | None
    weight_digests: Digests
    plan: Plan | None
    held: Graph | None = None

    def __post_init__(self) -> None:
        if self.held and not self.digest:  # The caller's object may change, and would take memory.
            self.origin = Origin(self.held)

    def graph(self) -> Graph:
        if self.held:
            return self.held
        graph = self.origin.read_again()
        self._require(self._is_current())
        return graph

    def portable(self) -> Provenance:
        """Just the path or the bytes, if they still give the model. Otherwise the graph itself."""
        if self.digest and self._is_current():
            return replace(self, held=None)
        return replace(self, digest=None, weight_digests={}, held=self.graph())

    def load_again(self, options: Options, links: Mapping[str, str] | None) -> Model:
        """Without ``links`` the model keeps nothing, not even its variables."""
        loaded = self.load(self.origin, options, self.plan, links)
        self._require((loaded.digest, loaded.weight_digests) == (self.digest, self.weight_digests))
        return loaded.model.without_state() if links is None else loaded.model

    def _is_current(self) -> bool:
        weights = self.origin.weight_digests(self.weight_digests)
        return self.origin.digest() == self.digest and weights == self.weight_digests

    def _require(self, is_unchanged: bool) -> None:
        if not is_unchanged:
            raise ModelError(f"{self.origin.path} has changed since it was loaded; load it again")
