"""Primitives that move elements about, or to another dtype or device, and compute nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias, TypedDict

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import Primitive, Pullback
from xpgrad.core.values import PRIMITIVES, Concrete, Value, Values
from xpgrad.ops.complex_parts import real
from xpgrad.ops.linear import Movement, after_batch_dim, full

#: The part of each axis that a slice covers, with a positive step.
Window: TypeAlias = tuple[range, ...]


def _slices(window: Window) -> tuple[Any, ...]:
    # The standard allows no bound past the end of an axis.
    return (*(slice(r[0], r[-1] + 1, r.step) if r else slice(0, 0) for r in window), ...)


def _reshape_transpose(index: int, x: Value, *, shape: Shape) -> Pullback:
    before = x.shape
    return lambda g: reshape(g, before)


reshape_p = Movement(
    "reshape",
    lambda x, *, shape: (shape, x.dtype),
    lambda lib, x, *, shape: lib.xp.reshape(x, shape),
    _reshape_transpose,
    lambda x, *, shape: reshape(x, (x.shape[0], *shape)),
)


def reshape(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else reshape_p(x, shape=shape)


def ravel(x: Value) -> Value:
    return reshape(x, (x.size,))


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes `axes`."""
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


permute_p = Movement(
    "permute",
    lambda x, *, axes: (tuple(x.shape[axis] for axis in axes), x.dtype),
    lambda lib, x, *, axes: lib.xp.permute_dims(x, axes),
    lambda index, x, *, axes: lambda g: permute(g, inverse(axes)),
    lambda x, *, axes: permute(x, (0, *after_batch_dim(axes))),
)


def permute(x: Value, axes: Sequence[int]) -> Value:
    return x if list(axes) == sorted(axes) else permute_p(x, axes=tuple(axes))


def to_front(axis: int, ndim: int) -> list[int]:
    """The permutation that moves one axis before the others."""
    return [axis, *range(axis), *range(axis + 1, ndim)]


def _sum_transpose(index: int, x: Value, *, shape: Shape) -> Pullback:
    before = x.shape
    padded = (1,) * (len(shape) - len(before)) + before
    axes = tuple(axis for axis, size in enumerate(shape) if padded[axis] != size)
    return lambda g: reshape(PRIMITIVES["sum"](g, axes=axes) if axes else g, before)


broadcast_p = Movement(
    "broadcast",
    lambda x, *, shape: (shape, x.dtype),
    lambda lib, x, *, shape: lib.xp.broadcast_to(x, shape),
    _sum_transpose,
    lambda x, *, shape: broadcast_batched(x, shape),
)


