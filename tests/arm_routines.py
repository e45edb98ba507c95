"""Runs the routines' tests for Arm under qemu. All of them: ``python tests/arm_routines.py [CASE ...]``.

Many candidates are merged into one exported program, since linking and starting take longer than running one.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from c_programs import ARM, FEATURE_SETS, call, emulated_processor, link_caller
from routine_cases import build
from routine_harness import assert_right, candidates, catalog_of, stored_forms
from test_narrow_routines import RUNS, narrow_offers
from test_routines import CASES

from stretto import ops
from stretto.codegen.cpu import target
from stretto.exporting.header import header
from stretto.exporting.library import Library
from stretto.routines.cpu.movement import Adapter
from stretto.routines.layout import FIRST, LAST, canonical, nesting
from stretto.runtime.program import Program
from stretto.signature import TensorInfo
from stretto.tuning.assembly import assemble

INTEGER_CASES = [name for name in CASES if name.startswith("integer_")]
BATCH = 200


class Trial(NamedTuple):
    case: str
    routine: Any
    arrays: dict


def exact_trials(name, is_open, features=()):
    model, feeds = build(name, is_open)
    catalog = catalog_of(model, feeds, target(ARM, features))
    arrays = ops.trace_reference(catalog.graph, feeds)
    routines = [routine for offers in catalog.offers.values() for offer in offers for routine in candidates(offer)]
    for value in catalog.graph.inputs if name == "movement" else ():
        if canonical(value, LAST) == LAST:
            routines += [Adapter(value, *layouts, catalog.machine) for layouts in ((FIRST, LAST), (LAST, FIRST))]
    return [Trial(name, routine, arrays) for routine in routines]


def narrow_trials(name, features):
    offers, arrays = narrow_offers(name, target(ARM, features))
    return [Trial(name, routine, arrays) for offer in offers for routine in candidates(offer)]


def check(trials, features=()):
    programs, sizes, inputs, outputs = [], [], [], []
    for _, routine, arrays in trials:
        reads, writes = [pair for pair in routine.reads.items() if pair[0].constant is None], [*routine.writes.items()]
        # The kernels of each read their own part of the table of symbols.
        symbols = dict.fromkeys([*map(str, range(len(sizes))), *routine.machine.sizes])
        programs.append(assemble([routine], reads, writes, routine.machine, symbols=symbols, for_export=True))
        sizes += routine.machine.sizes.values()
        inputs += stored_forms(reads, arrays)
        outputs += stored_forms(writes, arrays)
    program, cpu = merged(programs, inputs, outputs), target(ARM, features)
    library = Library("stretto_all", program, cpu, 2, sizes)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "all.o").write_bytes(library.object_file())
        (folder / "all.h").write_text(header("all", library.prefix, program, cpu, 2))
        (folder / "all.weights").write_bytes(b"".join(library.weights.chunks))
        link_caller(folder, "all", inputs, outputs, ARM)
        results = iter(call(folder, inputs, outputs, emulated_processor(features)))
    for _, routine, arrays in trials:
        stored = zip(routine.writes.items(), results)
        assert_right(
            routine, {v: y.transpose(np.argsort(nesting(y.ndim, layout))) for (v, layout), y in stored}, arrays
        )


def merged(programs, inputs, outputs):
    """One program that runs them all, each on its own tensors. They share the threads' scratch."""
    tensors = ([TensorInfo(str(i), a.dtype, a.shape) for i, a in enumerate(side)] for side in (inputs, outputs))
    whole, code = Program(*tensors, {}, [], np.empty(0, np.uint8), [], [], None, [], [], [], [], [], [], []), {}
    firsts = np.cumsum([1, len(inputs), len(outputs)])

    def number(value):
        whole.numbers.append(value)
        return len(whole.numbers) - 1

    for part in programs:
        counts, known = [len(part.inputs), len(part.outputs), len(part.slots)], part.numbers
        roots = [0, *(first + i for first, count in zip(firsts, counts) for i in range(count))]
        for stage in part.stages:
            operands = [(roots[r], number(known[at] + (0 if r else len(whole.weights)))) for r, at in stage.operands]
            function = code.setdefault(part.code[stage.function], len(code))
            tasks, gate = number(known[stage.tasks]), number(known[stage.gate])
            whole.stages.append(replace(stage, function=function, operands=operands, tasks=tasks, gate=gate))
        whole.slots += [[number(known[size]) for size in slot] for slot in part.slots]
        whole.scratch += [number(known[size]) for size in part.scratch]
        whole.weights, firsts = np.concatenate([whole.weights, part.weights]), firsts + counts
    return replace(whole, code=[*code])


def main(names):
    for features in FEATURE_SETS:
        cases = [name for name in (INTEGER_CASES if features else CASES) if not names or name in names]
        trials = [
            trial for name in cases for is_open in (False, True) for trial in exact_trials(name, is_open, features)
        ]
        trials += [trial for name in RUNS if not names or name in names for trial in narrow_trials(name, features)]
        for start in range(0, len(trials), BATCH):
            check(trials[start : start + BATCH], features)
        print(f"{','.join(features) or 'baseline'}: {len(trials)} candidates are right", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
