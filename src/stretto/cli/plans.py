"""Finding a model's saved plan, and summing a plan up."""

from dataclasses import replace

from stretto import Graph, Options, Plan, PlanError
from stretto.cli.display import counted, duration, spans
from stretto.origin import Origin
from stretto.plan import METADATA_KEY
from stretto.plan_store import find_plan


def saved_plan(origin: Origin, graph: Graph) -> Plan | None:
    """The plan stored for a model, else the one in its file. One that no longer applies is a ``PlanError``."""
    from stretto.formats.onnx_reader import fingerprint

    plan = find_plan(digest, Options()) if (digest := origin.digest()) else None
    if plan is None and (text := graph.attrs["metadata"].get(METADATA_KEY)) is not None:
        plan = Plan.from_json(text)
    if plan and plan.fingerprint and plan.fingerprint != fingerprint(graph):
        raise PlanError("the graph or its weights have changed since the plan was made")
    return plan


def target(plan: Plan) -> str:
    sizes = [f"{name}={size}" for name, size in plan.sizes.items()]
    return ", ".join([plan.processor, counted(plan.threads, "thread"), *sizes])


def summary(plan: Plan) -> dict[str, str]:
    facts = {"Tuned for" if plan.fingerprint else "Default plan for": target(plan)}
    if plan.time is not None and plan.default_time is not None:
        gain = f" ({plan.default_time / plan.time:.2f}x)" if plan.time else ""
        facts["Time before"] = f"{duration(plan.default_time)} with the default plan"
        facts["Time after"] = duration(plan.time) + gain
    if plan.error is not None:
        facts["Error"] = f"{plan.error:.1e} relative to the reference"
    facts["Steps"] = str(len([*plan.walk()]))
    if plan.time is not None:
        facts["Steps"] += f", {'' if plan.proven else 'not '}proven the best combination of the timed candidates"
    if naive := [step for step in plan.walk() if step.routine.endswith("/naive")]:
        operators = ", ".join(sorted({step.op for step in naive}))
        holders = [step for step in plan.steps if any(inner in naive for inner in replace(plan, steps=(step,)).walk())]
        numbers = spans(number for step in holders for number in step.numbers)
        facts["Naive steps"] = f"{len(naive)} in NumPy: {operators} (layers {numbers})"
    return facts
