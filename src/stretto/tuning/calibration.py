"""What real samples tell about a model: the scales of its activations, and how much each layer's rounding matters."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from stretto.graph import Node, Value
from stretto.metrics import squared_norms
from stretto.routines.layout import FIRST, canonical
from stretto.routines.routine import Noise, Routine
from stretto.runtime.executable import Executable, Frame
from stretto.tuning.assembly import assemble
from stretto.tuning.catalog import Catalog
from stretto.tuning.contender import judged
from stretto.tuning.preparation import Sample
from stretto.tuning.profiler import Profiler, role_of
from stretto.tuning.selection import Priced, estimated, select

ROWS_PER_SAMPLE = 1024
PROBING_SECONDS, FEWEST_PROBES, MOST_PROBES = 12.0, 2, 12
LEAST_GAIN, MOST_GAIN = 1e-3, 1e4  # A layer that seemed harmless or hopeless on a few samples still gets a price.


def measure_scales(profiler: Profiler, samples: Sequence[Sample]) -> dict[str, np.ndarray]:
    """The mean and the spread of each channel, for every value that a narrow routine would round.

    The spread is the fourth root of the fourth moment: a range that counts outliers, but clips the rarest."""
    catalog = profiler.catalog
    offers = (offer for offers in catalog.offers.values() for offer in offers)
    noises = (noise for offer in offers if offer.routine.is_narrow() for noise in offer.defaults()[0].noises())
    axes = {noise.layer.input(0): -1 if noise.layer.op == "Linear" else 1 for noise in noises if noise.is_calibrated}
    if not axes:
        return {}
    steps = select(catalog, lambda layer: _alone(estimated(catalog, layer))).steps
    made = {value: layout for step in steps for value, layout in step.writes.items() if value in axes}
    frame = _frame(profiler, steps, made.items())
    rows: dict[Value, list[np.ndarray]] = {value: [] for value in axes}
    for number, sample in enumerate(samples):
        profiler.progress("Calibrating", number, len(samples))
        arrays = dict(zip(catalog.graph.inputs, sample.inputs)) | dict(zip(made, _run(frame, profiler, sample)))
        for value in rows.keys() & arrays.keys():
            is_last = axes[value] == -1 or made.get(value, FIRST) == canonical(value, "chl") != FIRST
            array = arrays[value] if is_last else np.moveaxis(arrays[value], 1, -1)
            flat = array.reshape(-1, array.shape[-1])
            share = max(16, ROWS_PER_SAMPLE * 256 // flat.shape[1] // 4)
            rows[value].append(flat[:: math.ceil(len(flat) / share) | 1].astype(np.float32))
    return {value.name: _moments(np.concatenate(parts)) for value, parts in rows.items() if parts}


def _moments(rows: np.ndarray) -> np.ndarray:
    rows = rows[np.isfinite(rows).all(1)].astype(np.float64)
    mean = rows.sum(0) / max(len(rows), 1)
    spread = (np.square(np.square(rows - mean)).sum(0) / max(len(rows), 1)) ** 0.25
    return np.array([mean, spread], np.float32)


class Sensitivity:
    """By how much each layer's rounding errors grow on their way to the outputs.

    One program holds each such layer both in float32 and narrow, and runs with one narrow at a time.
    """

    def __init__(self, profiler: Profiler, samples: Sequence[Sample], typical_noise: float, deadline: float) -> None:
        catalog = profiler.catalog
        probes = {layer: found for layer in catalog.graph.nodes if (found := _probes(profiler, layer, typical_noise))}
        self._gains: dict[Node, dict[str, float]] = {}
        if not probes:
            return

        unrestricted = Catalog(catalog.graph, replace(catalog.machine, is_lossy=False)) if catalog.routines else catalog

        def candidates(layer: Node) -> list[Priced]:
            wide = _alone(entry for entry in profiler.candidates(layer) if not entry[0].is_narrow())
            wide = wide or _alone(estimated(unrestricted, layer))
            alike = [entry for entry in wide if layer in probes and role_of(entry[0]) == role_of(probes[layer][0])]
            return alike or wide

        steps, rivals = [], {}
        for step in select(catalog, candidates, profiler.adapter_time).steps:
            steps.append(step)
            for probe in probes.get(step.layer, ()):
                if role_of(probe) == role_of(step):
                    rivals[len(steps)] = steps.index(step)
                    steps.append(probe)
        frame = _frame(profiler, steps, [(value, FIRST) for value in judged(catalog.graph)])
        frame.skip(rivals)
        began, wanted = time.monotonic(), [_run(frame, profiler, samples[0])]
        seconds = min(PROBING_SECONDS, deadline - began) / (len(rivals) + 1)
        _run(frame, profiler, samples[0])
        count = max(FEWEST_PROBES, int(2 * seconds / (time.monotonic() - began)))
        wanted += [_run(frame, profiler, sample) for sample in samples[1 : min(count, MOST_PROBES)]]
        for done, (narrow, wide) in enumerate(rivals.items()):
            profiler.progress("Measuring sensitivity", done, len(rivals))
            frame.skip(rivals.keys() - {narrow} | {wide})
            norms = [[*map(squared_norms, _run(frame, profiler, s), ys)] for s, ys in zip(samples, wanted)]
            error = math.sqrt(sum(error / (size or 1.0) for error, size in np.sum(norms, axis=0)))
            (noise,) = steps[narrow].noises()
            self._gains.setdefault(noise.layer, {})[noise.kind] = min(max(error / noise.size, LEAST_GAIN), MOST_GAIN)

    def error(self, routine: Routine) -> float:
        """The relative error that it is expected to cause in the outputs. Errors add up as squares."""
        return math.hypot(*(noise.size * self._gain(noise) for noise in routine.noises()))

    def _gain(self, noise: Noise) -> float:
        gains = self._gains.get(noise.layer, {})
        return gains.get(noise.kind) or max(gains.values(), default=1.0)


def _probes(profiler: Profiler, layer: Node, typical_noise: float) -> list[Routine]:
    """For each kind of noise, the candidate whose noise is nearest to what a plan will have."""
    narrow = [routine for routine, _ in sorted(_alone(profiler.timings.get(layer, [])), key=lambda entry: entry[1])]
    narrow = [routine for routine in narrow if routine.noises()]
    narrow.sort(key=lambda routine: round(abs(math.log(routine.noises()[0].size / typical_noise, 4))))
    return list({routine.noises()[0].kind: routine for routine in reversed(narrow)}.values())


def _alone(priced: Iterable[Priced]) -> list[Priced]:
    return [entry for entry in priced if len(entry[0].layers) == 1]


def _frame(profiler: Profiler, steps: Sequence[Routine], outputs: Iterable[tuple[Value, str]]) -> Frame:
    graph, machine = profiler.graph, profiler.machine
    inputs = [(value, FIRST) for value in graph.inputs]
    return Frame(Executable(assemble(steps, inputs, [*outputs], machine, graph.guards, graph.symbols), machine.threads))


def _run(frame: Frame, profiler: Profiler, sample: Sample) -> list[np.ndarray]:
    return frame.run(sample.inputs, None, sample.inherited(profiler.graph))
