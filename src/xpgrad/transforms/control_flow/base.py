"""What the primitives for loops and branches share: how they get from a trace to a device."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from xpgrad.core.backend import Backend, Native
from xpgrad.core.box import default_device
from xpgrad.core.composite import as_values
from xpgrad.core.context import context
from xpgrad.core.devices import NOWHERE, Device, served_by
from xpgrad.core.errors import mismatch
from xpgrad.core.primitive import innermost, unstaged
from xpgrad.core.tuples import MultiPrimitive
from xpgrad.core.values import PRIMITIVES, Concrete, Flags, Params, Value, Values
from xpgrad.graph import Graph, GraphTrace, Node, replay
from xpgrad.graph.graph import UNBOUNDED, bodies, with_bodies
from xpgrad.graph.rewrite import make_graph, types_of
from xpgrad.graph.task import Runner, Task, compile_task
from xpgrad.ops.movement import transfer, transfer_p
from xpgrad.transforms.batching import BatchTrace
from xpgrad.transforms.higher_order import HigherOrderPrimitive, at_its_line

#: Eagerly, about this many operations take as long as compiling a small body does.
WORTH_COMPILING = 4000
_PLACEMENT = ("device", "compiled")


class FinalTrace(GraphTrace):
    once = False


def on_device(device: Device | None, node: Node, args: list[Value]) -> Value:
    """Computes a node of a body whose inputs have all been moved to `device`, if there is one."""
    if device is not None and node.op is transfer_p:
        return transfer(args[0], device)
    return at_its_line(node, args)


def finalized(body: Graph, device: Device | None = None) -> Graph:
    """`body` in primitives that backends run. With `device`, all its inputs are there."""
    types = [(x.shape, x.dtype, device or x.device) for x in body.inputs]
    return make_graph(lambda xs: replay(body, xs, partial(on_device, device)), types, FinalTrace())


def devices_of(operands: Values, graphs: Iterable[Graph]) -> list[Device]:
    found = dict.fromkeys(x.device for xs in (operands, *(g.nodes for g in graphs)) for x in xs)
    return [device for device in found if device is not NOWHERE]


def home(operands: Values, graphs: Iterable[Graph]) -> Device:
    """Where to test the condition of a loop or a branch."""
    return next(iter(devices_of(operands, graphs)), None) or default_device()


def operations(graph: Graph) -> int:
    """How many operations one run of `graph` takes, if its open-ended loops run once."""

    def trips(node: Node) -> int:
        length: int = node.params["spec"].length if "spec" in node.params else 1
        return 1 if length == UNBOUNDED else length

    inner = (trips(x) * operations(body) for x in graph.nodes for body in bodies(x.params))
    return len(graph.nodes) + sum(inner)


def unplaced(params: Params) -> Params:
    return {name: x for name, x in params.items() if name not in _PLACEMENT}


@dataclass(frozen=True, eq=False)
class _Compiled:
    """The code for one application that runs by itself, outside any compiled program."""

    runners: dict[Backend, Runner | None] = field(default_factory=dict, compare=False)
    lock: threading.Lock = field(default_factory=threading.Lock, compare=False)


class ControlFlow(HigherOrderPrimitive):
    """A loop or a branch. It is the same primitive at every stage.

    Once no transform can need its rules, it is placed: its bodies are finalised, and it gets the
    parameters `device` and `compiled`. It is then an ordinary primitive, to record or to run.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.impl, PRIMITIVES[name] = self._impl, self

    def __call__(self, *args: Value, **params: Any) -> Value:
        # A hook has seen the bodies as they were traced. It must not see their replays too.
        if context.hook is not None and not context.hook.is_busy:
            return context.hook.run_primitive(self, args, params)
        if "device" in params and not isinstance(innermost(args), BatchTrace):
            return MultiPrimitive.__call__(self, *args, **params)
        return super().__call__(*args, **unplaced(params))

    def evaluate(self, args: Sequence[Any], params: Params) -> Concrete:
        base = MultiPrimitive if "device" in params else HigherOrderPrimitive
        return base.evaluate(self, args, params)

    def place(self, args: Values, params: Params) -> Device:
        if "device" not in params:
            return super().place(args, params)
        # A scan that belongs to no device runs on that of an enclosing loop.
        device = MultiPrimitive.place(self, args, params)
        return params["device"] if device is NOWHERE else device

    def places(self, args: Values, params: Params) -> Sequence[Device]:
        """A result that belongs to no device is on that of the first operand, which decides it."""
        if "device" in params:
            return MultiPrimitive.places(self, args, params)
        each = zip(*(body.outputs for body in bodies(params)))
        return [next(iter(devices_of(outputs, ())), args[0].device) for outputs in each]

    def op_by_op(self, args: Values, params: Params) -> Values:
        """The results, by applying the primitives of its bodies from Python."""
        raise NotImplementedError

    def vectorized(self, size: int, args: Values, mapped: Flags, params: Params) -> Values:
        """The batching rule in which each operation works on the whole batch."""
        raise NotImplementedError

    def expand(self, args: Values, params: Params) -> Values:
        trace = context.staging
        if not isinstance(trace, GraphTrace) or not trace.is_final:  # `check` examines each step.
            return self.op_by_op(args, params)
        return self.on_one_device(args, params)

    def on_one_device(self, args: Values, params: Params) -> Values:
        """The results of placing it, with everything in it on its one device."""
        device, *others = devices_of(args, bodies(params)) or [default_device()]
        if others:
            raise mismatch(f"A compiled {self.name} got arrays on {device} and on {others[0]}")
        return self.placed(args, with_bodies(params, partial(finalized, device=device)), device)

    def placed(self, args: Values, params: Params, device: Device) -> Values:
        """The results, if the bodies are final."""
        return self.results(*args, **unplaced(params), device=device, compiled=_Compiled())

    def _impl(self, lib: Backend, *operands: Native, **params: Any) -> list[Native]:
        compiled: _Compiled = params["compiled"]
        device, args = served_by(lib), as_values(lib, operands)
        with compiled.lock, unstaged():
            if lib not in compiled.runners:
                compiled.runners[lib] = self._runner(args, params, device)
            if runner := compiled.runners[lib]:
                return runner(operands)
            outs = self.op_by_op(args, with_bodies(params, partial(finalized, device=device)))
            return [transfer(x, device).concrete(self.name).data for x in outs]

    def _runner(self, args: Values, params: Params, device: Device) -> Runner | None:
        if self.name in device.backend.overrides:  # The override has called this very impl.
            return None
        params = with_bodies(params, partial(finalized, device=device))
        graph = make_graph(lambda xs: self.placed(xs, params, device), types_of(args))
        executable = compile_task(Task(graph, device))
        return None if executable is None else executable.bind([])
