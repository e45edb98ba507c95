"""Time forward plus backward against PyTorch's eager mode, compare the gradients, and show what mirroring saves.

    pip install torch timm transformers
    python gradients.py resnet50 minilm [--threads 2] [--time-budget 60]        # after zoo.py

The gradient is taken by the `inputs` (for minilm, the embedded words), by all `weights`, or for a `step` of SGD that
updates all weights in place. PyTorch gets batch norms folded, as they are in the ONNX file, and the faster of its two
memory formats. Engines take turns, and a time is the median over changing samples. An error is ||g - ref|| / ||ref||
over all gradients of a sample; the median and the worst over the samples are given. Without a time budget, Stretto
uses default plans.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from race import ZOO, Feed, feeds

import stretto
from stretto.graph import Graph
from stretto.passes import GraphBuilder, gradient

MODES, RATE = ("inputs", "weights", "step"), 1e-9
Run = Callable[[Feed], list]


def torch_modules(name: str) -> list[torch.nn.Module]:
    if name == "minilm":
        from transformers import AutoModel

        module = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False).eval()
        module.embeddings.word_embeddings.padding_idx = None  # It would leave out the gradient of the padding's row.
        return [module]
    import timm
    from torch.fx.experimental.optimization import fuse

    module = fuse(timm.create_model("resnet50.a1_in1k", pretrained=True, exportable=True).eval())
    return [module, copy.deepcopy(module).to(memory_format=torch.channels_last)]


def twins(graph: Graph, module: torch.nn.Module) -> list[tuple[str, bool]]:
    """For each of the module's parameters, the graph's weight with that content, and whether it is transposed."""
    weights = [value for value in graph.values() if value.constant is not None]

    def twin(array: np.ndarray) -> tuple[str, bool]:
        forms = ((value, form) for value in weights for form in (array, array.T) if value.shape == form.shape)
        return next((value.name, form is not array) for value, form in forms if is_close(value.constant, form))

    def is_close(a: np.ndarray, b: np.ndarray) -> bool:
        return np.allclose(a.flat[:64], b.flat[:64], 1e-4, 1e-6)

    return [twin(parameter.detach().numpy()) for parameter in module.parameters()]


def eager(module: torch.nn.Module, mode: str) -> Run:
    parameters = list(module.parameters())
    optimizer = torch.optim.SGD(parameters, RATE)

    def run(feed: Feed) -> list:
        module.requires_grad_(mode != "inputs")
        tensors = {name: torch.from_numpy(array) for name, array in feed.items()}
        seed = tensors.pop("seed")
        if "image" in tensors:
            y = module(x := tensors["image"].to(parameters[0].dtype).requires_grad_(mode == "inputs"))
        elif mode == "inputs":
            x = module.embeddings.word_embeddings(tensors.pop("input_ids")).requires_grad_()
            y = module(inputs_embeds=x, **tensors)[0]
        else:
            y = module(**tensors)[0]
        if mode != "step":
            return [
                g.numpy() for g in torch.autograd.grad(y, [x] if mode == "inputs" else parameters, seed.to(y.dtype))
            ]
        optimizer.zero_grad()
        y.backward(seed)
        optimizer.step()
        return []

    return run


def backward_graph(graph: Graph, weights: Sequence[str], mode: str, keep: Sequence = (), **options: object) -> Graph:
    x, y = graph.inputs[0], graph.outputs[0]
    x = x if x.dtype == np.float32 else next(node.output for node in graph.consumers()[x] if node.op == "Gather")
    backward = gradient(graph, [y], [x] if mode == "inputs" else weights, ["seed"], keep=[y, *keep], **options)
    if mode != "step":
        return backward
    b = GraphBuilder(backward)
    for name in weights:
        b.assign(b[name], b[name] - RATE * b[f"{name}_grad"])
    return b.graph(y.name)


def race(runs: list[Run], samples: list[Feed], rounds: int) -> list[float]:
    """Milliseconds a call."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, own in zip(runs, times):
            run(samples[-1])  # By its end, the other engine's threads have stopped spinning.
            for feed in samples:
                began = time.perf_counter()
                run(feed)
                own.append(time.perf_counter() - began)
    return [1e3 * statistics.median(own) for own in times]


def errors(run: Run, reference: Run, samples: list[Feed]) -> str:
    def error(results: list, expected: list) -> float:
        gap = sum(np.square(a - b).sum(dtype=np.float64) for a, b in zip(results, expected, strict=True))
        return np.sqrt(gap / sum(np.square(b).sum(dtype=np.float64) for b in expected))

    found = [error(run(feed), reference(feed)) for feed in samples]
    return f"{statistics.median(found):.0e}, {max(found):.0e}"


