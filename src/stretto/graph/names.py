"""Unique names for values and nodes."""

from __future__ import annotations

from collections.abc import Iterable


class Names:
    """Hands out names that differ from each other and from those taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys(taken, 0)

    def fresh(self, base: str) -> str:
        name = base
        while name in self._uses:
            self._uses[base] += 1
            name = f"{base}_{self._uses[base]}"
        self._uses[name] = 0
        return name
