"""The preprocess and postprocess nets that a model can carry: their layers, and their form in a file."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from stretto.errors import ModelError, OptionError

Layer: TypeAlias = dict[str, Any]
Net: TypeAlias = str | os.PathLike[str] | Sequence[Mapping[str, Any]]
"""Layers, or the path of a JSON file that lists them."""

FORMAT_VERSION = 1
PREPROCESS, POSTPROCESS = "stretto.preprocess", "stretto.postprocess"
PHOTO, SCORES, CLASSES = "photo", "scores", "classes"
LONGEST_SIDE, MOST_LAYERS, DEFAULT_TOP = 16384, 32, 5


class Setting(NamedTuple):
    default: Any
    admits: Callable[[Any], bool]
    expected: str


def _one_of(*choices: Any) -> Setting:
    return Setting(choices[0], lambda value: value in choices, " or ".join(json.dumps(c) for c in choices if c != ""))


def _numbers(default: Any, counts: Sequence[int], admits: Callable[[Any], bool], expected: str) -> Setting:
    """One number, or a list of them."""

    def admits_all(value: Any) -> bool:
        items = value if isinstance(value, list) else [value]
        return len(items) in counts and all(type(item) in (int, float) and admits(item) for item in items)

    return Setting(default, admits_all, expected)


def _is_side(size: float) -> bool:
    return type(size) is int and 1 <= size <= LONGEST_SIDE


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


_NAME = Setting("", lambda value: isinstance(value, str), "a name")
_SIZE = _numbers(None, (1, 2), _is_side, f"a side or [height, width], in whole numbers up to {LONGEST_SIDE}")
_COLOR = _numbers(0, (1, 3), lambda level: 0 <= level <= 255, "a grey level or [red, green, blue], from 0 to 255")
_DIVISOR = _numbers(1, (1, 3), lambda x: 1e-12 < abs(x) < 1e12, "a number other than 0, or one for each channel")
LAYERS: dict[str, dict[str, dict[str, Setting]]] = {
    PREPROCESS: {
        "resize": {
            "size": _SIZE,
            "fit": _one_of("cover", "stretch", "contain"),
            "mode": _one_of("bilinear", "bicubic", "nearest"),
            "antialias": _one_of(True, False),
            "draft": _one_of(False, True),
        },
        "crop": {"size": _SIZE, "padding_color": _COLOR},
        "channels": {"order": _one_of("rgb", "bgr", "gray")},
        "normalize": {
            "range": _DIVISOR._replace(default=255),
            "mean": _numbers(0, (1, 3), lambda x: abs(x) < 1e12, "a number, or one for each channel"),
            "std": _DIVISOR,
        },
        "sink": {"input": _NAME, "layout": _one_of("", "nchw", "nhwc")},
    },
    POSTPROCESS: {
        "source": {"output": _NAME},
        "softmax": {},
        "sigmoid": {},
        "top_k": {"k": Setting(DEFAULT_TOP, lambda k: type(k) is int and k >= 1, "a positive whole number")},
        "labels": {"labels": Setting(None, _is_texts, "a list of names, or the path of a file of them")},
    },
}
_REPEATABLE = ("channels", "normalize")


@dataclass(frozen=True)
class Nets:
    """Each net's layers, with every setting filled in. A net that is absent has none."""

    preprocess: list[Layer]
    postprocess: list[Layer]

    @staticmethod
    def of(metadata: Mapping[str, str]) -> Nets:
        return Nets(*(_stored(key, metadata[key]) if key in metadata else [] for key in LAYERS))

    def layer(self, kind: str) -> Layer | None:
        return next((layer for layer in (*self.preprocess, *self.postprocess) if layer["type"] == kind), None)

    def settings(self, kind: str) -> Layer:
        """Of that layer, or else its defaults."""
        return self.layer(kind) or _defaults((LAYERS[PREPROCESS] | LAYERS[POSTPROCESS])[kind])


def net_entries(preprocess: Net | None, postprocess: Net | None) -> dict[str, str]:
    """The metadata that holds the given nets, with the labels from any file that they name."""
    entries = {}
    for key, net in zip(LAYERS, (preprocess, postprocess)):
        if net is not None:
            path = Path(net) if isinstance(net, str | os.PathLike) else None
            try:
                layers = json.loads(path.read_bytes() if path else json.dumps(net, default=_plain))
                layers = _checked(key, layers, path.parent if path else Path())
            except (OSError, ValueError, TypeError, RecursionError) as error:
                cause = f"cannot read {error.filename}: {error.strerror}" if isinstance(error, OSError) else error
                raise OptionError(f"{_title(key)}{f' in {path}' if path else ''}: {cause}") from error
            entries[key] = json.dumps({"version": FORMAT_VERSION, "layers": layers}, separators=(",", ":"))
    return entries


def _plain(value: Any) -> Any:
    """What JSON has no form for: paths and NumPy's arrays and numbers."""
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)


def _title(key: str) -> str:
    return f"the {key.partition('.')[2]} net"


def _stored(key: str, text: str) -> list[Layer]:
    try:
        entry = json.loads(text)
        if (version := entry["version"]) != FORMAT_VERSION:
            raise ModelError(f"{_title(key)} has format version {version!r}, and this Stretto reads {FORMAT_VERSION}")
        return _checked(key, entry["layers"], folder=None)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ModelError(f"{_title(key)} in the model is damaged: {error}") from error


def _defaults(settings: Mapping[str, Setting]) -> Layer:
    return {name: setting.default for name, setting in settings.items()}


def _checked(key: str, layers: Any, folder: Path | None) -> list[Layer]:
    """Files are read only if there is a ``folder``, so that a model cannot name one."""
    if not isinstance(layers, list) or len(layers) > MOST_LAYERS or not all(isinstance(x, dict) for x in layers):
        raise ValueError(f'it must be a list of up to {MOST_LAYERS} layers, each like {{"type": ...}}')
    known, checked = LAYERS[key], []
    for layer in layers:
        if (kind := layer.get("type")) not in [*known]:
            raise ValueError(f"there is no layer of type {kind!r}; the types are {', '.join(known)}")
        if unknown := [name for name in layer if name not in ("type", *known[kind])]:
            raise ValueError(f"{kind} has no setting {unknown[0]!r}; it has {', '.join(known[kind]) or 'none'}")
        layer = {"type": kind} | _defaults(known[kind]) | layer
        if folder and isinstance(layer.get("labels"), str):
            layer["labels"] = _read_labels(folder / layer["labels"])
        for name, setting in known[kind].items():
            if not (setting.admits(layer[name]) or (name == "size" and layer[name] is None)):
                raise ValueError(f"the {name} of {kind} must be {setting.expected}, not {layer[name]!r:.80}")
        if layer.get("draft") and layer["size"] is None:
            raise ValueError("a resize with draft needs a size")
        checked.append(layer)
    single = [layer["type"] for layer in checked if layer["type"] not in _REPEATABLE]
    if single != (order := [kind for kind in known if kind in single]):
        raise ValueError(f"these layers come once each, and in this order: {', '.join(order)}")
    return checked


def _read_labels(path: Path) -> Any:
    """A name on each line; or in JSON, a list of names or a map from class numbers to names."""
    text = path.read_text("utf-8-sig")
    if path.suffix.lower() != ".json":
        return [line.strip() for line in text.rstrip().split("\n")]
    names = json.loads(text)
    return [names.get(str(number)) for number in range(len(names))] if isinstance(names, dict) else names