def gradients_of(model: stretto.Model, turned: Sequence[bool]) -> Run:
    """In the shapes that PyTorch gives them."""
    return lambda feed: [g.T if is_turned else g for g, is_turned in zip(model.run(feed).values(), turned)]


def on_same_sides(module: torch.nn.Module, mode: str, rectified: Run) -> Run:
    """PyTorch, where each ReLU passes and each max pool picks the elements that it does in Stretto."""
    module, pending, taken = copy.deepcopy(module), [], []

    def rectify(layer: torch.nn.Module, inputs: tuple, _: torch.Tensor) -> torch.Tensor:
        taken[:] = [torch.from_numpy(pending.pop(0))]
        return inputs[0] * (taken[0] > 0)

    def pool(layer: torch.nn.Module, inputs: tuple, y: torch.Tensor) -> torch.Tensor:
        window = layer.kernel_size, layer.stride, layer.padding
        _, winners = torch.nn.functional.max_pool2d(taken[0], *window, return_indices=True)
        return inputs[0].flatten(2).gather(2, winners.flatten(2)).view_as(y)

    for layer in module.modules():
        if hook := {torch.nn.ReLU: rectify, torch.nn.MaxPool2d: pool}.get(type(layer)):
            layer.inplace = False
            layer.register_forward_hook(hook)

    def run(feed: Feed) -> list:
        pending[:] = rectified(feed)
        return eager(module, mode)(feed)

    return run


def measure(name: str, args: argparse.Namespace) -> None:
    graph, modules, rng = stretto.read(ZOO / name / "model.onnx"), torch_modules(name), np.random.default_rng(0)
    samples, (weights, turned) = feeds(ZOO / name / "evaluation.npz", args.samples), zip(*twins(graph, modules[0]))
    (y,) = stretto.load(graph).run(samples[0]).values()
    samples = [feed | {"seed": rng.standard_normal(y.shape, np.float32)} for feed in samples]

    def compiled(mode: str, **options: object) -> stretto.Model:
        backward = backward_graph(graph, weights, mode, **options)
        if args.time_budget:
            return stretto.tune(backward, samples[:2], threads=args.threads, time_budget=args.time_budget)
        return stretto.load(backward, threads=args.threads)

    for mode in args.times:
        model = compiled(mode)
        ours, *theirs = race([model.run, *(eager(module, mode) for module in modules)], samples[:4], args.rounds)
        naive = sum(step.routine.endswith("naive") for step in model.plan.steps)
        print(f"{name}, {mode}: PyTorch {min(theirs):.1f} ms, Stretto {ours:.1f} ms with {naive} naive steps")
    for mode in args.errors:
        relus = [node.output.name for node in graph.nodes if node.op == "Relu"]
        model = compiled(mode, keep=relus)
        ours, single = gradients_of(model, turned if mode == "weights" else [False]), eager(modules[0], mode)
        double = eager(copy.deepcopy(modules[0]).double(), mode)
        pairs = {"to PyTorch": (ours, single), "to float64": (ours, double), "PyTorch to float64": (single, double)}
        if relus:
            aligned = on_same_sides(modules[0], mode, lambda feed: [*map(model.run(feed).get, relus)])
            pairs["to PyTorch on the same sides"] = ours, aligned
        print(f"{name}, {mode}:", "; ".join(f"{label} {errors(*pair, samples)}" for label, pair in pairs.items()))
    if args.mirror:
        sums = [node for node in graph.nodes if node.op == "Add" and all(x.producer for x in node.reads)]
        kept = {node.name for node in sums if "attention" not in node.name}  # The ends of the residual blocks.
        models = [compiled("inputs", mirror_fun=choice) for choice in (None, lambda node: node.name not in kept)]
        runs = [gradients_of(model, [False]) for model in models]
        for label, model, time_taken in zip(("plain", "mirrored"), models, race(runs, samples[:4], args.rounds)):
            print(f"{name}, {label}: arena {model._program.arena_bytes / 1e6:.1f} MB, {time_taken:.1f} ms")
        print(f"{name}, mirrored to plain: {errors(*runs, samples)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=["resnet50", "minilm"])
    parser.add_argument("--times", nargs="*", default=MODES, choices=MODES)
    parser.add_argument("--errors", nargs="*", default=MODES[:2], choices=MODES[:2])
    parser.add_argument("--mirror", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--time-budget", type=float)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    for name in args.models:
        measure(name, args)


if __name__ == "__main__":
    main()
