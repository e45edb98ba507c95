"""Reading and writing NumPy's ``.npy`` and ``.npz`` files."""

from __future__ import annotations

import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.lib import format as npy

from stretto import limits
from stretto.errors import InputError, ModelError
from stretto.files import atomic_path

Feed: TypeAlias = dict[str, np.ndarray]

LONE_ARRAY = "arr_0"  # NumPy's name for an array that was saved without one.


def read_feed(paths: Sequence[str], input_names: Sequence[str]) -> Feed:
    """One feed from command-line items: ``feed.npz``, ``NAME=array.npy``, or ``array.npy`` for an only input."""
    feed: Feed = {}
    for item in paths:
        name, _, file = item.rpartition("=")
        if known := [known for known in input_names if item.startswith(f"{known}=")]:
            name = max(known, key=len)
            file = item.removeprefix(f"{name}=")
        elif Path(item).exists():
            name, file = "", item
        with blaming(file), stored_arrays(Path(file), [name] if name else input_names) as arrays:
            if name and list(arrays) != [name]:
                raise InputError(f"{name}= takes an .npy file")
            if repeated := sorted(feed.keys() & arrays.keys()):
                raise InputError(f"input {repeated[0]!r} is given twice")
            feed |= {key: array.read() for key, array in arrays.items()}
    return feed


def write_outputs(path: str | os.PathLike[str], outputs: Mapping[str, Any]) -> None:
    """Save outputs as an ``.npz`` file, or an only output as an ``.npy`` file."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".npy", ".npz"):
        raise InputError(f"{path}: the name of an output file must end in .npz or .npy")
    if suffix == ".npy" and len(outputs) != 1:
        raise InputError(f"{path}: an .npy file holds one array, but there are {len(outputs)} outputs; use .npz")
    arrays = {name: _storable(name, output) for name, output in outputs.items()}
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        if suffix == ".npy":
            np.save(file, next(iter(arrays.values())), allow_pickle=False)
        else:
            with zipfile.ZipFile(file, "w") as archive:  # np.savez would take a name like "file" for its argument.
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)


def _storable(name: str, output: Any) -> np.ndarray:
    if not isinstance(output, np.ndarray | np.generic):
        raise InputError(f"output {name!r} is a {type(output).__name__}, which a NumPy file cannot hold")
    array = np.asarray(output)
    if array.dtype.isbuiltin == 2:  # The file format has no name for bfloat16 and its kin.
        return array.astype(np.float32)
    return array.astype(str) if array.dtype.hasobject else array


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Put the name of their source before the messages of input errors."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error.__cause__


@dataclass(frozen=True)
class StoredArray:
    """An array in the ``.npy`` format, of which some rows can be read without loading the rest."""

    open: Callable[[], IO[bytes]]
    shape: tuple[int, ...]
    is_column_major: bool
    dtype: np.dtype
    offset: int

    @staticmethod
    def from_header(open: Callable[[], IO[bytes]]) -> StoredArray:
        with open() as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            array = StoredArray(open, *read_header(file), file.tell())
        if array.dtype.hasobject:
            raise InputError("it holds pickled Python objects, which are unsafe to load; save plain arrays")
        try:
            limits.check_shape(array.shape, "its array")
        except ModelError as error:
            raise InputError(str(error)) from error
        return array

    def read(self) -> np.ndarray:
        with self.open() as file:
            return npy.read_array(file, allow_pickle=False)

    def rows(self, starts: Sequence[int], count: int) -> list[np.ndarray]:
        if self.is_column_major:  # No row is contiguous.
            whole = self.read()
            return [whole[start : start + count].copy() for start in starts]
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        blocks = []
        with self.open() as file:
            for start in starts:
                file.seek(self.offset + start * row_bytes)
                if len(data := file.read(count * row_bytes)) < count * row_bytes:
                    raise EOFError("the data ends early")
                blocks.append(np.frombuffer(data, self.dtype).reshape(count, *self.shape[1:]).copy())
        return blocks


@contextmanager
def stored_arrays(path: Path, required: Sequence[str]) -> Iterator[dict[str, StoredArray]]:
    """The arrays of an ``.npz`` or ``.npy`` file. An unnamed one stands for the only input in ``required``."""
    try:
        with path.open("rb") as file:
            magic = file.read(len(npy.MAGIC_PREFIX))
        if magic == npy.MAGIC_PREFIX:
            if len(required) != 1:
                raise InputError(f"an .npy file holds one unnamed array, but the inputs are {', '.join(required)}")
            yield {required[0]: StoredArray.from_header(lambda: path.open("rb"))}
        elif magic.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                members = {member.removesuffix(".npy"): member for member in archive.namelist()}
                if list(members) == [LONE_ARRAY] and len(required) == 1:
                    members = {required[0]: members[LONE_ARRAY]}
                yield {name: StoredArray.from_header(partial(archive.open, m)) for name, m in members.items()}
        else:
            raise InputError("not an .npz or .npy file" if magic else "the file is empty")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from error
    except (ValueError, EOFError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"the file is damaged: {error}") from error
