"""What a model expects of its inputs, and bringing a feed into that form."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stretto.errors import InputError


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. Strings name open dimensions; without a ``dtype`` it is not a tensor."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None

    @cached_property
    def _fixed_sizes(self) -> list[tuple[int, int]]:
        return [(axis, size) for axis, size in enumerate(self.shape or ()) if isinstance(size, int)]

    def admits(self, shape: tuple[int, ...]) -> bool:
        """Whether the rank and the fixed sizes agree. Exporters reuse names freely, so those bind nothing."""
        if self.shape is None or shape == self.shape:
            return True
        if len(shape) != len(self.shape):
            return False
        for axis, size in self._fixed_sizes:  # noqa: SIM110 (a generator takes three times as long)
            if shape[axis] != size:
                return False
        return True


def conform(
    inputs: Sequence[TensorInfo], feed: Mapping[str, Any], defaults: Mapping[str, np.ndarray]
) -> list[np.ndarray]:
    """The feed's arrays in the order of ``inputs``: dense, aligned and of the right type, copied only if need be."""
    if type(feed) is not dict and not isinstance(feed, Mapping):
        names = _listed([info.name for info in inputs])
        raise InputError(f"a feed must map input names ({names}) to arrays, but this is a {type(feed).__name__}")
    arrays = []
    unused = len(feed)
    for info in inputs:
        if info.name in feed:
            array = feed[info.name]
            unused -= 1
        else:
            if info.name not in defaults:
                check_names(inputs, feed, defaults)
            array = defaults[info.name]
        if info.dtype is not None:
            is_typed = type(array) is np.ndarray and array.dtype == info.dtype
            if not (is_typed and (flags := array.flags).c_contiguous and flags.aligned):
                array = _converted(info.name, array, info.dtype)
            if not info.admits(array.shape):
                raise InputError(
                    f"input {info.name!r} has shape {format_shape(array.shape)}, "
                    f"but the model expects {format_shape(info.shape or ())}"
                )
        arrays.append(array)
    if unused:
        check_names(inputs, feed, defaults)
    return arrays


def check_names(inputs: Sequence[TensorInfo], names: Collection[str], optional: Collection[str]) -> None:
    """Raise one error for all names that are unknown or missing."""
    expected = [info.name for info in inputs]
    absent = [name for name in expected if name not in names]
    problems = []
    for name in names:
        if name not in expected:
            nearest = difflib.get_close_matches(str(name), absent, n=1)
            problems.append(f"unknown input {name!r}" + (f" (did you mean {nearest[0]!r}?)" if nearest else ""))
    problems += [f"missing input {name!r}" for name in absent if name not in optional]
    if problems:
        raise InputError(f"{'; '.join(problems)}; the model's inputs are {_listed(expected)}")


def format_shape(shape: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _converted(name: str, data: Any, dtype: np.dtype) -> np.ndarray:
    try:
        array = np.asarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {name!r} is not an array: {error}") from error
    if dtype.kind in "OSU":
        is_suitable = array.dtype.kind in "OSUT"
    else:
        is_suitable = np.can_cast(array.dtype, np.complex128 if dtype.kind == "c" else np.float64, "same_kind")
    if not is_suitable:
        found = "strings" if array.dtype.kind in "SUT" else f"{array.dtype.name} values"
        raise InputError(f"input {name!r} holds {found}, but the model expects {'strings' if dtype == 'O' else dtype}")
    with np.errstate(invalid="ignore", over="ignore"):
        result = np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])
    is_exact_type = dtype.name.startswith(("int", "uint", "bool"))
    if is_exact_type and not np.can_cast(array.dtype, dtype) and (changed := result != array).any():
        raise InputError(f"input {name!r} must be {dtype}, which cannot hold its value {array[changed][0]}")
    return result
