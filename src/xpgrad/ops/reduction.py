"""Primitives that reduce over a set of axes, which they drop."""

from __future__ import annotations

import math
from typing import Any, TypeAlias, TypedDict

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import Primitive, Pullback
from xpgrad.core.values import Derivatives, Flags, Value, Values
from xpgrad.ops.elementwise import mul_no_nan
from xpgrad.ops.linear import LinearOp, after_batch_dim, full
from xpgrad.ops.movement import broadcast, cast, reshape

Axes: TypeAlias = tuple[int, ...]

#: The dtype in which a long sum of each one is accumulated.
WIDER = {dtypes.float32: dtypes.float64, dtypes.complex64: dtypes.complex128}
#: A long sum that has no wider dtype is cut into pieces of this many terms.
_PIECE = 512


class _AxesParams(TypedDict):
    axes: Axes


def _abstract_eval(x: Value, *, axes: Axes) -> tuple[Shape, DType]:
    return tuple(size for axis, size in enumerate(x.shape) if axis not in axes), x.dtype


def kept(shape: Shape, axes: Axes) -> Shape:
    """`shape` with ones in place of the reduced axes."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def spread(reduced: Value, shape: Shape, axes: Axes) -> Value:
    """The result of a reduction, repeated along the axes that it dropped."""
    return broadcast(reshape(reduced, kept(shape, axes)), shape)


def full_reduced(x: Value, axes: Axes, number: float) -> Value:
    """`number` in the shape of a reduction of `x`. It stands in for one of an empty array."""
    shape, dtype = _abstract_eval(x, axes=axes)
    return full(shape, number, dtype, x.device)


def _sum(lib: Backend, x: Native, *, axes: Axes) -> Native:
    # NumPy adds row after row along a leading axis, which in float32 drifts by whole percents.
    xp, (shape, dtype) = lib.xp, lib.describe(x)
    if dtype in WIDER:
        return xp.astype(xp.sum(x, axis=axes, dtype=lib.dtype(WIDER[dtype])), x.dtype)
    terms = math.prod(shape[axis] for axis in axes)
    # Every library adds up a lone axis in pairs.
    if terms <= 16 * _PIECE or dtype.kind not in "fc" or math.prod(shape) in (0, max(shape)):
        return xp.sum(x, axis=axes, dtype=x.dtype)
    return _sum(lib, _shortened(xp, x, max(axes, key=shape.__getitem__)), axes=axes)


def _shortened(xp: Any, x: Native, axis: int) -> Native:
    """The sums of the pieces of one axis, along that axis."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count, lead = length // _PIECE, (slice(None),) * axis
    if not count:
        return xp.sum(x, axis=axis, keepdims=True)
    even = xp.reshape(x[(*lead, slice(count * _PIECE), ...)], (*before, count, _PIECE, *after))
    sums = xp.sum(even, axis=axis + 1)
    if length == count * _PIECE:
        return sums
    rest = xp.sum(x[(*lead, slice(count * _PIECE, None), ...)], axis=axis, keepdims=True)
    return xp.concat([sums, rest], axis=axis)


def _sum_transpose(index: int, x: Value, *, axes: Axes) -> Pullback:
    shape = x.shape
    return lambda g: spread(g, shape, axes)


sum_p: LinearOp = LinearOp(
    "sum",
    _abstract_eval,
    _sum,
    _sum_transpose,
    lambda x, *, axes: sum_p(x, axes=after_batch_dim(axes)),
)


def count_over(x: Value, axes: Axes) -> int:
    """How many terms a reduction has."""
    return math.prod(x.shape[axis] for axis in axes)


def _mean(lib: Backend, x: Native, *, axes: Axes) -> Native:
    total = lib.xp.sum(x, axis=axes, dtype=lib.dtype(dtypes.float64))
    return lib.xp.astype(total / math.prod(x.shape[axis] for axis in axes), x.dtype)


def _mean_transpose(index: int, x: Value, *, axes: Axes) -> Pullback:
    shape, count = x.shape, count_over(x, axes)
    return lambda g: spread(g / count, shape, axes)


#: Of float32. It is finite if its terms are, though their sum may not be.
mean_p: LinearOp = LinearOp(
    "mean",
    _abstract_eval,
    _mean,
    _mean_transpose,
    lambda x, *, axes: mean_p(x, axes=after_batch_dim(axes)),
)


def _ties_share_equally(x: Value, out: Value, axes: Axes) -> Value:
    counting = dtypes.promote(x.dtype, dtypes.float32)
    chosen = cast(x.eq(spread(out, x.shape, axes)) | x.ne(x), counting)
    return cast(chosen / spread(sum_p(chosen, axes=axes), x.shape, axes), x.dtype)


class _Extreme(Primitive):
    def batched(self, size: int, args: Values, mapped: Flags, params: _AxesParams) -> Value:
        return self(*args, axes=after_batch_dim(params["axes"]))

    def jvp(self, tangents: Derivatives, out: Value, args: Values, params: _AxesParams) -> Value:
        (tangent,), axes = tangents, params["axes"]
        assert tangent is not None
        return sum_p(mul_no_nan(tangent, _ties_share_equally(args[0], out, axes)), axes=axes)

    def vjp(self, index: int, out: Value, args: Values, params: _AxesParams) -> Pullback:
        (x,), axes = args, params["axes"]
        return lambda g: mul_no_nan(spread(g, x.shape, axes), _ties_share_equally(x, out, axes))


max_p = _Extreme("max", _abstract_eval, lambda lib, x, *, axes: lib.xp.max(x, axis=axes))
min_p = _Extreme("min", _abstract_eval, lambda lib, x, *, axes: lib.xp.min(x, axis=axes))
