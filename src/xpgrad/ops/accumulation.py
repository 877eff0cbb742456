"""Long sums inside scatters and products, arranged so that they are as accurate as `sum`.

A kernel adds term after term to one accumulator. Each addition rounds to the size of the total, and
like terms all round the same way: a million times 0.1 gives 100958 in float32. Eager code and the
compiler both put these functions round their kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from xpgrad.core import dtypes
from xpgrad.core.devices import Device
from xpgrad.core.dtypes import DType
from xpgrad.core.values import PRIMITIVES, Value
from xpgrad.ops.complex_parts import complex_p
from xpgrad.ops.complexes import parts
from xpgrad.ops.elementwise import absolute, select
from xpgrad.ops.linear import full, zeros_like
from xpgrad.ops.movement import cast, iota, part_of, permute, reshape
from xpgrad.ops.reduction import sum_p

#: A `scatter_add` that adds its rows in turn.
Scatter: TypeAlias = Callable[[Value, Value, Value], Value]

#: The most rows that can meet at one position before a scatter is less accurate than `sum`.
_MOST_ROWS = {dtypes.float32: 2**7, dtypes.float64: 2**13}
#: A matmul that contracts at most this many terms is never split.
MAX_UNSPLIT_K = 2**10


def scatter_drifts(rows: Value) -> bool:
    """Whether adding `rows` in turn would drift, were they all to go to one position."""
    dtype = dtypes.real_of(rows.dtype) if rows.dtype.kind == "c" else rows.dtype
    return rows.shape[0] > _MOST_ROWS.get(dtype, math.inf)


def accurate_scatter(scatter: Scatter, x: Value, positions: Value, rows: Value) -> Value:
    """`scatter(x, positions, rows)`, with each total rounded about once."""
    if x.dtype.kind == "c":
        pairs = zip(parts(x), parts(rows))
        return complex_p(*(accurate_scatter(scatter, a, positions, b) for a, b in pairs))
    if x.size <= 4 * (rows.size + x.shape[0]):
        return _totals(scatter, x, positions, rows)
    # A large table is not worth widening. The last row for each position collects the others.
    device = _place(x, positions, rows)
    numbers, none = iota(positions.shape, 0, device), full(x.shape[:1], 0, dtypes.int64, device)
    last = PRIMITIVES["gather"](PRIMITIVES["scatter_max"](none, positions, numbers), positions)
    return scatter(x, positions, _totals(scatter, zeros_like(rows), last, rows))


def _place(*operands: Value) -> Device:
    return PRIMITIVES["scatter_add"].place(operands, {})


def _totals(scatter: Scatter, x: Value, positions: Value, rows: Value) -> Value:
    wide = dtypes.float64
    if x.dtype is not wide and _place(x, positions, rows).backend.holds(wide):
        return cast(scatter(cast(x, wide), positions, cast(rows, wide)), x.dtype)
    # Rounded to the spacing of the floats above all its partial sums, each row adds exactly.
    # What that leaves over is too small for its drift to show (Rump, Ogita and Oishi, 2008).
    bound = 4 * scatter(zeros_like(x), positions, absolute(rows))
    bound = PRIMITIVES["gather"](select(2 * bound < math.inf, bound, 0), positions)
    coarse = (bound + rows) - bound
    fine = select(bound > 0, rows - coarse, 0)
    return (x + scatter(zeros_like(x), positions, coarse)) + scatter(zeros_like(x), positions, fine)


def split_k_size(rows: int, columns: int, dtype: DType) -> int:
    """The most terms of a long matmul to give to one accumulator.

    The partial results pass through memory, so only a thin matmul can afford short splits.
    """
    terms = max(16 * min(rows, columns), 128)
    # Half precision is added up in float32, which has many digits to spare.
    is_single = dtype in (dtypes.float32, dtypes.complex64)
    return terms * (128 if dtypes.is_half(dtype) else 1 if is_single else 16)


def matmul_drifts(a: Value, b: Value) -> bool:
    """Whether `a @ b` has too many terms to leave to a library."""
    inner = a.shape[-1]
    is_long = inner > MAX_UNSPLIT_K and dtypes.is_inexact(a.dtype)
    return is_long and inner > 4 * split_k_size(a.shape[-2], b.shape[-1], a.dtype)


def split_k_matmul(
    multiply: Callable[[Value, Value], Value], a: Value, b: Value, piece: int
) -> Value:
    """`a @ b` by split-K: the sum of a batch of matmuls that contract `piece` terms each."""
    first, inner = a.ndim - 2, a.shape[-1]
    count, rest = divmod(inner, piece)
    even = range(inner - rest)
    left = reshape(part_of(a, first + 1, even), (*a.shape[:-1], count, piece))
    left = permute(left, (*range(first), first + 1, first, first + 2))
    right = reshape(part_of(b, first, even), (*b.shape[:-2], count, piece, b.shape[-1]))
    total = sum_p(multiply(left, right), axes=(first,))
    if not rest:
        return total
    last = range(inner - rest, inner)
    return total + multiply(part_of(a, first + 1, last), part_of(b, first, last))
