"""Running a compiled trace: which part the device runs, and which the host."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from xpgrad.core import dtypes
from xpgrad.core.array import Array, Scalar
from xpgrad.core.backend import Native
from xpgrad.core.boundary import unboxed
from xpgrad.core.box import Box
from xpgrad.core.context import context
from xpgrad.core.devices import CPU, NOWHERE, Device
from xpgrad.core.errors import DeviceMismatchError, TraceError, located
from xpgrad.core.interrupts import uninterrupted
from xpgrad.core.transactions.claims import Claim, claimed, reserved
from xpgrad.core.transactions.transaction import atomic
from xpgrad.core.transactions.workers import check_compiled_call
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.structure import Leaf, build
from xpgrad.core.values import Concrete, Value
from xpgrad.graph import Graph, Node, replay
from xpgrad.graph.graph import ancestry
from xpgrad.graph.task import Executable, Replay, Task, compile_task, is_scalar
from xpgrad.jit.number_checks import NumberChecks
from xpgrad.jit.tracing import Computed, Given, Traced
from xpgrad.transforms.arguments import leaf_value

#: A whole call, as a function of its inputs by position. See `Traced`.
BoundCall: TypeAlias = Callable[[Mapping[int, Any]], Any]

_PYTHON_TYPES: dict[str, Callable[[Any], Any]] = {"f": float, "i": int, "b": bool}


class _SeveralDevicesError(DeviceMismatchError, TraceError):
    """Arrays on two devices, which only `jit` objects to."""


def _one_device(nodes: Sequence[Node]) -> Device:
    devices = {node.device: None for node in nodes if node.device is not NOWHERE}
    if len(devices) > 1:
        listed = " and ".join(map(str, devices))
        problem = f"A jitted function uses one device, but this uses {listed}"
        raise _SeveralDevicesError(located(problem, "Call xg.to_device outside it."))
    return next(iter(devices), CPU)


def _subgraph(
    inputs: Iterable[Node], outputs: Sequence[Node], checks: Sequence[Node] = ()
) -> Graph:
    live = set(ancestry([*outputs, *checks]))
    return Graph(tuple(x for x in inputs if x in live), tuple(outputs), tuple(checks))


def _task(
    traced: Traced, returned: Sequence[Node], checks: Sequence[Node], device: Device, in_place: bool
) -> Task:
    """The part of a trace that runs on the device."""
    results = [node for node in returned if node.device is not NOWHERE]
    writes = {cell: node for cell, node in traced.writes.items() if cell.device is not NOWHERE}
    graph = _subgraph(traced.inputs | traced.cells, [*results, *writes.values()], checks)
    if not in_place:
        return Task(graph, device)
    used = {*graph.inputs, *writes}
    cells = [cell for cell in traced.cells if cell in used and cell.device is not NOWHERE]
    places = {cell: place for place, cell in enumerate(cells)}
    inputs = (*(node for node in graph.inputs if node not in places), *cells)
    graph = Graph(inputs, graph.outputs, graph.checks)
    return Task(graph, device, len(cells), tuple(places[cell] for cell in writes))


def _data(x: Any) -> Native:
    return leaf_value(x).concrete("Passing x to compiled code").data


def _reader(like: Any, node: Node, device: Device) -> Callable[[Any], Native] | None:
    """How to convert an input such as `like` for compiled code. None if it needs no conversion."""
    if node.device is not NOWHERE:
        return _data if isinstance(like, Box) else None
    if not is_scalar(node):
        return lambda x: device.backend.upload(_data(x))
    number = _PYTHON_TYPES[node.dtype.kind]
    return (lambda x: number(_data(x))) if isinstance(like, Box) else number


class Dispatcher:
    """A compiled trace, with the host's code round it.

    With `in_place`, the executable updates pinned cells itself. Otherwise cells go in and out as
    any other array does, as they must inside a call that may yet be undone.

    Values that belong to no device, such as the position of the random stream, depend only on
    others of their kind. The host computes those that are returned or written, and never waits.
    """

    def __init__(self, traced: Traced, in_place: bool) -> None:
        self._traced, self._numbers = traced, traced.inputs | traced.cells
        returned = [output.node for output in traced.outputs if isinstance(output, Computed)]
        wanted = [*returned, *traced.writes.values()]
        self._nodes = ancestry([*wanted, *traced.checks])
        self._device = _one_device(self._nodes)
        self._host = _subgraph(self._numbers, [x for x in wanted if x.device is NOWHERE])
        self._checks = NumberChecks(traced.checks, self._numbers)

        task = _task(traced, returned, self._checks.others, self._device, in_place)
        compiled = compile_task(task)
        if compiled is None:
            task = _task(traced, returned, self._checks.others, self._device, in_place=False)
        self._executable: Executable = compiled or Replay(task)
        split = len(task.graph.inputs) - task.cells
        self._arguments, self._pinned = task.graph.inputs[:split], task.graph.inputs[split:]
        pinned = set(self._pinned)
        self._assigned = {cell: x for cell, x in traced.writes.items() if cell not in pinned}
        read = [*self._arguments, *self._host.inputs, *self._assigned]
        #: The cells that go in and out by value.
        self._by_value = [x for x in dict.fromkeys(read) if x in traced.cells]
        # Lock order: this, then the claim on the cells. Otherwise a call that holds the cells could
        # wait for one whose callback is waiting to read them.
        self._mutex = self._device.backend.execution_lock()

    @property
    def needs(self) -> set[int]:
        """The positions, among a call's inputs, of those that must be passed in each call."""
        nodes = [*self._arguments, *self._host.inputs, *self._checks.inputs, *self._assigned]
        returned = {output.number for output in self._traced.outputs if isinstance(output, Given)}
        return {self._numbers[node] for node in nodes} | returned

    def buffers(self, given: Sequence[Any]) -> list[Native]:
        """The buffers of the cells that the executable uses in place."""
        cells = self._cells(self._pinned, given)
        return claimed(lambda: [cell._pin() for cell in cells], cells)

    def _cells(self, nodes: Iterable[Node], given: Any) -> list[Cell]:
        return [given[self._numbers[node]] for node in nodes]

    def bind(self, given: Sequence[Any], as_arrays: bool) -> BoundCall:
        """The call as a function, bound to the buffers of these cells."""
        runner, traced = self._executable.bind(self.buffers(given)), self._traced
        replays = isinstance(self._executable, Replay)
        readers = [
            (n := self._numbers[node], _data if replays else _reader(given[n], node, self._device))
            for node in self._arguments
        ]

        # Weakly, since a compiled step must not keep its model alive.
        used = [(weakref.ref(given[self._numbers[x]]), x in traced.writes) for x in self._pinned]

        @self._checks.before
        def run(now: Mapping[int, Any]) -> list[Native]:
            natives = [read(now[number]) if read else now[number] for number, read in readers]
            if context.parent_levels:  # To read an argument may have made this thread a worker.
                check_compiled_call(used)
            return runner(natives)

        only_arrays = all(isinstance(x, Computed) and x.wrap is Array for x in traced.outputs)
        # Cells that are read one by one need a transaction's snapshot.
        copied = [x for x in self._by_value if not given[self._numbers[x]]._is_lent]
        if as_arrays or self._assigned or self._host.outputs or copied or not only_arrays:
            return self._atomic(run, as_arrays, given, copied)
        is_leaf, mutex = isinstance(traced.structure, Leaf), self._mutex
        if not self._pinned:
            return lambda now: run(now)[0] if is_leaf else build(traced.structure, run(now))
        claim = self._claim(self._pinned, given)

        def locked(now: Mapping[int, Any]) -> Any:
            with mutex.lock:
                results = claim.run(run, now)
            return results[0] if is_leaf else build(traced.structure, results)

        return locked

    def _claim(self, cells: Sequence[Node], given: Any) -> Claim:
        written = [cell for cell in cells if cell in self._traced.writes]
        return Claim(self._cells(cells, given), self._cells(written, given))

    def _atomic(
        self, run: BoundCall, as_arrays: bool, given: Sequence[Any], copied: Sequence[Node]
    ) -> BoundCall:
        """`run` with the host's part, as one step to any other thread that uses its cells."""

        def committing(now: Mapping[int, Any]) -> Any:
            with atomic():
                return self._run_with_host(run, now, as_arrays)

        # The device's cells and the host's, such as the random stream, must move together.
        is_split = self._assigned and self._pinned
        whole: BoundCall = partial(uninterrupted, committing) if is_split else committing
        fixed = self._claim(self._pinned, given)
        assigned = [cell for cell in copied if cell in self._assigned]

        def in_place(now: Mapping[int, Any]) -> Any:
            with self._mutex.lock:
                return (fixed | self._claim(copied, now) if copied else fixed).run(whole, now)

        def by_value(now: Mapping[int, Any]) -> Any:
            if context.transaction is not None:
                return whole(now)
            return reserved(partial(whole, now), self._cells(assigned, now))

        return in_place if self._pinned else by_value if assigned else whole

    def _run_with_host(self, run: BoundCall, given: Mapping[int, Any], as_arrays: bool) -> Any:
        host = self._host
        inputs = [leaf_value(given[self._numbers[node]]) for node in host.inputs]
        on_host: dict[Node, Value] = dict(zip(host.outputs, replay(host, inputs)))
        # The results come first, then the cells' values. If a check fails, nothing is written.
        natives: Iterator[Native] = iter(run(given))

        def value(node: Node) -> Value:
            if node.device is NOWHERE:
                return on_host[node]
            return Concrete(next(natives), node.shape, node.dtype, node.device)

        def computed(node: Node, wrap: Callable[[Value], Any]) -> Any:
            if wrap is Array and not as_arrays:
                return unboxed(Array(value(node))) if node.device is NOWHERE else next(natives)
            box = wrap(value(node))
            return unboxed(box) if isinstance(box, Scalar) else box

        leaves = []
        for output in self._traced.outputs:
            if isinstance(output, Computed):
                leaves.append(computed(*output))
            else:
                leaves.append(given[output.number] if isinstance(output, Given) else output.get())
        for cell, node in self._assigned.items():
            given[self._numbers[cell]]._write(value(node))
        return build(self._traced.structure, leaves)

    def explain(self) -> str:
        lines = [f"On {self._device}: {self._executable.explain()}"]
        widened = [
            f"  {list(node.shape)} at {node.line}"
            for node in self._nodes
            if node.name == "cast"
            and node.dtype is dtypes.float64
            and node.args[0].dtype is dtypes.float32
        ]
        return "\n".join([*lines, f"{len(widened)} promotions from float32 to float64", *widened])
