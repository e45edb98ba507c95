"""``stretto export``."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

import stretto
from stretto.cli import arguments
from stretto.cli.display import counted, show_facts
from stretto.cli.shared import with_model
from stretto.origin import Origin


@with_model()
def export(
    origin: Origin,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")],
    target: Annotated[
        str | None, typer.Option(help="aarch64-linux-gnu or x86_64-linux-gnu. By default, this very processor.")
    ] = None,
    features: Annotated[
        list[str] | None, typer.Option(help="What the target has beyond its baseline, as in dotprod,i8mm,fp16.")
    ] = None,
    shapes: arguments.Shapes = None,
    samples: Annotated[Path | None, typer.Option(help="Take open sizes from the first of these inputs.")] = None,
    name: Annotated[str | None, typer.Option(help="For the files and functions. By default, from the model's.")] = None,
    threads: Annotated[
        int | None, typer.Option(help="How many threads to plan for. By default one for each core, or 4 for a target.")
    ] = None,
    isa: arguments.Isa = None,
    routines: arguments.Routines = None,
) -> None:
    """Write a model as an object file, weights and a C header."""
    exported = stretto.export(
        origin,
        output,
        target=target,
        features=[word.strip() for item in features or () for word in item.split(",")],
        shapes=arguments.parse_shapes(shapes, origin.read()) if shapes else None,
        samples=samples,
        name=name,
        threads=threads,
        isa=isa,
        routines=routines or (),
    )
    plan, files = exported.plan, {"Header": exported.header, "Object": exported.object, "Weights": exported.weights}
    narrow = Counter(step.narrow_type for step in plan.steps if step.narrow_type)
    show_facts(
        {
            **{kind: f"{path} ({counted(path.stat().st_size, 'byte')})" for kind, path in files.items()},
            "Functions": ", ".join(f"{exported.prefix}_{verb}" for verb in ("create", "run", "destroy")),
            "Plan": ", ".join([counted(len(plan.steps), "step"), *(f"{n} in {dtype}" for dtype, n in narrow.items())]),
        }
    )
