"""Outputs reuse storage, but never any that the caller can still see."""

import weakref

import numpy as np
import pytest

from stretto.runtime.recycler import BLOCKS, Recycler

SHAPE, FLOAT = (100, 1000), np.dtype(np.float32)


def test_a_dropped_array_is_reused_for_a_similar_size_only():
    recycler = Recycler()
    address = recycler.empty(SHAPE, FLOAT).ctypes.data
    assert recycler.empty((110, 1000), FLOAT).ctypes.data == address
    assert recycler.empty((30, 1000), FLOAT).ctypes.data != address


@pytest.mark.parametrize("keep", [lambda a: a, lambda a: a[3:].T[0], memoryview, np.from_dlpack])
def test_whatever_sees_an_array_keeps_it(keep):
    recycler = Recycler()
    array = recycler.empty(SHAPE, FLOAT)
    array[...] = 1
    kept = keep(array)
    del array
    recycler.empty(SHAPE, FLOAT)[...] = 2
    assert (np.asarray(kept) == 1).all()


def test_few_blocks_are_kept():
    recycler = Recycler()
    blocks = [weakref.ref(recycler.empty((10_000 * 2**n,), FLOAT).base) for n in range(BLOCKS + 3)]
    assert sum(block() is not None for block in blocks) == BLOCKS
