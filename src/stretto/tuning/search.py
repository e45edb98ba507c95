"""The cheapest combination of routines and conversions over a DAG of layers.

Dynamic programming decides the layers from last to first. A state is the set of (value, schema) pairs that the
decided layers demand of the others, so a conversion that several readers share is paid once, and a layer of which
nothing is demanded does not run. No cost may be negative.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from math import inf
from operator import and_, or_
from typing import Any, NamedTuple, TypeAlias

from stretto.errors import PlanError
from stretto.system import cached_property

Pair: TypeAlias = tuple[Hashable, Hashable]
ConversionCost: TypeAlias = Callable[[Any, Any, Any], float]
Demands: TypeAlias = frozenset[int]  # Numbered pairs, because values and schemas may be slow to hash.

RIVALS = 12  # Only this many of the cheapest states may dominate others, which keeps pruning linear.


@dataclass(frozen=True, eq=False)
class Choice:
    """One way to produce the outputs of a layer. It covers earlier layers too if it reads their inputs.

    ``reads`` and ``writes`` hold (value, schema) pairs. All choices of a layer write the same values.
    """

    reads: tuple[Pair, ...]
    writes: tuple[Pair, ...]
    cost: float
    payload: Any = None
    covers: int = 1


@dataclass(frozen=True)
class Conversion:
    """A copy of a value, from the schema in which it was produced to another."""

    value: Hashable
    source: Hashable
    target: Hashable
    cost: float


@dataclass(frozen=True)
class Solution:
    """Steps in order of execution. ``proven`` says that nothing is cheaper."""

    steps: list[Choice | Conversion]
    cost: float
    proven: bool


def search(
    layers: Sequence[Sequence[Choice]],
    given: Mapping[Any, Hashable],
    wanted: Sequence[Pair],
    conversion_cost: ConversionCost,
    max_states: int = 1024,
) -> Solution:
    """The cheapest way from ``given`` to ``wanted`` through ``layers``, which are in topological order.

    Beyond ``max_states`` only the most promising states are kept. The result is then not proven, but is still no
    worse than ``greedy``.
    """
    problem = _Problem(layers, given, wanted, conversion_cost)
    chosen, proven = _Search(problem, max_states).run()
    solutions = [] if chosen is None else [problem.schedule(chosen, proven)]
    if not proven:
        solutions.append(problem.schedule(problem.own_cheapest(), proven=False))
    best = min(solutions, key=lambda solution: solution.cost, default=None)
    if best is None or best.cost == inf:
        raise PlanError(
            "no combination of the allowed routines fits together: some values cannot be converted"
            + ("" if proven else f" (the search was limited to {max_states} states)")
        )
    return best


def greedy(
    layers: Sequence[Sequence[Choice]],
    given: Mapping[Any, Hashable],
    wanted: Sequence[Pair],
    conversion_cost: ConversionCost,
) -> Solution:
    """The baseline: each layer takes its cheapest choice that covers no other, whatever conversions that needs."""
    problem = _Problem(layers, given, wanted, conversion_cost)
    solution = problem.schedule(problem.own_cheapest(), proven=False)
    if solution.cost == inf:
        raise PlanError("the layers' own fastest routines do not fit together: some values cannot be converted")
    return solution


class _Problem:
    """The layers without their impossible choices, and where each value can come from."""

    def __init__(
        self,
        layers: Sequence[Sequence[Choice]],
        given: Mapping[Any, Hashable],
        wanted: Sequence[Pair],
        conversion_cost: ConversionCost,
    ) -> None:
        self.given = given
        self.wanted = wanted
        self.convert = cache(
            lambda value, source, target: 0.0 if source == target else conversion_cost(value, source, target)
        )
        self.sources: dict[Hashable, set[Hashable]] = defaultdict(set, {v: {schema} for v, schema in given.items()})
        self.producer: dict[Hashable, int] = {}
        self.layers: list[list[Choice]] = []
        for layer, choices in enumerate(layers):
            self.layers.append([c for c in choices if c.cost < inf and all(map(self.is_obtainable, c.reads))])
            for choice in self.layers[layer]:
                for value, schema in choice.writes:
                    self.sources[value].add(schema)
                    self.producer[value] = layer
        for value, schema in wanted:
            if not self.is_obtainable((value, schema)):
                raise PlanError(f"the allowed routines cannot produce {value} as {schema}")

    def is_obtainable(self, pair: Pair) -> bool:
        value, schema = pair
        return any(self.convert(value, source, schema) < inf for source in self.sources[value])

    def producers(self, pairs: Iterable[Pair]) -> set[int]:
        return {self.producer[value] for value, _ in pairs if value in self.producer}

    def baseline(self, layer: int) -> Choice:
        return min(self.layers[layer], key=lambda choice: (choice.covers, choice.cost))

    def own_cheapest(self) -> dict[int, Choice]:
        chosen = {}
        needed = self.producers(self.wanted)
        for layer in reversed(range(len(self.layers))):
            if layer in needed:
                chosen[layer] = self.baseline(layer)
                needed |= self.producers(chosen[layer].reads)
        return chosen

    def schedule(self, chosen: Mapping[int, Choice], proven: bool) -> Solution:
        steps: list[Choice | Conversion] = []
        produced = dict(self.given)
        converted: set[Pair] = set()

        def provide(pairs: Iterable[Pair]) -> None:
            for value, schema in pairs:
                if schema != (source := produced[value]) and (value, schema) not in converted:
                    converted.add((value, schema))
                    steps.append(Conversion(value, source, schema, self.convert(value, source, schema)))

        for layer in sorted(chosen):
            provide(chosen[layer].reads)
            steps.append(chosen[layer])
            produced.update(chosen[layer].writes)
        provide(self.wanted)
        return Solution(steps, sum(step.cost for step in steps), proven)


class _Path(NamedTuple):
    """The cheapest known way to a state. ``trail`` links (layer, choice, earlier trail)."""

    cost: float
    trail: tuple | None


_States: TypeAlias = dict[Demands, _Path]


class _Search:
    def __init__(self, problem: _Problem, max_states: int) -> None:
        self.problem = problem
        self.max_states = max_states
        self.layers = [_undominated(choices) for choices in problem.layers]
        self.order = _decision_order([problem.producers(p for c in cs for p in c.reads) for cs in self.layers])

        # Pairs that exist whatever is chosen cost a reader nothing, and stay out of the states.
        self.free = {*problem.wanted, *problem.given.items()}
        self.wanted_of: dict[int, list[Pair]] = defaultdict(list)
        for value, schema in dict.fromkeys(problem.wanted):
            if value in problem.producer:
                self.wanted_of[problem.producer[value]].append((value, schema))

        last_reader = {p: layer for layer in self.order for c in self.layers[layer] for p in c.reads}
        written = (pair for choices in self.layers for choice in choices for pair in choice.writes)
        self.pairs = [pair for pair in dict.fromkeys([*last_reader, *written]) if pair not in self.free]
        self.numbers = {pair: number for number, pair in enumerate(self.pairs)}
        self.supplier = [problem.producer.get(value, -1) for value, _ in self.pairs]
        self.supplied_by: dict[int, set[int]] = defaultdict(set)
        self.settled_by: dict[int, set[int]] = defaultdict(set)
        self.dearest_conversion = cache(self._dearest_conversion)
        self.regret = cache(self._regret)
        for number, pair in enumerate(self.pairs):
            self.supplied_by[self.supplier[number]].add(number)
            if pair in last_reader and len(problem.sources[pair[0]]) == 1:
                self.settled_by[last_reader[pair]].add(number)

    def run(self) -> tuple[dict[int, Choice] | None, bool]:
        """The choice of each layer that runs, if a way was found, and whether the search was exhaustive."""
        states: _States = {frozenset(): _Path(0.0, None)}
        proven = True
        for layer in self.order:
            states = self.without_dominated(self.settle(self.decide(states, layer), layer))
            if len(states) > self.max_states:
                states, proven = self.most_promising(states), False
        if not states:
            return None, proven
        chosen = {}
        trail = states[frozenset()].trail
        while trail:
            layer, choice, trail = trail
            chosen[layer] = choice
        return chosen, proven

    def numbered(self, pairs: Iterable[Pair]) -> Demands:
        return frozenset(self.numbers[pair] for pair in pairs if pair not in self.free)

    def decide(self, states: _States, layer: int) -> _States:
        """Replace the demands on a layer by those of each of its choices."""

        @cache
        def ways_to_meet(demands: Demands) -> dict[Demands, tuple[float, Choice]]:
            pairs = [self.pairs[number] for number in demands] + self.wanted_of[layer]
            ways: dict[Demands, tuple[float, Choice]] = {}
            for choice in self.layers[layer]:
                source, reads = dict(choice.writes), self.numbered(choice.reads)
                cost = choice.cost + sum(self.problem.convert(value, source[value], schema) for value, schema in pairs)
                if cost < (ways[reads][0] if reads in ways else inf):
                    ways[reads] = cost, choice
            return ways

        following: _States = {}
        for state, path in states.items():
            demands = state & self.supplied_by[layer]
            if not demands and not self.wanted_of[layer]:
                _offer(following, state, path.cost, path.trail)
                continue
            others = state - demands
            for reads, (cost, choice) in ways_to_meet(demands).items():
                _offer(following, others | reads, path.cost + cost, (layer, choice, path.trail))
        return following

    def settle(self, states: _States, layer: int) -> _States:
        """Pay for conversions that have one possible source and no reader left, so that states merge early."""
        if not (due := self.settled_by[layer]):
            return states

        @cache
        def settlement(demands: Demands) -> tuple[float, Demands]:
            pairs = [self.pairs[number] for number in demands]
            sources = [(value, source) for value, _ in pairs for source in self.problem.sources[value]]
            return sum(map(self.dearest_conversion, demands)), self.numbered(sources)

        following: _States = {}
        for state, path in states.items():
            cost, sources = settlement(state & due)
            _offer(following, (state - due) | sources, path.cost + cost, path.trail)
        return following

    def without_dominated(self, states: _States) -> _States:
        """Drop each state for which a cheaper one could copy the remaining choices and still cost no more."""
        kept: _States = {}
        rivals: list[tuple[Demands, float]] = []
        for state, path in sorted(states.items(), key=lambda item: (item[1].cost, len(item[0]))):
            if not any(self.can_follow(rival, state, path.cost - cost) for rival, cost in rivals):
                kept[state] = path
                if len(rivals) < RIVALS:
                    rivals.append((state, path.cost))
        return kept

    def can_follow(self, rival: Demands, state: Demands, budget: float) -> bool:
        """Whether any choices that meet ``state`` also meet ``rival``, with conversions for at most ``budget``."""
        extra = rival - state
        if sum(map(self.dearest_conversion, extra)) > budget:
            return False
        suppliers = (self.supplier[number] for number in extra)
        return all(layer < 0 or self.wanted_of[layer] or state & self.supplied_by[layer] for layer in suppliers)

    def most_promising(self, states: _States) -> _States:
        """Rank by the cost so far plus an estimate of the rest, or states that put work off would always win."""
        ancestry, costs = self.baseline_work
        pending = {state: reduce(or_, (ancestry[self.supplier[n]] for n in state), 0) for state in states}
        common = reduce(and_, pending.values())

        @cache
        def work(layers: int) -> float:
            total = 0.0
            while layers:
                layer = layers.bit_length() - 1
                total, layers = total + costs[layer], layers ^ (1 << layer)
            return total

        def estimate(state: Demands) -> float:
            return states[state].cost + work(pending[state] ^ common) + sum(map(self.regret, state))

        return {state: states[state] for state in heapq.nsmallest(self.max_states, states, key=estimate)}

    @cached_property
    def baseline_work(self) -> tuple[dict[int, int], dict[int, float]]:
        """Under the greedy choices: the layers that each layer needs, itself included, as bits; and their costs."""
        ancestry, costs = {-1: 0}, {}
        for layer, choices in enumerate(self.layers):
            if choices:
                choice = self.problem.baseline(layer)
                ancestry[layer] = reduce(or_, (ancestry[p] for p in self.problem.producers(choice.reads)), 1 << layer)
                costs[layer] = choice.cost
        return ancestry, costs

    def _dearest_conversion(self, number: int) -> float:
        value, schema = self.pairs[number]
        return max(self.problem.convert(value, source, schema) for source in self.problem.sources[value])

    def _regret(self, number: int) -> float:
        """What its schema adds to the cost of producing a value."""
        if self.supplier[number] < 0:
            return self.dearest_conversion(number)
        value, schema = self.pairs[number]
        choices = self.layers[self.supplier[number]]
        delivered = min(c.cost + self.problem.convert(value, dict(c.writes)[value], schema) for c in choices)
        return delivered - min(choice.cost for choice in choices)


def _offer(states: _States, state: Demands, cost: float, trail: tuple | None) -> None:
    if (known := states.get(state)) is None or cost < known.cost:
        states[state] = _Path(cost, trail)


def _undominated(choices: Sequence[Choice]) -> list[Choice]:
    """Without choices that write the same as a cheaper one and read at least as much."""
    kept = []
    cheaper: dict[frozenset[Pair], list[frozenset[Pair]]] = defaultdict(list)
    for choice in sorted(choices, key=lambda choice: choice.cost):
        reads, rivals = frozenset(choice.reads), cheaper[frozenset(choice.writes)]
        if not any(rival <= reads for rival in rivals):
            rivals.append(reads)
            kept.append(choice)
    return kept


def _decision_order(producers: Sequence[set[int]]) -> list[int]:
    """Last layer first, except that a tree of layers which shares nothing directly follows its readers.

    Exporters put such side branches far ahead of their use, where each would multiply the states in between.
    """
    readers = [0] * len(producers)
    for earlier in producers:
        for layer in earlier:
            readers[layer] += 1
    tree_size: list[float] = []
    for earlier in producers:
        tree_size.append(1 + sum(tree_size[layer] if readers[layer] == 1 else inf for layer in earlier))

    order = []
    ready = sorted((tree_size[layer], -layer) for layer, count in enumerate(readers) if not count)
    while ready:
        order.append(-heapq.heappop(ready)[1])
        for layer in producers[order[-1]]:
            readers[layer] -= 1
            if not readers[layer]:
                heapq.heappush(ready, (tree_size[layer], -layer))
    return order
