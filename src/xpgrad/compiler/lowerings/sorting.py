"""`argsort`, `top_k` and `searchsorted`: their forms for one lane, and what all kernels share.

Both orderings ask for the positions of the first few of a row. How a kernel finds them depends on
the device, so each backend has its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.kernel.scalars import Expr, Math
from xpgrad.compiler.procedure.builder import ProcedureBuilder
from xpgrad.compiler.procedure.calls import call
from xpgrad.compiler.target import How, Lowering, Lowerings
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad.core.values import Value
from xpgrad.graph import Node
from xpgrad.ops.elementwise import select
from xpgrad.ops.linear import full
from xpgrad.ops.movement import cast, concat, iota, part_of, ravel, reshape
from xpgrad.ops.searching import bisect

#: From rows of unsigned keys to the positions of the least so many of each, in order. It is stable.
KeySort: TypeAlias = Callable[[Value, int, CompileContext], Value]
#: A number that is not NaN, and an integer that settles ties.
Pair: TypeAlias = tuple[Value, Value]

ORDERINGS = ("argsort", "top_k")
#: Kernels hold positions in 32 bits.
_LONGEST_ROW = 2**31 - 1
#: A network on so many elements has 191 comparators.
_LONGEST_NETWORK = 32
_LONGEST_TINY, _MOST_TINY = 4, 256


def row_length(node: Node) -> int:
    return node.args[0].shape[-1]


def _key(m: Math, x: Expr, dtype: DType) -> Expr:
    """An unsigned integer in the order of `x`. The zeros are equal, and NaN is greatest."""
    sign: int = 2 ** (8 * dtype.itemsize - 1)
    if x.dtype.kind in "bu":
        return m.cast(x, dtype)
    if x.dtype.kind == "i":
        return m.cast(x, dtype) ^ sign
    bits = m.bitcast(x, dtype)
    size, infinity = bits & (sign - 1), int(np.array(np.inf, x.dtype).view(dtype))
    return m.where(
        size > infinity, sign + infinity + 1, m.where(bits < sign, bits + sign, sign - size)
    )


def _keys(x: Value, is_descending: bool, context: CompileContext) -> Value:
    dtype = dtypes.canonical(f"uint{8 * x.dtype.itemsize}")
    b = ProcedureBuilder("sort_keys", x.size, context.target.expansions)
    key = _key(b.math, b.operand((x.size,), x.dtype)[b.lane], dtype)
    b.result(x.shape, dtype).strided([x.size], [1])[b.lane] = ~key if is_descending else key
    return call(b.finish(), [ravel(x)])[0]


def _is_for_a_kernel(node: Node) -> bool:
    return not _is_tiny(node) and row_length(node) <= _LONGEST_ROW


def _is_tiny(node: Node) -> bool:
    """Whether a few selects do it, which compile far sooner than a kernel of its own does."""
    return 1 < row_length(node) <= _LONGEST_TINY and node.size <= _MOST_TINY


def on_keys(sort: KeySort, applies: Callable[[Node], bool] = lambda node: True) -> Lowering:
    """The entry that runs either ordering by `sort`."""

    def rule(node: Node, args: list[Value], context: CompileContext) -> Value:
        if row_length(node) == 1:
            return full(node.shape, 0, dtypes.int64, context.device)
        rows = reshape(args[0], (node.size // node.shape[-1], row_length(node)))
        keys = _keys(rows, node.name == "top_k", context)
        return reshape(sort(keys, node.shape[-1], context), node.shape)

    return Lowering(How.KERNEL, rule, lambda x: _is_for_a_kernel(x) and applies(x))


def _paired(x: Value, is_descending: bool) -> Pair:
    """Pairs that all differ, in the order wanted. The second is the position, modulo the length."""
    positions = cast(iota(x.shape, x.ndim - 1, x.device), dtypes.int32)
    if x.dtype.kind != "f":
        return ~x if is_descending else x, positions
    is_number, sign = x.eq(x), -1 if is_descending else 1
    numbers = select(is_number, x, np.inf)
    ties = select(is_number, positions, positions + sign * x.shape[-1])
    return -numbers if is_descending else numbers, ties


def _precedes(a: Pair, b: Pair) -> Value:
    return (a[0] < b[0]) | (a[0].eq(b[0]) & (a[1] < b[1]))


def comparators(length: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort."""

    def merge(wires: range) -> Iterator[tuple[int, int]]:
        if len(wires) == 2:
            yield wires[0], wires[1]
        else:
            yield from merge(wires[::2])
            yield from merge(wires[1::2])
            yield from zip(wires[1::2], wires[2::2])

    def sort(wires: range) -> Iterator[tuple[int, int]]:
        if len(wires) > 1 and wires[0] < length:
            yield from sort(wires[: len(wires) // 2])
            yield from sort(wires[len(wires) // 2 :])
            yield from merge(wires) if wires[len(wires) // 2] < length else ()

    # Wires past the end would hold infinity, which never moves.
    return (pair for pair in sort(range(1 << (length - 1).bit_length())) if pair[1] < length)


def _by_network(node: Node, args: list[Value], context: CompileContext) -> Value:
    length, last = row_length(node), node.ndim - 1
    numbers, ties = _paired(args[0], node.name == "top_k")
    columns = (range(n, n + 1) for n in range(length))
    wires = [(part_of(numbers, last, n), part_of(ties, last, n)) for n in columns]
    for low, high in comparators(length):
        a, b = wires[low], wires[high]
        stays = _precedes(a, b)
        wires[low] = select(stays, a[0], b[0]), select(stays, a[1], b[1])
        wires[high] = select(stays, b[0], a[0]), select(stays, b[1], a[1])
    found = concat([tie for _, tie in wires[: node.shape[-1]]], last)
    found = select(found < 0, found + length, select(found < length, found, found - length))
    return cast(found, dtypes.int64)


def _by_bisection(node: Node, args: list[Value], context: CompileContext) -> Value:
    table, values = (reshape(x, (1, x.size)) for x in args)
    return ravel(bisect(table, values, node.params["side"]))


_NETWORK = Lowering(How.UNROLLED, _by_network, lambda x: row_length(x) <= _LONGEST_NETWORK)
LOWERINGS: Lowerings = {
    **dict.fromkeys(ORDERINGS, (_NETWORK, Lowering(How.DECOMPOSITION, _by_network, _is_tiny))),
    "searchsorted": [Lowering(How.DECOMPOSITION, _by_bisection)],
}
