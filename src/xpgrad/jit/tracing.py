"""Running a function once on tracers, to find its graph and what it closes over."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from xpgrad.core.array import Array, value_of
from xpgrad.core.boundary import reboxed
from xpgrad.core.errors import DeviceMismatchError, TraceError, located
from xpgrad.core.numbers import is_traced_number, number_class
from xpgrad.core.swallowed_errors import no_swallowing
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.hidden import hides_arrays
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.structure import MAKE_A_TREE, NUMBERS, Flat, Structure
from xpgrad.core.values import Value
from xpgrad.graph import Node
from xpgrad.graph.equivalence import Equivalence
from xpgrad.jit.guards import Guards
from xpgrad.jit.keys import is_opaque_collection, leaf_key
from xpgrad.jit.recorder import Recorder
from xpgrad.jit.writes import WriteDetector
from xpgrad.reads import Dependencies, Drift


class Computed(NamedTuple):
    """A leaf of the result that is the value of `node`, in the box that `wrap` makes."""

    node: Node
    wrap: Callable[[Value], Any]


class Given(NamedTuple):
    """A leaf of the result that is one of the cells or modules that the call was given."""

    number: int


class Constant(NamedTuple):
    """A leaf of the result that is the same in every call."""

    value: Any

    def get(self) -> Any:
        """A collection is copied, lest a change to one result show in the next."""
        return copy.copy(self.value) if is_opaque_collection(self.value) else self.value


@dataclass(frozen=True, eq=False)
class Traced:
    """One trace of a function, valid for arguments of the same key while its guards hold.

    It refers to no argument. A call's inputs are numbered in this order: the leaves and the
    modules of the arguments, the closed-over cells, and the closed-over arrays.
    """

    #: The number of the array or scalar that each input is read from.
    inputs: dict[Node, int]
    #: The number of the cell that each of the other inputs is read from.
    cells: dict[Node, int]
    #: From the input for a cell to its next value.
    writes: dict[Node, Node]
    checks: tuple[Node, ...]
    structure: Structure
    outputs: list[Computed | Given | Constant]

    def compare(self, other: Traced) -> tuple[bool, Equivalence]:
        """Whether another trace for the same key computes the same, and how that was found."""
        ours, theirs = self.inputs | self.cells, other.inputs | other.cells
        by_number = {number: node for node, number in theirs.items()}
        equivalence = Equivalence((x, by_number[n]) for x, n in ours.items() if n in by_number)
        parts = [(x.structure, x.outputs, x.writes, x.checks) for x in (self, other)]
        return equivalence.same(*parts), equivalence


def trace(f: Callable[..., Any], arguments: Flat) -> tuple[Traced, Guards, Drift | None]:
    """Traces `f` on a tree of (args, kwargs). Gives the trace, its guards and any drift."""
    _refuse_hidden(arguments)
    recorder = Recorder()
    recorder.observer.add_call(f, arguments)
    keys = [leaf_key(leaf) for leaf in arguments.leaves]
    with recorder.active(), recorder.trace.run():
        stand_ins = _StandIns(arguments, keys, recorder)
        result = stand_ins.call(f)
        outputs = [_output(leaf, stand_ins, recorder) for leaf in result.leaves]
        writes = _writes(recorder)
        checks = recorder.trace.graph([]).checks

    arrays = recorder.closed_arrays()
    found = recorder.observer.finish("jit")
    recorder.trace.release(found.cached)
    recorder.trace.knowable.clear()  # The graph refers to its trace, and must keep no array alive.
    _refuse_side_effects(recorder, found, arrays.values())
    guards = Guards(found, recorder.closed_cells, arrays.values(), arguments)
    # A cell that is an argument too goes by that number: the overlap is guarded.
    numbers = {cell: n for n, cell in enumerate(guards.cells, len(stand_ins.given))}
    first_array = len(stand_ins.given) + len(guards.cells)
    numbers |= {x: n for n, x in enumerate(arguments.leaves) if isinstance(x, Cell)}
    cells = {node: numbers[cell] for cell, node in recorder.inputs.items()}
    inputs = stand_ins.inputs | {node: n for n, node in enumerate(arrays, first_array)}
    return Traced(inputs, cells, writes, checks, result.structure, outputs), guards, found.drift


def _refuse_hidden(flat: Flat) -> None:
    """Raises if arrays lie in something that is not a tree, where they would be constants."""
    for _, x in flat.loose:
        if hides_arrays(x):
            problem = f"jit cannot see the arrays in a {type(x).__name__}"
            raise TraceError(located(problem, MAKE_A_TREE))


class _StandIns:
    """The arguments as the function sees them: tracers, in copies of their modules."""

    def __init__(self, arguments: Flat, keys: list[tuple[Any, ...]], recorder: Recorder) -> None:
        self._recorder = recorder
        self.inputs: dict[Node, int] = {}
        leaves = [self._stand_in(n, leaf, keys[n]) for n, leaf in enumerate(arguments.leaves)]
        self._tree, copies = recorder.copy_modules(arguments, leaves)
        #: In the order of their numbers.
        self.given = [*leaves, *copies]
        #: The number of each cell and module among those, by its id.
        self.numbers = {
            id(x): n for n, x in enumerate(self.given) if isinstance(x, (Cell, TreeObject))
        }

    def _stand_in(self, number: int, leaf: Any, key: tuple[Any, ...]) -> Any:
        if isinstance(leaf, Cell):
            return self._recorder.stand_in(leaf)
        if isinstance(leaf, NUMBERS) and not is_traced_number(leaf):
            return leaf
        node = self._recorder.trace.input(*key[-3:])
        self.inputs[node] = number
        cls: type = type(leaf)
        return number_class(cls)(node) if is_traced_number(leaf) else reboxed(leaf, node)

    def call(self, f: Callable[..., Any]) -> Flat:
        """Calls `f` and flattens its result. Modules that it returns unchanged stay whole."""
        detector, (args, kwargs) = WriteDetector(self._tree), self._tree
        try:
            with no_swallowing():
                result = self._recorder.observer.call(f, *args, **kwargs)
        except DeviceMismatchError as error:
            error._cell = error._cell._identity() if isinstance(error._cell, Cell) else None
            raise
        written = detector.refuse_lost(result)
        _refuse_hidden(Flat(result))
        return Flat(result, stop=lambda x: is_opaque_collection(x) or self._is_as_given(x, written))

    def _is_as_given(self, x: Any, written: Collection[int]) -> bool:
        """Whether `x` is a module from outside, with nothing in it written to."""
        if not isinstance(x, TreeObject) or self._recorder.is_local(x):
            return False
        flat = Flat(x)
        parts = [*flat.leaves, *(container.node for container in flat.containers)]
        return not any(id(part) in written for part in parts)


def _output(leaf: Any, stand_ins: _StandIns, recorder: Recorder) -> Computed | Given | Constant:
    if id(leaf) in stand_ins.numbers:
        return Given(stand_ins.numbers[id(leaf)])
    is_outside_cell = isinstance(leaf, Cell) and not recorder.is_local(leaf)
    value = None if is_outside_cell else value_of(leaf)
    if value is None:
        return Constant(copy.copy(leaf) if is_opaque_collection(leaf) else leaf)
    node = recorder.trace.lift(value)
    if isinstance(leaf, Cell):
        kind, trained = type(leaf), leaf._is_trained()
        return Computed(node, lambda value: kind._holding(value, trained))
    return Computed(node, type(leaf) if isinstance(leaf, Array) else Array)


def _writes(recorder: Recorder) -> dict[Node, Node]:
    writes = {}
    for cell in recorder.written:
        node = recorder.trace.lift(recorder.values[cell])
        if recorder.is_local(cell):  # Should it escape, using it raises.
            cell._store(node)
        elif node is not recorder.input_for(cell):
            writes[recorder.input_for(cell)] = node
    return writes


def _refuse_side_effects(recorder: Recorder, found: Dependencies, inputs: Iterable[Any]) -> None:
    for detector in recorder.write_detectors:
        detector.refuse_any()
    used = set(map(id, inputs))
    for place in found.overwritten:
        # The next call would start from this one's tracer, unless the array came another way.
        if id(place.value) in used and not any(x.value is place.value for x in found.reads):
            found.restore()
            raise Drift.of(place).error("jit")
    for read in found.reads:
        for x in read.objects():
            if issubclass(type(x), (Cell, TreeObject)) and recorder.is_local(x):
                kind = type(x).__name__
                problem = f"A {kind} made under jit was kept, but each call makes it anew"
                raise TraceError(located(problem, "Make it outside the function, or return it."))
