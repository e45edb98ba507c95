"""The worker threads, which all models in a process share."""

from __future__ import annotations

import ctypes
import functools
import threading

import numpy as np

from stretto import system
from stretto.runtime.abi import LINE_WORDS, Pool
from stretto.runtime.basics import driver_code
from stretto.runtime.linker import Linked

MAX_THREADS = 1024

_lock = system.thread_lock()


class ThreadPool:
    """``run(pool.address, job, 0)`` runs a job natively, with the GIL released."""

    threads: int

    def __init__(self) -> None:
        self._code = Linked([driver_code()])
        self.run = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(*self._code.addresses)
        self._words = system.allocate(8 * (Pool.WORKERS + MAX_THREADS * LINE_WORDS)).view(np.int64)
        self.address = self._words.ctypes.data
        self._empty()
        system.after_fork(self._empty)

    def grow(self, threads: int) -> None:
        """Make that many threads available, the caller's included."""
        with _lock:
            for thread in range(self.threads, threads):
                self._words[Pool.WORKERS + thread * LINE_WORDS + 1] = system.new_lock()
                # Starting may fail or be interrupted. A missing worker does no harm, but two would share their scratch.
                self.threads = thread + 1
                threading.Thread(target=self._serve, args=(thread,), name=f"stretto-{thread}", daemon=True).start()

    def _serve(self, thread: int) -> None:
        self.run(self.address, None, thread)

    def _empty(self) -> None:
        self._words[:], self.threads = 0, 1


def shared_pool() -> ThreadPool:
    with _lock:
        return _only_pool()


_only_pool = functools.cache(ThreadPool)
