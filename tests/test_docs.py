"""The routine that the manual shows works as shown."""

import re
from pathlib import Path

import numpy as np
from routine_cases import Builder

import stretto
from stretto.routines.routine import unregister


def test_the_example_routine_runs():
    (example,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/routines.md").read_text(), re.DOTALL
    )
    g, names = Builder("shrink", is_open=True), {}
    model, feeds = g.finish([g.Shrink(g.tensor(3, 5000), lambd=0.7)])
    exec(example, names)
    try:
        loaded = stretto.load(model)
    finally:
        unregister(names["Shrink"])
    assert loaded.plan.steps[0].routine.endswith("shrink")
    np.testing.assert_array_equal(*loaded.run(feeds).values(), np.where(abs(feeds["x0"]) > 0.7, feeds["x0"], 0))
