"""Elementwise functions: each promotes and broadcasts its operands, then applies primitives."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Protocol

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array, Scalar, View
from xpgrad.core.dtypes import DType
from xpgrad.core.errors import located
from xpgrad.core.hooks import operation
from xpgrad.core.values import Value, is_literal, literal
from xpgrad.ops import complex_parts, complexes, elementwise as op
from xpgrad.ops.indexing import Bounds, check
from xpgrad.ops.linear import full
from xpgrad.ops.movement import cast, widened
from xpgrad.xp._dtypes import finfo, result_type
from xpgrad.xp.operands import (
    Operand,
    array,
    broadcast_all,
    fast_operands,
    is_weak,
    on_one_device,
    promoted,
    read,
    result,
)


class Unary(Protocol):
    def __call__(self, x: Operand, /) -> Array: ...


class Binary(Protocol):
    def __call__(self, x1: Operand, x2: Operand, /) -> Array: ...


#: What a function accepts, as dtype kinds and the least dtype that it computes in.
Domain = tuple[str, "DType | None"]
ANY: Domain = ("biufc", None)
ORDERED: Domain = ("biuf", None)
NUMERIC: Domain = ("iufc", None)
COUNTING: Domain = ("iufc", dtypes.int64)
DIVISIBLE: Domain = ("iuf", dtypes.int64)
FLOATING: Domain = ("fc", dtypes.float64)
REAL: Domain = ("f", dtypes.float64)
BITS: Domain = ("biu", None)
INTEGER: Domain = ("iu", None)


def _apply(name: str, compute: Callable[..., Value], domain: Domain, *operands: Operand) -> Array:
    values = promoted(name, operands, domain[1])
    if dtypes.kind(values[0].dtype) not in domain[0]:
        raise TypeError(located(f"{name} is not defined for {values[0].dtype}", "Cast it first."))
    return result(compute(*broadcast_all(name, values)))


def _label(function: Callable[..., Array], name: str) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The array API standard's `{name}`, element by element."


def _unpromoted(domain: Domain) -> str:
    """The kinds of dtype that a function takes as they are."""
    kinds, least = domain
    return kinds if least is None else "".join(k for k in kinds if k in "fc" or least.kind == "i")


# Most operands need no promotion or broadcasting. On small arrays the general path would take
# longer than the arithmetic, so each function has a fast path.


def unary(name: str, compute: Callable[[Value], Value], domain: Domain) -> Unary:
    kinds = _unpromoted(domain)

    def function(x: Operand, /) -> Array:
        if type(x) is Array and (value := x._read()).dtype.kind in kinds:
            return result(compute(value))
        return _apply(name, compute, domain, x)

    _label(function, name)
    return function


def binary(name: str, compute: Callable[[Value, Value], Value], domain: Domain) -> Binary:
    kinds = _unpromoted(domain)

    def function(x1: Operand, x2: Operand, /) -> Array:
        values = fast_operands(x1, x2)
        if values is not None and values[0].dtype.kind in kinds:
            return result(compute(*values))
        return _apply(name, compute, domain, x1, x2)

    _label(function, name)
    return function


def _is_16_bit(x: Operand) -> bool:
    return getattr(getattr(x, "dtype", None), "itemsize", 0) == 2


def _adopts_dtype(x: Operand) -> bool:
    """Whether promotion with any float gives that float's dtype."""
    return is_weak(x) or read(x).dtype.kind in "iu"


