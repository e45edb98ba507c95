"""How the outputs of a graph without writes stand for the writes of the graph that it was made from."""

from __future__ import annotations

import json
from typing import NamedTuple

from stretto.errors import ModelError

VARIABLES_KEY = "stretto.variables"  # In a model's metadata.


class Variables(NamedTuple):
    updates: dict[str, str]
    """For each variable, the output that is its new content."""
    outputs: dict[str, str]
    """For each output that the user asked for, its name among all outputs."""

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @staticmethod
    def from_json(text: str) -> Variables:
        try:
            tables = Variables(**json.loads(text))
            return Variables(*({name: str(output) for name, output in table.items()} for table in tables))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ModelError(f"the model's metadata {VARIABLES_KEY} is damaged: {error}") from error
