"""Running a scan: op by op if it is short, and else by looping over its compiled body."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from xpgrad.core.backend import Backend, Native
from xpgrad.core.context import context
from xpgrad.core.devices import NOWHERE, Device, served_by
from xpgrad.core.primitive import unstaged
from xpgrad.core.tuples import MultiPrimitive, ShapeDtype
from xpgrad.core.values import Concrete, Params, Value
from xpgrad.graph.graph import Graph, Node, replay
from xpgrad.graph.task import Task
from xpgrad.graph.trace import GraphTrace
from xpgrad.ops.movement import concat, part_of, reshape, transfer, transfer_p
from xpgrad.transforms.higher_order import at_its_line, chosen, run

T = TypeVar("T")

#: Eagerly, about so many operations take as long as compiling a small body does.
_WORTH_COMPILING = 4000


@dataclass(frozen=True)
class Steps:
    """How a body is repeated.

    Its inputs are `carried` values, a slice of each of `sliced` arrays, and constants. Its outputs
    are the next carried values, and a slice of each of the stacked results.
    """

    carried: int
    sliced: int
    length: int
    reverse: bool

    @property
    def order(self) -> range:
        return range(self.length)[:: -1 if self.reverse else 1]

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        first, second = self.carried, self.carried + self.sliced
        return list(operands[:first]), list(operands[first:second]), list(operands[second:])

    def specs(self, body: Graph) -> list[ShapeDtype]:
        return [
            ShapeDtype(x.shape if n < self.carried else (self.length, *x.shape), x.dtype)
            for n, x in enumerate(body.outputs)
        ]


def _unrolled(body: Graph, steps: Steps, operands: Sequence[Value]) -> list[Value]:
    carry, xs, constants = steps.split(operands)
    rows: list[list[Value]] = [[]] * steps.length
    for i in steps.order:
        slices = [reshape(part_of(x, 0, range(i, i + 1)), x.shape[1:]) for x in xs]
        outs = run(body, [*carry, *slices, *constants])
        carry, rows[i] = outs[: steps.carried], outs[steps.carried :]
    return [*carry, *(concat([reshape(y, (1, *y.shape)) for y in ys], 0) for ys in zip(*rows))]


class _FinalTrace(GraphTrace):
    once = False


def _expanded(body: Graph, device: Device | None = None) -> Graph:
    """`body` in primitives that backends run. With `device`, all its inputs are there."""
    trace = _FinalTrace()

    def rule(node: Node, args: list[Value]) -> Value:
        if device is not None and node.op is transfer_p:
            return transfer(args[0], device)
        return at_its_line(node, args)

    with trace.run():
        inputs = [trace.input(x.shape, x.dtype, device or x.device) for x in body.inputs]
        return trace.graph(replay(body, inputs, rule))


@dataclass(frozen=True, eq=False)
class Loop:
    """A body with what has been compiled for it."""

    body: Graph
    steps: Steps
    _runners: dict[Backend, Callable[[Sequence[Native]], list[Native]]] = field(
        default_factory=dict, compare=False
    )
    _lock: threading.Lock = field(default_factory=threading.Lock, compare=False)

    def __call__(self, lib: Backend, operands: Sequence[Native]) -> list[Native]:
        with self._lock, unstaged():
            if lib not in self._runners:
                self._runners[lib] = self._prepare(lib)
            return self._runners[lib](operands)

    def _prepare(self, lib: Backend) -> Callable[[Sequence[Native]], list[Native]]:
        # Compiled code holds even what belongs to no device on its own.
        device = served_by(lib)
        body, steps = _expanded(self.body, device), self.steps
        constants = steps.split(body.inputs)[2]
        executable = lib.compile(Task(body, device, cells=len(constants)))

        def empty(like: ShapeDtype | Node) -> Native:
            return lib.xp.empty(like.shape, dtype=lib.dtype(like.dtype))

        def op_by_op(operands: Sequence[Native]) -> list[Native]:
            values = [Concrete(x, *lib.describe(x), device) for x in operands]
            return [transfer(x, device).concrete("").data for x in _unrolled(body, steps, values)]

        if executable is None:
            return op_by_op
        # As cells, the constants stay at one address, and are not copied there in each step.
        cells = [empty(x) for x in constants]
        step = executable.bind(cells)

        def compiled(operands: Sequence[Native]) -> list[Native]:
            carry, xs, fixed = steps.split(operands)
            for cell, x in zip(cells, fixed):
                lib.assign(cell, x)
            stacks = [empty(spec) for spec in steps.specs(body)[steps.carried :]]
            for i in steps.order:
                outs = step([*carry, *(x[i, ...] for x in xs)])
                carry = outs[: steps.carried]
                for stack, y in zip(stacks, outs[steps.carried :]):
                    lib.assign(stack[i, ...], y)
            return [*carry, *stacks]

        return compiled


class _LoopPrimitive(MultiPrimitive):
    """What is left of a scan when no transform needs it any more. To `jit`, a library call."""

    def place(self, args: Sequence[Value], params: Params) -> Device:
        # One that belongs to no device runs on that of an enclosing loop.
        device = super().place(args, params)
        return params["device"] if device is NOWHERE else device

    def may_raise(self, params: Params) -> bool:
        return bool(params["loop"].body.checks)


def _impl(lib: Backend, *operands: Native, loop: Loop, device: Device) -> Any:
    return loop(lib, operands)


loop_p = _LoopPrimitive("loop", lambda *args, loop, device: loop.steps.specs(loop.body), _impl)


def _work(body: Graph) -> int:
    """How many operations one run of `body` takes."""
    inner = [node.params for node in body.nodes if "graph" in node.params]
    repeated = (_work(p["graph"]) * (p["steps"].length if "steps" in p else 1) for p in inner)
    return len(body.nodes) + sum(repeated)


def _on_host(body: Graph, steps: Steps, operands: Sequence[Value]) -> dict[int, Value]:
    """The results that belong to no device, from a loop that never waits for one."""
    taken = [x.device is NOWHERE for x in body.inputs]
    positions = [n for n, x in enumerate(body.outputs) if x.device is NOWHERE]
    if not positions or any(x.device is not NOWHERE for x in chosen(operands, taken)):
        return {}
    carried, sliced, _ = map(sum, steps.split(taken))
    part = Graph(tuple(chosen(body.inputs, taken)), tuple(body.outputs[n] for n in positions))
    loop = Loop(part, replace(steps, carried=carried, sliced=sliced))
    return dict(zip(positions, loop_p.results(*chosen(operands, taken), loop=loop, device=NOWHERE)))


def take_steps(body: Graph, steps: Steps, operands: Sequence[Value]) -> Sequence[Value]:
    """The last carried values, and the stacked results."""
    trace = context.staging
    if isinstance(trace, GraphTrace) and not trace.is_final:  # `check` examines each operation.
        return _unrolled(body, steps, operands)
    if trace is None and steps.length * _work(body) < _WORTH_COMPILING:
        return _unrolled(body, steps, operands)
    body = _expanded(body)
    devices = {x.device for x in (*operands, *body.nodes)} - {NOWHERE}
    if len(devices) > 1:
        return _unrolled(body, steps, operands)
    device = next(iter(devices), NOWHERE)
    results = loop_p.results(*operands, loop=Loop(body, steps), device=device)
    on_host = {} if device is NOWHERE else _on_host(body, steps, operands)
    return [on_host.get(n, x) for n, x in enumerate(results)]
