"""The transaction that `jit` traces in: cells become inputs, and what is closed over is noted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from xpgrad.core.cells import Cell
from xpgrad.core.context import context
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.interrupts import block
from xpgrad.core.objects import TreeObject
from xpgrad.core.primitive import Primitive
from xpgrad.core.structure import Flat
from xpgrad.core.transaction import Transaction
from xpgrad.core.values import Params, Value
from xpgrad.graph import GraphTrace, Node
from xpgrad.graph.graph import ancestry
from xpgrad.graph.host import HostGuard
from xpgrad.graph.references import roots_in
from xpgrad.jit.closure import Portrait


class _JitTrace(GraphTrace):
    once = False

    def apply(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        if op.name == "transfer" and args[0].device is not NOWHERE and self.running:
            # A constant is moved now, so that the graph has one device.
            source = self.lift(args[0])
            if all(node.op or node.known for node in ancestry([source])):
                return op.evaluate([source.concrete("")], params)
        return super().apply(op, args, params)


class Recorder(Transaction):
    """Makes each outside cell an input when it is first used, and notes how it was reached.

    The arguments hold stand-ins for their cells and copies of their modules. So any original
    that the function touches, it has closed over, even if it is an argument as well.
    """

    def __init__(self) -> None:
        super().__init__()
        self.trace, self.host = _JitTrace(), HostGuard("jit")
        self._outer = context.transaction
        self._originals: dict[Cell, Cell] = {}
        #: By id: the modules made here, and the others that need no portrait or have one.
        self._made: dict[int, Any] = {}
        self._known: dict[int, Any] = {}
        self.inputs: dict[Cell, Node] = {}
        self.closed_cells: dict[Cell, None] = {}
        self.portraits: list[Portrait] = []

    @block
    def recording(self) -> Iterator[None]:
        with self.active(), self.trace.run():
            yield

    @block
    def _outside(self) -> Iterator[None]:
        """Looks at things as the caller of the jitted function sees them."""
        inside = context.level, context.staging, context.transaction
        context.level, context.staging, context.transaction = 0, None, self._outer
        try:
            yield
        finally:
            context.level, context.staging, context.transaction = inside

    def is_local(self, x: Any) -> bool:
        """Whether a cell or a module was made by the function."""
        return id(x) in self._made or object.__getattribute__(x, "_level") >= self.trace.level

    def copy_modules(self, arguments: Flat, leaves: Sequence[Any]) -> tuple[Any, list[Any]]:
        """`arguments` rebuilt round `leaves`, and the copy in that of each of its objects."""
        built: dict[int, Any] = {}
        with self._outside():
            tree = arguments.as_arguments(leaves, built)
            branches = [c.branch for c in arguments.containers if isinstance(c.node, TreeObject)]
        copies = [built[id(branch)] for branch in branches]
        self._known |= {id(copy): copy for copy in copies}
        return tree, copies

    def stand_in(self, cell: Cell) -> Cell:
        """A cell that is the same variable as `cell` here, and raises if it is read afterwards."""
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
                portrait = Portrait(module)
                self.host.search(roots_in(portrait.flat))
            self._known |= {id(x): x for x in portrait.flat.objects}
            self.portraits.append(portrait)

    def fetch(self, cell: Cell) -> Value:
        return cell._load() if self.is_local(cell) else self.input_for(cell)

    def input_for(self, cell: Cell) -> Node:
        if cell not in self.inputs:
            with self._outside():
                like = cell._value if self._outer is None else cell._read()
            self.inputs[cell] = self.trace.input(like.shape, like.dtype, like.device)
        return self.inputs[cell]

    def admit(self, value: Value) -> Value:
        return value if self._outer is None else self._outer.admit(value)

    def place(self, device: Device) -> Device:
        return device if self._outer is None else self._outer.place(device)
