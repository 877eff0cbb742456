"""Visiting the carries of a loop from last to first, in a fixed amount of memory.

This is Griewank's binomial checkpointing. With `s` checkpoints, `comb(s + r, r)` steps can be
reversed by running each of them at most `r` times. 64 checkpoints take 2,145 steps with `r = 2`,
and 814,385 with `r = 4`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.context import context
from xpgrad.core.values import Concrete, Value, Values, from_host
from xpgrad.ops.elementwise import maximum, minimum, select
from xpgrad.ops.indexing import gather, scatter_set
from xpgrad.ops.linear import full, with_batch_dim
from xpgrad.ops.movement import cast, reshape
from xpgrad.ops.reduction import sum_p
from xpgrad.transforms.control_flow.masks import beside

_MOST_CHECKPOINTS, _FEWEST_CHECKPOINTS = 64, 12
#: Between those limits, the checkpoints take about this many bytes.
_BYTES = 2**24
#: The schedule stays right beyond so many repetitions, but is no longer the shortest.
_MOST_REPETITIONS = 16


@functools.cache
def _capacities() -> Concrete:
    """Row `s` has how many steps `s` checkpoints can reverse, for `r = -2, -1, 0, 1...`."""
    sizes, repetitions = range(_MOST_CHECKPOINTS + 1), range(_MOST_REPETITIONS + 1)
    table = [[0, 0, *(math.comb(s + r, r) for r in repetitions)] for s in sizes]
    return from_host(np.array(table), dtypes.int64)


def _row(table: Value, position: Value) -> Value:
    return reshape(gather(table, beside(reshape(position, (1,)), table)), table.shape[1:])


def _with_row(table: Value, position: Value, row: Value) -> Value:
    return scatter_set(table, beside(reshape(position, (1,)), table), reshape(row, (1, *row.shape)))


class Checkpoints(NamedTuple):
    """A stack of carries, as values that a loop can carry in turn."""

    #: How many steps have yet to be reversed.
    remaining: Value
    #: The position of the latest checkpoint.
    top: Value
    #: For each checkpoint, the step that starts from it. This and `stacks` have a spare row.
    times: Value
    stacks: Sequence[Value]

    @staticmethod
    def of(init: Values, steps: Value, others: Values) -> Checkpoints:
        """A stack with the first carry. `others` are what else the backward pass reads."""
        batch = math.prod(getattr(index.trace, "size", 1) for index in context.batch_indices)
        size = batch * sum(x.size * x.dtype.itemsize for x in init)
        count = min(max(_BYTES // max(size, 1), _FEWEST_CHECKPOINTS), _MOST_CHECKPOINTS)
        # An outer reverse mode would in turn keep checkpoints of the whole stack.
        if any(x.carries_derivative for x in (*init, *others)):
            count = _FEWEST_CHECKPOINTS
        top, times = (full(shape, 0, dtypes.int64, steps.device) for shape in ((), (count + 1,)))
        return Checkpoints(steps, top, times, [with_batch_dim(x, count + 1) for x in init])

    def pack(self) -> list[Value]:
        return [self.remaining, self.top, self.times, *self.stacks]

    @staticmethod
    def unpack(values: Values) -> Checkpoints:
        return Checkpoints(values[0], values[1], values[2], values[3:])

    def plan(self) -> tuple[list[Value], Value, Value]:
        """A carry, how many steps to advance it, and whether that reaches the step to reverse."""
        steps = self.remaining - _row(self.times, self.top)
        available = (self.times.size - 1) - self.top
        with_all, with_one_less = (_row(_capacities(), available - n) for n in (0, 1))
        column = sum_p(cast(with_all < steps, dtypes.int64), axes=(0,))
        column = minimum(column, full((), with_all.size - 1, column.dtype, column.device))
        stride = maximum(steps - _row(with_one_less, column), _row(with_all, column - 2))
        stride = minimum(select(stride < 1, 1, stride), steps - 1)
        return [_row(x, self.top) for x in self.stacks], stride, stride.eq(steps - 1)

    def after(self, carry: Values, stride: Value, is_last: Value) -> Checkpoints:
        """The stack once the plan has given `carry`, and its step was reversed if it `is_last`."""
        above = self.top + 1
        return Checkpoints(
            select(is_last, self.remaining - 1, self.remaining),
            select(is_last, select(stride > 0, self.top, self.top - 1), above),
            _with_row(self.times, above, _row(self.times, self.top) + stride),
            [_with_row(stack, above, x) for stack, x in zip(self.stacks, carry)],
        )
