"""Operand checks and conversions that layers and losses share."""

from __future__ import annotations

from typing import Any

from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.dtypes import DType
from xpgrad.core.errors import located, mismatch
from xpgrad.ops import elementwise
from xpgrad.ops.indexing import Bounds, check
from xpgrad.xp.operands import broadcast_all, is_weak, promoted


def upcast(name: str, input: Any) -> tuple[Array, DType]:
    """`input` in float32 or wider, and the dtype to round the result to at the end."""
    x = xp.asarray(input)
    if x.dtype.kind == "c":
        raise TypeError(located(f"{name} needs real numbers, got {x.dtype}"))
    dtype = xp.result_type(x, 1.0)
    return xp.astype(x, dtypes.promote(dtype, dtypes.float32)), dtype


def on_device_of(name: str, x: Array, role: str, operand: Any, own_role: str = "an input") -> Array:
    """`operand` as an array. Raises unless it is on the device of `x`."""
    is_placeless = isinstance(operand, (list, tuple)) or is_weak(operand)
    other = xp.asarray(operand, device=x.device if is_placeless else None)
    if other.device != x.device:
        problem = f"{name} got {own_role} on {x.device} and {role} on {other.device}"
        raise mismatch(problem, operand)
    return other


def mul_no_nan(a: Any, b: Any) -> Array:
    """`a * b`, but zero wherever either is zero, even if the other is infinite or NaN."""
    return Array(elementwise.mul_no_nan(*broadcast_all("multiply", promoted("multiply", (a, b)))))


def checked_indices(name: str, indices: Array, size: int, problem: str) -> Array:
    """`indices` as int64. Raises `IndexError` unless each is in `range(size)`.

    `problem` is the message, with `{}` for the offending integer.
    """
    if indices.dtype.kind not in "iu":
        raise TypeError(located(f"{name} needs integers, got {indices.dtype}"))
    bounds = Bounds(0, size - 1, IndexError, problem)
    return Array(check(xp.astype(indices, dtypes.int64)._read(), bounds))
