"""From a graph and a plan, or none, to a program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stretto.codegen.cpu import host
from stretto.errors import InputError, ModelError, PlanError
from stretto.formats.onnx_reader import fingerprint
from stretto.graph import Expr, Graph, Node, Value, dims
from stretto.options import Options
from stretto.passes.pipeline import optimize_graph
from stretto.plan import METADATA_KEY, Plan, Step
from stretto.routines.layout import FIRST
from stretto.routines.routine import Machine, Routine
from stretto.runtime.program import Program
from stretto.signature import TensorInfo, format_shape
from stretto.tuning.assembly import assemble, assumptions, info_of
from stretto.tuning.catalog import Catalog
from stretto.tuning.selection import Priced, Selection, describe, estimated, select

PINNED = "open_inputs"
TYPICAL_SIZE = 128  # Without samples, kernels are chosen for a batch of 1 and this for other open sizes.


def prepare(source: Graph, shapes: Mapping[str, tuple[int, ...]] | None = None) -> Graph:
    """The graph after all passes, with each output listed once and produced by a layer."""
    try:
        graph = optimize_graph(source, shapes)
    except ModelError as error:
        if not shapes:
            raise
        given = ", ".join(f"{name!r} {format_shape(shape)}" for name, shape in shapes.items())
        raise InputError(f"the model cannot take the shapes {given}: {error}") from error
    graph.outputs = list({value.name: value for value in graph.outputs}.values())
    for index, value in enumerate(graph.outputs):
        if value.producer is None:
            graph.outputs[index] = Value(value.name, value.dtype, value.shape)
            graph.nodes.append(Node("Identity", [value], [graph.outputs[index]], name=value.name))
    return graph


def prepare_pinned(source: Graph, sizes: Mapping[str, int]) -> Graph:
    """For just these values of the open sizes. Its program passes other shapes on, instead of refusing them."""
    graph = prepare(source, shapes_at(source, sizes))
    graph.attrs[PINNED] = source.inputs
    return graph


def shapes_at(graph: Graph, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    inputs = (value for value in graph.inputs if value.is_sized)
    return {value.name: tuple(dims.evaluate(size, sizes) for size in value.dims) for value in inputs}


def covers(graph: Graph, sizes: Mapping[str, int]) -> bool:
    """Whether a program for the graph will take these values of the open sizes."""
    guards = assumptions(graph.guards, [value for layer in graph.nodes for value in (*layer.reads, *layer.outputs)])
    return all(
        (size := dims.evaluate(guard.size, sizes)) == 0 or (guard.relation == ">=" and size > 0) for guard in guards
    )


def open_sizes(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The value of each symbol, for inputs of these shapes."""
    return {
        str(size): shapes[value.name][axis] if value.name in shapes else TYPICAL_SIZE if axis else 1
        for value in graph.inputs
        for axis, size in enumerate(value.shape or ())
        if isinstance(size, Expr)
    }


def build(catalog: Catalog, steps: Sequence[Routine]) -> Program:
    graph = catalog.graph
    inputs, outputs = ([(value, FIRST) for value in values] for values in (graph.inputs, graph.outputs))
    program = assemble(steps, inputs, outputs, catalog.machine, graph.guards)
    declared = graph.attrs.get("declared", {})
    if open_inputs := graph.attrs.get(PINNED):
        axes = ((index, axis, size) for index, x in enumerate(open_inputs) for axis, size in enumerate(x.shape or ()))
        program.symbols = [(index, axis) for index, axis, size in axes if isinstance(size, Expr)]
        program.only_sizes = [
            catalog.machine.typical(graph.inputs[index].dims[axis]) for index, axis in program.symbols
        ]
        program.inputs = [*map(info_of, open_inputs)]
        program.outputs = [replace(info, shape=declared.get(info.name)) for info in program.outputs]
    program.inputs = [_with_names(info, declared.get(info.name)) for info in program.inputs]
    program.outputs = [_with_names(info, declared.get(info.name)) for info in program.outputs]
    program.defaults = graph.defaults
    return program


def blank_plan(catalog: Catalog, steps: Sequence[Routine]) -> Plan:
    machine = catalog.machine
    described = tuple(describe(catalog, step) for step in steps)
    return Plan(
        described,
        f"{machine.cpu.model}/{machine.cpu.isa}",
        machine.threads,
        dict(machine.sizes),
        PINNED in catalog.graph.attrs,
    )


