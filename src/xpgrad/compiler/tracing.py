"""Running a function once on stand-ins, to learn its graph and what it closes over."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from xpgrad.compiler.signature import contents_test, is_traced_number, leaf_key, tree_key
from xpgrad.core.array import Array, Scalar, value_of
from xpgrad.core.boundary import reboxed
from xpgrad.core.cells import Cell
from xpgrad.core.context import context
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.errors import DeviceMismatchError, TraceError, located
from xpgrad.core.objects import TreeObject
from xpgrad.core.primitive import Primitive
from xpgrad.core.structure import Flat, dotted
from xpgrad.core.transaction import Transaction
from xpgrad.core.values import Params, Value
from xpgrad.graph import GraphTrace, Node
from xpgrad.graph.graph import ancestry


class _JitTrace(GraphTrace):
    once = False

    def apply(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        if op.name == "transfer" and args[0].device is not NOWHERE and self.running:
            # A constant is moved now, so that the graph has one device.
            source = self.lift(args[0])
            if all(node.op or node.known for node in ancestry([source])):
                return op.evaluate([source.concrete("")], params)
        return super().apply(op, args, params)


class _Recorder(Transaction):
    """Makes each outside cell an input when it is first used, and notes how it was reached.

    The arguments hold stand-ins for their cells and copies of their modules. So any original
    that the function touches, it has closed over, even if it is an argument as well.
    """

    def __init__(self, trace: GraphTrace) -> None:
        super().__init__()
        self._trace, self._outer = trace, context.transaction or Transaction()
        self.originals: dict[Cell, Cell] = {}
        self.copies: set[int] = set()
        self.inputs: dict[Cell, Node] = {}
        self.closure: dict[int, Any] = {}

    def is_local(self, x: Any) -> bool:
        return bool(object.__getattribute__(x, "_level") >= self._trace.level)

    def resolve(self, cell: Cell) -> Cell:
        if cell not in self.originals and not self.is_local(cell):
            self.closure[id(cell)] = cell
        return self.originals.get(cell, cell)

    def notice(self, module: object) -> None:
        if id(module) not in self.copies and not self.is_local(module):
            self.closure[id(module)] = module

    def fetch(self, cell: Cell) -> Value:
        if self.is_local(cell):
            return cell._load()
        if cell not in self.inputs:
            self.inputs[cell] = self._trace.input(cell.shape, cell.dtype, cell._place())
        return self.inputs[cell]

    def admit(self, value: Value) -> Value:
        return self._outer.admit(value)

    def place(self, device: Device) -> Device:
        return self._outer.place(device)


def _global_randomness() -> Hashable:
    numpy_random = sys.modules.get("numpy.random")
    state = numpy_random.get_state(legacy=False) if numpy_random else None
    return random.getstate(), repr(state and {**state, "state": _flat_state(state["state"])})


def _flat_state(state: dict[str, Any]) -> list[Any]:
    return [x.tobytes() if hasattr(x, "tobytes") else x for x in state.values()]


class WriteGuard:
    """Refuses a write to an argument that the caller would never see."""

    def __init__(self, arguments: Any) -> None:
        flat = Flat(arguments)
        self._arrays = [
            (leaf, leaf._value, path)
            for leaf, path in zip(flat.leaves, flat.paths)
            if isinstance(leaf, Array)
        ]
        self._containers = [
            (node, contents_test(node, branch), path)
            for node, branch, path, _ in flat.containers
            if len(path) > 1 and not isinstance(node, (tuple, TreeObject))
        ]

    def verify(self, result: Any) -> bool:
        """Whether an argument was written to, and returned."""
        written = [(x, path) for x, value, path in self._arrays if x._value is not value]
        written += [(node, path) for node, unchanged, path in self._containers if not unchanged()]
        if written:
            flat = Flat(result)
            returned = {id(container.node) for container in flat.containers}
            arrays = [x for x in flat.leaves if isinstance(x, Array)]
            returned |= {id(x._base()) for x in arrays if x.size == x._base().size}
            for x, path in written:
                if id(x) not in returned:
                    problem = f"Under jit, the write to argument {dotted(path[1:])} would be lost"
                    raise TraceError(located(problem, "Return it, or keep it in an nn.State."))
        return bool(written)


class Output(NamedTuple):
    """How one leaf of the result is made: from `node` by `wrap`, or else as `given`."""

    node: Node | None = None
    wrap: Callable[[Value], Any] = Array
    #: A position among what the call is `Traced.given`.
    given: int | None = None
    constant: Any = None


class Traced:
    """One trace of a function, valid for arguments of the same key and an unchanged closure.

    What a call is given is numbered: the arguments' leaves, then their objects, then the leaves
    of the closure, then its objects.
    """

    def __init__(self, f: Callable[..., Any], arguments: Flat) -> None:
        trace = _JitTrace()
        recorder, randomness = _Recorder(trace), _global_randomness()
        with recorder.active(), trace.run():
            leaves = [_stand_in(leaf, trace, recorder) for leaf in arguments.leaves]
            inputs = {x._value: n for n, x in enumerate(leaves) if isinstance(x, Array)}
            built: dict[int, Any] = {}
            context.staging = None  # Copying the modules is not the function reading them.
            args, kwargs = arguments.as_arguments(leaves, built)
            copies = [
                built[id(c.branch)] for c in arguments.containers if isinstance(c.node, TreeObject)
            ]
            recorder.copies.update(map(id, copies))
            context.staging = trace
            guard = WriteGuard((args, kwargs))
            try:
                result = f(*args, **kwargs)
            except DeviceMismatchError as error:
                error.cell = error.cell._identity() if isinstance(error.cell, Cell) else None
                raise
            was_written = guard.verify(result)

            def is_given(x: Any) -> bool:
                return isinstance(x, TreeObject) and not recorder.is_local(x) and not was_written

            returned = Flat(result, stop=is_given)
            values = [_returned_value(leaf, recorder) for leaf in returned.leaves]
            writes = {cell: trace.lift(recorder.values[cell]) for cell in recorder.written}
            for cell, node in writes.items():
                if recorder.is_local(cell):  # Should it escape, using it raises.
                    cell._store(node)
                else:
                    recorder.fetch(cell)
            nodes = [None if value is None else trace.lift(value) for value in values]
            kinds = [_wrapper(leaf) for leaf in returned.leaves]
            self.checks = trace.graph([]).checks
        if _global_randomness() != randomness:
            problem = (
                "A global random generator was used under jit, which would repeat its first draw"
            )
            raise TraceError(located(problem, "Use xg.random with xg.random.next_key()."))

        self.closed_over = tuple(recorder.closure.values())
        closure = Flat(self.closed_over)
        self._closure_key, self._closure_items = tree_key(closure), closure.leaves + closure.objects
        self._overlap = _overlap(arguments, closure)
        # Where an object is both, the argument comes last and wins: the overlap is part of the key.
        first = len(arguments.leaves) + len(copies)
        numbers = {id(x): n for n, x in enumerate(self._closure_items, first)}
        numbers |= {id(x): n for n, x in enumerate(arguments.leaves) if isinstance(x, Cell)}
        numbers |= {
            id(x): n for n, x in enumerate(leaves + copies) if isinstance(x, (Cell, TreeObject))
        }

        #: The number of what each input is read from, and of the cell that each write goes to.
        self.inputs: dict[Node, int] = {trace.lift(node): n for node, n in inputs.items()}
        self.cells = {node: numbers[id(cell)] for cell, node in recorder.inputs.items()}
        self.writes = {
            recorder.inputs[cell]: node
            for cell, node in writes.items()
            if recorder.inputs.get(cell, node) is not node
        }
        self.structure = returned.structure
        self.outputs = [
            Output(node, wrap)
            if node is not None
            else Output(given=numbers.get(id(leaf)), constant=leaf)
            for leaf, node, wrap in zip(returned.leaves, nodes, kinds)
        ]

    def match(self, arguments: Flat) -> Flat | None:
        """The closure as it is now, if that is as it was traced."""
        closure = Flat(self.closed_over)
        items = closure.leaves + closure.objects
        same = (
            tree_key(closure) == self._closure_key
            and all(now is then for now, then in zip(items, self._closure_items))
            and _overlap(arguments, closure) == self._overlap
        )
        return closure if same else None


def _overlap(arguments: Flat, closure: Flat) -> Sequence[int | None]:
    """For each leaf of the closure, which of the arguments' cells it is."""
    positions = {id(x): n for n, x in enumerate(arguments.leaves) if isinstance(x, Cell)}
    return [positions.get(id(leaf)) for leaf in closure.leaves]


def _stand_in(leaf: Any, trace: GraphTrace, recorder: _Recorder) -> Any:
    if isinstance(leaf, Cell):
        alias = leaf._holding(leaf._value, leaf._trained)
        alias._level, recorder.originals[alias] = leaf._level, leaf
        return alias
    if isinstance(leaf, (int, complex)) and not is_traced_number(leaf):
        return leaf
    node = trace.input(*leaf_key(leaf)[-3:])
    return Scalar(node) if is_traced_number(leaf) else reboxed(leaf, node)


def _returned_value(leaf: Any, recorder: _Recorder) -> Value | None:
    if isinstance(leaf, Cell) and not recorder.is_local(leaf):
        return None
    return value_of(leaf)


def _wrapper(leaf: Any) -> Callable[[Value], Any]:
    if isinstance(leaf, Cell):
        kind, trained = type(leaf), leaf._is_trained()
        return lambda value: kind._holding(value, trained)
    return type(leaf) if isinstance(leaf, Array) else Array
