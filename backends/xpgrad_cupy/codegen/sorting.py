"""`argsort` and `top_k` on a GPU: a merge sort in which every element has a thread.

A thread finds the rank of its element, first in a short run by counting, and then among several
sorted runs by bisection. Threads never wait for each other. A run keeps only as many elements as
are wanted in the end, so selecting a few takes linear time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.kernel.scalars import Expr, Math
from xpgrad.compiler.lowerings.sorting import ORDERINGS, on_keys, row_length
from xpgrad.compiler.procedure.builder import ProcedureBuilder
from xpgrad.compiler.procedure.calls import call
from xpgrad.compiler.target import Lowerings
from xpgrad.core import dtypes
from xpgrad.core.values import Value
from xpgrad.graph import Node
from xpgrad.ops.movement import reshape

#: The work grows as n log² n. Beyond so many elements in a row, CuPy's sort has the advantage.
_LONGEST_SORTED = 2**19
#: The same for the elements of all rows, unless they are short or few of each are kept.
_MOST_SORTED, _FEW = 2**22, 2**10


@dataclass(frozen=True)
class _Runs:
    """Rows that are cut every `span` elements. Each run keeps at most its first `wanted`."""

    rows: int
    length: int
    wanted: int
    span: int

    @property
    def count(self) -> int:
        return -(-self.length // self.span)

    @property
    def kept(self) -> int:
        return min(self.wanted, self.span)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows, self.count, self.kept

    def size_of(self, m: Math, run: Expr) -> Expr:
        """The last run may be short, and those after it are empty."""
        size = m.maximum(m.minimum(self.length - run * self.span, self.kept), 0)
        return m.cast(size, dtypes.int32)


def _divmod(m: Math, x: Expr, divisor: int) -> tuple[Expr, Expr]:
    return m.quotient(x, divisor), m.rest(x, divisor)


def _is_before(m: Math, other: Expr, key: Expr, wins_ties: Expr) -> Expr:
    return m.where(wins_ties, other <= key, other < key)


def _place(
    b: ProcedureBuilder, runs: _Runs, row: Expr, run: Expr, rank: Expr, key: Expr, position: Expr
) -> None:
    """Writes an element to new `runs`, if it is kept. The last of them needs no keys."""
    is_last = runs.count == 1
    parts = [b.math.cast(position, dtypes.int64)] if is_last else [position, key]
    results = [b.result(runs.shape, x.dtype) for x in parts]

    def write() -> None:
        for result, x in zip(results, parts):
            result[row, run, b.math.cast(rank, dtypes.int64)] = x

    b.branch(rank < runs.kept, write)


def _first_runs(keys: Value, runs: _Runs, context: CompileContext) -> Sequence[Value]:
    b = ProcedureBuilder("sort_runs", keys.size, context.target.expansions)
    m, given = b.math, b.operand(keys.shape, keys.dtype)
    row, position = _divmod(m, b.lane, runs.length)
    run, own = _divmod(m, position, runs.span)
    key, start = given[row, position], run * runs.span

    def compare(i: Expr, rank: Expr) -> list[Expr]:
        return [rank + m.cast(_is_before(m, given[row, start + i], key, i < own), dtypes.int32)]

    size = m.minimum(runs.length - start, runs.span) if runs.length % runs.span else runs.span
    (rank,) = b.count(size, compare, m.constant(0, dtypes.int32), trips=runs.span)
    _place(b, runs, row, run, rank, key, m.cast(position, dtypes.int32))
    return call(b.finish(), [keys])


def _merged(
    held: Sequence[Value], runs: _Runs, longer: _Runs, context: CompileContext
) -> Sequence[Value]:
    """The searches of a thread go in step, so that their loads overlap."""
    b = ProcedureBuilder("merge_runs", held[0].size, context.target.expansions)
    m, ways = b.math, longer.span // runs.span
    positions, keys = (b.operand(x.shape, x.dtype) for x in held)
    line, own = _divmod(m, b.lane, runs.kept)
    row, run = _divmod(m, line, runs.count)
    group = m.quotient(run, ways)
    others = [group * ways + m.rest(run + n, ways) for n in range(1, ways)]
    rank, zero = m.cast(own, dtypes.int32), m.constant(0, dtypes.int32)

    def advanced(other: Expr, found: Expr, step: Expr) -> Expr:
        exists = found + step <= runs.size_of(m, other)
        probe = m.cast(m.where(exists, found + step - 1, 0), dtypes.int64)
        met = keys[row, m.minimum(other, runs.count - 1), probe]
        passes = exists & _is_before(m, met, keys[row, run, own], other < run)
        return m.where(passes, found + step, found)

    def halve(step: Expr, *found: Expr) -> list[Expr]:
        return [step >> 1, *(advanced(*each, step) for each in zip(others, found))]

    def merge() -> None:
        key, steps = keys[row, run, own], runs.kept.bit_length()
        start = m.constant(2 ** (steps - 1), dtypes.int32), *[zero] * len(others)
        _, *found = b.loop(lambda step, *_: step > 0, halve, *start, trips=steps)
        _place(b, longer, row, group, sum(found, rank), key, positions[row, run, own])

    b.branch(rank < runs.size_of(m, run), merge)
    return call(b.finish(), held)


def _by_merging(keys: Value, wanted: int, context: CompileContext) -> Value:
    """While the card has idle threads, each does more, which saves launches."""
    (rows, length), busy = keys.shape, context.target.busy_lanes
    span = 256 if keys.size <= busy else 64
    runs = _Runs(rows, length, wanted, length if length <= 2 * span else span)
    held = _first_runs(keys, runs, context)
    while runs.count > 1:
        ways = min(runs.count, 16 if held[0].size <= busy else 4)
        longer = replace(runs, span=runs.span * ways)
        held, runs = _merged(held, runs, longer, context), longer
    return reshape(held[0], (rows, wanted))


def _beats_cupy(node: Node) -> bool:
    is_moderate = row_length(node) <= _LONGEST_SORTED and node.args[0].size <= _MOST_SORTED
    return is_moderate or node.shape[-1] <= _FEW


LOWERINGS: Lowerings = dict.fromkeys(ORDERINGS, (on_keys(_by_merging, _beats_cupy),))
