"""Scalar code that sorts the positions of one row by their keys, stably and in linear time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.compiler.procedure.builder import Body, ProcedureBuilder, Ref
from xpgrad.core import dtypes

#: Insertion gives up once it has moved each element so many places, beyond some to start with.
_MOST_MOVES, _FREE_MOVES = 4, 256
_UNROLLED = 4
_WORD = 2**32 - 1


def excess_bits(b: ProcedureBuilder, span: Expr, bits: int) -> Expr:
    """By how much to shift the uint64 `span` to the right, so that it fits in `bits`."""
    none = b.math.constant(0, dtypes.uint64)
    return b.loop(lambda n: span >> n >> bits != 0, lambda n: [n + 1], none, trips=64 - bits)[0]


def unrolled(b: ProcedureBuilder, stop: Expr, most: int, body: Body, *initial: Expr) -> list[Expr]:
    """As `b.count`, for a body so short that the loop would cost as much again."""

    def several(n: Expr, *values: Expr) -> Sequence[Expr]:
        for i in range(_UNROLLED):
            values = tuple(body(n * _UNROLLED + i, *values) or ())
        return values

    rounds = b.math.quotient(stop, _UNROLLED)
    values, done = b.count(rounds, several, *initial, trips=most // _UNROLLED), rounds * _UNROLLED
    return b.count(stop - done, lambda i, *xs: body(done + i, *xs), *values, trips=_UNROLLED)


@dataclass(frozen=True, eq=False)
class RowSort:
    b: ProcedureBuilder
    keys: Ref
    #: The positions to sort are the first `size`. Those with equal keys are in order already.
    order: Ref
    size: Expr
    #: Scratch memory: two rows of uint64, as long as `order`.
    items: Ref
    #: How many bits a pass sorts by.
    digit_bits: int

    def write(self, low: Expr, high: Expr) -> None:
        """The keys lie from `low` to `high`.

        Wide keys are nearly always settled by their leading 32 bits and a few insertions. If not,
        two more rounds sort by the trailing bits, and by the leading ones again.
        """
        b, m = self.b, self.b.math
        span = m.cast(high - low, dtypes.uint64)

        def one_round(_: Expr, n: Expr) -> list[Expr]:
            excess = excess_bits(b, span, 32)
            shift = m.where(n == 1, 0, excess)
            self._by_word(
                lambda key: m.cast(key - low, dtypes.uint64) >> shift,
                m.minimum(span >> shift, _WORD),
            )
            may_be_close = (excess != 0) & (n == 0)
            return [
                *b.branch(may_be_close, lambda: [~self._by_insertion()], lambda: [n == 1]),
                n + 1,
            ]

        b.repeat(one_round, ~self._by_insertion(), b.integer(0), trips=3)

    def _by_insertion(self) -> Expr:
        """Finishes the sort if little is left to do, and says whether it has."""
        b, m, keys, order = self.b, self.b.math, self.keys, self.order

        def insert(i: Expr, credit: Expr, greatest: Expr) -> list[Expr]:
            position = order[i]
            key = keys[position]

            def shift(_: Expr, hole: Expr) -> list[Expr]:
                order[hole] = order[hole - 1]
                return [(hole > 1) & (keys[order[m.maximum(hole - 2, 0)]] > key), hole - 1]

            def move() -> list[Expr]:
                hole = b.repeat(shift, key < greatest, i)[1]
                order[hole] = position
                return [credit - (i - hole), greatest]

            left, top = b.branch(key < greatest, move, lambda: [credit, key])
            return [i + 1, left + _MOST_MOVES, top]

        def goes_on(i: Expr, credit: Expr, _: Expr) -> Expr:
            return (i < self.size) & (credit >= 0)

        start = b.integer(1), (self.size >> 4) + _FREE_MOVES, keys[order[0]]
        return b.loop(goes_on, insert, *start, trips=order.shape[0])[0] >= self.size

    def _by_word(self, word_of: Callable[[Expr], Expr], greatest: Expr) -> None:
        """By a 32-bit word of each key, from its lowest digit to the highest that `greatest` has.

        An item has the word above the position, and goes back and forth between the two rows.
        """
        b, m, order, items, bits = self.b, self.b.math, self.order, self.items, self.digit_bits
        passes = -(-min(8 * self.keys.type.dtype.itemsize, 32) // bits)
        counts, zero = b.local((passes, 2**bits), dtypes.int32), m.constant(0, dtypes.int32)

        def digit(item: Expr, shift: Expr | int) -> Expr:
            return m.cast((item >> shift) & (2**bits - 1), dtypes.int64)

        def clear(value: Expr) -> None:
            for n in range(passes):
                counts[n, value] = zero

        def pack(i: Expr) -> None:
            position = order[i]
            item = (word_of(self.keys[position]) << 32) | m.cast(position, dtypes.uint64)
            items[0, i] = item
            for n in range(passes):
                counts[n, digit(item, 32 + n * bits)] += 1

        def distribute(n: Expr, rest: Expr) -> list[Expr]:
            def accumulate(value: Expr, total: Expr) -> list[Expr]:
                count, counts[n, value] = counts[n, value], total
                return [total + count]

            def move(i: Expr) -> None:
                item = items[n & 1, i]
                value = digit(item, m.cast(32 + n * bits, dtypes.uint64))
                place = counts[n, value]
                items[(n + 1) & 1, m.cast(place, dtypes.int64)], counts[n, value] = item, place + 1

            b.count(2**bits, accumulate, zero)
            unrolled(b, self.size, order.shape[0], move)
            return [n + 1, rest >> bits]

        def unpack(i: Expr) -> None:
            order[i] = m.cast(items[done & 1, i] & _WORD, dtypes.int64)

        b.count(2**bits, clear)
        unrolled(b, self.size, order.shape[0], pack)
        done, _ = b.loop(
            lambda _, rest: rest != 0, distribute, b.integer(0), greatest, trips=passes
        )
        unrolled(b, self.size, order.shape[0], unpack)
