"""The types of values that are not tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Container:
    """A sequence is a list, a map is a dict, and an optional is ``None`` or its item.

    ``item`` is the type of the tensors inside, or another container. ``ranks`` has each rank that those tensors may
    have: none in an empty sequence. ``None`` stands for unknown.
    """

    kind: Literal["sequence", "optional", "map"]
    item: np.dtype | Container | None = None
    ranks: frozenset[int] | None = None
    key: np.dtype | None = None

    @property
    def rank(self) -> int | None:
        """The rank that all tensors inside share."""
        return min(self.ranks) if self.ranks and len(self.ranks) == 1 else None

    def joined(self, other: Container | None) -> Container:
        """The type of a value that is either of the two."""
        if other is None:
            return replace(self, ranks=None)
        if self.kind != other.kind:  # An optional's place may be taken by its item.
            optional, plain = (self, other) if self.kind == "optional" else (other, self)
            return optional.joined(Container(optional.kind, plain))
        item = other.item if self.item is None else self.item
        if isinstance(item, Container):
            item = item.joined(other.item if isinstance(other.item, Container) else None)
        ranks = None if self.ranks is None or other.ranks is None else self.ranks | other.ranks
        return replace(self, item=item, ranks=ranks)

    def __str__(self) -> str:
        parts = [self.key, self.item] if self.kind == "map" else [self.item]
        names = ("?" if part is None else "string" if str(part) == "object" else str(part) for part in parts)
        return f"{self.kind}({', '.join(names)})"
