"""Tracking values whose derivative a cell write has dropped, to refuse them in a result."""

from __future__ import annotations

from collections.abc import Sequence

from xpgrad.core import dtypes
from xpgrad.core.composite import Composite
from xpgrad.core.errors import TraceError, located
from xpgrad.core.primitive import Primitive
from xpgrad.core.store import Flow, store
from xpgrad.core.tuples import MultiPrimitive, TupleValue
from xpgrad.core.values import Params, Trace, Value, Values, Wrapper
from xpgrad.ops.elementwise import Elementwise
from xpgrad.ops.movement import stop_gradient


class Dropped(Wrapper):
    """A value that depends on one whose derivative was dropped at `line`."""

    __slots__ = ("line",)
    trace: DropTrace

    def __init__(self, trace: DropTrace, primal: Value, line: str) -> None:
        super().__init__(trace, primal)
        self.line = line

    @property
    def lost_derivative(self) -> bool:
        return self.trace.running or self.primal.lost_derivative


def flow_through(op: Primitive, flows: Sequence[Flow], params: Params) -> Flow:
    """The flow of the one result of `op`, from those of its operands."""
    if op is store:
        return Flow(flows[0].dropped_at or (params["line"] if flows[0].is_live else ""))
    if op is stop_gradient:
        return Flow()
    if isinstance(op, Elementwise) and type(op).vjp is Elementwise.vjp:
        # An operand with no partial, such as that of `floor`, has no derivative to lose.
        flows = [flow for flow, partial in zip(flows, op.partials) if partial is not None]
    return max(flows, default=Flow())


class DropTrace(Trace):
    """Runs just inside an `ADTrace`, and propagates the mark of a dropped derivative."""

    def __init__(self, derivative: Trace) -> None:
        super().__init__()
        #: The level of that trace.
        self.serves = derivative.level

    def line_of(self, value: Value) -> str:
        return value.line if isinstance(value, Dropped) and value.trace is self else ""

    def unmarked(self, value: Value) -> Value:
        return value.primal if isinstance(value, Dropped) and value.trace is self else value

    def marked(self, value: Value, line: str) -> Value:
        if not line or not self.running or not dtypes.is_inexact(value.dtype):
            return value
        return Dropped(self, self.unmarked(value), line)

    def marked_results(self, results: Values, flows: Sequence[Flow]) -> TupleValue:
        return TupleValue([self.marked(x, flow.dropped_at) for x, flow in zip(results, flows)])

    def decomposes(self, op: Composite, args: tuple[Value, ...], params: Params) -> bool:
        return False

    def apply(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        operands, flows = list(map(self.unmarked, args)), [Flow(self.line_of(x)) for x in args]
        if isinstance(op, MultiPrimitive):
            results = op.results(*operands, **params)
            return self.marked_results(results, op.flows(flows, args, params))
        return self.marked(op(*operands, **params), flow_through(op, flows, params).dropped_at)

    def store(self, value: Value, line: str) -> Value:
        return self.apply(store, (value,), {"line": line})

    def refuse(self, result: Value) -> None:
        """Raises if the derivative of `result` would be incomplete."""
        if line := self.line_of(result):
            problem = (
                f"The result depends on a cell that was written at {line}, "
                "which dropped the derivative of the value"
            )
            repair = (
                "To differentiate through it, pass the value on as an array, and not in a State. "
                "If it should be a constant, write or read it through xg.stop_gradient."
            )
            raise TraceError(located(problem, repair))
