"""From a function to machine code."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Mapping

import llvmlite.binding as llvm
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
    """Kernels spell out their tiles and vectors, so LLVM's full pipeline would only cost time."""
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = triple, str(_machine(triple).target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(_machine(triple), llvm.create_pipeline_tuning_options(speed_level=2)))
    return module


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
