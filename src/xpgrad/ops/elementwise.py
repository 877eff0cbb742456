"""The table of elementwise primitives. Each states its partial derivatives and nothing else."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.devices import NOWHERE
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import Primitive, Pullback
from xpgrad.core.values import (
    PRIMITIVES,
    QUIET,
    Concrete,
    Derivatives,
    Flags,
    Params,
    Value,
    Values,
    is_literal,
    literal,
)
from xpgrad.ops.complex_parts import complex_p, conj, imag, real
from xpgrad.ops.linear import add_tangents
from xpgrad.ops.movement import broadcast, broadcast_batched, cast, transfer, widened


class Ratio(NamedTuple):
    """A partial derivative that may be out of range though its product with a tangent is not."""

    numerator: Value | float
    denominator: Value


#: A partial derivative: None for zero, a constant, or a function of the operands and the result.
#: A function that returns bools means one where they are true and zero elsewhere.
Partial: TypeAlias = Callable[..., Value | Ratio] | float | None


class Elementwise(Primitive):
    """Operands have one shape, or are 0-d.

    It is the standard's function of the same name, unless `definition(xp, *operands)` spells it
    out in those. The compiler reads the same definition, with scalars for operands.
    One that `fuses` has a definition, or is a function of C's math library.

    In half precision, derivatives are worked out in float32 and rounded once. One that is
    `exact` has partials that are constants or its own operands, and so needs no widening.
    """

    pointwise = True

    def __init__(
        self,
        name: str,
        *partials: Partial,
        dtype: DType | None = None,
        definition: Callable[..., Any] | None = None,
        fuses: bool = True,
        exact: bool = False,
    ) -> None:
        super().__init__(name, self._abstract_eval, self._impl)
        self.partials = partials
        self.definition, self.fuses, self.exact = definition, fuses, exact
        self._dtype = dtype

    def _abstract_eval(self, *args: Value) -> tuple[Shape, DType]:
        last = args[-1]
        return last.shape or args[0].shape or args[len(args) // 2].shape, self._dtype or last.dtype

    def _impl(self, lib: Backend, *operands: Native) -> Native:
        if self.definition is not None:
            return self.definition(lib.xp, *operands)
        return getattr(lib.xp, self.name)(*operands)

    def evaluate(self, args: Sequence[Any], params: Params) -> Concrete:
        """A fast path for the usual operands: one or two, of full precision, on one device."""
        first, last = args[0], args[-1]
        device, dtype = first.device, last.dtype
        if len(args) > 2 or dtype.itemsize == 2:
            return super().evaluate(args, params)
        if last.device is device:
            operands = [first.data] if len(args) == 1 else [first.data, last.data]
        elif last.device is NOWHERE:
            operands = [first.data, device.backend.adopt(self, last.data)]
        elif device is NOWHERE:
            device = last.device
            operands = [device.backend.adopt(self, first.data), last.data]
        else:
            return super().evaluate(args, params)
        data = QUIET.copy().run(device.backend.run, self, operands, params)
        return Concrete(data, last.shape or first.shape, self._dtype or dtype, device)

    def batched(self, size: int, args: Values, mapped: Flags, params: Params) -> Value:
        shape = max((x.shape[has:] for x, has in zip(args, mapped)), key=len)
        device = self.place(args, params)
        operands = []
        for x, has in zip(args, mapped):
            if x.shape:
                x = transfer(x, device)
                x = broadcast_batched(x, shape) if has else broadcast(x, (size, *shape))
            operands.append(x)
        return self(*operands)

    def _widens(self, out: Value) -> bool:
        return out.dtype.itemsize == 2 and not self.exact

    def jvp(self, tangents: Derivatives, out: Value, args: Values, params: Params) -> Value | None:
        if self._widens(out):
            wide = list(map(widened, args))
            found = self.jvp([t and widened(t) for t in tangents], self(*wide), wide, params)
            return found and cast(found, out.dtype)
        terms = [
            _times(tangent, partial(*args, out) if callable(partial) else partial)
            for tangent, partial in zip(tangents, self.partials)
            if tangent is not None and partial is not None
        ]
        result = add_tangents(terms)
        if result is None or result.shape == out.shape:
            return result
        return broadcast(transfer(result, out.device), out.shape)

    def vjp(self, index: int, out: Value, args: Values, params: Params) -> Pullback | None:
        partial = self.partials[index] if self.partials else None
        if partial is None:
            return None
        if callable(partial):
            if self._widens(out):
                return functools.partial(self._pull_in_float32, index, args)
            # A closure would be five objects, for the collector to walk again and again.
            pull: Pullback = functools.partial(_through, partial, (*args, out))
        else:
            pull = _unchanged if partial == 1 else _by(partial)
        if args[index].shape == out.shape:
            return pull
        axes = tuple(range(out.ndim))
        return lambda g: PRIMITIVES["sum"](pull(g), axes=axes)

    def _pull_in_float32(self, index: int, args: Values, g: Value) -> Value:
        # The result is computed again, since the rounded one may have overflowed or underflowed.
        wide = list(map(widened, args))
        pull = self.vjp(index, self(*wide), wide, {})
        assert pull is not None
        return cast(pull(widened(g)), g.dtype)


class _Power(Elementwise):
    def _impl(self, lib: Backend, *operands: Native) -> Native:
        xp, (base, exponent) = lib.xp, operands
        result = xp.pow(base, exponent)
        if xp.isdtype(base.dtype, "complex floating"):
            # CuPy and torch go by way of the logarithm, even of zero.
            result = xp.where(exponent == 0, 1 + 0j, result)
            return xp.where((base == 0) & (xp.real(exponent) > 0), 0j, result)
        if not xp.isdtype(base.dtype, "real floating"):
            return result
        # For a repeated exponent of one half, NumPy takes the square root, which differs here.
        return xp.where((base == -math.inf) & (exponent == 0.5), math.inf, result)


def _through(partial: Callable[..., Value | Ratio], known: tuple[Value, ...], g: Value) -> Value:
    found = partial(*known)
    return _times(g, conj(_divided(found)) if g.dtype.kind == "c" else found)


def _divided(partial: Value | Ratio) -> Value:
    if isinstance(partial, Value):
        return partial
    return _times(1 / partial.denominator, partial.numerator)


def _unchanged(g: Value) -> Value:
    return g


def _by(constant: float) -> Pullback:
    return lambda g: _times(g, constant)


def _times(tangent: Value, partial: Value | Ratio | float) -> Value:
    """A tangent or cotangent times a partial derivative: zero if either is zero."""
    if isinstance(partial, Ratio):
        return _times_ratio(tangent, partial)
    if not isinstance(partial, Value):
        return tangent if partial == 1 else -tangent if partial == -1 else tangent * partial
    if partial.dtype is dtypes.bool_:
        return select(partial, tangent, 0)
    if partial.dtype is not tangent.dtype:  # A cotangent may be wider than its primal.
        partial = cast(partial, tangent.dtype)
    if is_literal(partial) and 0 < abs(partial.concrete("").data) < math.inf:
        return multiply(tangent, partial)
    return mul_no_nan(tangent, partial)


def _times_ratio(tangent: Value, ratio: Ratio) -> Value:
    numerator, denominator = ratio
    if tangent.dtype.kind == "c" or _is_moderate(denominator):
        return _times(tangent, _divided(ratio))
    if isinstance(numerator, Value):
        return mul_ratio_no_nan(tangent, numerator, denominator)
    if abs(numerator) < 1:  # First, or the quotient could overflow though the result does not.
        return div_no_nan(tangent * numerator, denominator)
    return _times(div_no_nan(tangent, denominator), numerator)


def _is_moderate(x: Value) -> bool:
    """Whether `x` is a literal whose reciprocal is far from the ends of the range."""
    return is_literal(x) and 2.0**-64 < abs(x.concrete("").data) < 2.0**64


def select(mask: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    """`where`, with a Python number allowed for one of the choices."""
    if not isinstance(chosen, Value):
        assert isinstance(otherwise, Value)
        chosen = literal(chosen, otherwise.dtype)
    if not isinstance(otherwise, Value):
        otherwise = literal(otherwise, chosen.dtype)
    return where(mask, chosen, otherwise)


# Arithmetic

#: A product in which zero wins against infinity and NaN, so that the unused branch of a `where`
#: cannot poison a gradient. Selecting on zero instead would give wrong second derivatives.
mul_no_nan = Elementwise(
    "mul_no_nan",
    lambda a, b, y: b,
    lambda a, b, y: a,
    definition=lambda xp, a, b: xp.where((a == 0) | (b == 0), 0.0, a * b),
    exact=True,
)
#: `mul_no_nan(a, 1 / b)`, without the reciprocal, which may be out of range.
div_no_nan = Elementwise(
    "div_no_nan",
    lambda a, b, y: Ratio(1, b),
    lambda a, b, y: Ratio(-y, b),
    definition=lambda xp, a, b: xp.where((a == 0) | (xp.abs(b) == math.inf), 0.0, a / b),
)


def _mul_ratio_no_nan(xp: Any, a: Any, b: Any, c: Any) -> Any:
    size = xp.abs(ratio := b / c)
    # Where the ratio is out of range and the result is not, the product of the others is in range.
    in_range = (size < math.inf) & (size >= _least_normal(xp, c))
    result = xp.where(in_range, a * ratio, a * b / c)
    return xp.where((a == 0) | (b == 0) | (xp.abs(c) == math.inf), 0.0, result)


def _least_normal(xp: Any, x: Any) -> float:
    info = np.finfo(x.dtype) if isinstance(x.dtype, np.dtype) else xp.finfo(x.dtype)
    return float(info.smallest_normal)


#: `mul_no_nan(a, b / c)`, likewise.
mul_ratio_no_nan = Elementwise(
    "mul_ratio_no_nan",
    lambda a, b, c, y: Ratio(b, c),
    lambda a, b, c, y: Ratio(a, c),
    lambda a, b, c, y: Ratio(-y, c),
    definition=_mul_ratio_no_nan,
)
where = Elementwise("where", None, lambda c, a, b, y: c, lambda c, a, b, y: ~c, exact=True)
where.computes = False
add = Elementwise("add", 1, 1, exact=True)
subtract = Elementwise("subtract", 1, -1, exact=True)
negative = Elementwise("negative", -1, exact=True)
multiply = Elementwise("multiply", lambda a, b, y: b, lambda a, b, y: a, exact=True)
divide = Elementwise("divide", lambda a, b, y: Ratio(1, b), lambda a, b, y: Ratio(-y, b))
floor_divide = Elementwise("floor_divide")
remainder = Elementwise("remainder", 1, lambda a, b, y: -floor_divide(a, b))


def _slope_of_power(a: Value, b: Value, y: Value) -> Value | Ratio:
    if a.dtype.kind == "c":
        return _times(a ** (b - 1), b)
    # Outside these bounds `b - 1` is rounded, and the power would magnify the error.
    least, most = 0.5, 2 / float(np.finfo(b.dtype).eps)
    if is_literal(b):
        if (number := b.concrete("").data) < 0:
            return Ratio(_times(y, b), a)
        if number == 0 or least <= number <= most:
            return _times(a ** (b - 1), b)
    by_ratio = ((b < least) | (b > most)) & a.ne(0) & (absolute(a) < math.inf)
    return Ratio(mul_no_nan(where(by_ratio, y, a ** (b - 1)), b), select(by_ratio, a, 1))


def _log_of_base(a: Value, b: Value) -> Value:
    return log(select(a.eq(0) & (real(b) >= 0), 1, a))


def _power_times_log(xp: Any, a: Any, b: Any) -> Any:
    y = xp.pow(a, b)
    return xp.where((y == 0) | ((a == 0) & (b >= 0)) | (a == 1), 0.0, y * xp.log(a))


def _slope_of_power_times_log(a: Value, b: Value, y: Value) -> Value:
    lowered = where(b < 0.5, div_no_nan(a**b, a), a ** (b - 1))
    return mul_no_nan(select(a.eq(0), 0, lowered), 1 + b * log(a))


#: As a product of the two, its derivative by `a` would be lost where the power underflows.
power_times_log = Elementwise(
    "power_times_log",
    _slope_of_power_times_log,
    lambda a, b, y: mul_no_nan(y, _log_of_base(a, b)),
    definition=_power_times_log,
)
power = _Power(
    "pow",
    _slope_of_power,
    lambda a, b, y: (
        mul_no_nan(y, _log_of_base(a, b)) if a.dtype.kind == "c" else power_times_log(a, b)
    ),
)
sqrt = Elementwise("sqrt", lambda x, y: Ratio(0.5, y))
hypot: Elementwise = Elementwise(
    "hypot", lambda a, b, y: cosine(a, b), lambda a, b, y: cosine(b, a)
)


def _cosine(xp: Any, a: Any, b: Any) -> Any:
    is_large = xp.abs(a) > 1  # Halved, the length cannot overflow.
    run, rise = (xp.where(is_large, x * 0.5, x) for x in (a, b))
    length = xp.hypot(run, rise)
    return xp.where((a == 0) | (length == math.inf), 0.0, run / length)


def _turning(a: Value, b: Value) -> Value:
    """`b / (a * a + b * b)`, without the squares, which leave the range long before it does."""
    return div_no_nan(cosine(b, a), hypot(a, b))


#: `a / hypot(a, b)`. As a quotient, its derivative would cancel where `a` is the larger.
cosine: Elementwise = Elementwise(
    "cosine",
    lambda a, b, y: mul_no_nan(cosine(b, a), _turning(a, b)),
    lambda a, b, y: -mul_no_nan(y, _turning(a, b)),
    definition=_cosine,
)

# Exponentials and logarithms

exp = Elementwise("exp", lambda x, y: y)
expm1 = Elementwise("expm1", lambda x, y: exp(x))
log: Elementwise = Elementwise("log", lambda x, y: Ratio(1, x))
log1p = Elementwise("log1p", lambda x, y: Ratio(1, 1 + x))
log2 = Elementwise("log2", lambda x, y: Ratio(math.log2(math.e), x))
log10 = Elementwise("log10", lambda x, y: Ratio(math.log10(math.e), x))
sigmoid: Elementwise = Elementwise(
    "sigmoid",
    lambda x, y: y * sigmoid(-x) if x.dtype.kind == "c" else sigmoid_slope(x),
    definition=lambda xp, x: 1 / (1 + xp.exp(-x)),
)


def _sigmoid_slope(xp: Any, x: Any) -> Any:
    small = xp.exp(-xp.abs(x))
    return small / ((1 + small) * (1 + small))


#: Unlike `y * (1 - y)`, it keeps its digits where `y` rounds to one.
sigmoid_slope: Elementwise = Elementwise(
    "sigmoid_slope", lambda x, y: -y * tanh(x * 0.5), definition=_sigmoid_slope
)


def _share_of_sum(a: Value, b: Value, y: Value) -> Value:
    # Equal infinities have no difference to go by, and share as any other tie does.
    return sigmoid(select(a.eq(b) & absolute(a).eq(math.inf), 0, a - b))


logaddexp = Elementwise("logaddexp", _share_of_sum, lambda a, b, y: _share_of_sum(b, a, y))

# Trigonometry

sin = Elementwise("sin", lambda x, y: cos(x))
cos: Elementwise = Elementwise("cos", lambda x, y: -sin(x))


def _times_i(z: Value) -> Value:
    """Unlike a product, it keeps the sign of a zero, which tells the side of a branch cut."""
    return complex_p(-imag(z), real(z))


#: The product keeps its digits near one, and the derivative of the square keeps them near zero.
one_less_square = Elementwise(
    "one_less_square", lambda x, y: x * -2, definition=lambda xp, x: (1 - x) * (1 + x)
)
#: `1 / (1 + x * x)`. As a quotient, its derivative would underflow before its time.
lorentzian = Elementwise(
    "lorentzian", lambda x, y: mul_no_nan(x, y) * y * -2, definition=lambda xp, x: 1 / (1 + x * x)
)


def _slope_of_asin(x: Value) -> Value:
    if x.dtype.kind != "c":
        return 1 / sqrt(one_less_square(x))
    # The roots apart cannot overflow. Subtracting keeps the sign of a zero imaginary part.
    return 1 / (sqrt(-(x - 1)) * sqrt(x - (-1)))


def _slope_of_tan(x: Value, y: Value) -> Value:
    return _slope_of_tanh(_times_i(x), y) if x.dtype.kind == "c" else 1 + y * y


def _slope_of_atan(x: Value, y: Value) -> Value:
    return 1 / one_less_square(_times_i(x)) if x.dtype.kind == "c" else lorentzian(x)


tan = Elementwise("tan", _slope_of_tan)
asin = Elementwise("asin", lambda x, y: _slope_of_asin(x))
acos = Elementwise("acos", lambda x, y: -_slope_of_asin(x))
atan = Elementwise("atan", _slope_of_atan)
sinh = Elementwise("sinh", lambda x, y: cosh(x))
cosh: Elementwise = Elementwise("cosh", lambda x, y: sinh(x))


def _slope_of_tanh(x: Value, y: Value) -> Value:
    if x.dtype.kind != "c":
        return sech_squared(x)
    is_far = absolute(real(x)) > 20  # There the cosine may overflow, and is half an exponential.
    root = where(is_far, 2 * exp(where(real(x) < 0, x, -x)), 1 / cosh(select(is_far, 0, x)))
    return root * root


def _sech(xp: Any, x: Any) -> Any:
    small = xp.exp(-xp.abs(x))  # Its square would underflow before the result does.
    return 2 * small / (1 + small * small)


tanh: Elementwise = Elementwise("tanh", _slope_of_tanh)
sech = Elementwise("sech", lambda x, y: -y * tanh(x), definition=_sech)
#: Unlike `1 - y * y`, it keeps its digits where `y` rounds to one.
sech_squared: Elementwise = Elementwise(
    "sech_squared", lambda x, y: -2 * tanh(x) * y, definition=lambda xp, x: (s := _sech(xp, x)) * s
)
asinh = Elementwise(
    "asinh",
    lambda x, y: (
        _slope_of_asin(_times_i(x)) if x.dtype.kind == "c" else 1 / hypot(x, literal(1, x.dtype))
    ),
)
acosh = Elementwise("acosh", lambda x, y: 1 / (sqrt(x - 1) * sqrt(x + 1)))
atanh = Elementwise("atanh", lambda x, y: 1 / one_less_square(x))


atan2 = Elementwise("atan2", lambda a, b, y: _turning(a, b), lambda a, b, y: -_turning(b, a))

# Kinks and steps


def _share_of_maximum(a: Value, b: Value) -> Value:
    return select(a.eq(b), 0.5, cast(~(a < b), a.dtype))


maximum = Elementwise(
    "maximum",
    lambda a, b, y: _share_of_maximum(a, b),
    lambda a, b, y: _share_of_maximum(b, a),
    exact=True,
)
minimum = Elementwise(
    "minimum",
    lambda a, b, y: _share_of_maximum(b, a),
    lambda a, b, y: _share_of_maximum(a, b),
    exact=True,
)
sign, floor, ceil, trunc, round_even = map(Elementwise, ["sign", "floor", "ceil", "trunc", "round"])
absolute = Elementwise("abs", lambda x, y: sign(x), exact=True)
copysign = Elementwise("copysign", lambda a, b, y: sign(a) * sign(y), None)
nextafter = Elementwise("nextafter", 1, None, exact=True)
relu = Elementwise(
    "relu", lambda x, y: ~(y <= 0), definition=lambda xp, x: xp.where(x <= 0, 0.0, x), exact=True
)

# Comparisons and bits

equal, not_equal, less, less_equal = (
    Elementwise(name, dtype=dtypes.bool_) for name in ["equal", "not_equal", "less", "less_equal"]
)
bitwise_and, bitwise_or, bitwise_xor, bitwise_invert = (
    Elementwise(f"bitwise_{name}") for name in ["and", "or", "xor", "invert"]
)
#: The count must be less than the width of the dtype: processors disagree beyond it.
left_shift, right_shift = Elementwise("bitwise_left_shift"), Elementwise("bitwise_right_shift")
