"""The reasons for which steps stayed wide, on plans that are written out."""

from dataclasses import replace

import pytest

from stretto import Plan, Step, wide_steps
from stretto.cli.wide import show_wide_steps
from stretto.plan import Candidate

WIDE = "cpu:float32:chl/fast/gemm"


def narrow(dtype, time, error, covers=1):
    return Candidate(f"cpu:{dtype}:chl/faster/gemm", {}, time, covers, error)


def step(*others, number=0, op="Conv+Relu"):
    return Step((), op, WIDE, {}, 1.0, (number,), candidates=(Candidate(WIDE, {}, 1.0), *others))


def plan(*steps, tolerance=0.01):
    return Plan(steps, "any", 1, {}, time=1.0, tolerance=tolerance)


@pytest.mark.parametrize(
    ("wide", "explanation"),
    [
        (step(), ("no routine", None, None, None)),
        (replace(step(), candidates=()), ("not timed", None, None, None)),
        (replace(step(), candidates=(), routine="cpu:float32:chf/naive"), ("no routine", None, None, None)),
        (step(narrow("qint8", 0.99, 0.5)), ("no faster", None, None, None)),
        (step(narrow("int16", 0.5, 1e-4)), ("no faster", None, None, None)),
        (step(narrow("qint8", 0.25, 0.5), narrow("int16", 0.5, 0.02)), ("error", "int16", 0.5, 0.02)),
        (step(narrow("qint8", 0.25, 0.5), narrow("int16", 1.5, 0.02)), ("error", "qint8", 0.75, 0.5)),
        (step(narrow("qint8", 2.0, 0.5, covers=2), Candidate(WIDE, {}, 3.0, 2)), ("error", "qint8", 1.0, 0.5)),
    ],
)
def test_reasons(wide, explanation):
    assert wide_steps(plan(wide)) == [(wide, *explanation)]


def test_only_wide_layers_under_a_tolerance_are_explained():
    rounded, exact = (replace(step(), routine=f"cpu:int16:chf/{level}/any") for level in ("faster", "fast"))
    control = replace(step(), bodies={"tuned": plan(rounded, step()), "plain": plan(step(), tolerance=None)})
    whole = plan(rounded, exact, replace(step(), numbers=()), control)
    assert [wide.reason for wide in wide_steps(whole)] == ["no routine", "no routine", "not timed"]
    assert wide_steps(replace(whole, tolerance=None)) == []


def test_a_hundred_layers_take_a_few_lines(capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    costly = [step(narrow("qint8", 1 - n / 100, 0.1), number=n) for n in range(10, 100, 2)]
    show_wide_steps(plan(*costly, *(step(number=n, op=f"Op{n % 7}") for n in range(1, 110, 2))))
    lines = capfd.readouterr().out.strip().splitlines()
    assert len(lines) < 24 and lines[1].startswith("98 ") and "error 1.0e-01 in qint8, to save 980.0 ms" in lines[1]
    assert "40 Conv" in lines[6] and any("no narrow routine" in line and "55%" in line for line in lines)
