"""Joining a model's preprocess and postprocess nets to its main graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from stretto.errors import ModelError
from stretto.graph import Dim, Graph, Node, Value, dims
from stretto.graph.copying import copy_graph
from stretto.graph.core import symbols_in
from stretto.graph.names import Names
from stretto.nets import CLASSES, LAYERS, PHOTO, SCORES, Layer, Nets
from stretto.ops.photo import photo_axes
from stretto.ops.registry import FUSED
from stretto.passes.inference import inferred_copy
from stretto.signature import format_shape

_MODES = {"bilinear": "linear", "bicubic": "cubic", "nearest": "nearest"}
_ORDERS = {"rgb": np.eye(3), "bgr": np.eye(3)[::-1], "gray": np.array([[0.299, 0.587, 0.114]])}


def with_nets(graph: Graph, entries: Mapping[str, str]) -> Graph:
    """The graph with the nets in its metadata, or those of ``entries`` in their place.

    The main graph's values keep their names and contents, so that its plans apply with any nets. The result's
    ``attrs`` have that graph as ``main`` and the nets' entries as ``nets``. The photo is its first input,
    and its last outputs, which ``answers`` counts, are those of the postprocess net.
    """
    if "nets" in graph.attrs and not entries:
        return graph
    main, metadata = without_nets(graph), graph.attrs.get("metadata", {})
    saved = {key: metadata[key] for key in LAYERS if key in metadata}
    nets = Nets.of(entries := saved | graph.attrs.get("nets", {}) | entries)
    if not (saved or nets.preprocess or nets.postprocess):
        return main
    joined = _Joiner(copy_graph(main))
    if nets.preprocess:
        joined.prepend(nets)
    if nets.postprocess:
        joined.append(nets)
    joined.graph.attrs |= {"main": main, "nets": entries}
    return joined.graph


def without_nets(graph: Graph) -> Graph:
    if "nets" in graph.attrs and "main" not in graph.attrs:
        raise ModelError("a pass has merged the graph with its nets; apply the pass to graph.attrs['main'] instead")
    return graph.attrs.get("main", graph)


class _Joiner:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._names = Names([*(value.name for value in graph.values()), *(node.name for node in graph.nodes)])
        self._declared = graph.attrs["declared"] = dict(graph.attrs.get("declared", {}))

    def prepend(self, nets: Nets) -> None:
        graph, sink = self.graph, nets.settings("sink")
        images = [x for x in graph.inputs if x.name not in graph.defaults and len(x.shape or ()) == 4]
        image = _chosen(images, sink["input"], "preprocess", "input of four dimensions", "sink")
        mix, shift = _colors(nets.preprocess)
        is_last = _has_channels_last(image, len(shift), sink["layout"])
        batch, *sides = (image.dims[axis] for axis in ((0, 1, 2) if is_last else (0, 2, 3)))
        attrs = _geometry(nets, sides) | {"mix": (*map(tuple, mix.tolist()),), "shift": (*shift.tolist(),)}

        symbols = Names(graph.symbols)
        height, width = (dims.symbol(symbols.fresh(f"{PHOTO}_{side}")) for side in ("height", "width"))
        made = [axis.length for axis in photo_axes(attrs, height, width)]
        if any(isinstance(side, int) and side != size for side, size in zip(sides, made)):
            given = format_shape([size if isinstance(size, int) else None for size in made])
            raise ModelError(f"the preprocess net makes images of {given}, but {_described(image)}")
        photo = Value(self._names.fresh(PHOTO), np.dtype(np.uint8), (batch, height, width, 3))
        main_nodes, graph.nodes = graph.nodes, []
        x = self._add("preprocess", "Photo", photo, domain=FUSED, **attrs)
        if (dtype := np.dtype(image.dtype)).kind in "iu":
            limits = (
                self._constant(np.float32(limit)) for limit in (np.iinfo(dtype.name).min, np.iinfo(dtype.name).max)
            )
            x = self._add("preprocess", "Clip", self._add("preprocess", "Round", x), *limits)
        if dtype != np.float32:
            x = self._add("preprocess", "Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))
        if is_last:
            self._add("preprocess", "Transpose", x, perm=(0, 2, 3, 1))
        graph.nodes[-1] = replace(graph.nodes[-1], outputs=[image])
        graph.nodes += main_nodes
        graph.inputs = [photo, *(value for value in graph.inputs if value is not image)]
        graph.symbols, image.shape = symbols_in(graph.inputs), None
        self._declared[photo.name] = ((self._declared.get(image.name) or [None])[0], str(height), str(width), 3)

    def append(self, nets: Nets) -> None:
        graph, name = self.graph, nets.settings("source")["output"]
        x = _chosen(graph.outputs if name else graph.outputs[:1], name, "postprocess", "output", "source")
        inferred = inferred_copy(graph).outputs[graph.outputs.index(x)]
        shape, labels = inferred.shape or (), nets.settings("labels")["labels"]
        classes = [size for size in shape[len(shape) > 1 :] if size != 1] or [1]
        if not shape or len(classes) > 1 or not isinstance(count := classes[0], int):
            raise ModelError(f"the postprocess net needs a score for each class, but {_described(inferred)}")
        if labels and len(labels) != count:
            raise ModelError(f"the postprocess net has {len(labels)} labels, but {_described(inferred)}")
        x = self._add("postprocess", "Flatten", x, axis=int(len(shape) > 1))
        x = self._add("postprocess", "Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(np.float32)))
        for op in ("Softmax", "Sigmoid"):
            x = self._add("postprocess", op, x) if nets.layer(op.lower()) else x
        k = self._constant(np.array([min(nets.settings("top_k")["k"], count)], np.int64))
        self._add("postprocess", "TopK", x, k)
        results = [Value(self._names.fresh(name)) for name in (SCORES, CLASSES)]
        graph.nodes[-1] = replace(graph.nodes[-1], outputs=results)
        graph.outputs += results
        graph.attrs["answers"] = len(results)

    def _add(self, net: str, op: str, *inputs: Value, domain: str = "", **attrs: Any) -> Value:
        name = self._names.fresh(f"{net}/{op}")
        self.graph.nodes.append(Node(op, [*inputs], [Value(name)], attrs, name, domain, origins=(name,)))
        return self.graph.nodes[-1].output

    def _constant(self, content: Any) -> Value:
        array = np.asarray(content)
        return Value(self._names.fresh("constant"), array.dtype, array.shape, array)


def _chosen(values: Sequence[Value], name: str, net: str, what: str, layer: str) -> Value:
    if len(found := [value for value in values if name in ("", value.name)]) != 1:
        listed = ", ".join(repr(value.name) for value in values) or "none"
        wanted = f"the {what} {name!r}" if name else f"one {what}, which a {layer} layer can name"
        raise ModelError(f"the {net} net needs {wanted}; the model has {listed}")
    return found[0]


def _described(value: Value) -> str:
    sizes = [size if isinstance(size, int) else None for size in value.shape or ()]
    return f"{value.name!r} has {'an unknown shape' if value.shape is None else f'the shape {format_shape(sizes)}'}"


def _has_channels_last(image: Value, channels: int, layout: str) -> bool:
    sizes = {name: image.dims[axis] for name, axis in (("nchw", 1), ("nhwc", 3)) if layout in ("", name)}
    exact = [name for name, size in sizes.items() if size == channels]
    if not (fitting := exact or [name for name, size in sizes.items() if not isinstance(size, int)]):
        raise ModelError(f"the preprocess net makes {channels}-channel images, but {_described(image)}")
    return fitting[0] == "nhwc"


def _colors(layers: Iterable[Layer]) -> tuple[np.ndarray, np.ndarray]:
    """All that the layers do to colours, as a matrix and a shift. It commutes with resizing."""
    mix, shift = np.eye(3), np.zeros(3)
    for layer in layers:
        settings = [np.ravel(layer[name]) for name in ("range", "mean", "std") if name in layer]
        if len(shift) == 1 and (layer["type"] == "channels" or any(len(each) > 1 for each in settings)):
            raise ModelError(f"the preprocess net's {layer['type']} layer needs three channels, but follows gray")
        if layer["type"] == "channels":
            mix, shift = _ORDERS[layer["order"]] @ mix, _ORDERS[layer["order"]] @ shift
        elif layer["type"] == "normalize":
            full, mean, std = settings
            mix, shift = mix / (full * std)[:, None], (shift / full - mean) / std
    return mix, shift


def _geometry(nets: Nets, sides: Sequence[Dim]) -> dict[str, Any]:
    """A size that is left out is the model's. If that is fixed, a resize implies a crop to it."""

    def size_of(kind: str) -> tuple[int, ...] | None:
        size = nets.settings(kind)["size"]
        if size is None and nets.layer(kind) and not fixed:
            raise ModelError(f"the model takes images of any size, so the preprocess net's {kind} needs a size")
        return fixed if size is None else (*np.broadcast_to(size, 2).tolist(),)

    fixed = (*(side for side in sides if isinstance(side, int)),)
    fixed = fixed if len(fixed) == 2 else ()
    resize, size = nets.settings("resize"), size_of("resize") if nets.layer("resize") else None
    mode = _MODES[resize["mode"]] if size else "nearest"
    return {
        "size": size,
        "fit": resize["fit"],
        "mode": mode,
        "antialias": resize["antialias"] and mode != "nearest",
        "crop": size_of("crop") if size or nets.layer("crop") else None,
        "padding": (*np.broadcast_to(nets.settings("crop")["padding_color"], 3).astype(float).tolist(),),
    }
