"""A bounded store on disk, for timings and compiled programs.

It holds machine code, so only a folder that nobody else can write is used. Entries are checksummed and written
atomically. Whatever goes wrong with one, it only counts as missing.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
import platformdirs
import xxhash

from stretto import system
from stretto.errors import StrettoError
from stretto.files import atomic_path

MOST_BYTES = 8 << 30
MOST_ENTRIES = 20_000
PREFIX = 24  # The checksum of all that follows it, then the length of the header.


def folder() -> Path:
    return Path(os.environ.get("STRETTO_CACHE") or platformdirs.user_cache_dir("stretto"))


def key_of(*parts: object) -> str:
    """A key that also covers the code of Stretto and llvmlite."""
    return xxhash.xxh3_128_hexdigest(repr((_code_digest(), *parts)).encode())


def fetch(key: str) -> tuple[Any, np.ndarray] | None:
    """An entry's header, and its payload mapped into memory."""
    path = _path(key)
    with suppress(OSError, ValueError):
        if system.is_private(path.parent) and system.is_private(path) and path.is_file():
            data = system.map_file(path)
            if data[:16].tobytes() == _checksum(key, [data[16:].data]):
                with suppress(OSError):
                    path.touch()
                end = PREFIX + int.from_bytes(data[16:PREFIX].tobytes())
                return json.loads(data[PREFIX:end].tobytes()), data[end:]
    return None


def store(key: str, header: Any, payload: Sequence[bytes | memoryview] = ()) -> None:
    """Keep JSON data and some bytes, which will start on a cache line."""
    text = json.dumps(header).encode()
    text += b" " * (-(PREFIX + len(text)) % 64)
    chunks = [len(text).to_bytes(8), text, *payload]
    with suppress(OSError, StrettoError):
        _path(key).parent.mkdir(0o700, parents=True, exist_ok=True)
        if system.is_private(_path(key).parent) and sum(map(len, chunks)) < MOST_BYTES // 2:
            with atomic_path(_path(key), is_durable=False) as temporary, temporary.open("wb") as file:
                temporary.chmod(0o600)
                file.writelines([_checksum(key, chunks), *chunks])


def trim() -> None:
    """Drop the entries that were used longest ago, until the rest are within the limits."""
    with suppress(OSError):
        entries = sorted(
            ((path.stat(), path) for path in _path("").parent.glob("*.entry")), key=lambda e: -e[0].st_mtime
        )
        total = 0
        for count, (status, path) in enumerate(entries):
            total += status.st_size
            if total > MOST_BYTES or count >= MOST_ENTRIES:
                path.unlink()


def _path(key: str) -> Path:
    return folder() / "entries" / f"{key}.entry"


def _checksum(key: str, chunks: Sequence[bytes | memoryview]) -> bytes:
    digest = xxhash.xxh3_128(key.encode())
    for chunk in chunks:
        digest.update(chunk)
    return digest.digest()


@functools.cache
def _code_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join([llvmlite.__version__.encode(), *map(Path.read_bytes, sources)]))
