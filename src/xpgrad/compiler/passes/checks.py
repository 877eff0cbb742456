"""Turning bounds checks into a value, since compiled code cannot raise.

The value is the first error so far. Loops and branches carry it, a loop ends on it, and effects
wait for it. The host raises once the call is over.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.kernel.buffers import FAILED, PASSED
from xpgrad.compiler.primitives import clamp
from xpgrad.core import dtypes
from xpgrad.core.devices import Device
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.tuples import TupleValue
from xpgrad.core.values import Value, Values, literal
from xpgrad.graph import Graph, Node
from xpgrad.graph.graph import ScanSpec, apply, bodies, with_bodies
from xpgrad.graph.rewrite import inline, make_graph, types_of
from xpgrad.ops.elementwise import select, where
from xpgrad.ops.indexing import Bounds, check_p
from xpgrad.ops.linear import full
from xpgrad.ops.reduction import max_p, min_p
from xpgrad.transforms.control_flow.base import ControlFlow, operations

#: A loop of fewer operations than this runs to its end after an error, which nobody can tell.
_WORTH_STOPPING = 2**20
_LEAST, _GREATEST = -(2**63), 2**63 - 1


class _Error(NamedTuple):
    #: Zero, or one more than the position of a check in `CompileContext.checks`.
    code: Value
    #: The integer that was out of bounds.
    offender: Value


def _takes_part(node: Node) -> bool:
    """Whether it sets the error or is an effect, or holds a node that does either."""
    is_own = node.op is not None and (node.op is check_p or node.op.has_effect)
    return is_own or any(_takes_part(x) for body in bodies(node.params) for x in body.checks)


def _is_open_ended(node: Node) -> bool:
    """Whether it is or holds a loop that might never end on what a failed check lets through."""
    inner = (x for body in bodies(node.params) for x in body.walk())
    return any(x.name == "while" for x in (node, *inner))


def defer_checks(graph: Graph, context: CompileContext) -> Graph:
    """Turns bounds checks into three more outputs: the error flag, the code and the offender.

    Indices are clamped, and every cell keeps its old value unless all checks pass.
    """
    if context.depth or not any(map(_takes_part, graph.nodes)):
        return graph

    def checked(inputs: list[Node]) -> list[Value]:
        threader = _Threader(context, None)
        outputs = threader.inline(graph, inputs)
        if not context.checks:
            return outputs
        passed = (error := threader.so_far()).code.eq(0)
        for position, cell in enumerate(context.written, len(outputs) - len(context.written)):
            outputs[position] = where(passed, outputs[position], inputs[cell])
        flag = where(passed, literal(PASSED, dtypes.int64), literal(FAILED, dtypes.int64))
        return [*outputs, flag, *error]

    return make_graph(checked, types_of(graph.inputs))


class _Threader:
    """Records one graph, and passes the error from each node that takes part to the next."""

    def __init__(self, context: CompileContext, error: _Error | None) -> None:
        self._context, self._error = context, error

    def so_far(self) -> _Error:
        zero = full((), 0, dtypes.int64, self._context.device)
        return self._error or _Error(zero, zero)

    def inline(self, graph: Graph, inputs: Values) -> list[Value]:
        matches = {x for x in graph.nodes if _takes_part(x) or _is_open_ended(x)}
        return inline(graph, inputs, self._rule, matches)

    def _rule(self, node: Node, args: list[Value]) -> Value:
        if node.op is check_p:
            return self._check(node, *args)
        if not isinstance(node.op, ControlFlow):  # An effect.
            token = apply(node, [self.so_far().code, *args[1:]]) if node.can_raise else None
            self._error = self.so_far()._replace(code=token or self.so_far().code)
            return self._error.code
        if self._error is None and not _takes_part(node):
            return apply(node, args)
        *results, code, offender = (self._loop if "spec" in node.params else self._call)(node, args)
        if _takes_part(node):
            self._error = _first_of(code, offender) if code.shape else _Error(code, offender)
        return TupleValue(results)

    def _check(self, node: Node, x: Value) -> Value:
        bounds: Bounds = node.params["bounds"]
        self._context.checks.append(node)
        least, greatest = (
            op(x, axes=tuple(range(x.ndim))) if x.shape else x for op in (min_p, max_p)
        )
        is_high = greatest > bounds.high
        code = select(
            is_high | (least < bounds.low), literal(len(self._context.checks), x.dtype), 0
        )
        new = _Error(code, where(is_high, greatest, least))
        if self._error is not None:
            is_first = self._error.code.eq(0)
            new = _Error(*(where(is_first, *each) for each in zip(new, self._error)))
        self._error = new
        return clamp(x, **node.params)

    def _inside(self, body: Graph, inputs: Values, error: Values) -> tuple[list[Value], _Error]:
        threader = _Threader(self._context, _Error(*error))
        return threader.inline(body, inputs), threader.so_far()

    def _call(self, node: Node, args: Values) -> Values:
        """The results of a branch or a map, and then the error."""
        assert isinstance(node.op, ControlFlow)

        def threaded(body: Graph) -> Graph:
            def call(xs: list[Node]) -> list[Value]:
                outputs, error = self._inside(body, xs[:-2], xs[-2:])
                return [*outputs, *error]

            return make_graph(call, types_of(body.inputs) + self._error_types())

        params = with_bodies(node.params, threaded)
        if "mapped" in params:
            params["mapped"] = (*params["mapped"], False, False)
        return node.op.placed([*args, *self.so_far()], params, self._context.device)

    def _error_types(self) -> list[tuple[Shape, DType, Device]]:
        return [((), dtypes.int64, self._context.device)] * 2

    def _loop(self, node: Node, args: Values) -> Values:
        """The results of a loop, and then the error, which it carries."""
        assert isinstance(node.op, ControlFlow)
        body: Graph = node.params["graph"]
        spec: ScanSpec = node.params["spec"]
        device, error = self._context.device, self.so_far()
        added = int(not spec.has_flag and _is_worth_stopping(node))
        count = added + spec.num_carry

        def flagged(carry: Sequence[Value], error: _Error) -> list[Value]:
            """The carry, with a flag that is false after an error."""
            if spec.has_flag:
                return [carry[0] & error.code.eq(0), *carry[1:], *error]
            return [*[error.code.eq(0)] * added, *carry, *error]

        def step(xs: list[Node]) -> list[Value]:
            inputs = [*xs[added:count], *xs[count + 2 :]]
            outputs, after = self._inside(body, inputs, xs[count : count + 2])
            return [*flagged(outputs[: spec.num_carry], after), *outputs[spec.num_carry :]]

        types = [((), dtypes.bool_, device)] * added + types_of(body.inputs)
        params = {
            "graph": make_graph(step, types[:count] + self._error_types() + types[count:]),
            "spec": replace(spec, num_carry=count + 2, has_flag=spec.has_flag or bool(added)),
        }
        operands = [*flagged(args[: spec.num_carry], error), *args[spec.num_carry :]]
        outs = node.op.placed(operands, params, device)
        return [*outs[added:count], *outs[count + 2 :], *outs[count : count + 2]]


def _is_worth_stopping(scan: Node) -> bool:
    body: Graph = scan.params["graph"]
    calls_the_host = any(x.op and x.op.can_raise and x.op is not check_p for x in body.walk())
    work = operations(body) + sum(x.size for x in body.nodes) // 64
    return calls_the_host or scan.params["spec"].length * work > _WORTH_STOPPING


def _first_of(codes: Value, offenders: Value) -> _Error:
    """The error of the earliest check that failed in any element of a map."""
    ranks = select(codes.eq(0), _GREATEST, codes)
    first = min_p(ranks, axes=(0,))
    offender = max_p(select(ranks.eq(first), offenders, _LEAST), axes=(0,))
    return _Error(select(first.eq(_GREATEST), 0, first), offender)
