"""Bringing the graphs of older versions of MXNet up to date, as MXNet does."""

from __future__ import annotations

from stretto.graph import Node, Value
from stretto.graph.names import Names
from stretto.ops.mxnet import DEFINITIONS

VERSION, OLDEST, NEWEST = "mxnet_version", 800, 10901  # A graph without the attribute is of version 0.8.0.
_HIDDEN_KEYS = "ctx_group", "lr_mult", "wd_mult", "force_mirroring", "mirror_stage", "profiler_scope"


def upgrade(node: Node, version: int, names: Names) -> None:
    """Upgrade an MXNet node and the variables that it reads."""
    definition = DEFINITIONS[node.op]
    if version < 900:  # Auxiliary states were left out.
        for argument in definition.required[len(node.inputs) :]:
            if argument.startswith("moving_"):
                node.inputs.append(Value(names.fresh(f"{node.name}_{argument}"), notes=node.notes))
    if version < 905 and node.op in ("argmax", "argmin") and node.attrs.get("axis") == "-1":
        del node.attrs["axis"]
    if version < NEWEST:
        variables = {item.name: x for item, x in zip(definition.inputs, node.reads) if x.producer is None}
        owners: list[Node | Value] = [node, *(x for x in node.reads if x.producer is None)]
        for owner in owners:
            owner.notes = {f"__{key}__" if key in _HIDDEN_KEYS else key: text for key, text in owner.notes.items()}
        for name, variable in variables.items():
            moved = {f"{name}_{key}": f"__{key}__" for key in _HIDDEN_KEYS if f"{name}_{key}" in node.notes}
            variable.notes = {**variable.notes, **{new: node.notes[old] for old, new in moved.items()}}
            node.notes = {key: text for key, text in node.notes.items() if key not in moved}
