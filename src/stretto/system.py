"""Every call to the operating system."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

HUGE_PAGE = 2 << 20
MONOTONIC_CLOCK = time.CLOCK_MONOTONIC


def usable_cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "1")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def cache_sizes() -> dict[int, int]:
    """Bytes of data cache by level, as far as the system tells."""
    return {
        int((index / "level").read_text()): int((index / "size").read_text().strip().removesuffix("K")) << 10
        for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")
        if (index / "size").exists() and (index / "type").read_text().strip() != "Instruction"
    }


def allocate(size: int) -> np.ndarray:
    """Zeroed bytes that start on a page. Large blocks ask for huge pages, since kernels stream through them."""
    alignment = HUGE_PAGE if size >= HUGE_PAGE // 4 else 1
    pages = mmap.mmap(-1, max(size, 1) + 2 * (alignment - 1), flags=mmap.MAP_PRIVATE)
    if alignment > 1:
        _prefer_huge_pages(pages)
    block = np.frombuffer(pages, np.uint8)
    return block[-block.ctypes.data % alignment :][:size]


def map_file(path: Path) -> np.ndarray:
    """A file's bytes, read-only, shared with other processes that map it."""
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _prefer_huge_pages(pages)
    return np.frombuffer(pages, np.uint8)


def _prefer_huge_pages(pages: mmap.mmap) -> None:
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        pages.madvise(mmap.MADV_HUGEPAGE)


def is_private(path: Path) -> bool:
    """Whether only this user can write there."""
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def after_fork(callback: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=callback)


def new_lock() -> int:
    """A held lock on which native code can sleep, with ``PyThread_acquire_lock``; it needs no GIL."""
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 1)
    return lock


def native_services() -> dict[str, int]:
    """Addresses of the functions that the generated driver calls."""
    libraries = {
        "clock_gettime": ctypes.CDLL(None),
        "sched_yield": ctypes.CDLL(None),
        "PyThread_acquire_lock": ctypes.pythonapi,
        "PyThread_release_lock": ctypes.pythonapi,
    }
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name, library in libraries.items()}
