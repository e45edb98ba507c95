import random
from functools import cache
from math import inf

import pytest

from stretto.errors import PlanError
from stretto.tuning.search import Choice, Conversion, greedy, search


def choice(reads, writes, cost, covers=1):
    """Pairs are spelled "value:schema"."""
    reads, writes = (tuple(tuple(pair.split(":")) for pair in text.split()) for text in (reads, writes))
    return Choice(reads, writes, cost, covers=covers)


def unit_cost(value, source, target):
    return 1


def random_problem(seed, size, impossible=0.0):
    rng = random.Random(seed)
    schemas = "abc"[: rng.randint(2, 3)]
    given = {"x": rng.choice(schemas), "y": rng.choice(schemas)}
    values, inputs_of, layers = list(given), {}, []
    for layer in range(size):
        inputs = rng.choices(values[-rng.choice([2, 4, 100]) :], k=rng.choice([0, 1, 1, 1, 2, 2, 3]))
        outputs = [(layer, slot) for slot in range(rng.choice([1, 1, 1, 2]))]
        choices = []
        for index in range(rng.randint(1, 4)):
            reads, covers = inputs, 1
            while index and rng.random() < 0.4 and (inner := [value for value in reads if value in inputs_of]):
                covered = rng.choice(inner)
                reads, covers = [value for value in reads if value != covered] + inputs_of[covered], covers + 1
            pairs = (tuple((value, rng.choice(schemas)) for value in side) for side in (reads, outputs))
            choices.append(Choice(*pairs, rng.randint(0, 12 * covers), covers=covers))
        layers.append(choices)
        values += outputs
        inputs_of |= dict.fromkeys(outputs, inputs)
    wanted = [(value, rng.choice(schemas)) for value in [values[-1], *rng.choices(values, k=rng.randint(0, 3))]]

    @cache
    def conversion_cost(*key):
        rng = random.Random(repr((seed, key)))
        return inf if rng.random() < impossible else rng.randint(0, 8)

    return layers, given, wanted, conversion_cost


def brute_force(layers, given, wanted, conversion_cost):
    def best(remaining, demanded, chosen):
        if not remaining:
            source = given | {value: schema for c in chosen for value, schema in c.writes}
            conversions = (conversion_cost(v, source[v], schema) for v, schema in demanded if schema != source[v])
            return sum(c.cost for c in chosen) + sum(conversions)
        *earlier, choices = remaining
        if dict(choices[0].writes).keys().isdisjoint(value for value, _ in demanded):
            return best(earlier, demanded, chosen)
        return min(best(earlier, demanded | set(c.reads), [*chosen, c]) for c in choices)

    return best(layers, set(wanted), [])


def assert_valid(solution, layers, given, wanted, conversion_cost):
    produced, available = dict(given), set(given.items())
    for index, step in enumerate(solution.steps):
        if isinstance(step, Conversion):
            pair = step.value, step.target
            assert produced[step.value] == step.source and pair not in available
            assert step.cost == conversion_cost(step.value, step.source, step.target)
            assert pair in next((s.reads for s in solution.steps[index:] if isinstance(s, Choice)), wanted)
            available.add(pair)
        else:
            assert available >= set(step.reads) and produced.keys().isdisjoint(dict(step.writes))
            produced.update(step.writes)
            available.update(step.writes)
    assert available >= set(wanted)
    assert solution.cost == sum(step.cost for step in solution.steps) < inf


def network(inputs_of, seed=0, given=("x",)):
    """Each layer runs wholly in one of two schemas, at costs close enough that neither is always right."""
    rng = random.Random(seed)
    layers = [
        [Choice(tuple((v, s) for v in inputs), ((output, s),), rng.randint(10, 14)) for s in "ab" for _ in range(3)]
        for output, inputs in inputs_of.items()
    ]
    return layers, dict.fromkeys(given, "a"), [(list(inputs_of)[-1], "a")], unit_cost


