"""Runs a case under its random plan, and says what is wrong."""

import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from routine_harness import POISON, fenced

import stretto
from fuzzing.draft import magnitude
from fuzzing.forcing import random_plans
from stretto import ops
from stretto.passes.inference import inferred_copy

TOLERANCE = 2e-4  # For any one element, relative to the sum of its own size and its tensor's.
NUDGE = 1e-6


@dataclass
class Verdict:
    """``fault`` is short, and the same for faults of a kind. It is None if all is well."""

    fault: str | None = None
    detail: str = ""
    plan: stretto.Plan | None = None
    is_ill_conditioned: bool = False


class Fault(Exception):
    pass


def judge(case):
    verdict = Verdict()
    try:
        with random_plans(case.seed, case.naive_share) as options:
            verdict.detail = f"{options}\n"
            # Given bytes, a second load takes its program from the cache.
            for source in [case.model] if case.seed % 10 else [case.model.SerializeToString()] * 2:
                model = stretto.load(source, **options)
            verdict.plan = model.plan
            # The first trial comes again, and finds an arena that the others have used.
            for trial in [*case.draft.trials, 0]:
                verdict.is_ill_conditioned |= _check(case, trial, _run_fenced(model, case.feed(trial)))
    except Fault as fault:
        verdict.fault, verdict.detail = fault.args[0], verdict.detail + fault.args[1]
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        verdict.fault = f"{type(error).__name__} in {Path(place.filename).stem}.{place.name}"
        verdict.detail += "".join(traceback.format_exception(error.__cause__ or error, limit=-4, chain=False))
    return verdict


def shrunk(case, fault):
    """A smallest case with the same kind of fault."""
    while smaller := next((part for part in case.smaller() if judge(part).fault == fault), None):
        case = smaller
    return case


def error_of(result, wanted):
    if (result.shape, result.dtype.kind) != (wanted.shape, wanted.dtype.kind):
        return np.inf
    if wanted.dtype.kind != "f":
        return 0.0 if np.array_equal(result, wanted) else np.inf
    finite = np.isfinite(wanted)
    if not np.array_equal(result[~finite], wanted[~finite], equal_nan=True):
        return np.inf
    result, wanted = result[finite], wanted[finite]
    return float(np.nan_to_num(abs(result - wanted) / (abs(wanted) + magnitude(wanted)), nan=np.inf).max(initial=0))


def _run_fenced(model, feed):
    buffers = {name: fenced(array.shape, array.dtype) for name, array in feed.items()}
    for name, (buffer, _) in buffers.items():
        buffer[...] = feed[name]
    results = model.run({name: buffer for name, (buffer, _) in buffers.items()})
    for name, (buffer, guard) in buffers.items():
        if buffer.tobytes() != feed[name].tobytes() or guard.min() != POISON:
            raise Fault("changed an input", name)
        if any(np.may_share_memory(buffer, result) for result in results.values()):
            raise Fault("returned an input's memory", name)
    return results


def _check(case, trial, results):
    """Whether it took an allowance for ill conditioning. Only a result that the oracle disputes meets the reference."""
    is_ill_conditioned = False
    for name, wanted in case.expected(trial).items():
        result = results[name]
        if result.dtype != wanted.dtype:
            raise Fault("wrong type", f"{name} is {result.dtype}, not {wanted.dtype}")
        if (error := error_of(result, wanted)) <= TOLERANCE:
            continue
        exact, *rounded = (outputs[name] for outputs in _references(case, trial))
        noise = max(error_of(other, exact) for other in rounded)
        if error <= 10 * noise < np.inf:
            is_ill_conditioned = True
            continue
        # If the reference sides with the plan, it is wrong too, or else the makers must avoid a fault of the oracle.
        fault = "oracle and reference disagree" if error_of(result, exact) <= TOLERANCE else "wrong result"
        with np.printoptions(threshold=12, edgeitems=2):
            raise Fault(fault, f"{name} in trial {trial} is off by {error:.1e}:\n{result!r}\nand not\n{wanted!r}")
    return is_ill_conditioned


def _references(case, trial):
    """The NumPy reference in float64, then in float32, then in float64 from inputs that are a few roundings off."""
    feed, rng = case.feed(trial), np.random.default_rng(0)
    graph = inferred_copy(stretto.read(case.model), {name: array.shape for name, array in feed.items()})

    def nudged(array):
        return array * rng.uniform(1 - NUDGE, 1 + NUDGE, array.shape) if array.dtype == np.float32 else array

    yield ops.run_reference(graph, feed, wide=True)
    yield ops.run_reference(graph, feed)
    yield ops.run_reference(graph, {name: nudged(array) for name, array in feed.items()}, wide=True)
