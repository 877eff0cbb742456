"""One call of a custom function, and running its rules in the context of that call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.array import Scalar
from xpgrad.core.boundary import rewrapped
from xpgrad.core.box import default_device
from xpgrad.core.context import context, scoped
from xpgrad.core.devices import NOWHERE
from xpgrad.core.errors import TraceError, located
from xpgrad.core.interrupts import block
from xpgrad.core.store import stored
from xpgrad.core.transactions.transaction import Transaction
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.structure import NUMBERS
from xpgrad.core.values import Derivatives, Value, Values
from xpgrad.graph.graph import Graph
from xpgrad.ops.linear import zeros_like
from xpgrad.transforms.arguments import as_result, describe, fitted, unwrapped
from xpgrad.transforms.custom.linearity import first_nonlinear, with_linear_calls
from xpgrad.transforms.custom.primitives import BackwardRule, Custom
from xpgrad.transforms.higher_order import chosen, present, run, with_gaps
from xpgrad.transforms.staging import Packed, StagingTrace, assign


def _is_plain(leaf: Any) -> bool:
    return isinstance(leaf, (Cell, *NUMBERS))


def _alike(leaf: Any, value: Value) -> Any:
    return Scalar(value) if isinstance(leaf, (Scalar, *NUMBERS)) else rewrapped(leaf, value)


def _derivative_tree(tree: Packed, derivatives: Derivatives, likes: Values) -> Any:
    """The tree of derivatives to pass to a rule: zeros for missing ones, None for integers."""
    leaves: list[Any] = [None] * len(tree.flat.leaves)
    for position, derivative, x in zip(tree.positions, derivatives, likes):
        if dtypes.is_inexact(x.dtype):
            leaves[position] = _alike(tree.flat.leaves[position], derivative or zeros_like(x))
    return tree.flat.rebuild(leaves)


def _matched(tree: Packed, given: Any, likes: Values, what: str) -> Derivatives:
    """Checks what a rule returned against `tree`, and lists it by value."""
    leaves, paths = tree.flat.align(given, what[0].lower() + what[1:]), tree.flat.paths
    return [
        None if leaves[n] is None else fitted(leaves[n], x, describe(what, paths[n]))
        for n, x in zip(tree.positions, likes)
    ]


def _floating(derivatives: Derivatives) -> Derivatives:
    return [x if x and dtypes.is_inexact(x.dtype) else None for x in derivatives]


def _pair(returned: Any, rule: str, second: str) -> tuple[Any, Any]:
    if not isinstance(returned, (tuple, list)) or len(returned) != 2:
        got = type(returned).__name__
        raise TypeError(located(f"{rule} must return (result, {second}), not {got}"))
    return returned[0], returned[1]


class CallSite:
    """One call of a custom function, with what its rules need when they run, perhaps much later.

    A rule stands in for the function. So it sees cells, random keys, closed-over values and the
    precision as that did, and does not repeat its writes.
    """

    def __init__(self, name: str, args: Sequence[Any], fixed: Sequence[int]) -> None:
        self.name, self._fixed = name, sorted(fixed)
        self._arguments = Packed(tuple(x for n, x in enumerate(args) if n not in fixed), name)
        self._others = Packed(tuple(args[n] for n in self._fixed), name, stay=_is_plain)
        self._count, self._device = len(self._arguments.values), default_device()
        self._batch_indices, self._precision = context.batch_indices, context.precision

    def call(self, f: Callable[..., Any], op: Custom[Any], **params: object) -> Any:
        staging = StagingTrace(self.name)
        with staging.run():
            inputs = [staging.argument(x) for x in self._arguments.values]
            staging.forget_derivatives()  # The rule differentiates by these: `f` may export them.
            self._out = Packed(f(*self._in_order(inputs)), self.name, stay=lambda leaf: False)
            self._before, changes = staging.cells.before, staging.cells.changes()
            for value in (*self._others.values, *self._before.values()):
                staging.lift(value)  # Perhaps only the rule uses it.
            outputs = [*self._out.values, *changes.values()]
            whole, operands = staging.close(inputs, outputs, keep_unused=True)
        self._closed, self._written = operands[self._count :], {c._identity() for c in changes}
        results = len(self._out.values)
        graph = Graph(whole.inputs, whole.outputs[:results], whole.checks)
        outs = op.results(*operands, graph=graph, name=self.name, count=self._count, **params)
        if changes:
            writes = Graph(whole.inputs, whole.outputs[results:])
            assign(list(changes), run(writes, list(map(stored, operands))))
        return self._out.unpack(outs, as_result)

    def _trees(self, values: Values) -> tuple[Any, Any]:
        """The arguments that are not differentiated, and those that are."""

        def passed(leaf: Any, value: Value) -> Any:
            if not isinstance(leaf, Cell):
                return _alike(leaf, value)
            assert context.transaction is not None
            context.transaction.bind(leaf, value)
            return leaf

        return self._fixed_arguments(), self._arguments.flat.as_arguments(
            self._arguments.leaves(values, passed)
        )

    def _fixed_arguments(self) -> Any:
        return self._others.flat.as_arguments(self._others.leaves(self._others.values, rewrapped))

    def _in_order(self, values: Values) -> list[Any]:
        others, arguments = map(list, self._trees(values))
        for position, other in zip(self._fixed, others):
            arguments.insert(position, other)
        return arguments

    def _substitutes(self, operands: Values) -> dict[Value, Value]:
        """Maps each value that the function closed over to the operand that replaces it."""
        return dict(zip(map(unwrapped, self._closed), operands[self._count :]))

    @block
    def _as_at_the_call(self, substitutes: Mapping[Value, Value]) -> Iterator[StagingTrace]:
        staging = StagingTrace(f"the rule of {self.name}", substitutes=substitutes)
        device = (context.transaction or Transaction()).place(self._device)
        drew_keys = any(cell._place() is NOWHERE for cell in self._written)
        indices = self._batch_indices if drew_keys else context.batch_indices
        with scoped(device=device, batch_indices=indices, precision=self._precision), staging.run():
            for cell, value in self._before.items():
                staging.cells.bind(cell, value)
            yield staging

    def _apply(
        self,
        rule: Callable[[Values, Derivatives], tuple[Values, Derivatives]],
        values: Values,
        substitutes: Mapping[Value, Value],
        derivatives: Derivatives = (),
        transposed: str = "",
    ) -> tuple[Values, Derivatives]:
        """Runs a rule from values and derivatives to more of each.

        `transposed` names the mode that needs it to be linear, if one does.
        """
        given = present(derivatives)
        with self._as_at_the_call(substitutes) as staging:
            staging.is_transposed |= bool(transposed)
            inputs = [staging.argument(x) for x in values]
            linear = [staging.argument(x, known=not transposed) for x in chosen(derivatives, given)]
            outs, found = rule(inputs, with_gaps(linear, given))
            changes = {
                cell: value
                for cell, value in staging.cells.changes().items()
                if staging.cells.resolve(cell) not in self._written
            }
            outputs = [*outs, *filter(None, found), *changes.values()]
            graph, operands = staging.close([*inputs, *linear], outputs)
        first, last = len(outs), len(outputs) - len(changes)
        if transposed:
            part = Graph(graph.inputs, graph.outputs[first:last])
            flags = [x in linear for x in graph.inputs]
            if culprit := first_nonlinear(part, flags):
                cause = f"{culprit.name} at {culprit.line}" if culprit.op else "a constant"
                problem = (
                    f"{transposed} mode transposes the rule of {self.name}, "
                    f"but that is not linear in the derivatives, because of {cause}"
                )
                raise TraceError(located(problem, "Use the mode that the rule is written for."))
            graph = with_linear_calls(graph, flags)
        results = run(graph, operands)
        assign(list(changes), results[last:])
        return results[:first], with_gaps(results[first:last], present(found))

    def _results(self, tree: Any) -> Values:
        outs = _matched(self._out, tree, self._out.values, f"The result of {self.name}'s rule")
        if not all(outs):
            raise ValueError(located(f"The rule of {self.name} gave None for a result"))
        return list(filter(None, outs))

    def again(self, f: Callable[..., Any], operands: Values) -> Values:
        def call(primals: Values, _: Derivatives) -> tuple[Values, Derivatives]:
            return Packed(f(*self._in_order(primals)), self.name, stay=lambda x: False).values, ()

        return self._apply(call, operands[: self._count], self._substitutes(operands))[0]

    def jvp(
        self, jvp: Callable[..., Any], operands: Values, tangents: Derivatives, linear: bool
    ) -> tuple[Values, Derivatives]:
        def rule(primals: Values, tangents: Derivatives) -> tuple[Values, Derivatives]:
            others, arguments = self._trees(primals)
            returned = jvp(*others, arguments, _derivative_tree(self._arguments, tangents, primals))
            out, tangent = _pair(returned, f"The rule of {self.name}", "tangent")
            what = f"The tangent from {self.name}'s rule"
            return self._results(out), _floating(
                _matched(self._out, tangent, self._out.values, what)
            )

        primals, closed = operands[: self._count], self._substitutes(operands)
        return self._apply(rule, primals, closed, tangents, "Reverse" if linear else "")

    def vjp(
        self, fwd: Callable[..., Any], bwd: Callable[..., Any], operands: Values
    ) -> tuple[Values, Values, BackwardRule]:
        saved: list[Packed] = []
        likes: list[Value] = []
        enclosed: list[Value] = []

        def forward(primals: Values, _: Derivatives) -> tuple[Values, Derivatives]:
            returned = fwd(*self._in_order(primals))
            out, residuals = _pair(returned, f"The forward rule of {self.name}", "residuals")
            saved.append(Packed(residuals, self.name, stay=lambda x: isinstance(x, NUMBERS)))
            likes.extend(primals)
            if any(callable(x) for _, x in saved[0].flat.loose):
                # A function, such as a pullback, may hold on to anything that the rule computed.
                assert isinstance(context.staging, StagingTrace)
                enclosed.extend(context.staging.values())
            return [*self._results(out), *saved[0].values, *enclosed], ()

        def backward(residuals: Values, cotangents: Derivatives) -> tuple[Values, Derivatives]:
            cotangent = _derivative_tree(self._out, cotangents, self._out.values)
            returned = bwd(*self._fixed_arguments(), saved[0].unpack(residuals), cotangent)
            count = len(self._arguments.flat.rebuild(self._arguments.flat.leaves))
            if not isinstance(returned, (tuple, list)) or len(returned) != count:
                problem = f"The backward rule of {self.name} must return a tuple of length {count}"
                raise TypeError(located(problem, "Give a cotangent or None for each argument."))
            what = f"The cotangent from {self.name}'s rule"
            return (), _floating(_matched(self._arguments, tuple(returned), likes, what))

        def back(residuals: Values, cotangents: Derivatives, linear: bool) -> Derivatives:
            own, rest = residuals[: len(saved[0].values)], residuals[len(saved[0].values) :]
            closed = dict(zip(map(unwrapped, (*enclosed, *self._closed)), rest))
            return self._apply(backward, own, closed, cotangents, "Forward" if linear else "")[1]

        values, _ = self._apply(forward, operands[: self._count], self._substitutes(operands))
        results = len(self._out.values)
        return values[:results], [*values[results:], *operands[self._count :]], back