def transformer(blocks):
    inputs_of = {"mask": ["ids"]} | {("bias", block): [] for block in range(blocks)}
    x = "x"
    for b in range(blocks):
        inputs_of |= {(name, b): [x] for name in "qkv"}
        inputs_of["scores", b] = [("q", b), ("k", b), ("bias", b), ("past", b), "mask"]
        inputs_of["mixed", b] = [("scores", b), ("v", b)]
        inputs_of["sum", b] = [("mixed", b), x]
        inputs_of["up", b] = [("sum", b)]
        inputs_of["down", b] = [("up", b)]
        inputs_of[x := ("out", b)] = [("down", b), ("sum", b)]
    return network(inputs_of, given=["x", "ids", *(("past", block) for block in range(blocks))])


def u_net(depth):
    down = {level: [level - 1 if level else "x"] for level in range(depth + 1)}
    return network(down | {depth + 1 + step: [depth + step, depth - 1 - step] for step in range(depth)})


def dense_net(depth):
    inputs_of = {}
    for layer in range(depth):
        inputs_of["concat", layer] = ["x", *(("conv", earlier) for earlier in range(layer))]
        inputs_of["conv", layer] = [("concat", layer)]
    return network(inputs_of)


@pytest.mark.parametrize("impossible", [0.0, 0.25])
def test_equals_brute_force(impossible):
    for seed in range(500):
        problem = random_problem(seed, 3 + seed % 8, impossible)
        expected = brute_force(*problem)
        if expected == inf:
            with pytest.raises(PlanError):
                search(*problem)
        else:
            solution = search(*problem)
            assert (solution.cost, solution.proven) == (expected, True), seed
            assert_valid(solution, *problem)


@pytest.mark.parametrize("max_states", [1, 4])
def test_a_bounded_search_is_valid_and_no_worse_than_greedy(max_states):
    unproven = 0
    for seed in range(40):
        problem = random_problem(seed, 25)
        bounded, baseline, exact = search(*problem, max_states), greedy(*problem), search(*problem)
        assert_valid(bounded, *problem)
        assert_valid(baseline, *problem)
        assert exact.cost <= bounded.cost <= baseline.cost
        assert not bounded.proven or bounded.cost == exact.cost
        unproven += not bounded.proven
    assert unproven


def test_a_bounded_search_counts_the_work_that_a_state_puts_off():
    fused = choice("x:a", "z:a", 8, covers=2)
    layers = [[choice("x:a", "y:a", 10)], [choice("y:a", "z:a", 1), fused]]
    assert search(layers, {"x": "a"}, [("z", "a")], unit_cost, max_states=1).steps == [fused]


def test_readers_share_a_conversion():
    layers = [[choice("x:a", f"{name}:a", 3), choice("x:b", f"{name}:a", 1)] for name in "yz"]
    solution = search(layers, {"x": "a"}, [("y", "a"), ("z", "a")], lambda *_: 3)
    assert solution.steps == [Conversion("x", "a", "b", 3), layers[0][1], layers[1][1]]


def test_overlapping_choices_recompute_a_layer():
    readers = [[choice("y:a", f"{name}:a", 2), choice("x:a", f"{name}:a", 3, covers=2)] for name in "pq"]
    problem = [[choice("x:a", "y:a", 5)], *readers], {"x": "a"}, [("p", "a"), ("q", "a")], unit_cost
    assert search(*problem).steps == [readers[0][1], readers[1][1]]
    assert greedy(*problem).cost == 9


def test_greedy_ignores_conversions_and_wider_choices():
    choices = [choice("x:a", "y:a", 3), choice("x:b", "y:b", 2), choice("x:a", "y:a", 1, covers=2)]
    solution = greedy([choices], {"x": "a"}, [("y", "a")], unit_cost)
    assert solution.steps == [Conversion("x", "a", "b", 1), choices[1], Conversion("y", "b", "a", 1)]


@pytest.mark.parametrize("solve", [search, greedy])
@pytest.mark.parametrize("choices", [[], [choice("x:a", "y:a", inf)], [choice("x:b", "y:a", 1)]])
def test_an_unobtainable_output_is_named(solve, choices):
    with pytest.raises(PlanError, match="cannot produce y as a"):
        solve([choices], {"x": "a"}, [("y", "a")], lambda *_: inf)


@pytest.mark.parametrize(("build", "size"), [(transformer, 24), (u_net, 8), (dense_net, 48), (transformer, 500)])
def test_common_architectures_stay_exact(build, size):
    problem = build(size)
    solution = search(*problem)
    assert solution.proven
    assert solution.cost < greedy(*problem).cost
    assert_valid(solution, *problem)
