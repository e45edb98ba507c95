"""Rewriting a graph in place, at a cost that follows the size of each change."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from stretto import limits
from stretto.graph import Dim, Graph, Node, Shape, Value
from stretto.graph.names import Names
from stretto.ops.registry import FUSED
from stretto.passes.inference import infer_node
from stretto.passes.queries import covers, is_op, producer_of

Rewrite = Callable[["Editor", Node], Value | Sequence[Value] | None]
_TRIGGERS: WeakKeyDictionary[Rewrite, frozenset[str]] = WeakKeyDictionary()


def rewrites(*ops: str) -> Callable[[Rewrite], Rewrite]:
    """Declare the operators that a rewrite looks at. One without this declaration sees every node.

    A rewrite returns the values that stand for the node's outputs, or ``None`` if it has changed nothing.
    """

    def declare(rewrite: Rewrite) -> Rewrite:
        _TRIGGERS[rewrite] = frozenset(ops)
        return rewrite

    return declare


def _looks_at(rewrite: Rewrite, node: Node) -> bool:
    return rewrite not in _TRIGGERS or is_op(node, _TRIGGERS[rewrite])


class Editor:
    """Applies rewrites to an inferred graph, keeps track of who reads what, and removes nodes that nobody needs.

    A new node that takes the place of another takes over its output values, so a name keeps its meaning.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._outputs = set(graph.outputs)
        self._readers: dict[Value, dict[Node, None]] = {}
        self._live: set[Node] = set()
        self._visited: dict[Node, None] = {}
        self._pending: list[Node] = []
        self._touched: list[Node] = []
        self._fresh: set[Value] = set()
        self._released: list[Value] = []
        self._root = Node("", [], [])  # The node that is being rewritten, after which new things are named.
        values = [*graph.inputs, *graph.outputs, *(v for node in graph.nodes for v in (*node.reads, *node.outputs))]
        self._names = Names(value.name for value in values)
        weights = sum(value.constant.size for value in {*values} if value.constant is not None)
        self.foldable_elements = limits.MOST_FOLDED_ELEMENTS + 2 * weights
        """By how much folding may still make constants grow."""
        needed = set(graph.outputs)
        for node in reversed(graph.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.reads, *(before.outputs for before in node.control_deps))
        self._pinned = {before for node in graph.nodes for before in node.control_deps}
        graph.nodes = [node for node in graph.nodes if needed.intersection(node.outputs)]
        for node in graph.nodes:
            self._link(node)

    def readers(self, value: Value) -> list[Node]:
        return list(self._readers.get(value, ()))

    def is_output(self, value: Value) -> bool:
        return value in self._outputs

    def is_used(self, value: Value) -> bool:
        return bool(self._readers.get(value)) or value in self._outputs

    def is_live(self, node: Node) -> bool:
        return node in self._live

    def is_private(self, value: Value) -> bool:
        """Whether one node reads the value, and nothing else sees it."""
        return len(self._readers.get(value, ())) == 1 and value not in self._outputs

    def private_producer(self, value: Value, *ops: str) -> Node | None:
        return producer_of(value, *ops) if self.is_private(value) else None

    def constant(self, content: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        array = np.asarray(content, dtype)
        value = self._value()
        value.dtype, value.shape, value.constant = array.dtype, array.shape, array
        return value

    def sizes(self, content: Sequence[Dim] | np.ndarray, dtype: DTypeLike | None = np.int64) -> Value:
        """A tensor that holds these sizes."""
        array = np.array(content, dtype=object)
        if all(isinstance(size, int | np.integer) for size in array.flat):
            return self.constant(array, dtype)
        value = self._value()
        value.dtype = np.dtype(dtype)
        return self._insert(Node("Sizes", [], [value], {"sizes": array}, self._root.name, FUSED))

    def add(self, op: str, *inputs: Value | None, domain: str = "", **attrs: Any) -> Value:
        """The result of a new node."""
        return self.add_several(1, op, *inputs, domain=domain, **attrs)[0]

    def add_several(self, count: int, op: str, *inputs: Value | None, domain: str = "", **attrs: Any) -> list[Value]:
        """The results of a new node that has that many."""
        results = [self._value() for _ in range(count)]
        self._insert(Node(op, list(inputs), list(results), attrs, self._root.name, domain))
        return results

    def clone(self, node: Node, inputs: Sequence[Value | None], **changes: Any) -> Value:
        """The result of a copy of a node with one output, on other inputs and with other fields."""
        return self._insert(replace(node, inputs=list(inputs), outputs=[self._value()], **changes))

    def reshape(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.add("Reshape", value, self.sizes(shape), allowzero=1)

    def expand(self, value: Value, shape: Shape) -> Value:
        return value if covers([value.dims], shape) else self.add("Expand", value, self.sizes(shape))

    def rewire(self, node: Node, inputs: Sequence[Value | None]) -> None:
        """Give a node other inputs, from which it computes the same results."""
        self._unlink(node)
        node.inputs = list(inputs)
        self._link(node)
        self._touched.append(node)

    def sweep(self, rules: Sequence[Rewrite]) -> bool:
        """Offer each node to the rules, new nodes included, and tell whether any applied."""
        changed = False
        self._visited = {}
        self._pending = self.graph.nodes[::-1]
        while self._pending:
            node = self._pending.pop()
            if node in self._live:
                self._visited[node] = None
                if not node.control_deps and node not in self._pinned:
                    changed |= any(self._apply(rule, node) for rule in rules if _looks_at(rule, node))
        if changed:
            self.graph.nodes = _in_running_order(node for node in self._visited if node in self._live)
        return changed

    def _apply(self, rule: Rewrite, node: Node) -> bool:
        self._root, self._touched, self._fresh = node, [], set()
        result = rule(self, node)
        if result is None:
            assert not self._touched, f"{rule.__name__} changed the graph and reported nothing"
            return False
        results = [result] if isinstance(result, Value) else list(result)
        heir = self._touched[-1] if self._touched else results[0].producer
        self._remove(node)
        for old, new in zip(node.outputs, results, strict=True):
            if self.is_used(old):
                self._substitute(old, new)
        origins = [*self._collect_garbage(), *node.origins]
        if heir is not None and heir in self._live:
            heir.origins = tuple(dict.fromkeys((*heir.origins, *origins)))
        self._pending.extend(reversed(self._touched))
        return True

    def _substitute(self, old: Value, new: Value) -> None:
        if new.constant is not None and old in self._outputs:
            old.constant, old.dtype, old.shape = new.constant, new.dtype, new.shape
            old.producer = old.sizes = None
        elif new.producer is not None and (new in self._fresh or (old in self._outputs and new not in self._outputs)):
            self._redirect(new, old)
            self._hand_over(new.producer, new, old)
        elif old in self._outputs:
            copy = self.add("Identity", new)
            self._touched[-1].origins = old.producer.origins if old.producer else ()
            self._hand_over(self._touched[-1], copy, old)
        else:
            self._redirect(old, new)

    def _hand_over(self, node: Node, own: Value, adopted: Value) -> None:
        node.outputs = [adopted if value is own else value for value in node.outputs]
        adopted.producer, own.producer = node, None
        if not adopted.is_sized:
            adopted.dtype, adopted.shape = own.dtype, own.shape

    def _redirect(self, old: Value, new: Value) -> None:
        for reader in self._readers.pop(old, {}):
            reader.inputs = [new if value is old else value for value in reader.inputs]
            reader.extras = [new if value is old else value for value in reader.extras]
            self._readers.setdefault(new, {})[reader] = None

    def _collect_garbage(self) -> list[str]:
        """Remove the nodes that have lost their last reader, and return their origins."""
        origins: list[str] = []
        self._released.extend(node.output for node in self._touched)
        while self._released:
            value = self._released.pop()
            node = value.producer
            if node is None or node not in self._live:
                continue
            if node not in self._pinned and not any(map(self.is_used, node.outputs)):
                self._remove(node)
                origins.extend(node.origins)
            elif self.is_private(value):
                # A last remaining reader may now match a rule that refused it before.
                self._pending.extend(reader for reader in self._readers[value] if reader in self._visited)
        return origins

    def _value(self) -> Value:
        value = Value(self._names.fresh(self._root.output.name))
        self._fresh.add(value)
        return value

    def _insert(self, node: Node) -> Value:
        infer_node(self.graph, node)
        self._link(node)
        self._touched.append(node)
        return node.output

    def _link(self, node: Node) -> None:
        self._live.add(node)
        for value in node.reads:
            self._readers.setdefault(value, {})[node] = None

    def _unlink(self, node: Node) -> None:
        for value in node.reads:
            self._readers[value].pop(node, None)
            self._released.append(value)

    def _remove(self, node: Node) -> None:
        self._unlink(node)
        self._live.remove(node)


def _in_running_order(nodes: Iterable[Node]) -> list[Node]:
    """The given order, except that a node moves up to precede the first that needs it."""
    placed: dict[Node, None] = {}
    stack = list(nodes)[::-1]
    while stack:
        node = stack[-1]
        needs = [*(value.producer for value in node.reads), *node.control_deps] if node not in placed else []
        if missing := [before for before in needs if before is not None and before not in placed]:
            stack.extend(reversed(missing))
        else:
            placed[stack.pop()] = None
    return list(placed)
