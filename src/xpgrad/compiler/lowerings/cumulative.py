"""Running sums and products. As in eager code, they accumulate in the widest dtype of their kind.

A lane takes one line from start to end. Where that would leave a device idle, lines are cut into
chunks: one kernel totals each chunk, the totals are scanned in the same way, and a last kernel
scans each chunk from the total before it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import TypeAlias

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.compiler.procedure.builder import ProcedureBuilder, Ref
from xpgrad.compiler.procedure.calls import call
from xpgrad.compiler.target import How, Lowering, Lowerings
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.values import Value, Values
from xpgrad.graph import Node
from xpgrad.ops.cumulative import WIDEST
from xpgrad.ops.elementwise import multiply
from xpgrad.ops.movement import cast, concat, part_of, reshape
from xpgrad.ops.unbounded import Unbounded
from xpgrad.transforms.control_flow.lane_costs import MOST_ELEMENTS

State: TypeAlias = Sequence[Expr]

_CHUNK = 32
#: A product whose size is between this and its reciprocal has lost nothing to the range of float64.
_SAFE = 2.0**500


class _Plain:
    """A monoid whose state is one number."""

    def __init__(self, name: str, dtype: DType) -> None:
        self.name, self.dtype, self.wide = name, dtype, WIDEST[dtype.kind]

    def identity(self, b: ProcedureBuilder) -> State:
        # Adding plus zero would lose the sign of minus zero.
        zero = {"f": -0.0, "c": complex(-0.0, -0.0)}.get(self.wide.kind, 0)
        return [b.math.constant(zero if self.name == "cumulative_sum" else 1, self.wide)]

    def of(self, b: ProcedureBuilder, x: Expr) -> State:
        return [b.math.cast(x, self.wide)]

    def combine(self, b: ProcedureBuilder, first: State, second: State) -> State:
        return [first[0] + second[0] if self.name == "cumulative_sum" else first[0] * second[0]]

    def rounded(self, b: ProcedureBuilder, state: State) -> Expr:
        return b.math.cast(state[0], self.dtype)


class _Scaled(_Plain):
    """A product as a number and a power of two, which is split off only when it must be."""

    def identity(self, b: ProcedureBuilder) -> State:
        return self.of(b, b.math.constant(1, self.wide))

    def of(self, b: ProcedureBuilder, x: Expr) -> State:
        return [b.math.cast(x, self.wide), b.math.constant(0, dtypes.float64)]

    def combine(self, b: ProcedureBuilder, first: State, second: State) -> State:
        m, product, exponent = b.math, first[0] * second[0], first[1] + second[1]

        def size(z: Expr) -> Expr:
            return m.maximum(*map(m.abs, z.parts)) if z.dtype.kind == "c" else m.abs(z)

        def rescaled() -> State:
            ours, theirs = (m.exponent(size(z[0])) for z in (first, second))
            mantissa = _ldexp(first[0], -ours) * _ldexp(second[0], -theirs)
            return mantissa, exponent + ours + theirs

        is_safe = ((size(product) > 1 / _SAFE) & (size(product) < _SAFE)) | (size(first[0]) == 0)
        return b.branch(is_safe, lambda: (product, exponent), rescaled)

    def rounded(self, b: ProcedureBuilder, state: State) -> Expr:
        number, exponent = state
        scaled = b.branch(exponent == 0, lambda: [number], lambda: [_ldexp(number, exponent)])
        return super().rounded(b, scaled)


def _ldexp(z: Expr, exponent: Expr) -> Expr:
    return z.math.join(z.dtype, *(z.math.ldexp(part, exponent) for part in z.parts))


class _Pass:
    """A kernel with a lane for each chunk of each line. Lines run along the second of three axes.

    It reads either the elements or, if `has_states`, one array for each part of a state.
    """

    def __init__(
        self, monoid: _Plain, xs: Values, has_states: bool, chunk: int, context: CompileContext
    ) -> None:
        self._monoid, self._xs, self._has_states, self._chunk = monoid, xs, has_states, chunk
        before, self._length, after = xs[0].shape
        self._chunks: Shape = (before, -(-self._length // chunk), after)
        is_flat = math.prod(self._chunks) == after
        self._b = b = ProcedureBuilder(
            monoid.name, math.prod(self._chunks), context.target.expansions, is_coherent=is_flat
        )
        self._inputs = [b.operand(x.shape, x.dtype) for x in xs]
        m, zero = b.math, b.integer(0)
        line = zero if is_flat else m.quotient(b.lane, after)
        self._column = b.lane if is_flat else m.rest(b.lane, after)
        self._row, self._part = (
            (line, zero)
            if self._chunks[1] == 1
            else (m.quotient(line, self._chunks[1]), m.rest(line, self._chunks[1]))
        )

    def _line(self, x: Ref) -> Ref:
        own = x.strided((x.shape[0], x.shape[2], x.shape[1]), (x.strides[0], 1, x.strides[1]))
        return own.at(self._row, self._column)

    def _fold(self, start: State, visit: Callable[[Expr, State], None]) -> State:
        b, monoid, first = self._b, self._monoid, self._part * self._chunk

        def step(i: Expr, *state: Expr) -> State:
            loaded = [self._line(x)[first + i] for x in self._inputs]
            new = monoid.combine(b, state, loaded if self._has_states else monoid.of(b, *loaded))
            visit(first + i, new)
            return new

        is_ragged = self._length % self._chunk
        size = b.math.minimum(self._length - first, self._chunk) if is_ragged else self._chunk
        return b.count(size, step, *start, trips=self._chunk)

    def totals(self) -> Values:
        for x in self._fold(self._monoid.identity(self._b), lambda i, state: None):
            self._line(self._b.result(self._chunks, x.dtype))[self._part] = x
        return call(self._b.finish(), self._xs)

    def prefixes(self, running_totals: Values) -> Values:
        b, monoid = self._b, self._monoid
        carried = [self._line(b.operand(x.shape, x.dtype)) for x in running_totals]
        results = [self._line(b.result(x.shape, x.dtype)) for x in self._xs]

        def write(i: Expr, state: State) -> None:
            for result, x in zip(
                results, state if self._has_states else [monoid.rounded(b, state)]
            ):
                result[i] = x

        start = identity = monoid.identity(b)
        if carried:
            earlier = self._part - 1
            start = b.branch(earlier >= 0, lambda: [x[earlier] for x in carried], lambda: identity)
        self._fold(start, write)
        return call(b.finish(), [*self._xs, *running_totals])


def _scanned(monoid: _Plain, xs: Values, has_states: bool, context: CompileContext) -> Values:
    before, length, after = xs[0].shape
    is_whole = before * after >= context.target.busy_lanes or length <= 2 * _CHUNK
    chunk = length if is_whole else _CHUNK
    new_pass = partial(_Pass, monoid, xs, has_states, chunk, context)
    carried = _scanned(monoid, new_pass().totals(), True, context) if chunk < length else []
    return new_pass().prefixes(carried)


def _axis(node: Node) -> int:
    axis: int = node.params.get("axis", node.ndim - 1)
    return axis


def _is_scaled(node: Node) -> bool:
    return node.name == "cumulative_prod" and dtypes.is_inexact(node.dtype)


def _by_kernels(node: Node, args: list[Value], context: CompileContext) -> Value:
    axis, shape = _axis(node), node.shape
    lines = reshape(args[0], (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
    monoid = (_Scaled if _is_scaled(node) else _Plain)(node.name, node.dtype)
    return reshape(_scanned(monoid, [lines], False, context)[0], shape)


def _unrolled(node: Node, args: list[Value], context: CompileContext) -> Value:
    axis, dtype = _axis(node), node.dtype
    slices = [part_of(args[0], axis, range(n, n + 1)) for n in range(node.shape[axis])]
    if _is_scaled(node):
        products = accumulate(map(Unbounded.of, slices), partial(Unbounded.times, times=multiply))
        return concat([x.rounded(dtype) for x in products], axis)
    combine = operator.add if node.name == "cumulative_sum" else operator.mul
    totals = accumulate((cast(x, WIDEST[dtype.kind]) for x in slices), combine)
    return cast(concat(list(totals), axis), dtype)


LOWERINGS: Lowerings = dict.fromkeys(
    ("cumulative_sum", "cumulative_prod"),
    (
        Lowering(How.UNROLLED, _unrolled, lambda x: x.size <= MOST_ELEMENTS),
        Lowering(How.KERNEL, _by_kernels),
    ),
)
