"""Every call to the operating system."""

from __future__ import annotations

import ctypes
import functools
import itertools
import logging  # noqa: F401 (see fork_lock)
import math
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

T = TypeVar("T")
HUGE_PAGE = 2 << 20
MONOTONIC_CLOCK = time.CLOCK_MONOTONIC
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
PROCESSOR_FIELDS = ("vendor_id", "cpu family", "model", "stepping", "flags", "CPU implementer", "CPU part", "Features")

fork_lock = threading.RLock()
"""A fork waits for it. It is held during work that a child could not finish: late imports, and calls to LLVM.

A fork also takes the lock of ``logging``, which those imports need. Later handlers run first, so ours must be later.
"""
os.register_at_fork(before=fork_lock.acquire, after_in_parent=fork_lock.release, after_in_child=fork_lock.release)
_thread_locks: weakref.WeakSet[threading.Lock] = weakref.WeakSet()
_c_library = ctypes.CDLL(None, use_errno=True)


def usable_cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cpu_cgroups():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No limit is "max" in version 2, and -1 in version 1.
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def _cpu_cgroups() -> list[Path]:
    """The process's groups and all those above them. A container may see its own group at the top."""
    folders = []
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in OWN_CGROUPS.read_text().splitlines()):
            if not controllers or "cpu" in controllers.split(","):
                group = Path(path.lstrip("/"))
                folders += [CGROUPS / ("cpu" if controllers else "") / level for level in (group, *group.parents)]
    return folders


def processor_identity() -> object:
    """Differs between any two processors that need different code. NumPy asks the processor itself, or its emulator."""
    fields = []
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        fields = [line for line in itertools.takewhile(str.strip, file) if line.startswith(PROCESSOR_FIELDS)]
    return fields, __cpu_features__, sorted(cache_sizes().items())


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
    try:
        pages = mmap.mmap(-1, max(size, 1) + 2 * (alignment - 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"{size:,} bytes cannot be allocated") from error
    if alignment > 1:
        _prefer_huge_pages(pages)
    block = np.frombuffer(pages, np.uint8)
    return block[-block.ctypes.data % alignment :][:size]


def executable_copy(code: bytes | bytearray) -> np.ndarray:
    """In pages of its own, which are never writable and executable at once."""
    pages = np.frombuffer(mmap.mmap(-1, len(code) + 1, flags=mmap.MAP_PRIVATE), np.uint8)
    pages[:-1] = np.frombuffer(code, np.uint8)
    address, size = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(len(pages))
    if _c_library.mprotect(address, size, mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), "the system does not let this process run generated code")
    return pages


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


def thread_lock() -> threading.Lock:
    """A lock that is free after a fork, since the thread that held it does not exist in the child."""
    _thread_locks.add(lock := threading.Lock())
    return lock


def _free_thread_locks() -> None:
    for lock in _thread_locks:
        lock._at_fork_reinit()  # type: ignore[attr-defined]


after_fork(_free_thread_locks)


def cached_property(function: Callable[[Any], T]) -> functools.cached_property[T]:
    """Without Python 3.11's lock, which all instances share, and which a fork would leave held."""
    descriptor = functools.cached_property(function)
    vars(descriptor)["lock"] = nullcontext()
    return descriptor


def new_lock() -> int:
    """A held lock on which native code can sleep, with ``PyThread_acquire_lock``; it needs no GIL."""
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 1)
    return lock


def auxiliary_word(key: int) -> int:
    """What the kernel told this process about itself or the processor when it started."""
    return ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(function_address("getauxval"))(key)


def function_address(name: str) -> int:
    """Of a function of the C library or the interpreter, for generated code to call."""
    return ctypes.cast(_c_library[name], ctypes.c_void_p).value or 0
