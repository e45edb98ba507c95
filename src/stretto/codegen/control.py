"""Loops and branches.

The body of ``for i in loop(n)`` runs once in Python and is emitted as a native loop, while ``for i in range(n)``
unrolls. Leave such a body only by its end: Python's ``break`` and ``continue`` have no native meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import overload

from llvmlite import ir

from stretto.codegen.function import WORD, current
from stretto.codegen.values import Index, Val, as_value


def loop(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Index]:
    """Like ``range``, with a positive step."""
    if stop is None:
        start, stop = 0, start
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and stop - start <= step:
        yield from range(start, stop, step)
        return
    builder = current().builder
    first, before = as_value(start), builder.block
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch((first < stop).ir, body, after)
    builder.position_at_end(body)
    counter = Val(builder.phi(WORD), "int64")
    yield counter
    following = counter + step
    counter.ir.add_incoming(first.ir, before)
    counter.ir.add_incoming(following.ir, builder.block)
    builder.cbranch((following < stop).ir, body, after)
    builder.position_at_end(after)


@overload
def blocks(extent: int, size: int) -> Iterator[tuple[Index, int]]: ...
@overload
def blocks(extent: Index, size: int) -> Iterator[tuple[Index, Index]]: ...
def blocks(extent: Index, size: int) -> Iterator[tuple[Index, Index]]:
    """Start and length of blocks that cover ``extent``: a loop over the whole ones, then any shorter last one."""
    rest = extent % size
    for start in loop(0, extent - rest, size):
        yield start, size
    for _ in only_if(rest > 0):
        yield extent - rest, rest


def tiles(extent: Index, sizes: Sequence[int]) -> Iterator[tuple[Index, int]]:
    """Like ``blocks``, where lengths must be known when compiling: as many of each size as fit, in turn."""
    done: Index = 0
    for size in sizes:
        stop = extent - (extent - done) % size
        for start in loop(done, stop, size):
            yield start, size
        done = stop


def vectors(extent: Index, unroll: int = 1) -> Iterator[tuple[Index, Index]]:
    """Start and number of lanes in use of the vectors that cover ``extent``, ``unroll`` to an iteration."""
    lanes = current().cpu.lanes
    for start, length in blocks(extent, lanes * unroll if isinstance(extent, int) else lanes):
        if isinstance(length, int):
            yield from ((start + offset, min(lanes, length - offset)) for offset in range(0, length, lanes))
        else:
            yield start, length


def grid(extents: Sequence[Index]) -> Iterator[tuple[Index, tuple[Index, ...]]]:
    """Nested loops: the row-major number and the coordinates of each point."""
    if not extents:
        yield 0, ()
        return
    for number, outer in grid(extents[:-1]):
        for at in loop(extents[-1]):
            yield number * extents[-1] + at, (*outer, at)


@contextmanager
def when(condition: bool | Val, likely: bool | None = None) -> Iterator[None]:
    with current().builder.if_then(as_value(condition).ir, likely):
        yield


def only_if(condition: bool | Val) -> Iterator[None]:
    """``when`` as a loop, whose body is not even emitted if the condition is known to be false."""
    if isinstance(condition, Val):
        with when(condition):
            yield
    elif condition:
        yield


def either(condition: bool | Val) -> Iterator[bool]:
    """Emit the body for each truth value that the condition can have, as the branches of one ``if``."""
    if not isinstance(condition, Val):
        yield condition
        return
    with current().builder.if_else(condition.ir) as branches:
        for truth, branch in zip((True, False), branches):
            with branch:
                yield truth


@contextmanager
def repeat_while(condition: Callable[[], Val]) -> Iterator[None]:
    builder = current().builder
    head, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    builder.cbranch(condition().ir, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(head)
    builder.position_at_end(after)


def finish(result: Index = 0) -> None:
    """Return from the function. Nothing may follow in the same branch."""
    current().builder.ret(as_value(result).ir)


def arguments() -> list[Val]:
    return [Val(argument, "int64") for argument in current().definition.args]


def call(function: str | Val, *args: Index) -> Val:
    """Call a function of words, by imported name or by address."""
    words = [as_value(arg).ir for arg in args]
    if isinstance(function, str):
        return Val(current().call(function, WORD, words), "int64")
    builder = current().builder
    signature = ir.FunctionType(WORD, [WORD] * len(words))
    return Val(builder.call(builder.inttoptr(function.ir, signature.as_pointer()), words), "int64")


def address_of(name: str) -> Val:
    """That of an imported function."""
    module = current().module
    function = module.globals.get(name) or ir.Function(module, ir.FunctionType(WORD, []), name)
    return Val(current().builder.ptrtoint(function, WORD), "int64")
