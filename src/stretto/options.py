"""The settings of tuning and loading."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from stretto import system
from stretto.errors import OptionError
from stretto.metrics import METRICS, Metric
from stretto.routines.descriptor import Restriction
from stretto.runtime.basics import known_host
from stretto.runtime.pool import MAX_THREADS

FLOAT32_ERROR = 1e-4


@dataclass(frozen=True)
class Options:
    """Its fields are also the keywords of ``tune`` and ``load``."""

    threads: int | None = None
    """By default, as many as the process has cores."""
    isa: str | None = None
    """The widest instruction set to use: ``avx512``, ``avx2``, ``neon`` (on Arm) or ``generic``."""
    routines: Sequence[str] = ()
    """Descriptors that restrict the choice of routines, such as ``cpu/naive@3..7``."""
    time_budget: float | None = None
    """Seconds after which tuning settles for the best plan so far."""
    tolerance: float | None = None
    """The error that tuning may spend on speed: ‖y − ref‖ / ‖ref‖ for each output, or else what ``metric`` gives."""
    metric: Metric | str | None = None
    """``top1``, ``cosine``, or a function ``(reference_outputs, outputs)`` of two lists with a dict for each sample."""
    allow_expanded_dims: bool = False
    """Accept shapes that differ only by dimensions of size 1."""
    import_enabled: bool = False
    """Read every input in place, and refuse one that would need a copy."""
    export_enabled: bool = False
    """Write outputs straight into the buffers given to ``run``, and refuse one that would need a copy."""
    profiling_enabled: bool = False
    """Time every run, in ``Model.profile``."""

    def __post_init__(self) -> None:
        if self.threads is not None and not (_is(self.threads, numbers.Integral) and 1 <= self.threads <= MAX_THREADS):
            raise OptionError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {self.threads!r}")
        if self.time_budget is not None and not (_is(self.time_budget, numbers.Real) and self.time_budget >= 0):
            raise OptionError(f"time_budget must be a number of seconds, not {self.time_budget!r}")
        if self.tolerance is not None and not (_is(self.tolerance, numbers.Real) and 0 <= self.tolerance < math.inf):
            raise OptionError(f"tolerance must be a number that is not negative, not {self.tolerance!r}")
        if not (self.metric is None or callable(self.metric) or self.metric in [*METRICS]):
            raise OptionError(f"metric must be a function or one of {', '.join(METRICS)}, not {self.metric!r}")
        if self.metric is not None and self.tolerance is None:
            raise OptionError("a metric needs a tolerance")
        if self.isa is not None:
            known_host(self.isa)
        Restriction(self.routines or ())
        object.__setattr__(self, "routines", tuple(self.routines or ()))

    @staticmethod
    def from_keywords(keywords: dict[str, Any], base: Options | None = None) -> Options:
        if not isinstance(base, Options | None):
            raise OptionError(f"options must be a stretto.Options, not a {type(base).__name__}")
        known = [field.name for field in fields(Options)]
        for name in keywords.keys() - known:
            hint = "".join(f" (did you mean {near!r}?)" for near in difflib.get_close_matches(name, known, n=1))
            raise OptionError(f"unknown option {name!r}{hint}; the options are {', '.join(known)}")
        return replace(base, **keywords) if base else Options(**keywords)

    @property
    def is_lossy(self) -> bool:
        """Whether the tolerance allows more than float32's error."""
        return self.tolerance is not None and (self.metric is not None or self.tolerance > FLOAT32_ERROR)

    @property
    def metric_name(self) -> str | None:
        return getattr(self.metric, "__name__", type(self.metric).__name__) if callable(self.metric) else self.metric

    @property
    def thread_count(self) -> int:
        return int(self.threads or min(system.usable_cores(), MAX_THREADS))


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
