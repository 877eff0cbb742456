"""`callback`: opaque code on the host, as one operation that `jit`, `vmap` and `scan` can hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypedDict

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.backend import Backend, Native
from xpgrad.core.boundary import Call
from xpgrad.core.box import Box
from xpgrad.core.context import fresh_context
from xpgrad.core.devices import NOWHERE, Device, native_device
from xpgrad.core.errors import TraceError, located, user_line
from xpgrad.core.plain_arrays import require_plain
from xpgrad.core.transactions.workers import withholding
from xpgrad.core.tree.structure import NUMBERS, Flat
from xpgrad.core.tuples import MultiPrimitive, ShapeDtype
from xpgrad.core.values import Derivatives, Flags, Value, Values
from xpgrad.transforms.arguments import describe, leaf_value, require_function
from xpgrad.transforms.staging import Packed

HostFunction: TypeAlias = Callable[[Sequence[Native]], Sequence[Native]]


class _CallbackParams(TypedDict):
    function: HostFunction
    like: Sequence[ShapeDtype]
    #: Where the results go if no operand has a device.
    device: Device


def _impl(lib: Backend, *operands: Native, function: HostFunction, **_: object) -> list[Native]:
    # It is pure, so it has no part in whichever transform or compiled call is under way.
    with fresh_context():
        results = function([lib.download(x) for x in operands])
    return [lib.upload(x) for x in results]


def _no_derivative(*args: object, like: Sequence[ShapeDtype], **_: object) -> Derivatives:
    if not any(dtypes.is_inexact(spec.dtype) for spec in like):
        return [None] * len(like)
    repair = "Give it a rule with xg.custom_jvp or xg.custom_vjp, or use xg.stop_gradient."
    raise TraceError(located("A callback has no derivative", repair))


class _Callback(MultiPrimitive):
    can_raise = True

    def place(self, args: Values, params: _CallbackParams) -> Device:
        device = super().place(args, params)
        return params["device"] if device is NOWHERE else device

    def batched(self, size: int, args: Values, mapped: Flags, params: _CallbackParams) -> Value:
        like = tuple(ShapeDtype((size, *shape), dtype) for shape, dtype in params["like"])

        def in_turn(xs: Sequence[Native]) -> Sequence[Native]:
            stacks = [np.empty(*spec) for spec in like]
            for n in range(size):
                operands = [np.array(x[n] if has else x) for x, has in zip(xs, mapped)]
                for stack, result in zip(stacks, params["function"](operands)):
                    stack[n] = result
            return stacks

        return self(*args, function=in_turn, like=like, device=params["device"])


callback_p = _Callback("callback", lambda *args, like, **_: like, _impl, _no_derivative)


def _spec(leaf: Any) -> ShapeDtype:
    if (device := native_device(leaf)) is not None and not isinstance(leaf, NUMBERS):
        return ShapeDtype(*device.backend.describe(leaf))
    like = leaf if isinstance(leaf, Box) else leaf_value(leaf)
    return ShapeDtype(like.shape, like.dtype)


def _checked(result: Any, spec: ShapeDtype, what: str, line: str) -> Native:
    if result is None:
        raise TypeError(f"{what} is None, not an array ({line}).")
    require_plain(result)
    host = np.asarray(result)
    if host.shape != spec.shape:
        raise ValueError(f"{what} has the shape {host.shape}, but like has {spec.shape} ({line}).")
    dtype = dtypes.canonical(host.dtype)
    is_weak = isinstance(result, NUMBERS) and not dtypes.outranks(dtype, spec.dtype)
    if dtype is not spec.dtype and not is_weak:
        raise TypeError(f"{what} has the dtype {dtype}, but like has {spec.dtype} ({line}).")
    return host.astype(spec.dtype, copy=False)


def callback(f: Callable[..., Any], like: Any, *args: Any) -> Any:
    """`f(*args)`, run on the host with NumPy arrays in place of the arrays and floats in `args`.

    `f` must be pure, and return arrays with the structure, shapes and dtypes of `like`. Under
    `vmap` it runs once for each batch element. It has no derivative without a custom rule.
    """
    require_function(f, "callback")
    with Call((*args, like)) as call:
        arguments, expected, line = Packed(args, "callback"), Flat(like), user_line()
        if not expected.leaves or any(x is not None for _, x in expected.loose):
            raise TypeError(located(f"like must be an array or a tree of them, got {like!r}"))
        specs = tuple(map(_spec, expected.leaves))
        varying = {
            cell
            for cell, value in call.transaction.current().items()
            if value.carries_derivative or value.lost_derivative
        }

        def function(arrays: Sequence[Native]) -> Sequence[Native]:
            with withholding(varying):
                returned = f(*arguments.unpack(arrays, lambda leaf, array: array))
            results = expected.align(returned, "the callback's result")
            return [
                _checked(result, spec, describe("The callback's result", path), line)
                for result, spec, path in zip(results, specs, expected.paths)
            ]

        outs = callback_p.results(
            *arguments.values, function=function, like=specs, device=call.device
        )
        return call.result(expected.rebuild([Array(x) for x in outs]))
