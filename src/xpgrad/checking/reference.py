"""The reference: one recorded run of the subject, replayed in float64 on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from xpgrad import xp
from xpgrad.checking.subject import Outcome, Subject
from xpgrad.core import dtypes
from xpgrad.core.array import Array, uploaded
from xpgrad.core.backend import Native
from xpgrad.core.boundary import boxed
from xpgrad.core.devices import CPU, NOWHERE
from xpgrad.core.dtypes import DType
from xpgrad.core.multiple import Bundle
from xpgrad.core.primitive import Primitive
from xpgrad.core.structure import Flat
from xpgrad.core.values import Params, Value
from xpgrad.graph import GraphTrace, Node, replay
from xpgrad.graph.graph import apply
from xpgrad.ops.movement import cast, stop_gradient, transfer
from xpgrad.transforms.differential import Variables
from xpgrad.transforms.reverse import grad

#: How many times larger than real rounding errors the simulated ones are.
_EXAGGERATION = 4
#: Their rules subtract the result from its limit, so the slope is only as good as the result.
_SATURATING = ("tanh", "sigmoid", "expm1")


class _Sample(Node):
    """A node whose numbers are known. Detaching it leaves a constant, which differences hold."""

    __slots__ = ()
    trace: _Recording

    @property
    def carries_derivative(self) -> bool:
        return self.trace.running and self in self.trace.varying

    def detach(self) -> Value:
        assert self.known is not None
        return self.known


class _Recording(GraphTrace):
    """Runs each primitive as it records it, so that branches and masks work."""

    node_type = _Sample

    def __init__(self) -> None:
        super().__init__()
        self.varying: set[Value] = set()

    def variable(self, value: Value) -> Node:
        node = self.input(value.shape, value.dtype, value.device)
        node.known = value.concrete("Checking")
        self.varying.add(node)
        return node

    def apply(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        if not self.running:
            return op(*(arg.detach() if arg.trace is self else arg for arg in args), **params)
        if op is stop_gradient:
            return args[0].detach()
        out = super().apply(op, args, params)
        for part in out.parts if isinstance(out, Bundle) else [out]:
            part.concrete("Checking")
            if dtypes.is_inexact(part.dtype) and not self.varying.isdisjoint(args):
                self.varying.add(part)
        return out


def widest(dtype: DType) -> DType:
    """float64 or complex128 for an inexact dtype, and any other as it is."""
    return dtypes.promote(dtype, dtypes.float64) if dtypes.is_inexact(dtype) else dtype


def _widened(node: Node, args: list[Value]) -> Value:
    if node.name == "transfer":
        return transfer(args[0], CPU)
    if node.name == "cast":
        return cast(args[0], widest(node.dtype))
    if node.op is None:
        value = apply(node, args)
        return cast(value if value.device is NOWHERE else transfer(value, CPU), widest(node.dtype))
    if node.name == "callback":  # Its code is opaque, so it keeps the precision that it has.
        out = apply(node, [cast(x, arg.dtype) for x, arg in zip(args, node.args)])
        assert isinstance(out, Bundle)
        return Bundle([cast(part, widest(part.dtype)) for part in out.parts])
    return apply(node, args)


class Reference:
    def __init__(self, subject: Subject) -> None:
        trace = _Recording()
        with subject.on(CPU) as args:
            variables = Variables([args[position] for position in subject.chosen])
            inputs = {n: trace.variable(value) for n, value in variables.primals.items()}
            with variables.traced(trace, dict(inputs)) as chosen:
                rest = Flat([None if n in subject.chosen else x for n, x in enumerate(args)])
                arguments = rest.as_arguments([boxed(leaf) for leaf in rest.leaves])
                for position, argument in zip(subject.chosen, chosen):
                    arguments[position] = argument
                scalar, results = subject.scalar(*arguments)
                self.graph = trace.graph(x._read() for x in (scalar, *results.values()))
        self._results = list(results)
        #: The name of the gradient by each variable, and the variable's numbers.
        self.names = [subject.gradient_name(variables.flat.paths[n]) for n in inputs]
        self.point = [
            x.host("Checking").astype(widest(x.dtype)) for x in variables.primals.values()
        ]
        reals = {dtypes.real_of(x.dtype) for x in self.graph.nodes if dtypes.is_inexact(x.dtype)}
        #: The floating dtype with the fewest digits.
        self.narrowest = max(reals, key=lambda dtype: xp.finfo(dtype).eps, default=dtypes.float64)

    def value(self, point: Sequence[Native]) -> float:
        """The scalar, with the variables at `point`."""
        inputs = [uploaded(x, CPU) for x in point]
        return float(replay(self.graph, inputs, _widened)[0].host("Checking"))

    def outcome(self, point: Sequence[Native], rule: Callable[..., Value] = _widened) -> Outcome:
        def function(variables: list[Array]) -> Any:
            outputs = replay(self.graph, [x._read() for x in variables], rule)
            scalar, *results = (Array(transfer(x, CPU)) for x in outputs)
            return scalar, results

        gradients, results = grad(function, has_aux=True)([np.asarray(x) for x in point])
        return dict(zip(self._results + self.names, results + gradients))

    @cached_property
    def exact(self) -> Outcome:
        return self.outcome(self.point)

    @cached_property
    def rounding(self) -> dict[str, float]:
        """How far rounding can move each result, found by making every operation a little wrong.

        Cancellation and kinks can magnify it past any fixed tolerance. Each disturbance is tried
        with both signs, so that what lies within rounding of a kink crosses it in one of them.
        """
        # A device may flush subnormal numbers to zero.
        spread = dict.fromkeys(self.exact, float(xp.finfo(self.narrowest).smallest_normal))
        for rule in [_rounded, *(_disturbed(seed, sign) for seed in range(3) for sign in (1, -1))]:
            for name, x in self.outcome(self.point, rule).items():
                with np.errstate(all="ignore"):
                    moved = np.abs(np.subtract(x, self.exact[name], dtype=np.complex128))
                spread[name] = max(spread[name], moved.max(initial=0, where=np.isfinite(moved)))
        return spread


def _rounded(node: Node, args: list[Value]) -> Value:
    """Computes in float64, and rounds each result to the dtype that it really has."""
    value = _widened(node, args)
    return cast(cast(value, node.dtype), value.dtype)


def _disturbed(seed: int, sign: int) -> Callable[[Node, list[Value]], Value]:
    rng = np.random.default_rng(seed)

    def disturb(x: Value, node: Node) -> Value:
        if not dtypes.is_inexact(x.dtype) or node.known is None or not x.shape:
            return x
        size = sign * _EXAGGERATION * float(xp.finfo(node.dtype).eps)
        return x * cast(uploaded(1 + size * rng.normal(size=x.shape), CPU), x.dtype)

    def rule(node: Node, args: list[Value]) -> Value:
        # Only sums are disturbed, through their terms: an exact tie elsewhere must stay one.
        if node.name in ("matmul", "sum", "add", "subtract"):
            args = [disturb(x, arg) for x, arg in zip(args, node.args)]
        value = _widened(node, args)
        if node.name in _SATURATING:
            held = stop_gradient(value)
            slack = sign * float(xp.finfo(node.dtype).eps) * held
            return value + slack * (args[0] - stop_gradient(args[0]))
        return value

    return rule
