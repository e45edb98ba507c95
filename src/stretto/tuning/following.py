"""From a saved plan to steps. A plan is only a wish: each choice must be one that this machine offers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from stretto.graph import Node
from stretto.plan import Plan, Step
from stretto.routines.forward import STORES
from stretto.routines.routine import Noise, Routine
from stretto.tuning.catalog import Catalog, Offer
from stretto.tuning.selection import Priced, Selection, estimated, select
from stretto.tuning.storage import storing

DEFAULT_COST = 1.0
WIDENING_COST = 10.0  # For a layer that was narrow. No number of default steps that one chain saves is worth that.


def follow(catalog: Catalog, plan: Plan) -> Selection:
    return select(catalog, _Follower(catalog, plan).candidates)


class _Follower:
    """Where a narrow routine is missing, another stands in if it has the same type, and adds no more noise of the
    same kind to any layer. The plan's error is then expected to be no larger."""

    def __init__(self, catalog: Catalog, plan: Plan) -> None:
        self.catalog, self.plan = catalog, plan
        self.wishes = {step.values: step for step in plan.steps if step.numbers}
        self.rounding = {value: step for step in plan.steps for value in step.noises}
        # Recipes differ with the thread count, but their values are right for any.
        machine = replace(catalog.machine, threads=plan.threads)
        offered = [*catalog.screen.plugins.values()]
        self.as_tuned = catalog if machine == catalog.machine else Catalog(catalog.graph, machine, (), offered)

    def candidates(self, layer: Node) -> list[Priced]:
        catalog, wish = self.catalog, self.wishes.get(tuple(value.name for value in layer.outputs))
        stores = wish.params.get(STORES) if wish and catalog.may_store_narrow(layer) else None
        others = [(routine, self._cost(routine, seconds)) for routine, seconds in estimated(catalog, layer)]
        if wish and (routine := self._as_wished(layer, wish)):
            return [(storing(routine, stores), 0.0), *others]
        if wish and wish.routine.endswith("/naive") and not catalog.is_restricted(layer):
            return [(catalog.naive(layer), 0.0)]
        stand_ins = (storing(routine, stores) for routine in self._stand_ins(layer, wish))
        return [*((routine, self._cost(routine, routine.busy_seconds())) for routine in stand_ins), *others]

    def _as_wished(self, layer: Node, wish: Step) -> Routine | None:
        allowed = {(offer.routine, offer.layers): offer for offer in self.catalog.offers[layer]}
        for tuned in self.as_tuned.offers[layer]:
            if (offer := allowed.get((tuned.routine, tuned.layers))) and len(offer.layers) == len(wish.numbers):
                routine = _nearest(offer, tuned, wish)
                if routine and str(routine.descriptor) == wish.routine and self._rounds_alike(routine, wish):
                    return routine
        return None

    def _rounds_alike(self, routine: Routine, wish: Step) -> bool:
        if routine.plugin:  # No other parameters have been checked.
            return all(wish.params.get(name, 0) == value for name, value in routine.params.items())
        if routine.is_narrow() and self.plan.processor == routine.cpu.name:
            return routine.params.get("depth") == wish.params.get("depth")
        return self._is_within_plan(routine)

    def _stand_ins(self, layer: Node, wish: Step | None) -> Iterator[Routine]:
        for offer in self.catalog.offers[layer]:
            if offer.routine.is_narrow() and not offer.screen and self._narrow_layers(offer.layers):
                made = [*([_nearest(offer, offer, wish)] if wish else []), *offer.defaults()]
                yield from [routine for routine in made if routine and self._is_within_plan(routine)][:1]

    def _is_within_plan(self, routine: Routine) -> bool:
        def is_granted(noise: Noise) -> bool:
            step = self.rounding.get(name := noise.layer.output.name)
            if step is None or step.narrow_type != routine.narrow_type:
                return False
            kind, size = step.noises[name]
            return noise.kind == kind and noise.size <= size

        return all(map(is_granted, routine.noises()))

    def _cost(self, routine: Routine, seconds: float) -> float:
        widened = max(0, self._narrow_layers(routine.layers) - len(routine.noises()))
        return DEFAULT_COST + WIDENING_COST * widened + seconds

    def _narrow_layers(self, layers: Sequence[Node]) -> int:
        return sum(value.name in self.rounding for layer in layers for value in layer.outputs)


def _nearest(offer: Offer, tuned: Offer, wish: Step) -> Routine | None:
    """With each parameter as wished if that is in the recipe, and else as first guessed."""
    wanted = wish.params
    params = {
        name: next((v for v in values if v == wanted.get(name)), values[0]) for name, values in tuned.recipe.items()
    }
    return offer.make(params) if any(start.get("layout") == params.get("layout") for start in offer.starts) else None
