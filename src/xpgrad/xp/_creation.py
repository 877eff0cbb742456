"""Functions that make arrays. Without `device`, they go on the default one."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array, place_of
from xpgrad.core.devices import NOWHERE, Device, resolve
from xpgrad.core.dtypes import Shape
from xpgrad.core.errors import located
from xpgrad.core.plain_arrays import require_plain
from xpgrad.core.values import Value
from xpgrad.ops import movement
from xpgrad.ops.elementwise import floor, select
from xpgrad.xp.operands import (
    Operand,
    array,
    as_shape,
    cast,
    checked_broadcast,
    chosen_device,
    common_dtype,
    converted,
    is_weak,
    read,
)


def asarray(
    obj: Operand, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None
) -> Array:
    """`obj` as an `Array`. An array stays on its device unless `device` names another."""
    dtype = None if dtype is None else dtypes.canonical(dtype)
    value = before = read(obj, dtype)
    if dtype is not None:
        value = converted(obj, value, dtype)
    if device is not None or value.device is NOWHERE:
        value = movement.transfer(value, chosen_device(device))
    if type(obj) is Array and value is before and not copy:
        return obj
    if copy is False:
        raise ValueError(located("asarray cannot give this without a copy, but copy=False"))
    return Array(value)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """An `Array` with the elements of any object that supports DLPack."""
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(located(f"A {type(x).__name__} does not support DLPack"))
    if copy is False and (
        type(x) is not Array or (device is not None and resolve(device) != x.device)
    ):
        raise BufferError(located("from_dlpack cannot give this without a copy, but copy=False"))
    require_plain(x)
    return asarray(x if place_of(x) is not None else np.from_dlpack(x), device=device, copy=copy)


def full(shape: Any, fill_value: Operand, *, dtype: Any = None, device: Any = None) -> Array:
    """An array of `shape` with `fill_value` everywhere."""
    value = asarray(fill_value, dtype=dtype, device=device)._read()
    return Array(checked_broadcast("full", value, as_shape(shape)))


def zeros(shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
    """An array of zeros."""
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
    """An array of ones."""
    return full(shape, 1.0, dtype=dtype, device=device)


def empty(shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
    """An array of zeros: uninitialised memory would differ between devices."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(
    x: Operand, /, fill_value: Operand, *, dtype: Any = None, device: Any = None
) -> Array:
    """As `full`, with the shape, dtype and device of `x`."""
    x = array(x)
    dtype = x.dtype if dtype is None else dtype
    return full(x.shape, fill_value, dtype=dtype, device=x.device if device is None else device)


def zeros_like(x: Operand, /, *, dtype: Any = None, device: Any = None) -> Array:
    """Zeros with the shape, dtype and device of `x`."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Operand, /, *, dtype: Any = None, device: Any = None) -> Array:
    """Ones with the shape, dtype and device of `x`."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: Operand, /, *, dtype: Any = None, device: Any = None) -> Array:
    """The same as `zeros_like`."""
    return zeros_like(x, dtype=dtype, device=device)


def _number(x: Operand) -> Any:
    """A bound that decides a length, as a Python number."""
    require_plain(x)
    return x.item() if hasattr(x, "item") else x


def arange(
    start: Operand,
    /,
    stop: Operand = None,
    step: Operand = 1,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Array:
    """Evenly spaced values from `start` up to but not including `stop`."""
    start, stop, step = map(_number, (0, start, step) if stop is None else (start, stop, step))
    if step == 0:
        raise ValueError(located("The step of arange cannot be zero"))
    if all(isinstance(x, int) for x in (start, stop, step)):
        count, exact = len(range(start, stop, step)), dtypes.int64
    else:
        count, exact = max(math.ceil((stop - start) / step), 0), dtypes.float64
    value = movement.cast(movement.iota((count,), 0, chosen_device(device)), exact)
    if (start, step) != (0, 1):
        value = value * step + start
    return Array(cast(value, dtype))


def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Array:
    """`num` evenly spaced values from `start` to `stop`."""
    (count,) = as_shape(num)
    given = start, stop
    ends = [read(x) for x in given]
    exact = dtypes.complex128 if any(x.dtype.kind == "c" for x in ends) else dtypes.float64
    first, last = (movement.cast(x, exact) for x in ends)
    if first.shape or last.shape:
        raise ValueError(located("The ends of linspace must be scalars"))
    place = next((x.device for x in (first, last) if x.device is not NOWHERE), None)
    index = movement.iota((count,), 0, chosen_device(place if device is None else device))
    steps = max(count - 1 if endpoint else count, 1)
    value = movement.cast(index, exact) * ((last - first) / steps) + first
    value = select(index.eq(steps), last, value)
    if dtype is None:  # Array ends keep their precision.
        dtype = common_dtype([(exact, True), *zip((x.dtype for x in ends), map(is_weak, given))])
    elif dtypes.canonical(dtype).kind in "iu" and exact is dtypes.float64:
        value = floor(value)  # Rounding towards zero would leave an uneven step there.
    return Array(cast(value, dtype))


def _past_diagonal(shape: Shape, k: int, device: Device) -> Value:
    """How many columns each element lies to the right of the `k`-th diagonal of its matrix."""
    row, column = (movement.iota(shape, len(shape) - n, device) for n in (2, 1))
    # Diagonals outside the matrix are all alike, and clamping keeps `k` within int64.
    return column - row - max(-shape[-2], min(operator.index(k), shape[-1]))


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Array:
    """A matrix with ones on its `k`-th diagonal."""
    shape, place = as_shape((n_rows, n_rows if n_cols is None else n_cols)), chosen_device(device)
    on_diagonal = _past_diagonal(shape, k, place).eq(0)
    return Array(movement.cast(on_diagonal, dtypes.canonical(float if dtype is None else dtype)))


def _triangle(name: str, x: Operand, k: int, sign: int) -> Array:
    value = array(x)._read()
    if value.ndim < 2:
        raise ValueError(located(f"{name} needs at least two dimensions, got {value.shape}"))
    return Array(select(_past_diagonal(value.shape, k, value.device) * sign >= 0, value, 0))


def tril(x: Operand, /, *, k: int = 0) -> Array:
    """`x` with zeros above its `k`-th diagonal."""
    return _triangle("tril", x, k, -1)


def triu(x: Operand, /, *, k: int = 0) -> Array:
    """`x` with zeros below its `k`-th diagonal."""
    return _triangle("triu", x, k, 1)