def compile_for_shapes(source: Graph, options: Options, shapes: Mapping[str, tuple[int, ...]]) -> Program:
    """With a default plan. Layers are numbered differently under fixed shapes, so ``@`` patterns do not apply."""
    patterns = [pattern for pattern in options.routines if "@" not in pattern]
    catalog = Catalog(prepare(source, shapes), Machine(host(options.isa), options.thread_count), patterns)
    return build(catalog, select(catalog, lambda layer: estimated(catalog, layer)).steps)


def compile_graph(source: Graph, options: Options, plan: Plan | None) -> tuple[Program, Plan, list[str]]:
    """The program, the plan that it really follows, and notices about what of the wanted plan did not apply."""
    notices = []
    try:
        if plan is None and (saved := source.attrs.get("metadata", {}).get(METADATA_KEY)) is not None:
            plan = Plan.from_json(saved)
        if plan and plan.fingerprint and plan.fingerprint != fingerprint(source):
            raise PlanError("the graph or its weights have changed since the plan was made")
    except PlanError as error:
        plan, notices = None, [f"{error}; using the default plan"]
    sizes = {name: (plan.sizes if plan else {}).get(name, size) for name, size in open_sizes(source, {}).items()}
    graph = prepare_pinned(source, sizes) if plan and plan.is_pinned else prepare(source)
    catalog = Catalog(graph, Machine(host(options.isa), options.thread_count, sizes), options.routines)
    if plan is None:
        steps = select(catalog, lambda layer: estimated(catalog, layer)).steps
        return build(catalog, steps), blank_plan(catalog, steps), notices
    steps = follow(catalog, plan).steps
    applied, wanted = blank_plan(catalog, steps), {_choice(step): step for step in plan.steps}
    lost = sum(bool(step.numbers) and _choice(step) not in wanted for step in applied.steps)
    if lost and not options.routines:
        origin = "" if plan.processor == applied.processor else f", as it was tuned for {plan.processor}"
        notices.append(f"{lost} of {len(steps)} steps use defaults instead of the plan{origin}; tune again")
    if not lost and (plan.processor, plan.threads) == (applied.processor, applied.threads):
        applied = replace(plan, steps=tuple(wanted.get(_choice(step), step) for step in applied.steps))
    return build(catalog, steps), replace(applied, fingerprint=plan.fingerprint), notices


def follow(catalog: Catalog, plan: Plan) -> Selection:
    """A saved plan is only a wish: each choice must be one that this machine offers."""
    wishes = {step.values: step for step in plan.steps if step.numbers}
    # Recipes differ with the thread count, but their values are right for any.
    machine = replace(catalog.machine, threads=plan.threads)
    as_tuned = catalog if machine == catalog.machine else Catalog(catalog.graph, machine)

    def candidates(layer: Node) -> list[Priced]:
        others = [(routine, 1 + cost) for routine, cost in estimated(catalog, layer)]
        if not (wish := wishes.get(tuple(value.name for value in layer.outputs))):
            return others
        allowed = {(offer.routine, offer.layers): offer for offer in catalog.offers[layer]}
        for tuned in as_tuned.offers[layer]:
            if (offer := allowed.get((tuned.routine, tuned.layers))) and len(offer.layers) == len(wish.numbers):
                params = {name: _offered(wish.params.get(name), values) for name, values in tuned.recipe.items()}
                is_allowed = any(start.get("layout") == params.get("layout") for start in offer.starts)
                if is_allowed and (routine := offer.make(params)) and str(routine.descriptor) == wish.routine:
                    return [(routine, 0.0), *others]
        if wish.routine.endswith("/naive") and not catalog.is_restricted(layer):
            return [(catalog.naive(layer), 0.0)]
        return others

    return select(catalog, candidates)


def _offered(wish: object, values: Sequence[int | str]) -> int | str:
    return next((value for value in values if value == wish), values[0])


def _choice(step: Step) -> object:
    return step.values, step.routine, repr(sorted(step.params.items()))


def _with_names(info: TensorInfo, declared: Sequence[int | str | None] | None) -> TensorInfo:
    """Open sizes under the names that the model gives them."""
    if info.shape is None or declared is None or len(declared) != len(info.shape):
        return info
    pairs = zip(info.shape, declared)
    return replace(
        info, shape=tuple(name if isinstance(name, str) and not isinstance(n, int) else n for n, name in pairs)
    )
