"""Arithmetic on traced scalars, with the results that Python's and NumPy's scalars give.

The type of a result is found by running the plain operation on sample values.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array, Scalar
from xpgrad.core.context import context, scoped
from xpgrad.core.devices import NOWHERE
from xpgrad.core.dtypes import DType
from xpgrad.core.errors import user_line
from xpgrad.core.numbers import Number, is_traceable, number_class
from xpgrad.core.primitive import unstaged
from xpgrad.core.tree.structure import Flat
from xpgrad.core.values import QUIET, Value
from xpgrad.ops.indexing import Bounds, check
from xpgrad.ops.movement import cast
from xpgrad.ops.python_check import PARTIAL_OPERATORS, python_check_p
from xpgrad.transforms.arguments import settled
from xpgrad.xp.operands import Operand, converted, is_operand, is_weak

#: The methods of a NumPy scalar whose result depends on its dtype.
_METHODS = (
    *("__getitem__", "astype", "clip", "copy", "flatten", "max", "mean", "min", "prod", "ravel"),
    *("reshape", "round", "squeeze", "sum", "transpose"),
)
_DIVISIONS = operator.truediv, operator.floordiv, operator.mod
_NO_ZERO = Bounds(0, 0, ZeroDivisionError, "division by zero")


def _traced(cls: type, value: Value) -> Number:
    # No int64 holds the upper half of uint64.
    wide = value.dtype if value.dtype is dtypes.uint64 else dtypes.scalar_dtype(cls(1))
    assert wide is not None
    return number_class(cls)(cast(value, wide))


def _operand(x: Operand, dtype: DType) -> Array:
    if not isinstance(x, Number):
        return Array(converted(x, None, dtype))
    # NumPy promotes to a dtype that holds its own scalars, so only a Python int needs a check.
    return Array(converted(x, x._read(), dtype) if x._type is int else cast(x._read(), dtype))


def _working_dtype(samples: Sequence[Any], result: Any) -> DType:
    dtype = dtypes.canonical(np.result_type(*samples, result))
    if isinstance(result, (bool, np.bool_)) and dtype.kind in "iu" and dtype is not dtypes.uint64:
        return dtypes.int64  # Integers compare exactly, even if one does not fit the other's type.
    return dtype


def _as_plain(
    function: Callable[..., Array], plain: Callable[..., Any], operands: Sequence[Operand]
) -> Number:
    samples = [x._type(1) if isinstance(x, Number) else x for x in operands]
    result = QUIET.copy().run(plain, *samples)
    dtype = _working_dtype(samples, result)
    is_guarded = context.is_conditional and plain in _DIVISIONS
    # Unstaged, the result belongs to the operands' trace, and stays out of a loop's body.
    with scoped(device=NOWHERE), unstaged():
        arrays = [_operand(x, dtype) for x in operands]
        # With a constant divisor or count, the samples have shown all that can go wrong.
        may_raise = plain is operator.pow or isinstance(operands[-1], Number)
        may_raise &= plain in PARTIAL_OPERATORS and not isinstance(result, np.generic)
        if may_raise and not is_guarded:
            values = [x._read() for x in arrays]
            python_check_p(*values, function=plain, gives=type(result), line=user_line())
        number = _traced(type(result), function(*arrays)._read())
    if may_raise and is_guarded:  # The check belongs to the branch, which may not be taken.
        check(cast(arrays[-1]._read().eq(0), dtypes.int64), _NO_ZERO)
    return number


def scalar_op(
    function: Callable[..., Array], plain: Callable[..., Any], *operands: Operand
) -> Scalar:
    """`function` of weak operands. `plain` is the operator or the ufunc that the user applied."""
    if not any(type(x) is Scalar for x in operands):
        return _as_plain(function, plain, operands)
    # A number that `grad` or `scan` traces has array arithmetic, with or without `jit`.
    if not function.__name__.startswith("bitwise"):  # In Python, True + True is 2.
        operands = tuple(
            Scalar(cast(x._read(), dtypes.int64))
            if isinstance(x, Scalar) and x.dtype is dtypes.bool_
            else x
            for x in operands
        )
    with scoped(device=NOWHERE):
        return Scalar(function(*operands)._read())


def _has_arrays(operands: Sequence[Any]) -> bool:
    return any(_has_arrays(x) if isinstance(x, (list, tuple)) else _is_array(x) for x in operands)


def _is_array(x: Any) -> bool:
    return type(x) is Scalar or (is_operand(x) and not is_weak(x))


def _with_numbers(convert: Callable[[Number], Any], args: Any, options: Any) -> tuple[Any, Any]:
    flat = Flat((args, options))
    args, options = flat.update([convert(x) if isinstance(x, Number) else x for x in flat.leaves])
    return args, options


def _in_own_dtype(x: Number) -> Array:
    return Array(cast(x._read(), x.dtype)) if issubclass(x._type, np.generic) else x


def as_numpy(
    function: Callable[..., Any], plain: Callable[..., Any], args: Any, options: Any
) -> Any:
    """Calls our `function` for NumPy's `plain`. If no operand is an array, scalars are strong."""
    if _has_arrays([*args, *options.values()]):
        return function(*args, **options)
    operands, named = _with_numbers(_in_own_dtype, args, options)
    with scoped(device=NOWHERE):
        result = function(*operands, **named)
    if type(result) is Array and not result.shape:
        samples, named = _with_numbers(lambda x: x.dtype.type(1), args, options)
        if is_traceable(type(QUIET.copy().run(plain, *samples, **named))):
            return _traced(result.dtype.type, result._read())
    flat = Flat(result)
    return flat.update([Array(settled(x._read())) if type(x) is Array else x for x in flat.leaves])


def _method(name: str) -> Callable[..., Any]:
    def plain(sample: Any, *args: Any, **options: Any) -> Any:
        return getattr(sample, name)(*args, **options)

    return lambda *args, **options: as_numpy(getattr(Array, name), plain, args, options)


def install() -> None:
    """Makes the methods that a `Number` inherits use the dtype of its scalar type."""
    for name in _METHODS:
        setattr(Number, name, _method(name))
