"""The examples in the manual work as shown."""

import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import doc_examples
import numpy as np
import pytest
from routine_cases import Builder

import stretto
from stretto.routines.routine import unregister

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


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


@pytest.mark.parametrize("page", [page for page in PAGES if any(doc_examples.examples(page))], ids=lambda p: p.stem)
def test_the_examples_run(page, tmp_path):
    """Each page gets a process of its own, since examples register routines and replace modules."""
    done = subprocess.run([sys.executable, doc_examples.__file__, page], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_python_name_of_each_original_member_resolves():
    rows = re.findall(r"^\| (`.*) \| (.*) \|$", (ROOT / "docs/origins.md").read_text(), re.MULTILINE)
    assert len(rows) > 40
    for member, meaning in rows:
        names = re.findall(r"`(\w+(?:\.\w+)+)(?:\((.*?)\))?`", meaning)
        assert names, member
        for name, parameters in names:
            owner, _, last = name.rpartition(".")
            if last not in inspect.get_annotations(pkgutil.resolve_name(owner)):
                found = pkgutil.resolve_name(name)
                assert not parameters or {*parameters.split(", ")} <= {*inspect.signature(found).parameters}, name