def binary_wide_scalars(
    name: str, compute: Callable[[Value, Value], Value], domain: Domain, *narrow: str
) -> Binary:
    """As `binary`, but scalars and integers that meet a `narrow` dtype are not rounded to it.

    In float16 a divisor of 70,000 would be infinite, and in bfloat16 an exponent of 257 even.
    """
    usual = binary(name, compute, domain)

    def in_float32(x1: Operand, x2: Operand) -> Array:
        is_first = _adopts_dtype(x1)
        value = read(x2 if is_first else x1)
        wide = Array(widened(value))
        found = read(usual(x1, wide) if is_first else usual(wide, x2))
        return result(found if found.dtype.kind == "c" else cast(found, value.dtype))

    widened_call = operation(in_float32, name, pointwise=True)

    def function(x1: Operand, x2: Operand, /) -> Array:
        if not (_is_16_bit(x1) or _is_16_bit(x2)):
            return usual(x1, x2)
        is_first = _adopts_dtype(x1)
        if is_first == _adopts_dtype(x2) or read(x2 if is_first else x1).dtype.name not in narrow:
            return usual(x1, x2)
        return widened_call(x1, x2)

    _label(function, name)
    return function


def _may_overflow(x: Operand, dtype: DType) -> bool:
    """Whether `x` is an integer scalar that an array of `dtype` may be unable to hold."""
    if isinstance(x, Scalar):
        return x.dtype.kind in "iu"
    return isinstance(x, (int, np.integer)) and not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max


def comparison(name: str, compute: Callable[[Value, Value], Value], domain: Domain) -> Binary:
    """As `binary`, but narrow integers widen to fit a scalar, so `pixels < 256` works."""

    def fit(x: Operand, other: Operand) -> Operand:
        if is_weak(other) and not is_weak(x):
            dtype = (value := read(x)).dtype
            if dtype.kind in "iu" and dtype.itemsize < 8 and _may_overflow(other, dtype):
                return Array(cast(value, dtypes.int64))
        return x

    def function(x1: Operand, x2: Operand, /) -> Array:
        return _apply(name, compute, domain, fit(x1, x2), fit(x2, x1))

    _label(function, name)
    return function


def composed(name: str, formula: Callable[[Value], Value], domain: Domain) -> Unary:
    """As `unary`, for a function that is not a primitive of its own name."""
    return unary(name, operation(formula, name, pointwise=True), domain)


def _or_on_bools(
    compute: Callable[..., Value], on_bools: Callable[..., Value]
) -> Callable[..., Value]:
    return lambda a, b: (on_bools if a.dtype is dtypes.bool_ else compute)(a, b)


def _ordering(compute: Callable[..., Value]) -> Callable[..., Value]:
    # The standard does not order bools.
    return _or_on_bools(compute, lambda a, b: compute(cast(a, dtypes.uint8), cast(b, dtypes.uint8)))


