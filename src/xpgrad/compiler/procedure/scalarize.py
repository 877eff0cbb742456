"""Primitives on small arrays as scalar expressions, one for each element."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xpgrad.compiler.fusion.expressions import elementwise, pairwise
from xpgrad.compiler.fusion.kinds import SCATTERS, has_expression
from xpgrad.compiler.fusion.reductions import COMBINE, identity
from xpgrad.compiler.kernel.butterflies import butterfly
from xpgrad.compiler.kernel.scalars import Expr, Math, constant_value
from xpgrad.core.dtypes import Shape
from xpgrad.graph import Node
from xpgrad.ops.movement import Window

#: An array of `Expr`.
Elements: TypeAlias = NDArray[Any]

#: Unrolled, a longer transform takes too long to compile.
_LONGEST_FFT = 32


class Unsupported(Exception):
    """A lane cannot hold a graph."""


def arranged(scalars: Iterable[Expr], shape: Shape) -> Elements:
    return np.fromiter(scalars, object, math.prod(shape)).reshape(shape)


def _slices(window: Window) -> tuple[Any, ...]:
    return (*(slice(x.start, x.stop, x.step) for x in window), ...)


def _update_slice(x: Elements, part: Elements, window: Window) -> Elements:
    updated = x.copy()
    updated[_slices(window)] = part
    return updated


#: The primitives that give their first operand, once the graph is scalar code.
IDENTITIES = ("transfer", "stop_gradient", "optimization_barrier")
_MOVEMENTS: dict[str, Callable[..., Elements]] = {
    **dict.fromkeys(IDENTITIES, lambda x, *args, **params: x),
    "reshape": lambda x, shape: x.reshape(shape),
    "permute": lambda x, axes: x.transpose(axes),
    "broadcast": lambda x, shape: np.broadcast_to(x, shape),
    "flip": lambda x, axes: np.flip(x, axes),
    "roll": lambda x, shift, axis: np.roll(x, shift, axis),
    "slice": lambda x, window: x[_slices(window)],
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "update_slice": _update_slice,
}


def scalarized(m: Math, node: Node, args: Sequence[Elements]) -> Elements:
    """The elements of `node`, from those of its operands."""
    assert node.op is not None
    if node.name in _MOVEMENTS:
        return _MOVEMENTS[node.name](*args, **node.params)
    if node.name == "gather":
        return _gather(m, *args)
    if node.name in (*SCATTERS, "scatter_set"):
        return _scatter(m, SCATTERS.get(node.name), *args)
    if node.name == "fft":
        return _fft(m, *args, **node.params)
    scalars: Iterable[Expr]
    if node.name == "iota":
        scalars = (m.constant(n, node.dtype) for n in range(node.size))
    elif node.name == "matmul":
        scalars = _matmul(m, node, *args)
    elif node.name in COMBINE:
        scalars = _reduction(m, node, *args)
    elif node.op.pointwise and has_expression(node) and not node.can_raise:
        each = zip(*(np.broadcast_to(x, node.shape).flat for x in args))
        scalars = (elementwise(m, node, operands) for operands in each)
    else:
        raise Unsupported(node.name)
    return arranged(scalars, node.shape)


def _reduction(m: Math, node: Node, x: Elements) -> Iterable[Expr]:
    axes = node.params["axes"]
    rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(node.size, -1)
    for row in rows:
        terms = list(row) or [m.constant(identity(node.name, node.dtype), node.dtype)]
        yield pairwise(m, COMBINE[node.name], terms)


def _matmul(m: Math, node: Node, a: Elements, b: Elements) -> Iterable[Expr]:
    def accumulated(total: Expr, factors: tuple[Expr, Expr]) -> Expr:
        is_fused = node.dtype.kind in "fc"
        return m.multiply_add(*factors, total) if is_fused else factors[0] * factors[1] + total

    if node.dtype.kind == "b":
        raise Unsupported(node.name)
    for *batch, row, column in np.ndindex(node.shape):
        pairs = zip(a[(*batch, row)], b[(*batch, slice(None), column)])
        yield reduce(accumulated, pairs, m.constant(0, node.dtype))


def _fft(m: Math, x: Elements, *, axis: int, inverse: bool) -> Elements:
    if x.shape[axis] > _LONGEST_FFT:
        raise Unsupported("a long fft")
    signals = np.moveaxis(x, axis, -1)
    each = (
        butterfly(m, list(xs), 1 if inverse else -1) for xs in signals.reshape(-1, x.shape[axis])
    )
    return np.moveaxis(arranged(itertools.chain.from_iterable(each), signals.shape), -1, axis)


def _choice(m: Math, condition: Expr, chosen: Elements, otherwise: Elements) -> Elements:
    return arranged(
        map(m.where, itertools.repeat(condition), chosen.flat, otherwise.flat), chosen.shape
    )


def known(position: Expr) -> int | None:
    return (
        int(constant_value(position.detail, position.dtype)) if position.op == "constant" else None
    )


def _gather(m: Math, x: Elements, positions: Elements) -> Elements:
    """Registers have no addresses, so it selects among the rows."""

    def row(position: Expr) -> Elements:
        if (n := known(position)) is not None:
            return x[n, ...]
        found = x[0, ...]
        for n in range(1, len(x)):
            found = _choice(m, position == n, x[n, ...], found)
        return found

    return np.stack(list(map(row, positions)))


def _scatter(
    m: Math, combine: str | None, x: Elements, positions: Elements, rows: Elements
) -> Elements:
    found = x.copy()
    for number, position in enumerate(positions):
        fixed, row = known(position), rows[number, ...]
        for n in range(len(x)) if fixed is None else [fixed]:
            old, new = found[n, ...], row
            if combine:
                new = arranged(
                    (m.apply(combine, *each) for each in zip(old.flat, row.flat)), row.shape
                )
            found[n, ...] = new if fixed is not None else _choice(m, position == n, new, old)
    return found
