"""Keeping the faults of plug-ins' routines out of plans, and telling the user about them."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from stretto import plugins
from stretto.graph import Node
from stretto.plan import Plan
from stretto.plugins import Plugin
from stretto.routines import hosting
from stretto.routines.descriptor import LEVELS
from stretto.routines.routine import ROUTINES, Machine, Params, Recipe, Refusal, Routine

Check = Callable[[Routine], None]


class Fault(Exception):
    """What is wrong with a routine, in words that follow "it"."""


class Screen:
    """The plug-ins on offer for one graph. A candidate that raises an error, or fails the ``check``, is not made."""

    def __init__(self, offered: Sequence[Plugin], check: Check | None = None) -> None:
        self._check, self._made = check, dict[tuple, Routine | None]()
        self._faults: dict[tuple[str, str], list[tuple[Node, str]]] = {}
        self._clashes = [plugin for plugin in offered if plugin.name in built_in_names() + LEVELS]
        self.plugins: dict[type[Routine], Plugin] = {
            plugin.cls: plugin for plugin in offered if plugin not in self._clashes
        }

    @property
    def fault_count(self) -> int:
        return sum(map(len, self._faults.values()))

    def notices(self) -> list[str]:
        """One for each routine and kind of fault."""
        found = [
            f"the routine {p.name!r} of {p.mark.package} is dropped: Stretto uses that name" for p in self._clashes
        ]
        for (name, _), faults in self._faults.items():
            (layer, reason), others = faults[0], len({layer for layer, _ in faults}) - 1
            more = f" (also for {others} more layer{'s' * (others > 1)})" if others else ""
            found.append(f"the routine {name!r} is dropped for layer {layer.name!r}{reason}{more}")
        return found

    def make(self, cls: type[Routine], layers: tuple[Node, ...], machine: Machine, params: Params) -> Routine | None:
        """An instance that only describes a candidate, and is already cleaned up."""
        if (key := (cls, layers, repr(params))) not in self._made:
            self._made[key] = None
            with self.watching(cls, layers[-1], params), suppress(Refusal):
                with ExitStack() as ending:
                    routine = hosting.start(self.plugins[cls], layers, machine, params, ending)
                routine.estimate()  # Later callers expect no error from the methods that this uses.
                if self._check:
                    self._check(routine)
                self._made[key] = routine
        return self._made[key]

    @contextmanager
    def watching(self, cls: type[Routine], layer: Node, params: Params | None = None) -> Iterator[None]:
        """Note an error of a plug-in's instead of raising it."""
        try:
            yield
        except Exception as error:
            if cls not in self.plugins:
                raise
            self.note(cls, layer, params or {}, error)

    def note(self, cls: type[Routine], layer: Node, params: Params, error: Exception) -> None:
        settings = " with " + ", ".join(f"{name}={value}" for name, value in params.items()) if params else ""
        kind = str(error).partition(",")[0] if isinstance(error, Fault) else type(error).__name__
        self._faults.setdefault((cls.name, kind), []).append((layer, f"{settings}: it {_reason(error)}"))


def built_in_names() -> tuple[str, ...]:
    return *(routine.name for routine in ROUTINES), "adapt"


def check_recipe(recipe: Recipe) -> None:
    """A plan keeps parameters as JSON."""
    lists = recipe.values() if isinstance(recipe, Mapping) else [None]
    if not all(isinstance(v, list | tuple | range) and v and {*map(type, v)} <= {bool, int, float, str} for v in lists):
        raise Fault(f"has a wrong recipe, {recipe!r}: that must map names to lists of numbers or strings")


def vouched_for(plan: Plan, isa: str) -> tuple[list[Plugin], list[str]]:
    """Of the plug-ins that a plan names, the routines whose check still holds, and why the others' does not."""
    marks, now = plan.plugins, plugins.digests(plan.plugins)
    changed = [name for name, mark in marks.items() if now[name] not in (None, mark.digest)]
    operators = [name for name in marks if "." in name]
    usable: list[Plugin] = []
    notices: list[str] = []
    for name in marks.keys() - operators:
        if (plugin := plugins.find(name)) is None:
            notices += f"the plan needs the routine {plugins.absence(name, marks[name])}", *plugins.discover()
        elif culprits := [other for other in changed if other in (name, *operators)]:
            package = marks[culprits[0]].package
            notices.append(f"the plug-in {package} has changed since its routine {name!r} was checked; tune again")
        elif not plan.processor.endswith(f"/{isa}"):
            notices.append(f"the routine {name!r} was checked on another instruction set; tune again")
        else:
            usable.append(plugin)
    return sorted(usable, key=lambda plugin: plugin.name), sorted({*notices})


def _reason(error: Exception) -> str:
    if isinstance(error, Fault):
        return str(error)
    ours = Path(__file__).parents[1]
    theirs = [
        f" in {frame.name} ({Path(frame.filename).name}:{frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(ours) and Path(frame.filename).name != "contextlib.py"
    ]
    return f"raised {type(error).__name__}{''.join(theirs[:1])}" + (f": {error}" if str(error) else "")