def _rounding(compute: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: complexes.by_part(compute, x) if dtypes.is_inexact(x.dtype) else x


def _float_test(test: Callable[[Value], Value], usually: bool) -> Callable[[Value], Value]:
    """A test that gives `usually` for integers, and for a complex number if both parts do."""

    def compute(x: Value) -> Value:
        if not dtypes.is_inexact(x.dtype):
            return full(x.shape, usually, dtypes.bool_, x.device)
        return reduce(op.bitwise_and if usually else op.bitwise_or, map(test, complexes.parts(x)))

    return compute


def _nextafter(x: Value, towards: Value) -> Value:
    if not dtypes.is_half(x.dtype):
        return op.nextafter(x, towards)
    limits, wide = finfo(x.dtype), widened(x)
    start, goal = wide.detach(), widened(towards.detach())
    size = op.absolute(start)
    # More than half a spacing and less than one and a half, so rounding lands on the neighbour.
    step = size * (0.625 * limits.eps)
    step = op.select(step < limits.smallest_subnormal, limits.smallest_subnormal, step)
    moved = wide + op.select(size < math.inf, step, 0) * op.sign(goal - start)
    moved = op.where(size.eq(math.inf) & goal.eq(goal), op.sign(start) * limits.max, moved)
    return cast(op.where(start.eq(goal), op.copysign(wide, goal), moved), x.dtype)


def _logical(compute: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *values: compute(*(cast(value, dtypes.bool_) for value in values))


_EXPONENTS = Bounds(
    0, 2**63 - 1, ValueError, "An integer cannot be raised to the negative power {}"
)


def _power(base: Value, exponent: Value) -> Value:
    if exponent.dtype.kind == "i":
        exponent = cast(check(cast(exponent, dtypes.int64), _EXPONENTS), exponent.dtype)
    return op.power(base, exponent)


def _shift(compute: Callable[..., Value], fills_with_sign: bool) -> Callable[..., Value]:
    """A shift by any count, as NumPy has it: past the width, every bit has been shifted out."""

    def shift(x: Value, count: Value) -> Value:
        width = np.iinfo(x.dtype).bits
        inside = (count >= 0) & (count < width)
        shifted = compute(x, op.select(inside, count, width - 1))
        if (fills_with_sign and x.dtype.kind == "i") or (is_literal(inside) and inside.host("")):
            return shifted
        return op.select(inside, shifted, 0)

    return shift


add = binary("add", _or_on_bools(op.add, op.bitwise_or), ANY)
subtract = binary("subtract", op.subtract, NUMERIC)
multiply = binary_wide_scalars(
    "multiply", _or_on_bools(op.multiply, op.bitwise_and), ANY, "float16"
)
divide = binary_wide_scalars("divide", op.divide, FLOATING, "float16")
floor_divide = binary("floor_divide", op.floor_divide, DIVISIBLE)
remainder = binary("remainder", op.remainder, DIVISIBLE)
pow = binary_wide_scalars("pow", _power, COUNTING, "float16", "bfloat16")
negative = unary("negative", op.negative, NUMERIC)
positive = unary("positive", lambda x: x, NUMERIC)
reciprocal = composed("reciprocal", lambda x: 1 / x, FLOATING)
square = composed("square", lambda x: x * x, COUNTING)
sqrt = unary("sqrt", op.sqrt, FLOATING)
hypot = binary("hypot", op.hypot, REAL)

exp = unary("exp", op.exp, FLOATING)
expm1 = composed("expm1", complexes.expm1, FLOATING)
log = unary("log", op.log, FLOATING)
log1p = composed("log1p", complexes.log1p, FLOATING)
log2 = composed("log2", partial(complexes.logarithm, op.log2, 2), FLOATING)
log10 = composed("log10", partial(complexes.logarithm, op.log10, 10), FLOATING)
logaddexp = binary("logaddexp", op.logaddexp, REAL)

sin = unary("sin", op.sin, FLOATING)
cos = unary("cos", op.cos, FLOATING)
tan = unary("tan", op.tan, FLOATING)
asin = unary("asin", op.asin, FLOATING)
acos = unary("acos", op.acos, FLOATING)
atan = unary("atan", op.atan, FLOATING)
atan2 = binary("atan2", op.atan2, REAL)
sinh = unary("sinh", op.sinh, FLOATING)
cosh = unary("cosh", op.cosh, FLOATING)
tanh = unary("tanh", complexes.tanh, FLOATING)
asinh = unary("asinh", op.asinh, FLOATING)
acosh = unary("acosh", op.acosh, FLOATING)
atanh = unary("atanh", op.atanh, FLOATING)

abs = unary("abs", lambda x: x if x.dtype.kind in "bu" else complexes.magnitude(x), ANY)
sign = composed("sign", complexes.direction, NUMERIC)
conj = unary("conj", complex_parts.conj, ANY)
copysign = binary("copysign", op.copysign, REAL)
signbit = unary("signbit", lambda x: op.copysign(literal(1, x.dtype), x.detach()) < 0, REAL)
nextafter = binary("nextafter", operation(_nextafter, "nextafter", pointwise=True), REAL)
maximum = binary("maximum", _or_on_bools(op.maximum, op.bitwise_or), ORDERED)
minimum = binary("minimum", _or_on_bools(op.minimum, op.bitwise_and), ORDERED)
floor = unary("floor", _rounding(op.floor), ORDERED)
ceil = unary("ceil", _rounding(op.ceil), ORDERED)
trunc = unary("trunc", _rounding(op.trunc), ORDERED)
round = unary("round", _rounding(op.round_even), ANY)

equal = comparison("equal", op.equal, ANY)
not_equal = comparison("not_equal", op.not_equal, ANY)
less = comparison("less", _ordering(op.less), ORDERED)
less_equal = comparison("less_equal", _ordering(op.less_equal), ORDERED)
greater = comparison("greater", _ordering(lambda a, b: a > b), ORDERED)
greater_equal = comparison("greater_equal", _ordering(lambda a, b: a >= b), ORDERED)
isnan = composed("isnan", _float_test(lambda x: x.ne(x), False), ANY)
isinf = composed("isinf", _float_test(lambda x: op.absolute(x).eq(math.inf), False), ANY)
isfinite = composed("isfinite", _float_test(lambda x: op.absolute(x) < math.inf, True), ANY)

logical_and = binary("logical_and", _logical(op.bitwise_and), ANY)
logical_or = binary("logical_or", _logical(op.bitwise_or), ANY)
logical_xor = binary("logical_xor", _logical(op.bitwise_xor), ANY)
logical_not = unary("logical_not", _logical(op.bitwise_invert), ANY)
bitwise_and = binary("bitwise_and", op.bitwise_and, BITS)
bitwise_or = binary("bitwise_or", op.bitwise_or, BITS)
bitwise_xor = binary("bitwise_xor", op.bitwise_xor, BITS)
bitwise_invert = unary("bitwise_invert", op.bitwise_invert, BITS)
bitwise_left_shift = binary("bitwise_left_shift", _shift(op.left_shift, False), INTEGER)
bitwise_right_shift = binary("bitwise_right_shift", _shift(op.right_shift, True), INTEGER)


def _with_real(whole: Value, part: Value) -> Value:
    if whole.dtype.kind != "c":
        return part
    return complex_parts.complex_p(part, complex_parts.imag(whole))


def _with_imag(whole: Value, part: Value) -> Value:
    if whole.dtype.kind != "c":
        raise TypeError(located(f"An array of {whole.dtype} has no imaginary part to write to"))
    return complex_parts.complex_p(complex_parts.real(whole), part)


def real(x: Operand, /) -> Array:
    """A view of the real part."""
    return array(x)._through(View(complex_parts.real, _with_real))


def imag(x: Operand, /) -> Array:
    """A view of the imaginary part. That of a real array is zero."""
    return array(x)._through(View(complex_parts.imag, _with_imag))


def where(condition: Operand, x1: Operand, x2: Operand, /) -> Array:
    """`x1` where `condition` holds and `x2` elsewhere. The other one gets no gradient there."""
    values = [cast(read(condition), dtypes.bool_), *promoted("where", (x1, x2))]
    on_one_device("where", (condition, x1, x2), values)
    return result(op.where(*broadcast_all("where", values)))


def clip(x: Operand, /, min: Operand = None, max: Operand = None) -> Array:
    """`x` limited to a range. Bounds do not widen its dtype. At a bound, `x` gets the gradient."""
    x = x if is_weak(x) else Array(read(x))
    dtype = result_type(x)
    if dtype.kind in "iu":  # A bound beyond all that the dtype holds limits nothing.
        min = None if isinstance(min, int) and min < np.iinfo(dtype).min else min
        max = None if isinstance(max, int) and max > np.iinfo(dtype).max else max
    given = [bound for bound in (min, max) if bound is not None]
    value, *bounds = broadcast_all("clip", promoted("clip", [x, *given]))
    if dtypes.kind(value.dtype) not in ORDERED[0]:
        raise TypeError(located(f"clip needs an order, and {value.dtype} has none"))
    if is_weak(x) or dtypes.outranks(value.dtype, dtype):
        dtype = value.dtype
    if dtype is dtypes.bool_:
        value, *bounds = (cast(each, dtypes.uint8) for each in (value, *bounds))
    if min is not None:
        value = op.where((value < bounds[0]) | bounds[0].ne(bounds[0]), bounds[0], value)
    if max is not None:
        value = op.where((value > bounds[-1]) | bounds[-1].ne(bounds[-1]), bounds[-1], value)
    return result(cast(value, dtype))
