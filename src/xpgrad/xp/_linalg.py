"""Products of vectors, matrices and tensors."""

from __future__ import annotations

import math
import operator
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.core.values import Value
from xpgrad.ops import linalg
from xpgrad.ops.complex_parts import conj
from xpgrad.ops.linear import full
from xpgrad.ops.movement import broadcast, cast, permute, reshape, widened
from xpgrad.ops.precision import at_precision
from xpgrad.xp._elementwise import multiply
from xpgrad.xp._manipulation import moveaxis
from xpgrad.xp._statistics import any as any_of, sum
from xpgrad.xp.operands import Operand, common_shape, normalize_axes, promoted, result


def matmul_values(a: Value, b: Value) -> Value:
    """A matmul of values with equal batch axes. It also handles empty arrays and bools."""
    if a.dtype is dtypes.bool_:
        return cast(matmul_values(cast(a, dtypes.int64), cast(b, dtypes.int64)), dtypes.bool_)
    if not a.size or not b.size:
        shape, dtype = linalg.matmul.abstract_eval(a, b)
        return full(shape, 0, dtype, linalg.matmul.place([a, b], {}))
    return at_precision(linalg.matmul, a, b)


def matmul(x1: Operand, x2: Operand, /) -> Array:
    """The matrix product, broadcast over leading axes."""
    a, b = promoted("matmul", (x1, x2))
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(located(f"matmul cannot multiply the shapes {a.shape} and {b.shape}"))
    inner, rows, columns = a.shape[-1], a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    batch = common_shape("matmul", [a.shape[:-2], b.shape[:-2]])
    if b.ndim <= 2:  # One large matmul is faster than a batch, in both passes.
        a = reshape(a, (math.prod(a.shape[:-1]), inner))
        b = reshape(b, (inner, math.prod(columns)))
    else:
        a = broadcast(a, (*batch, math.prod(rows), inner))
        b = broadcast(b, (*batch, *b.shape[-2:]))
    return result(reshape(matmul_values(a, b), (*batch, *rows, *columns)))


def tensordot(x1: Operand, x2: Operand, /, *, axes: Any = 2) -> Array:
    """The sum of products over the last and first `axes` axes, or over two lists of axes."""
    a, b = promoted("tensordot", (x1, x2))
    if not isinstance(axes, (tuple, list)):
        axes = operator.index(axes)
        if axes < 0:
            raise ValueError(located(f"tensordot cannot contract {axes} axes"))
        axes = tuple(range(-axes, 0)), tuple(range(axes))
    left, right = normalize_axes(axes[0], a.ndim), normalize_axes(axes[1], b.ndim)
    if [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
        problem = f"tensordot cannot contract the axes {axes} of {a.shape} and {b.shape}"
        raise ValueError(located(problem))
    a = permute(a, [*(axis for axis in range(a.ndim) if axis not in left), *left])
    b = permute(b, [*right, *(axis for axis in range(b.ndim) if axis not in right)])
    rows, columns = a.shape[: a.ndim - len(left)], b.shape[len(right) :]
    inner = math.prod(b.shape[: len(right)])
    a, b = reshape(a, (math.prod(rows), inner)), reshape(b, (inner, math.prod(columns)))
    return result(reshape(matmul_values(a, b), rows + columns))


def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Array:
    """The dot product along one axis, broadcast over the others. It conjugates `x1`."""
    left, right = promoted("vecdot", (x1, x2))
    a, b = (moveaxis(Array(widened(x)), axis, -1) for x in (conj(left), right))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(located(f"vecdot got vectors of length {a.shape[-1]} and {b.shape[-1]}"))
    products = multiply(a, b)
    if products.dtype is dtypes.bool_:
        return any_of(products, axis=-1)
    return Array(cast(sum(products, axis=-1, dtype=products.dtype)._read(), left.dtype))
