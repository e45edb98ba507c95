"""Changes that are made to a model as it is read."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Edits:
    """Sizes for open dimensions, by their names and by their denotations, and arrays that replace initializers."""

    named_sizes: dict[str, int] = field(default_factory=dict)
    denoted_sizes: dict[str, int] = field(default_factory=dict)
    initializers: dict[str, np.ndarray] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.named_sizes or self.denoted_sizes or self.initializers)
