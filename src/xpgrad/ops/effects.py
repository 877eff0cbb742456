"""Primitives that keep their place in the order of a program.

Compiled code cannot raise, so it carries the code of its first error along, and raises at its end.
That code is also the token that orders effects: each takes it as its first operand, does nothing
unless it is zero, and returns it. Until the compiler threads it, the operand is a plain zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypedDict

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.context import fresh_context
from xpgrad.core.devices import Device
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import Flags, Value, Values
from xpgrad.ops.linear import full, with_batch_dim

#: It is given the operands as NumPy arrays.
Action: TypeAlias = Callable[[Sequence[Native]], object]


class _Effect(Primitive):
    has_effect, computes = True, False


_pending_error_p = _Effect("pending_error", lambda token: ((), dtypes.int64), lambda lib, x: x)


def pending_error(device: Device) -> Value:
    """An integer that is zero unless compiled code has gone on past a check that failed."""
    return _pending_error_p(full((), 0, dtypes.int64, device))


class _ActionParams(TypedDict):
    action: Action


def _act(lib: Backend, token: Native, *operands: Native, action: Action) -> Native:
    if not int(token):
        with fresh_context():  # It has no part in whichever transform or call is under way.
            action([lib.download(x) for x in operands])
    return token


class _HostEffect(_Effect):
    can_raise = True

    def batched(self, size: int, args: Values, mapped: Flags, params: _ActionParams) -> Value:
        def in_turn(xs: Sequence[Native]) -> None:
            for n in range(size):
                params["action"]([np.array(x[n] if has else x) for x, has in zip(xs, mapped[1:])])

        return with_batch_dim(self(*args, action=in_turn), size)


_effect_p = _HostEffect("effect", lambda token, *args, action: ((), dtypes.int64), _act)


def on_host(action: Action, operands: Values, device: Device) -> None:
    """Calls `action` each time that the program gets here. Under `vmap`, for each element."""
    _effect_p(full((), 0, dtypes.int64, device), *operands, action=action)