def broadcast(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else broadcast_p(x, shape=shape)


def broadcast_batched(x: Value, shape: Shape) -> Value:
    """Each slice along the first axis of `x`, broadcast to `shape`."""
    size, *own = x.shape
    return broadcast(reshape(x, (size, *(1,) * (len(shape) - len(own)), *own)), (size, *shape))


def repeat_each(x: Value, axis: int, count: int) -> Value:
    """`x` with each slice along an axis `count` times in a row."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = broadcast(reshape(x, (*before, size, 1, *after)), (*before, size, count, *after))
    return reshape(copies, (*before, size * count, *after))


flip_p = Movement(
    "flip",
    lambda x, *, axes: (x.shape, x.dtype),
    lambda lib, x, *, axes: lib.xp.flip(x, axis=axes),
    lambda index, x, *, axes: lambda g: flip(g, axes),
    lambda x, *, axes: flip(x, after_batch_dim(axes)),
)


def flip(x: Value, axes: tuple[int, ...]) -> Value:
    return flip_p(x, axes=axes) if axes else x


roll_p = Movement(
    "roll",
    lambda x, *, shift, axis: (x.shape, x.dtype),
    lambda lib, x, *, shift, axis: lib.xp.roll(x, shift, axis=axis),
    lambda index, x, *, shift, axis: lambda g: roll(g, -shift, axis),
    lambda x, *, shift, axis: roll(x, shift, axis + 1),
)


def roll(x: Value, shift: int, axis: int) -> Value:
    shift = shift % x.shape[axis] if x.size else 0
    return roll_p(x, shift=shift, axis=axis) if shift else x


def _embed(index: int, x: Value, *, window: Window) -> Pullback:
    shape = x.shape
    return lambda g: update_slice(full(shape, 0, g.dtype, g.device), g, window)


slice_p = Movement(
    "slice",
    lambda x, *, window: (tuple(map(len, window)), x.dtype),
    lambda lib, x, *, window: x[_slices(window)],
    _embed,
    lambda x, *, window: take_slice(x, (range(x.shape[0]), *window)),
)


def take_slice(x: Value, window: Window) -> Value:
    return x if tuple(map(len, window)) == x.shape else slice_p(x, window=window)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    """`shape` with another size along one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def along(shape: Shape, axis: int, part: range) -> Window:
    """The window that covers `part` of one axis and all of the others."""
    return tuple(part if i == axis else range(size) for i, size in enumerate(shape))


def part_of(x: Value, axis: int, part: range) -> Value:
    return take_slice(x, along(x.shape, axis, part))


def _update_slice(lib: Backend, x: Native, part: Native, *, window: Window) -> Native:
    result = lib.copy(x)
    result[_slices(window)] = part
    return result


def _update_slice_transpose(index: int, x: Value, part: Value, *, window: Window) -> Pullback:
    if index == 1:
        return lambda g: take_slice(g, window)
    shape = part.shape
    return lambda g: update_slice(g, full(shape, 0, g.dtype, g.device), window)


update_slice_p = Movement(
    "update_slice",
    lambda x, part, *, window: (x.shape, x.dtype),
    _update_slice,
    _update_slice_transpose,
    lambda x, part, *, window: update_slice(x, part, (range(x.shape[0]), *window)),
)


def update_slice(x: Value, part: Value, window: Window) -> Value:
    """`x` with `part` in place of what `window` covers."""
    return update_slice_p(x, part, window=window) if part.size else x


def _concat_shape(*parts: Value, axis: int) -> tuple[Shape, DType]:
    return with_size(parts[0].shape, axis, sum(p.shape[axis] for p in parts)), parts[0].dtype


def _concat_transpose(index: int, *parts: Value, axis: int) -> Pullback:
    start = sum(part.shape[axis] for part in parts[:index])
    covered = range(start, start + parts[index].shape[axis])
    return lambda g: part_of(g, axis, covered)


concat_p = Movement(
    "concat",
    _concat_shape,
    lambda lib, *parts, axis: lib.xp.concat(parts, axis=axis),
    _concat_transpose,
    lambda *parts, axis: concat(parts, axis + 1),
)


def concat(parts: Values, axis: int) -> Value:
    return parts[0] if len(parts) == 1 else concat_p(*parts, axis=axis)


def preceded(x: Value, axis: int, number: float) -> Value:
    """`x` with `number` before each of its lines along an axis."""
    return concat([full(with_size(x.shape, axis, 1), number, x.dtype, x.device), x], axis)


def extended(x: Value, axis: int, number: float, count: int = 1) -> Value:
    """`x` with `count` copies of `number` after each of its lines along an axis."""
    return concat([x, full(with_size(x.shape, axis, count), number, x.dtype, x.device)], axis)


def _cast_transpose(index: int, x: Value, *, dtype: DType) -> Pullback:
    before = x.dtype
    return lambda g: cast(g, before)


cast_p = Movement(
    "cast",
    lambda x, *, dtype: (x.shape, dtype),
    lambda lib, x, *, dtype: lib.xp.astype(x, lib.dtype(dtype)),
    _cast_transpose,
)
cast_p.pointwise = True


def cast(x: Value, dtype: DType) -> Value:
    """A complex value loses its imaginary part, as a cotangent must on its way to a real one."""
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = x.ne(0) if dtype is dtypes.bool_ else real(x)
    if x.dtype is not dtype and (dtypes.is_half(x.dtype) or dtypes.is_half(dtype)):
        # Libraries differ in which other dtypes they convert these to, and in how they round.
        x = x if x.dtype is dtypes.float32 else cast_p(x, dtype=dtypes.float32)
    return x if x.dtype is dtype else cast_p(x, dtype=dtype)


def widened(value: Value) -> Value:
    """Half precision as float32, so that a result of several steps is rounded only once."""
    return cast(value, dtypes.float32) if dtypes.is_half(value.dtype) else value


class _DeviceParams(TypedDict):
    device: Device


class _Placed(Primitive):
    """Its result is on the `device` that it is given, wherever its operands are."""

    def place(self, args: Values, params: _DeviceParams) -> Device:
        return params["device"]


class _Transfer(_Placed, Movement):
    """The one primitive that involves two backends. It goes through the host."""

    def evaluate(self, args: Sequence[Concrete], params: _DeviceParams) -> Concrete:
        x, device = args[0], params["device"]
        host = x.data if x.device is NOWHERE else x.device.backend.download(x.data)
        return Concrete(device.backend.run(self, [host], {}), x.shape, x.dtype, device)


def _transfer_transpose(index: int, x: Value, *, device: Device) -> Pullback:
    # The cotangent of a value that belongs to no device stays where it was computed.
    before = x.device
    return lambda g: g if before is NOWHERE else transfer(g, before)


transfer_p = _Transfer(
    "transfer",
    lambda x, *, device: (x.shape, x.dtype),
    lambda lib, host: lib.upload(host),
    _transfer_transpose,
)


def transfer(x: Value, device: Device) -> Value:
    return x if x.device is device else transfer_p(x, device=device)


iota_p = _Placed(
    "iota",
    lambda *, size, device: ((size,), dtypes.int64),
    lambda lib, *, size, device: lib.xp.arange(
        size, dtype=lib.dtype(dtypes.int64), device=lib.native_device
    ),
)


def iota(shape: Shape, axis: int, device: Device) -> Value:
    """An array of `shape` in which each element is its own position along `axis`."""
    positions = iota_p(size=shape[axis], device=device)
    return broadcast(reshape(positions, (shape[axis], *(1,) * (len(shape) - axis - 1))), shape)


#: The identity, with no derivative.
stop_gradient = Primitive("stop_gradient", lambda x: (x.shape, x.dtype), lambda lib, x: x)
stop_gradient.computes = False
