"""MXNet's ``.params`` files."""

from __future__ import annotations

import math
import os
import struct
from pathlib import Path

import ml_dtypes
import numpy as np

from stretto.errors import ModelError
from stretto.limits import MOST_RANK

DTYPES = [*map(np.dtype, ("f4", "f8", "f2", "u1", "i4", "i1", "i8", "?", "i2", "u2", "u4", "u8", ml_dtypes.bfloat16))]
_MAGIC, _V1, _V2, _V3 = 0x112, 0xF993FAC8, 0xF993FAC9, 0xF993FACA


def read_params(path: str | os.PathLike) -> dict[str, np.ndarray] | list[np.ndarray]:
    """The read-only arrays of a file, by name if they have names. As in MXNet, ``arg:`` and ``aux:`` are kept."""
    try:
        return _Records(Path(path).read_bytes()).read()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(f"cannot read the parameters in {path}: {error}") from error


class _Records:
    """Every count and size is checked against the bytes that remain before anything is made of it."""

    def __init__(self, data: bytes) -> None:
        self._data, self._offset, self._part = memoryview(data), 0, "the header"

    def read(self) -> dict[str, np.ndarray] | list[np.ndarray]:
        if self._unpack("Q") != (_MAGIC,):
            raise ValueError("it is not an MXNet .params file")
        (_, count), arrays = self._unpack("QQ"), []
        for index in range(count):
            self._part = f"array {index + 1} of {count}"
            arrays.append(self._array())
        self._part = "the names"
        (named,) = self._unpack("Q")
        if named not in (0, count):
            raise ValueError(f"it has {count} arrays, but {named} names")
        names = [str(self._take(*self._unpack("Q")), "utf-8") for _ in range(named)]
        return dict(zip(names, arrays)) if named else arrays

    def _array(self) -> np.ndarray:
        (version,) = self._unpack("I")
        if version in (_V2, _V3) and self._unpack("i") != (0,):
            raise ValueError(f"{self._part} is sparse; save it with tostype('default')")
        is_versioned = version in (_V1, _V2, _V3)
        (rank,) = self._unpack("i") if is_versioned else (version,)
        if rank == (-1 if version == _V3 else 0):  # An array that was never given a shape.
            return np.empty(0, np.float32)
        if not 0 <= rank <= MOST_RANK:
            raise ValueError(f"{self._part} is damaged: it has {rank} axes")
        *shape, _, _, code = self._unpack(f"{rank}{'q' if is_versioned else 'I'}3i")
        if min(shape, default=0) < 0 or not 0 <= code < len(DTYPES):
            raise ValueError(f"{self._part} is damaged: it has the shape {shape} and the type {code}")
        array = np.frombuffer(self._take(math.prod(shape) * DTYPES[code].itemsize), DTYPES[code]).reshape(shape)
        array = np.require(array, requirements=["ALIGNED"])
        array.flags.writeable = False
        return array

    def _unpack(self, fields: str) -> tuple[int, ...]:
        return struct.unpack(f"<{fields}", self._take(struct.calcsize(f"<{fields}")))

    def _take(self, size: int) -> memoryview:
        if size > len(self._data) - self._offset:
            raise ValueError(f"the file is truncated or damaged: it ends within {self._part}")
        self._offset += size
        return self._data[self._offset - size : self._offset]
