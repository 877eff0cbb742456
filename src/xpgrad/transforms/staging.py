"""Tracing a function to a graph whose operands include all that it closes over."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.backend import Native
from xpgrad.core.boundary import rewrapped
from xpgrad.core.composite import Composite
from xpgrad.core.context import context, scoped
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.errors import TraceError, located
from xpgrad.core.interrupts import block
from xpgrad.core.primitive import Primitive
from xpgrad.core.store import restored, store
from xpgrad.core.transactions.transaction import Transaction
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.structure import Flat
from xpgrad.core.values import Concrete, Params, Value, Values
from xpgrad.graph.graph import Graph, Node, ancestry
from xpgrad.graph.trace import GraphTrace
from xpgrad.ops.movement import stop_gradient
from xpgrad.transforms.arguments import leaf_value, unwrapped


class _Staged(Node):
    """A node of a graph that is differentiated later, so `detach` has to be recorded in it."""

    __slots__ = ()
    trace: StagingTrace

    @property
    def carries_derivative(self) -> bool:
        return self in self.trace.varying

    @property
    def lost_derivative(self) -> bool:
        return self in self.trace.dropped

    def detach(self) -> Value:
        is_constant = self.op is stop_gradient or not dtypes.is_inexact(self.dtype)
        if is_constant or not (self.trace.running or isinstance(context.staging, StagingTrace)):
            return self
        return stop_gradient(self)


class StagingTrace(GraphTrace):
    """Traces a closure: each outside value becomes an input, for outer transforms to see.

    Unless the graph `repeats`, it serves these operands alone. The function may then branch on
    their numbers, which are computed on demand.
    """

    node_type = _Staged

    def __init__(
        self, name: str, repeats: bool = False, substitutes: Mapping[Value, Value] | None = None
    ) -> None:
        """`substitutes` maps values that the function closes over to their replacements."""
        super().__init__()
        self.name, self.repeats, self._substitutes = name, repeats, substitutes or {}
        self.once = not repeats and (context.staging is None or context.staging.once)
        self._is_outermost = not isinstance(context.staging, StagingTrace)
        self.cells = StagedCells(self)
        self.is_transposed = context.staging is not None and context.staging.is_transposed
        #: The nodes that carry a derivative of some outer transform.
        self.varying: set[Value] = set()
        #: The nodes that depend on a cell write that dropped one.
        self.dropped: set[Value] = set()
        #: The operand for each input.
        self._operands: dict[Node, Value] = {}
        self._captured: dict[Value, Node] = {}
        self._knowable: set[Node] = set()
        self._evaluated: list[Node] = []

    @property
    def is_final(self) -> bool:
        return False

    def decomposes(self, op: Composite, args: tuple[Value, ...], params: Params) -> bool:
        return self.is_transposed

    @block
    def run(self) -> Iterator[None]:
        try:
            with self.cells.active(), super().run():
                yield
                self.cells.settle(self.level)
        finally:  # The graph refers to this trace, and must keep no array alive.
            for node in self._evaluated:
                node.known = None
            self._operands, self._captured, self._substitutes = {}, {}, {}
            self.forget_derivatives()
            del self.cells

    def forget_derivatives(self) -> None:
        """Treats all nodes so far as constants to outer derivatives."""
        self.varying.clear()
        self.dropped.clear()

    def store(self, value: Value, line: str) -> Value:
        return self.apply(store, (value,), {"line": line})

    def argument(self, operand: Value, known: bool = True, is_sliced: bool = False) -> Node:
        """A new input, for `operand` or for each slice along its first axis."""
        node = self.input(operand.shape[int(is_sliced) :], operand.dtype, operand.device)
        self._operands[node] = operand
        if known:
            self._knowable.add(node)
        if operand.carries_derivative:
            self.varying.add(node)
        if operand.lost_derivative:
            self.dropped.add(node)
        return node

    def lift(self, value: Value) -> Node:
        value = unwrapped(value)
        if value.trace is self or (value.trace is None and value.device is NOWHERE):
            return super().lift(value)
        if value not in self._captured:
            operand = unwrapped(self._substitutes.get(value, value))
            # An enclosing trace may yet have a substitute for it.
            if operand.trace is not None and not operand.trace.running and self._is_outermost:
                problem = (
                    "A function or its rule closes over an array that has outlived its transform"
                )
                raise TraceError(located(problem, "Pass it as an argument."))
            self._captured[value] = self.argument(operand)
        return self._captured[value]

    def _record(self, op: Primitive, args: tuple[Node, ...], params: Params, *like: Any) -> Node:
        node = super()._record(op, args, params, *like)
        if passes_derivative(node) and not self.varying.isdisjoint(args):
            self.varying.add(node)
        if op is store and params["line"] and args[0] in self.varying:
            self.dropped.add(node)
        if (op is store or passes_derivative(node)) and not self.dropped.isdisjoint(args):
            self.dropped.add(node)
        return node

    def values(self) -> list[Value]:
        """Every array that the function has had so far."""
        computed = (x for x in self._recorded.values() if x.op and not x.op.multiple_results)
        return [*self._inputs, *computed]

    def evaluate(self, node: Node, purpose: str) -> Concrete:
        if self.running:
            needed = [n for n in ancestry([node], stop=lambda n: n.known) if n.known is None]
            self._evaluated += needed
            for source in self._knowable.intersection(needed):
                source.known = self._operands[source].concrete(purpose)
        return super().evaluate(node, purpose)

    def _closed_over(self, node: Node) -> Concrete | None:
        operand = self._operands[node] if node in self._knowable else None
        if isinstance(operand, Node):
            return operand.trace.peek(operand)
        return operand if isinstance(operand, Concrete) else None

    def _unknown(self, purpose: str) -> TraceError:
        problem = f"{purpose} needs numbers that {self.name} does not know while it traces"
        return TraceError(
            located(problem, "Choose with xp.where or xg.cond instead of branching or masking.")
        )

    def close(
        self, first: Sequence[Node], outputs: Values, keep_unused: bool = False
    ) -> tuple[Graph, list[Value]]:
        """The graph, whose inputs begin with `first`, and the operand for each of those."""
        whole = self.graph(outputs)
        used = set(self._inputs if keep_unused else whole.nodes) - set(first)
        inputs = (*first, *(node for node in self._inputs if node in used))
        return Graph(inputs, whole.outputs, whole.checks), [self._operands[x] for x in inputs]


def passes_derivative(node: Node) -> bool:
    if node.op is None or node.op in (stop_gradient, store):
        return False
    return node.op.multiple_results or dtypes.is_inexact(node.dtype)


class StagedCells(Transaction):
    """The cells as a staged function sees them. Its writes are recorded, and not committed."""

    def __init__(self, staging: StagingTrace) -> None:
        super().__init__()
        self._stage, self._outer = staging, context.transaction or Transaction()
        self._around = partial(
            scoped, level=context.level, staging=context.staging, transaction=context.transaction
        )
        #: For each real cell, the stand-in through which the function reached it. `jit` needs that.
        self._spellings: dict[Cell, Cell] = {}
        #: What each cell from outside was first read as.
        self.before: dict[Cell, Value] = {}

    def changes(self) -> dict[Cell, Value]:
        """The new value of each cell from outside that has been written."""
        outside = [cell for cell in self.written if cell._level < self._stage.level]
        return {self._spellings[cell]: self.values[cell] for cell in outside}

    def current(self) -> dict[Cell, Value]:
        return self._outer.current() | self.values

    def initial(self, cell: Cell) -> Value:
        """The value of an outside cell before the function ran, whether or not that read it."""
        spelling = self._spellings[self.resolve(cell)]
        if spelling not in self.before:
            with self._around():
                value = self._outer.read(spelling)
            # An earlier step may have written it.
            repeats = self._stage.repeats
            self.before[spelling] = self._stage.argument(value, known=False) if repeats else value
        return self.before[spelling]

    def resolve(self, cell: Cell) -> Cell:
        variable = self._outer.resolve(cell)
        self._spellings.setdefault(variable, cell)
        return variable

    def fetch(self, cell: Cell) -> Value:
        is_local = cell._level >= self._stage.level
        return cell._load() if is_local else self.initial(self._spellings[cell])

    def snapshot(self, array: Native, device: Device) -> Value:
        return self._outer.snapshot(array, device)

    def admit(self, value: Value) -> Value:
        return self._outer.admit(value)

    def close_over(self, array: object, value: Value) -> Value:
        return self._outer.close_over(array, value)

    def place(self, device: Device) -> Device:
        return self._outer.place(device)

    def notice(self, module: object) -> None:
        self._outer.notice(module)


def assign(cells: Sequence[Cell], values: Values) -> None:
    """Replays the writes of a staged function, which has already dropped their derivatives."""
    for cell, value in zip(cells, values, strict=True):
        cell._write(restored(value))


def _is_static(leaf: Any) -> bool:
    """Whether a leaf is a plain integer or bool, which no transform needs to see."""
    return isinstance(leaf, int)


class Packed:
    """A tree as a list of values, without the leaves for which `stay` is true."""

    def __init__(self, tree: Any, name: str, stay: Callable[[Any], bool] = _is_static) -> None:
        self.flat = Flat(tree)
        self.flat.refuse_hidden(name)
        self.positions = [n for n, leaf in enumerate(self.flat.leaves) if not stay(leaf)]
        self.values = [leaf_value(self.flat.leaves[n]) for n in self.positions]

    def leaves(self, values: Sequence[Any], wrap: Callable[[Any, Any], Any]) -> list[Any]:
        leaves = list(self.flat.leaves)
        for position, value in zip(self.positions, values, strict=True):
            leaves[position] = wrap(leaves[position], value)
        return leaves

    def unpack(self, values: Values, wrap: Callable[[Any, Value], Any] = rewrapped) -> Any:
        """The tree with other values in it."""
        return self.flat.update(self.leaves(values, wrap))
