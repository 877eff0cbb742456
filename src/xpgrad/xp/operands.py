"""Converts what a user passes to values of one dtype, shape and device."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array, Scalar, holds_arrays, snapshot, value_of
from xpgrad.core.box import Box, default_device
from xpgrad.core.context import context
from xpgrad.core.devices import NOWHERE, Device, native_device, resolve
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.errors import located, mismatch
from xpgrad.core.plain_arrays import require_plain_items
from xpgrad.core.tree.cells import Cell
from xpgrad.core.values import Value, from_host, literal
from xpgrad.ops import movement
from xpgrad.ops.indexing import Bounds, check
from xpgrad.transforms.arguments import settled

#: An `Array`, a cell, any library's array, a Python or NumPy scalar, or a nested list of those.
Operand: TypeAlias = Any
Axis: TypeAlias = int | tuple[int, ...] | None

_PLAIN = (float, int)
_OPERANDS = (Box, float, int, complex, np.generic, list, tuple)


def is_operand(x: object) -> bool:
    return isinstance(x, _OPERANDS) or native_device(x) is not None


def is_weak(x: object) -> bool:
    return isinstance(x, Scalar) or dtypes.scalar_dtype(x) is not None


def dtype_of(x: Any) -> DType:
    """The dtype of an array, or the dtype that `x` is."""
    if isinstance(x, Box):
        return x._value.dtype
    if (device := native_device(x)) is not None:
        return device.backend.describe(x)[1]
    return dtypes.scalar_dtype(x) or dtypes.canonical(x)


def chosen_device(device: Any) -> Device:
    return default_device() if device is None else resolve(device)


def _refuse_complex_cast(source: DType | None, target: DType) -> None:
    if source is not None and source.kind == "c" and target.kind not in "cb":
        problem = f"A cast from {source} to {target} would drop the imaginary part"
        raise TypeError(located(problem, "Take xp.real or xp.abs first."))


def cast(value: Value, dtype: Any) -> Value:
    """A cast that the user asked for, or no cast if `dtype` is None."""
    if dtype is None:
        return value
    _refuse_complex_cast(value.dtype, dtype := dtypes.canonical(dtype))
    return movement.cast(value, dtype)


def orderable(name: str, value: Value) -> Value:
    """`value` in a dtype that every library can order."""
    if value.dtype.kind == "c":
        raise TypeError(located(f"{name} needs an order, and {value.dtype} has none"))
    return movement.cast(value, dtypes.uint8) if value.dtype is dtypes.bool_ else value


def read(x: Operand, dtype: DType | None = None) -> Value:
    """The value of any operand. Scalars and lists belong to no device, and are made in `dtype`."""
    value = value_of(x)
    if value is not None:
        return value
    if isinstance(x, (list, tuple)) and holds_arrays(x):
        rows = promoted("asarray", x) if dtype is None else [cast(read(r), dtype) for r in x]
        if len({row.shape for row in rows}) > 1:
            raise ValueError(located(f"The rows differ in shape: {[row.shape for row in rows]}"))
        return movement.concat([movement.reshape(row, (1, *row.shape)) for row in rows], 0)
    if isinstance(x, (str, bytes, dict, set)) or x is None:
        raise TypeError(located(f"Expected an array or a number, got {type(x).__name__}"))
    require_plain_items(x)
    if dtype is None:
        return from_host(x, dtypes.scalar_dtype(x) or dtypes.canonical(np.asarray(x).dtype))
    _refuse_complex_cast(dtypes.scalar_dtype(x) or np.asarray(x).dtype, dtype)
    return from_host(x, dtype)


def result(value: Value) -> Array:
    return Array(value if value.device is not NOWHERE else settled(value))


def array(x: Operand) -> Array:
    """`x` itself if it is an `Array`, so that views of the result are views of `x`."""
    if isinstance(x, Cell):
        return snapshot(settled(x._read()))
    return x if isinstance(x, Array) and not x._weak else result(read(x))


def common_dtype(kinds: Iterable[tuple[DType, bool]]) -> DType:
    """The dtype that (dtype, is weak) pairs promote to."""
    strong: DType | None = None
    weak = dtypes.bool_
    for dtype, is_weak in kinds:
        if not is_weak:
            strong = dtype if strong is None else dtypes.promote(strong, dtype)
        elif dtypes.outranks(dtype, weak):
            weak = dtype
    return weak if strong is None else dtypes.with_weak(strong, weak)


def _number(x: Any, dtype: DType) -> Value:
    value = literal(x, dtype)
    if context.hook is not None:
        context.hook.note_literal(x, value)
    return value


def _range_checked(integer: Value, dtype: DType) -> Value:
    """Range-checks a traced integer, since a Python one raises if it does not fit `dtype`."""
    if np.can_cast(integer.dtype, dtype):
        return integer
    limits, message = np.iinfo(dtype), f"Python integer {{}} out of bounds for {dtype}"
    # The upper half of uint64 turns negative in int64.
    least = 0 if integer.dtype.kind == "u" else limits.min
    bounds = Bounds(least, min(limits.max, 2**63 - 1), OverflowError, message)
    return check(movement.cast(integer, dtypes.int64), bounds)


def converted(x: Operand, value: Value | None, dtype: DType) -> Value:
    """The operand `x` in `dtype`. `value` is its value, or None for a plain scalar."""
    if value is None:
        _refuse_complex_cast(dtypes.scalar_dtype(x), dtype)
        return _number(x.item() if isinstance(x, np.generic) else x, dtype)
    if isinstance(x, Scalar) and value.dtype.kind in "iu" and dtype.kind in "iu":
        value = _range_checked(value, dtype)
    return cast(value, dtype)


def on_one_device(name: str, operands: Sequence[Operand], values: Sequence[Value | None]) -> None:
    device = NOWHERE
    for value in values:
        if value is not None and value.device is not device and value.device is not NOWHERE:
            if device is not NOWHERE:
                cell = next((x for x in operands if isinstance(x, Cell)), None)
                raise mismatch(f"{name} got arrays on {device} and on {value.device}", cell)
            device = value.device


def promoted(name: str, operands: Sequence[Operand], at_least: DType | None = None) -> list[Value]:
    """The operands in their common dtype, or in `at_least` if that is of a higher kind."""
    values: list[Value | None] = []
    kinds = []
    for x in operands:
        if isinstance(x, Box):
            values.append(value := x._read())
            kinds.append((value.dtype, x._weak))
        elif (dtype := dtypes.scalar_dtype(x)) is not None:
            values.append(None)
            kinds.append((dtype, True))
        else:
            values.append(value := read(x))
            kinds.append((value.dtype, False))
    on_one_device(name, operands, values)
    if at_least is not None:
        kinds.append((at_least, True))
    dtype = common_dtype(kinds)
    return [
        value if value is not None and value.dtype is dtype else converted(x, value, dtype)
        for x, value in zip(operands, values)
    ]


def fast_operands(x1: Operand, x2: Operand) -> tuple[Value, Value] | None:
    """The fast path: two arrays that need no conversion, or a float array and a number."""
    if type(x1) is Array:
        a = x1._read()
        if type(x2) is Array:
            b = x2._read()
            is_aligned = a.shape == b.shape or not a.shape or not b.shape
            return (a, b) if is_aligned and a.dtype is b.dtype and a.device is b.device else None
        if type(x2) in _PLAIN and a.dtype.kind == "f":
            return a, _number(x2, a.dtype)
    elif type(x2) is Array and type(x1) in _PLAIN and (b := x2._read()).dtype.kind == "f":
        return _number(x1, b.dtype), b
    return None


def colocated(name: str, values: Sequence[Value]) -> list[Array]:
    """Arrays on one device. Values without a device are moved to that of the others."""
    on_one_device(name, [], values)
    device = next((value.device for value in values if value.device is not NOWHERE), NOWHERE)
    return [result(movement.transfer(value, device)) for value in values]


def common_shape(name: str, shapes: Sequence[Shape]) -> Shape:
    """The shape that `shapes` broadcast to."""
    ndim = max(map(len, shapes), default=0)
    common = [1] * ndim
    for shape in shapes:
        for axis, size in enumerate(shape, ndim - len(shape)):
            if common[axis] == 1:
                common[axis] = size
            elif size not in (1, common[axis]):
                listed = " and ".join(map(str, shapes))
                raise ValueError(located(f"{name} cannot broadcast the shapes {listed} together"))
    return tuple(common)


def broadcast_all(name: str, values: Sequence[Value]) -> Sequence[Value]:
    """Values fit for an elementwise primitive: each has their common shape, or is 0-d."""
    shapes = {value.shape: None for value in values if value.shape}
    if len(shapes) <= 1:
        return values
    shape = common_shape(name, list(shapes))
    return [movement.broadcast(value, shape) if value.shape else value for value in values]


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(n in (1, m) for n, m in zip(shape[::-1], target[::-1]))


def checked_broadcast(name: str, value: Value, shape: Shape) -> Value:
    """`value` broadcast to `shape`."""
    if not broadcasts_to(value.shape, shape):
        raise ValueError(located(f"{name} cannot broadcast the shape {value.shape} to {shape}"))
    return movement.broadcast(value, shape)


def normalize_axis(axis: int, ndim: int) -> int:
    """`axis` counted from the front."""
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(located(f"axis {axis} is out of range for {ndim} dimensions"))
    return axis % ndim


def normalize_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """The axes that `axis` names, counted from the front. None names all."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple(normalize_axis(a, ndim) for a in as_ints(axis))
    if len(set(axes)) != len(axes):
        raise ValueError(located(f"An axis is repeated in {axis}"))
    return axes


def as_ints(sizes: Any) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    several = isinstance(sizes, (tuple, list, range)) or getattr(sizes, "ndim", 0) == 1
    return tuple(map(operator.index, sizes if several else [sizes]))


def as_shape(shape: Any) -> Shape:
    sizes = as_ints(shape)
    if any(size < 0 for size in sizes):
        raise ValueError(located(f"A shape cannot have a negative size: {sizes}"))
    return sizes
