"""Running a scan from Python: unrolled, or by a host loop over its compiled body."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from xpgrad.core.backend import Backend, Native
from xpgrad.core.composite import as_values
from xpgrad.core.devices import Device, served_by
from xpgrad.core.primitive import unstaged
from xpgrad.core.tuples import ShapeDtype
from xpgrad.core.values import Value
from xpgrad.graph import Graph, GraphTrace, Node, replay
from xpgrad.graph.graph import ScanSpec
from xpgrad.graph.rewrite import make_graph
from xpgrad.graph.task import Runner, Task, compile_task
from xpgrad.ops.movement import concat, part_of, reshape, transfer, transfer_p
from xpgrad.transforms.higher_order import at_its_line, run


def unrolled(body: Graph, spec: ScanSpec, operands: Sequence[Value]) -> list[Value]:
    """The results of a scan, by applying the primitives of its body once for each step."""
    carry, xs, constants = spec.split(operands)
    rows: list[list[Value]] = [[]] * spec.length
    for i in spec.order:
        slices = [reshape(part_of(x, 0, range(i, i + 1)), x.shape[1:]) for x in xs]
        outs = run(body, [*carry, *slices, *constants])
        carry, rows[i] = outs[: spec.num_carry], outs[spec.num_carry :]
    return [*carry, *(concat([reshape(y, (1, *y.shape)) for y in ys], 0) for ys in zip(*rows))]


class _FinalTrace(GraphTrace):
    once = False


def on_device(device: Device | None, node: Node, args: list[Value]) -> Value:
    """Computes a node of a body whose inputs have all been moved to `device`, if there is one."""
    if device is not None and node.op is transfer_p:
        return transfer(args[0], device)
    return at_its_line(node, args)


def finalized(body: Graph, device: Device | None = None) -> Graph:
    """`body` in primitives that backends run. With `device`, all its inputs are there."""
    types = [(x.shape, x.dtype, device or x.device) for x in body.inputs]
    return make_graph(lambda xs: replay(body, xs, partial(on_device, device)), types, _FinalTrace())


@dataclass(frozen=True, eq=False)
class HostLoop:
    """Runs the steps of one scan from Python, and keeps the code that it compiles for the body."""

    _runners: dict[Backend, Runner] = field(default_factory=dict, compare=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, compare=False)

    def run(
        self, lib: Backend, body: Graph, spec: ScanSpec, operands: Sequence[Native]
    ) -> list[Native]:
        with self._lock, unstaged():
            if lib not in self._runners:
                self._runners[lib] = _runner(lib, body, spec)
            return self._runners[lib](operands)


def _runner(lib: Backend, body: Graph, spec: ScanSpec) -> Runner:
    # Compiled code keeps every value on its device, even those that belong to none.
    device = served_by(lib)
    body = finalized(body, device)
    constants = spec.split(body.inputs)[2]
    executable = compile_task(Task(body, device, cells=len(constants)))

    def empty(like: ShapeDtype | Node) -> Native:
        return lib.xp.empty(like.shape, dtype=lib.dtype(like.dtype))

    def op_by_op(operands: Sequence[Native]) -> list[Native]:
        results = unrolled(body, spec, as_values(lib, operands))
        return [transfer(x, device).concrete("").data for x in results]

    if executable is None:
        return op_by_op
    # As cells, the constants stay at one address, and are not copied there in each step.
    cells = [empty(x) for x in constants]
    step = executable.bind(cells)

    def compiled(operands: Sequence[Native]) -> list[Native]:
        carry, xs, fixed = spec.split(operands)
        for cell, x in zip(cells, fixed):
            lib.assign(cell, x)
        stacks = [empty(like) for like in spec.result_types(body)[spec.num_carry :]]
        for i in spec.order:
            outs = step([*carry, *(x[i, ...] for x in xs)])
            carry = outs[: spec.num_carry]
            for stack, y in zip(stacks, outs[spec.num_carry :]):
                lib.assign(stack[i, ...], y)
        return [*carry, *stacks]

    return compiled
