"""What every load needs from the code generator. It is cached, so that a cached load imports no compiler."""

from __future__ import annotations

import functools
from dataclasses import asdict

from stretto import system
from stretto.codegen.cpu import Cpu, host
from stretto.runtime import cache


@functools.cache
def known_host(isa: str | None) -> Cpu:
    """The same as ``host``."""
    key = cache.key_of("processor", system.processor_identity(), isa)
    if entry := cache.fetch(key):
        return Cpu(**entry[0])
    cache.store(key, asdict(host(isa)))
    return host(isa)


def driver_code() -> bytes:
    key = cache.key_of("driver", known_host(None))
    if entry := cache.fetch(key):
        return entry[1].tobytes()
    with system.fork_lock:
        from stretto.codegen.llvm import compile_function
        from stretto.runtime.driver import driver

    code = compile_function(driver(host("generic")))
    cache.store(key, None, [code])
    return code
