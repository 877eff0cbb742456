"""The transaction that `jit` traces in: cells and closed-over arrays become inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xpgrad.core.backend import Native
from xpgrad.core.context import context, scoped
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.primitive import Primitive
from xpgrad.core.transactions.transaction import Transaction
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.structure import Flat
from xpgrad.core.values import Concrete, Params, Value, from_native
from xpgrad.graph import GraphTrace, Node
from xpgrad.graph.graph import ancestry
from xpgrad.jit.writes import WriteDetector
from xpgrad.ops.movement import permute
from xpgrad.reads import Observer


class _JitTrace(GraphTrace):
    once = False

    def __init__(self) -> None:
        super().__init__()
        #: For each input that is a closed-over array, how to get its numbers.
        self.knowable: dict[Node, Callable[[], Concrete]] = {}

    def apply(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        if op.name == "transfer" and args[0].device is not NOWHERE and self.running:
            # A constant is moved now, so that the graph has one device.
            source = self.lift(args[0])
            if all(x.op or x.known or x in self.knowable for x in ancestry([source])):
                return op.evaluate([source.concrete("")], params)
        return super().apply(op, args, params)

    def evaluate(self, node: Node, purpose: str) -> Concrete:
        """A closed-over array whose numbers are needed becomes a constant."""
        if self.running and self.knowable:
            sources = [x for x in ancestry([node], lambda x: x.known) if not (x.op or x.known)]
            if all(x in self.knowable for x in sources):
                for source in sources:
                    source.known = self.knowable[source]()
        return super().evaluate(node, purpose)

    def _closed_over(self, node: Node) -> Concrete | None:
        return self.knowable[node]() if node in self.knowable else None


class Recorder(Transaction):
    """Makes each outside cell and array an input when it is first used.

    The arguments hold stand-ins for their cells and copies of their modules. So any original
    that the function touches, it has closed over, even if it is an argument as well.
    """

    def __init__(self) -> None:
        super().__init__()
        self.trace, self.observer = _JitTrace(), Observer()
        self._outer = context.transaction
        #: Another kind of transaction may move or widen arrays, which then have to be constants.
        self._takes_arrays = self._outer is None or type(self._outer) is Transaction
        self._originals: dict[Cell, Cell] = {}
        #: By id: the modules made here, and the others that have been noticed or need not be.
        self._made: dict[int, Any] = {}
        self._known: dict[int, Any] = {}
        self._arrays: dict[int, tuple[Node, Any]] = {}
        self.inputs: dict[Cell, Node] = {}
        self.closed_cells: dict[Cell, None] = {}
        #: One for each closed-over module.
        self.write_detectors: list[WriteDetector] = []

    def _outside(self) -> scoped:
        """Suspends tracing, so that cells read as they do for the jitted function's caller."""
        return scoped(level=0, staging=None, transaction=self._outer)

    def is_local(self, x: Any) -> bool:
        """Whether a cell or a module was made by the function."""
        return id(x) in self._made or object.__getattribute__(x, "_level") >= self.trace.level

    def copy_modules(self, arguments: Flat, leaves: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Rebuilds `arguments` with `leaves`. Also gives the resulting copy of each module."""
        built: dict[int, Any] = {}
        with self._outside():
            tree = arguments.as_arguments(leaves, built)
            branches = [c.branch for c in arguments.containers if isinstance(c.node, TreeObject)]
        copies = [built[id(branch)] for branch in branches]
        self._known |= {id(copy): copy for copy in copies}
        return tree, copies

    def stand_in(self, cell: Cell) -> Cell:
        """An alias of `cell` for use while tracing. To read it afterwards raises."""
        unknown = Node(self.trace, cell.shape, cell.dtype, cell._value.device)
        alias = cell._holding(unknown, cell._trained)
        alias._level, self._originals[alias] = cell._level, cell
        return alias

    def resolve(self, cell: Cell) -> Cell:
        if cell not in self._originals and not self.is_local(cell):
            self.closed_cells[cell] = None
        return self._originals.get(cell, cell)

    def notice(self, module: object) -> None:
        if self.is_local(module):
            # Remembered, since a copy that `grad` passes in goes on to take its original's age.
            self._made[id(module)] = module
        elif id(module) not in self._known:
            with self._outside():
                self.observer.add_root(module, type(module).__name__)
                self.write_detectors.append(WriteDetector(module))
                self._known |= {id(x): x for x in Flat(module).objects}

    def fetch(self, cell: Cell) -> Value:
        return cell._load() if self.is_local(cell) else self.input_for(cell)

    def input_for(self, cell: Cell) -> Node:
        if cell not in self.inputs:
            with self._outside():
                like = cell._value if self._outer is None else cell._read()
            self.inputs[cell] = self.trace.input(like.shape, like.dtype, like.device)
        return self.inputs[cell]

    def snapshot(self, array: Native, device: Device) -> Value:
        if not self.observer.snapshot.knows(array):
            if (base := self.observer.transposed_from(array)) is not None:
                return permute(self.snapshot(base, device), tuple(range(base.ndim))[::-1])
            return super().snapshot(array, device)
        if not self._takes_arrays:
            self.observer.snapshot.expose(array)
            return super().snapshot(array, device)
        self.observer.lifted(array)
        like = (*device.backend.describe(array), device)
        return self._input_for_array(array, like, lambda: from_native(array, device))

    def close_over(self, array: object, value: Value) -> Value:
        if not (self.observer.snapshot.knows(array) and isinstance(value, Concrete)):
            return self.admit(value)
        if not self._takes_arrays:
            self.observer.snapshot.expose(array)
            return self.admit(value)
        return self._input_for_array(array, (value.shape, value.dtype, value.device), lambda: value)

    def _input_for_array(self, array: Any, like: Any, numbers: Callable[[], Concrete]) -> Node:
        if id(array) not in self._arrays:
            node = self.trace.input(*like)
            self._arrays[id(array)], self.trace.knowable[node] = (node, array), numbers
        return self._arrays[id(array)][0]

    def closed_arrays(self) -> dict[Node, Any]:
        """The closed-over array for each input. Those that became constants are guarded."""
        for node, array in self._arrays.values():
            if node.known is not None:
                self.observer.snapshot.expose(array)
        return {node: array for node, array in self._arrays.values() if node.known is None}

    def admit(self, value: Value) -> Value:
        return value if self._outer is None else self._outer.admit(value)

    def place(self, device: Device) -> Device:
        return device if self._outer is None else self._outer.place(device)
