"""What shape rules may ask and assume about sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import zip_longest

import numpy as np

from stretto.graph import Dim, Expr, Graph, Guard, Node, Shape, Value, dims

UNKNOWN_PREFIX = "?"


def content(value: Value | None) -> np.ndarray | None:
    """The elements of a value, where they are constant or follow from the sizes of the graph's inputs."""
    return None if value is None else value.sizes if value.constant is None else value.constant


def integers(value: Value | None, default: Iterable[int] | None = None) -> tuple[int, ...] | None:
    """The elements of a parameter, if they are plain numbers; ``default`` if it is omitted."""
    if value is None:
        return None if default is None else tuple(default)
    if (known := content(value)) is None or any(isinstance(size, Expr) for size in known.flat):
        return None
    return tuple(map(int, known.flat))


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} dimensions")
    return int(axis) % rank


def replaced(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    axis = axis_of(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def is_unknown(size: Dim) -> bool:
    return isinstance(size, Expr) and any(name.startswith(UNKNOWN_PREFIX) for name in dims.symbols_of(size))


class _Aliases(dict[str, Dim]):
    def __missing__(self, name: str) -> Dim:
        return dims.symbol(name)


class Unifier:
    """Collects the guards that rules need. A contradiction between plain numbers raises ``ValueError``.

    Rules see an unknown size as a symbol of its own, so they need no special case for it. Nothing is assumed
    about such a symbol, and a size that depends on one is unknown too.
    """

    def __init__(self, symbols: Iterable[str] = (), guards: Iterable[Guard] = ()) -> None:
        self.guards = dict.fromkeys(guards)
        self.symbols = {name: index for index, name in enumerate(symbols)}
        self._aliases = _Aliases()
        self._unknowns = 0
        self._equations: list[Dim] | None = None
        for guard in self.guards:
            if guard.relation == "==":
                self._learn(self.canonical(guard.size))

    @staticmethod
    def of(graph: Graph) -> Unifier:
        return Unifier(graph.symbols, graph.guards)

    def unknown(self) -> Dim:
        self._unknowns += 1
        return dims.symbol(f"{UNKNOWN_PREFIX}{self._unknowns}")

    def unknowns(self, count: int) -> Shape:
        return tuple(self.unknown() for _ in range(count))

    def canonical(self, size: Dim) -> Dim:
        """The size in terms of the number, or else the earliest symbol, that each symbol is guarded to equal."""
        if isinstance(size, Expr) and self._aliases and not dims.symbols_of(size).isdisjoint(self._aliases):
            return dims.evaluate(size, self._aliases)
        return size

    def rename(self, value: Value) -> None:
        """Make a value's shape and content canonical."""
        if self._aliases and value.shape is not None:
            value.shape = tuple(None if size is None else self.canonical(size) for size in value.shape)
        if self._aliases and value.sizes is not None:
            value.sizes = np.array([*map(self.canonical, value.sizes.flat)], object).reshape(value.sizes.shape)

    def shape(self, value: Value | None) -> Shape | None:
        if value is None or value.shape is None:
            return None
        return tuple(self.unknown() if size is None else self.canonical(size) for size in value.shape)

    def elements(self, value: Value) -> Shape | None:
        """The elements of a parameter as sizes, if at least their number is known."""
        if (known := content(value)) is not None:
            return tuple(self.canonical(size) if isinstance(size, Expr) else int(size) for size in known.flat)
        count = None if (shape := self.shape(value)) is None else dims.product(shape)
        return self.unknowns(count) if isinstance(count, int) else None

    def at_least(self, size: Dim, bound: Dim, problem: str = "a size is out of range") -> None:
        excess = self.canonical(size - bound)
        if dims.is_nonnegative(excess) or is_unknown(excess):
            return
        if not isinstance(excess, Expr):
            raise ValueError(f"{problem}: {size} is less than {bound}")
        self.guards[Guard(excess, ">=")] = None

    def same(self, a: Dim, b: Dim) -> Dim:
        """Assume that two sizes are equal, and give the simpler."""
        if a == b:
            return a
        first, second = sorted((self.canonical(a), self.canonical(b)), key=self._complexity)
        if self._equations is not None and is_unknown(second):
            self._equations.append(second - first)
        if first == second or is_unknown(second):
            return first
        if not isinstance(difference := second - first, Expr):
            raise ValueError(f"sizes {a} and {b} must be equal")
        self.guards[Guard(difference, "==")] = None
        self._learn(difference)
        return first

    def same_shapes(self, a: Shape, b: Shape) -> Shape:
        if len(a) != len(b):
            raise ValueError(f"shapes {list(a)} and {list(b)} must be equal")
        return tuple(map(self.same, a, b))

    def quotient(self, size: Dim, divisor: Dim) -> Dim:
        """Assume that a division leaves no remainder."""
        self.at_least(divisor, 1, "cannot divide")
        if not isinstance(remainder := size % divisor, Expr) and remainder:
            raise ValueError(f"{size} is not a multiple of {divisor}")
        self.same(remainder, 0)
        return size // divisor

    def broadcast(self, *shapes: Shape) -> Shape:
        """An open size is assumed to equal the one that it meets, rather than to be 1."""

        def meet(a: Dim, b: Dim) -> Dim:
            if a == 1 or b == 1:
                return b if a == 1 else a
            if isinstance(a, Expr) and isinstance(b, Expr):
                gap = self.canonical(a - b)
                if (is_unknown(gap) and self._equations is None) or (isinstance(gap, int) and gap != 0):
                    return self.unknown()
            return self.same(a, b)

        return tuple(reduce(meet, sizes) for sizes in zip_longest(*map(reversed, shapes), fillvalue=1))[::-1]

    @contextmanager
    def solving(self) -> Iterator[dict[str, Dim]]:
        """Take the equalities that are assumed meanwhile as equations, and solve them for the unknown sizes that they
        fix. The result is filled in at the end."""
        equations: list[Dim] = []
        solution, self._equations = _Aliases(), equations
        try:
            yield solution
        finally:
            self._equations = None
        while len(unsolved := [zero for zero in equations if not self._solve(zero, solution)]) < len(equations):
            equations = unsolved

    def _solve(self, zero: Dim, solution: dict[str, Dim]) -> bool:
        """Use an equation if it is linear in one unknown, or check it if it has none."""
        zero = dims.evaluate(zero, solution)
        match [name for name in dims.symbols_of(zero) if name.startswith(UNKNOWN_PREFIX)]:
            case []:
                if isinstance(zero, int) and zero:
                    raise ValueError(f"two sizes that must be equal differ by {abs(zero)}")
                self.same(zero, 0)
                return True
            case [name]:
                offset, at_one = (dims.evaluate(zero, _Aliases({name: size})) for size in (0, 1))
                if zero != (slope := at_one - offset) * dims.symbol(name) + offset:
                    return False
                if (size := dims.exact_quotient(-offset, slope)) is None:
                    if isinstance(offset, int) and isinstance(slope, int):
                        raise ValueError(f"{abs(offset)} is not a multiple of {abs(slope)}")
                    return False
                self.at_least(size, 0)
                solution[name] = size
                return True
        return False

    def _complexity(self, size: Dim) -> tuple[bool, int, int, str]:
        latest = max((self.symbols.get(name, len(self.symbols)) for name in dims.symbols_of(size)), default=-1)
        return is_unknown(size), latest, len(text := str(size)), text

    def _learn(self, zero: Dim) -> None:
        match zero:
            case Expr((((str(a),), x), ((str(b),), y))) if x == -y:
                kept, dropped = sorted((a, b), key=lambda name: self._complexity(dims.symbol(name)))
                self._aliases[dropped] = dims.symbol(kept)
            case Expr((((str(name),), x), ((), y))) if y % x == 0 and x * y < 0:
                self._aliases[name] = -y // x
            case Expr((((str(name),), _),)):
                self._aliases[name] = 0
            case _:
                return
        self._aliases.update({name: self.canonical(size) for name, size in self._aliases.items()})


def same_shape(node: Node, unifier: Unifier, x: Shape, *parameters: Shape | None) -> Shape:
    return x


def broadcast_shape(node: Node, unifier: Unifier, *shapes: Shape | None) -> Shape:
    return unifier.broadcast(*(shape for shape in shapes if shape is not None))


def of_rank(rank: int | None) -> tuple[None, ...] | None:
    return None if rank is None else (None,) * rank


def rank_of(*values: Value | None, plus: int = 0) -> int | None:
    """The rank of values that share it."""
    return next((len(value.shape) + plus for value in values if value and value.shape is not None), None)


def keeps_rank(*others: int) -> Callable[[Node], list[tuple[None, ...] | None]]:
    """The backward rule of an operator whose result has its first input's rank. The ``others`` have these ranks."""
    return lambda node: [*map(of_rank, (rank_of(node.output), *others))]


def axes_of(axes: Sequence[int] | np.ndarray, rank: int) -> tuple[int, ...]:
    return tuple(axis_of(axis, rank) for axis in np.ravel(axes))
