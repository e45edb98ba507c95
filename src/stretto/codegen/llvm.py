"""From a function to machine code."""

from __future__ import annotations

import functools
import queue
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import llvmlite.binding as llvm
import ml_dtypes  # noqa: F401 (gives NumPy the name "bfloat16"; it is too slow to import with the language)
import xxhash

from stretto import system
from stretto.codegen.cpu import Cpu
from stretto.codegen.function import Function

REMEMBERED_FUNCTIONS = 4096

_lock = system.fork_lock  # LLVM's context and target machines are shared.
_compiled: OrderedDict[tuple[Cpu, bytes], bytes] = OrderedDict()


def compile_function(function: Function) -> bytes:
    """An object file. Equal layers give equal functions, which are compiled once."""
    key = function.cpu, xxhash.xxh3_128_digest(function.text.encode())
    with _lock:
        if key not in _compiled:
            _compiled[key] = _machine(function.cpu.triple).emit_object(_optimized(function.text, function.cpu.triple))
            if len(_compiled) > REMEMBERED_FUNCTIONS:
                _compiled.popitem(last=False)
        return _compiled[key]


@contextmanager
def compiling_ahead() -> Iterator[Callable[[Function], None]]:
    """Takes functions for another thread to compile meanwhile, so that ``compile_function`` will remember them."""
    waiting: queue.SimpleQueue[Function | None] = queue.SimpleQueue()
    is_over = False

    def work() -> None:
        while (function := waiting.get()) and not is_over:
            with suppress(RuntimeError):  # Whoever needs the code will meet the same error.
                compile_function(function)

    # An executor would refuse work in a server whose main thread has ended.
    thread = threading.Thread(target=work, name="stretto-compiler", daemon=True)
    thread.start()
    try:
        yield waiting.put
    finally:
        is_over = True
        waiting.put(None)
        thread.join()


def compile_library(triple: str, public: Mapping[str, str], private: Mapping[str, str]) -> bytes:
    """One object file, from the texts of functions by the names under which they call each other."""
    with _lock:
        library = _optimized("", triple)
        for name, text in {**public, **private}.items():
            module = _optimized(text, triple)
            module.get_function("entry").name = name
            library.link_in(module)
        for name in private:
            library.get_function(name).linkage = "internal"
        return _machine(triple).emit_object(library)


def assembly(function: Function) -> str:
    with _lock:
        return _machine(function.cpu.triple).emit_assembly(_optimized(function.text, function.cpu.triple))


def _optimized(text: str, triple: str) -> llvm.ModuleRef:
    """Each call into LLVM lets go of the GIL and must wait for it again, so what can be made once is."""
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = triple, _data_layout(triple)
    passes, options = _pipeline()
    passes.run(module, llvm.create_pass_builder(_machine(triple), options))
    return module


@functools.cache
def _pipeline() -> tuple[llvm.ModulePassManager, llvm.PipelineTuningOptions]:
    """Kernels spell out their tiles and vectors, so LLVM's full pipeline would only cost time."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes, llvm.create_pipeline_tuning_options(speed_level=2)


@functools.cache
def _data_layout(triple: str) -> str:
    return str(_machine(triple).target_data)


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    if llvm.get_process_triple().startswith("x86_64"):
        llvm.set_option("", "-x86-machine-combiner=false")  # It reorders a tile's integer sums, and then spills them.


@functools.cache
def _machine(triple: str) -> llvm.TargetMachine:
    _initialize()
    return llvm.Target.from_triple(triple).create_target_machine(opt=2, reloc="pic", codemodel="small")
