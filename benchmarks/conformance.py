"""Run the test cases of the installed onnx package through stretto.backend, and count the outcomes."""

import argparse
import re
import warnings
from collections import Counter
from tempfile import TemporaryDirectory
from traceback import extract_tb
from unittest import mock

import onnx
from onnx.backend.test import BackendTest

from stretto import StrettoError
from stretto.backend import StrettoBackend

KINDS = {"Node": "Node cases", "Simple": "Simple models", "Real": "Light models"}
OUTCOMES = ("native", "fallback", "refused", "mismatched", "crashed")


class Watched(StrettoBackend):
    """Notes which operators of the latest model run in NumPy."""

    naive: frozenset[str] = frozenset()

    @classmethod
    def is_compatible(cls, model, device="CPU", **options):
        return True  # The runner would skip the case, and its refusal would go uncounted.

    @classmethod
    def prepare(cls, model, device="CPU", **options):
        prepared = super().prepare(model, device, **options)
        cls.naive = frozenset(step.op for step in prepared.model.plan.walk() if step.routine.endswith("/naive"))
        return prepared


def outcome_of(test):
    try:
        test.debug()
    except StrettoError as error:
        return "refused", error
    except Exception as error:
        is_from_comparison = any(frame.name == "assert_similar_outputs" for frame in extract_tb(error.__traceback__))
        return ("mismatched", error) if is_from_comparison else ("crashed", repr(error))
    return "fallback" if Watched.naive else "native", None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects cases by name")
    pattern = parser.parse_args().pattern
    warnings.simplefilter("ignore", RuntimeWarning)  # The cases overflow on purpose.
    suites, counts, naive = BackendTest(Watched).test_cases, {kind: Counter() for kind in KINDS}, Counter()
    with TemporaryDirectory() as folder, mock.patch.dict("os.environ", ONNX_MODELS=folder):
        for kind in KINDS:
            suite = suites[f"OnnxBackend{kind}ModelTest"]
            for name in (name for name in vars(suite) if name.endswith("_cpu") and re.search(pattern, name)):
                outcome, error = outcome_of(suite(name))
                counts[kind][outcome] += 1
                naive.update(Watched.naive if outcome == "fallback" else ())
                if error is not None:
                    print(f"{outcome}: {name.removesuffix('_cpu')}: {' '.join(str(error).split())[:160]}")
    print(f"\nMost often in NumPy: {', '.join(f'{op} {count}' for op, count in naive.most_common(20))}\n")
    print(f"| onnx {onnx.__version__} | Cases | {' | '.join(map(str.capitalize, OUTCOMES))} |")
    print("|---|" + "--:|" * (1 + len(OUTCOMES)))
    for kind, count in counts.items():
        print(f"| {KINDS[kind]} | {count.total():,} | {' | '.join(f'{count[outcome]:,}' for outcome in OUTCOMES)} |")


if __name__ == "__main__":
    main()
