"""The one collective primitive, and what keeps all ranks' exchanges in order under `jit`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array, uploaded
from xpgrad.core.backend import Backend, Native
from xpgrad.core.devices import Device
from xpgrad.core.errors import TraceError, located
from xpgrad.core.tree.cells import State
from xpgrad.core.tuples import MultiPrimitive
from xpgrad.core.values import Value
from xpgrad.distributed.group import World
from xpgrad.distributed.requests import Request
from xpgrad.ops.effects import pending_error
from xpgrad.ops.indexing import Bounds, check
from xpgrad.ops.movement import cast, reshape

_NONE_FAILED = Bounds(
    0, 0, IndexError, "An index or a label is out of range on {} of the other ranks"
)


def refuse_derivative(*args: object, **params: object) -> NoReturn:
    repair = "Take the gradient on each rank and average that, or use xg.stop_gradient."
    raise TraceError(located("all_mean and broadcast have no derivative", repair))


def refuse_batched(*args: object, **params: object) -> NoReturn:
    repair = "Call it on the stacked result, outside vmap."
    raise TraceError(located("all_mean and broadcast cannot be mapped by vmap", repair))


def _impl(
    lib: Backend, token: Native, *arrays: Native, group: World, request: Request, summed: int
) -> list[Native]:
    return [token, *group.exchange(request, lib, arrays, summed)]


exchange_p = MultiPrimitive(
    "exchange",
    lambda *args, **params: [(x.shape, x.dtype) for x in args],
    _impl,
    refuse_derivative,
    refuse_batched,
)
exchange_p.can_raise = True


@functools.cache
def _token(device: Device) -> State:
    """The ordering token: a cell that each exchange reads and writes.

    Ranks with batches of different sizes compile different programs. The token keeps each of those
    from merging or reordering two exchanges.
    """
    cell = State._holding(uploaded(np.zeros((), np.int64), device))
    cell._level = 0  # It outlives whichever transform first needs it.
    return cell


def exchange(
    group: World, request: Request, device: Device, summed: Sequence[Array], sent: Sequence[Array]
) -> list[Array]:
    """The sums over the ranks of the vectors in `summed`, then rank 0's of those in `sent`.

    They are all on `device`. If a rank has computed its own from a bad index, every rank raises.
    """
    token, failed = _token(device), reshape(cast(pending_error(device).ne(0), dtypes.float32), (1,))
    operands: list[Value] = [token._read(), failed, *(x._read() for x in (*summed, *sent))]
    after, failures, *results = exchange_p.results(
        *operands, group=group, request=request, summed=1 + len(summed)
    )
    token._write(after)
    check(cast(failures, dtypes.int64), _NONE_FAILED)
    return [Array(x) for x in results]
