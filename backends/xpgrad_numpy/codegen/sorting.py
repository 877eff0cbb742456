"""`argsort` and `top_k` on the CPU.

Short rows go through a sorting network, a vector of rows at a time, and long ones through a radix
sort. If only a few of a row are wanted, a threshold first rules out most of the others.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.compiler.lowerings.sorting import ORDERINGS, comparators, on_keys
from xpgrad.compiler.procedure.builder import ProcedureBuilder, Ref
from xpgrad.compiler.procedure.calls import call
from xpgrad.compiler.target import Lowerings
from xpgrad.core import dtypes
from xpgrad.core.primitive import unstaged
from xpgrad.core.values import Value, Values, from_host
from xpgrad.ops.indexing import gather
from xpgrad.ops.movement import iota, part_of, ravel, reshape, transfer
from xpgrad.ops.reduction import max_p, min_p
from xpgrad_numpy.codegen.radix import RowSort, excess_bits, unrolled

#: A network takes n log² n steps. It pays up to these lengths for one row, and for several.
_LONGEST_ALONE, _LONGEST_NETWORK = 128, 2048
#: A threshold pays if at most one element in so many is wanted.
_SPARSE = 8
#: So many lanes share the rows. Each uses its scratch memory again, which so stays in the cache.
_MOST_LANES = 32
#: With this bit as the highest, integers are the bits of normal doubles, which order alike.
_LEADING_BIT = 61

#: Given the keys of a row and its part of each hint, writes the positions to sort and counts them.
Start = Callable[..., Expr]


def _range_of(keys: Value) -> Values:
    return min_p(keys, axes=(1,)), max_p(keys, axes=(1,))


def _by_network(keys: Value, count: int, context: CompileContext) -> Value:
    """Each item is a key above its position, as a double, for which vectors have min and max.

    Keys of 64 bits may have to lose their lowest, so they come out only nearly in order.
    """
    rows, length = keys.shape
    places, pairs = (length - 1).bit_length(), np.array([*comparators(length)], np.uint16)
    b = ProcedureBuilder("network_sort", rows, context.target.expansions)
    m, items = b.math, b.local((length,), dtypes.uint64)
    with unstaged():
        operands = [keys, transfer(from_host(pairs, dtypes.uint16), context.device)]
    operands += _range_of(keys) if keys.dtype is dtypes.uint64 else ()
    given, wires, *ends = (b.operand(x.shape, x.dtype) for x in operands)
    order = b.result((rows, count), dtypes.int64)
    low = shift = m.constant(0, dtypes.uint64)
    if ends:
        low = ends[0][b.lane]
        shift = excess_bits(b, ends[1][b.lane] - low, _LEADING_BIT - places)

    def pack(i: Expr) -> None:
        key = (m.cast(given[b.lane, i], dtypes.uint64) - low) >> shift
        items[i] = (key << places) | (m.cast(i, dtypes.uint64) | 2**_LEADING_BIT)

    def exchange(n: Expr) -> None:
        i, j = (m.cast(wires[n, end], dtypes.int64) for end in (0, 1))
        x, y = items[i], items[j]
        a, c = (m.bitcast(each, dtypes.float64) for each in (x, y))
        least = m.bitcast(m.where(a < c, a, c), dtypes.uint64)
        # Not by a second select, of which LLVM would make a masked store, which is slow.
        items[j], items[i] = x ^ y ^ least, least

    def unpack(i: Expr) -> None:
        order[b.lane, i] = m.cast(items[i], dtypes.int64) & (2**places - 1)

    b.count(length, pack)
    b.count(len(pairs), exchange)
    b.count(count, unpack)
    return call(b.finish(), operands)[0]


def _copy(b: ProcedureBuilder, source: Ref, target: Ref) -> Expr:
    b.count(target.shape[0], lambda i: target.__setitem__(i, source[i]))
    return b.integer(target.shape[0])


def _by_radix(
    keys: Value, count: int, bounds: Values, start: Start, hints: Values, context: CompileContext
) -> Value:
    rows, length = keys.shape
    lanes, operands = min(rows, _MOST_LANES), [keys, *bounds, *hints]
    b = ProcedureBuilder("radix_sort", lanes, context.target.expansions, is_coherent=False)
    given, lows, highs, *others = (b.operand(x.shape, x.dtype) for x in operands)
    found = b.result((rows, count), dtypes.int64)
    items = b.result((lanes, 2, length), dtypes.uint64).at(b.lane)
    spare = b.result((lanes, length), dtypes.int64).at(b.lane) if count < length else None
    digit_bits = 11 if count >= 2**11 and keys.dtype.itemsize >= 4 else 8

    def sort(row: Expr) -> list[Expr]:
        order = spare or found.at(row)
        size = start(b, order, given.at(row), *(x.at(row) for x in others))
        RowSort(b, given.at(row), order, size, items, digit_bits).write(lows[row], highs[row])
        if spare:
            _copy(b, spare, found.at(row))
        return [row + 1]

    first, end = (b.math.quotient(lane * rows, lanes) for lane in (b.lane, b.lane + 1))
    b.loop(lambda row: row < end, sort, first, trips=-(-rows // lanes))
    return call(b.finish(), operands)[0]


def _start_with_all(b: ProcedureBuilder, order: Ref, keys: Ref) -> Expr:
    """A row that only falls starts from its end. Then, or if it never falls, nothing is left."""
    m, last = b.math, keys.shape[0] - 1

    def always(holds: Callable[[Expr, Expr], Expr]) -> Expr:
        def step(_: Expr, i: Expr, __: Expr) -> list[Expr]:
            has_held = holds(keys[i], keys[i + 1])
            return [has_held & (i + 1 < last), i + 1, has_held]

        return b.repeat(step, *start, trips=last)[-1]

    true = m.constant(True, dtypes.bool_)
    start = true, b.integer(0), true
    falls, rises = always(operator.gt), always(operator.le)
    size = b.integer(last + 1)
    unrolled(b, size, last + 1, lambda i: order.__setitem__(i, m.where(falls, last - i, i)))
    return m.where(falls | rises, 0, size)


def _start_with_hint(b: ProcedureBuilder, order: Ref, keys: Ref, nearly_sorted: Ref) -> Expr:
    return _copy(b, nearly_sorted, order)


def _start_with_least(b: ProcedureBuilder, order: Ref, keys: Ref, threshold: Ref) -> Expr:
    bar = threshold[()]

    def offer(i: Expr, size: Expr) -> list[Expr]:
        order[size] = i
        return [size + b.math.cast(keys[i] <= bar, dtypes.int64)]

    return unrolled(b, b.integer(keys.shape[0]), keys.shape[0], offer, b.integer(0))[0]


def _select(keys: Value, count: int, context: CompileContext) -> Value:
    """Deals each row into `2 * count` groups, and takes the median of their minima as threshold.

    At least `count` keys reach that, and about 1.4 times as many if they come in random order.
    """
    (rows, length), groups = keys.shape, 2 * count
    dealt = reshape(
        part_of(keys, 1, range(length - length % groups)), (rows, length // groups, groups)
    )
    minima = min_p(dealt, axes=(1,))
    median = ravel(part_of(_sort(minima, count, context), 1, range(count - 1, count)))
    threshold = gather(ravel(minima), iota((rows,), 0, context.device) * groups + median)
    bounds = min_p(keys, axes=(1,)), threshold
    return _by_radix(keys, count, bounds, _start_with_least, [threshold], context)


def _sort(keys: Value, count: int, context: CompileContext) -> Value:
    rows, length = keys.shape
    if count * _SPARSE <= length and length > 2 * _SPARSE:
        return _select(keys, count, context)
    if length > (_LONGEST_NETWORK if rows >= 4 else _LONGEST_ALONE):
        return _by_radix(keys, count, _range_of(keys), _start_with_all, [], context)
    if keys.dtype is not dtypes.uint64:
        return _by_network(keys, count, context)
    nearly = _by_network(keys, length, context)
    return _by_radix(keys, count, _range_of(keys), _start_with_hint, [nearly], context)


LOWERINGS: Lowerings = dict.fromkeys(ORDERINGS, (on_keys(_sort),))
