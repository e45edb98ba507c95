"""Makes default plans random. Timing decides which plan a user gets, so any must be right."""

import os
import random
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from routine_harness import ISAS, POISON

from stretto import system
from stretto.routines.naive import Naive
from stretto.tuning import catalog as cataloguing
from stretto.tuning import compiler, preparation


@contextmanager
def random_plans(seed, naive_share):
    """Yields options for ``load``. Meanwhile each layer gets a random candidate, in nested graphs too.

    Routines are fitted to caches and to open sizes that may be far from the real ones, and arenas start as NaNs.
    """
    chooser = random.Random(f"plan {seed}")
    options = {"isa": chooser.choice(ISAS[:1] + ISAS), "threads": chooser.choice([1, 2, 2, 3, 4])}
    l2, typical = 1 << chooser.choice([13, 14, 16, 18, 20]), chooser.choice([1, 5, 14, 40, 128])
    unit = chooser.choice([1, 1, 1e-6])  # Conversions cost about a microsecond, so they are free or they count.
    real_host, real_allocate = cataloguing.host, system.allocate

    def priced(catalog, layer):
        own = random.Random(f"{seed} {layer.outputs[0].name}")  # A layer keeps its choice while a case shrinks.
        if own.random() < naive_share and not any(offer.routine is Naive for offer in catalog.offers[layer]):
            return [(catalog.naive(layer), 0.0)]
        routines = [_varied(own, offer, start) for offer in catalog.offers[layer] for start in offer.starts]
        return [(routine, unit * own.random()) for routine in routines if routine]

    def allocate(size):
        block = real_allocate(size)
        block[:] = POISON
        return block

    def host(isa):
        return replace(real_host(isa), l1=l2 // 16, l2=l2, l3=4 * l2)

    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, STRETTO_CACHE=cache),
        mock.patch.object(compiler, "estimated", priced),
        mock.patch.object(cataloguing, "host", host),
        mock.patch.multiple(preparation, TYPICAL_SIZE=typical, TYPICAL_SIDE=typical),
        mock.patch.object(system, "allocate", allocate),
    ):
        yield options


def _varied(chooser, offer, start):
    varied = {name: chooser.choice(values) for name, values in offer.recipe.items() if name != "layout"}
    return offer.make({**start, **varied}) or offer.make(start)
