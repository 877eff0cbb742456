"""From a trace to something that runs: what the device does, and what the host does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xpgrad.compiler.task import Executable, Replay, Runner, Task
from xpgrad.compiler.tracing import Traced
from xpgrad.core import dtypes
from xpgrad.core.array import Array, Scalar
from xpgrad.core.backend import Native
from xpgrad.core.boundary import unboxed
from xpgrad.core.box import Box
from xpgrad.core.devices import CPU, NOWHERE, Device
from xpgrad.core.errors import DeviceMismatchError, TraceError, located
from xpgrad.core.structure import Leaf, build
from xpgrad.core.values import Concrete, Value
from xpgrad.graph import Graph, Node, replay
from xpgrad.graph.graph import ancestry
from xpgrad.transforms.differential import leaf_value


class _SeveralDevicesError(DeviceMismatchError, TraceError):
    """Arrays on two devices, which only `jit` objects to."""


def _one_device(nodes: Sequence[Node]) -> Device:
    devices = {node.device: None for node in nodes if node.device is not NOWHERE}
    if len(devices) > 1:
        problem = (
            f"A jitted function uses one device, but this uses {' and '.join(map(str, devices))}"
        )
        raise _SeveralDevicesError(located(problem, "Call xg.to_device outside it."))
    return next(iter(devices), CPU)


def _subgraph(
    inputs: Sequence[Node], outputs: Sequence[Node], checks: Sequence[Node] = ()
) -> Graph:
    live = set(ancestry([*outputs, *checks]))
    return Graph(tuple(x for x in inputs if x in live), tuple(outputs), tuple(checks))


class Plan:
    """A trace, compiled.

    With `in_place`, the executable updates pinned cells itself. Otherwise cells go in and out as
    any other array does, as they must inside a call that may yet be undone.

    Values that belong to no device, such as the position of the random stream, depend only on
    others of their kind. The host computes those that are returned or written, and never waits.
    """

    def __init__(self, traced: Traced, in_place: bool) -> None:
        self._traced = traced
        self._numbers = traced.inputs | traced.cells
        returned = [output.node for output in traced.outputs if output.node is not None]
        self._nodes = ancestry([*returned, *traced.writes.values(), *traced.checks])
        self.device = _one_device(self._nodes)
        self.overrides = self.device.backend.overrides
        self._host = _subgraph(
            list(self._numbers),
            [node for node in (*returned, *traced.writes.values()) if node.device is NOWHERE],
        )
        self._results = [node for node in returned if node.device is not NOWHERE]
        self._task = self._make_task(in_place)
        executable = self.device.backend.compile(self._task)
        if executable is None:
            self._task = self._make_task(False)
        self._executable: Executable = executable or Replay(self._task)
        inputs, split = self._task.graph.inputs, len(self._task.graph.inputs) - self._task.cells
        self._arguments = [(self._numbers[node], node) for node in inputs[:split]]
        self._pinned = [self._numbers[node] for node in inputs[split:]]
        self._assigned = [(c, x) for c, x in traced.writes.items() if c not in inputs[split:]]

    def _make_task(self, in_place: bool) -> Task:
        traced = self._traced
        writes = {cell: node for cell, node in traced.writes.items() if cell.device is not NOWHERE}
        graph = _subgraph(list(self._numbers), [*self._results, *writes.values()], traced.checks)
        if not in_place:
            return Task(graph, self.device)
        used = {*graph.inputs, *writes}
        cells = [cell for cell in traced.cells if cell in used and cell.device is not NOWHERE]
        places = {cell: place for place, cell in enumerate(cells)}
        inputs = (*(node for node in graph.inputs if node not in places), *cells)
        graph = Graph(inputs, graph.outputs, graph.checks)
        return Task(graph, self.device, len(cells), tuple(places[cell] for cell in writes))

    def buffers(self, given: Sequence[Any]) -> list[Native]:
        """The buffers of the cells that the executable uses in place."""
        return [given[number]._pin() for number in self._pinned]

    def bind(self, buffers: Sequence[Native], as_arrays: bool) -> Callable[[Sequence[Any]], Any]:
        """The whole call, as a function of what it is given."""
        runner, native = self._executable.bind(buffers), self._native
        arguments, traced = self._arguments, self._traced
        plain = not as_arrays and not self._assigned and not self._host.outputs
        if plain and all(output.node and output.wrap is Array for output in traced.outputs):
            structure = traced.structure

            def run(given: Sequence[Any]) -> Any:
                results = runner([native(given[number], node) for number, node in arguments])
                return results[0] if type(structure) is Leaf else build(structure, results)

            return run
        return lambda given: self._run(runner, given, as_arrays)

    def _native(self, x: Any, node: Node) -> Native:
        if isinstance(x, Box):
            x = x._read().concrete("Passing x to compiled code").data
        if node.device is not NOWHERE or isinstance(self._executable, Replay):
            return x
        return self.device.backend.upload(x) if node.shape else node.dtype.type(x).item()

    def _run(self, runner: Runner, given: Sequence[Any], as_arrays: bool) -> Any:
        host = self._host
        inputs = [leaf_value(given[self._numbers[node]]) for node in host.inputs]
        on_host: dict[Node, Value] = dict(zip(host.outputs, replay(host, inputs)))
        natives = iter(runner([self._native(given[n], node) for n, node in self._arguments]))

        def value(node: Node) -> Value:
            if node.device is NOWHERE:
                return on_host[node]
            return Concrete(next(natives), node.shape, node.dtype, node.device)

        leaves = []
        for node, wrap, number, constant in self._traced.outputs:
            if node is None:
                leaves.append(constant if number is None else given[number])
            elif wrap is Array and not as_arrays:
                leaves.append(next(natives))
            else:
                leaves.append(unboxed(Scalar(value(node))) if wrap is Scalar else wrap(value(node)))
        for cell, node in self._assigned:
            given[self._numbers[cell]]._write(value(node))
        return build(self._traced.structure, leaves)

    def explain(self) -> str:
        lines = [f"On {self.device}: {self._executable.explain()}"]
        widened = [
            f"  {list(node.shape)} at {node.line}"
            for node in self._nodes
            if node.name == "cast"
            and node.dtype is dtypes.float64
            and node.args[0].dtype is dtypes.float32
        ]
        return "\n".join([*lines, f"{len(widened)} promotions from float32 to float64", *widened])
