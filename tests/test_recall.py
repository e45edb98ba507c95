"""The kernels of a model with control flow or NumPy layers are written only once."""

import numpy as np
import pytest
from small_models import normal
from test_control import check, parse

from stretto.tuning import compiler

MODEL = """(float[n, 16] x, bool c) => (float[k] y) {
    h = MatMul (x, v)
    z = If (c) <then_branch = a () => (float[n, 16] t) { t = MatMul (h, w) },
                else_branch = b () => (float[n, 16] e) { e = LeakyRelu <alpha = %f> (h) }>
    m = Greater (x, h)
    i = NonZero (m)
    j = Transpose (i)
    y = GatherND (z, j) }"""
V, W = normal(2, 16, 16)


@pytest.fixture
def assemblies(tmp_path, monkeypatch):
    """Loads and checks a model, and counts the programs that were assembled for it."""
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "cache"))
    calls, assemble = [], compiler.assemble
    monkeypatch.setattr(compiler, "assemble", lambda *args: calls.append(args) or assemble(*args))

    def load(alpha, w):
        calls.clear()
        check(parse(MODEL % alpha, v=V, w=w), *({"x": normal(3 + c, 16), "c": np.array(c)} for c in (True, False)))
        return len(calls)

    return load


def test_only_the_graphs_that_changed_are_assembled_again(assemblies):
    assert assemblies(0.1, W) == 4
    assert assemblies(0.1, W) == 0
    assert 0 < assemblies(0.2, W) < 4
    assert 0 < assemblies(0.1, -W) < 4
