"""The table of elementwise primitives. Each states its partial derivatives and nothing else."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from xpgrad.core import dtypes
from xpgrad.core.devices import NOWHERE
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import Primitive, Pullback
from xpgrad.core.values import PRIMITIVES, QUIET, Concrete, Params, Value, is_literal, literal
from xpgrad.ops.linear import total
from xpgrad.ops.movement import broadcast, broadcast_lanes, cast, transfer
from xpgrad.ops.parts import conj, real

#: A partial derivative: None for zero, a constant, or a function of the operands and the result.
#: A function that returns bools means one where they are true and zero elsewhere.
Partial: TypeAlias = Callable[..., Value] | float | None


class Elementwise(Primitive):
    """Operands have one shape, or are 0-d.

    It is the standard's function of the same name, unless `definition(xp, *operands)` spells it
    out in those. The compiler reads the same definition, with scalars for operands.
    One that `fuses` has a definition, or is a function of C's math library.
    """

    pointwise = True

    def __init__(
        self,
        name: str,
        *partials: Partial,
        dtype: DType | None = None,
        definition: Callable[..., Any] | None = None,
        fuses: bool = True,
    ) -> None:
        super().__init__(name, self._infer, self._standard)
        self.partials = partials
        self.definition, self.fuses = definition, fuses
        self._dtype = dtype

    def _infer(self, *args: Value) -> tuple[Shape, DType]:
        last = args[-1]
        return last.shape or args[0].shape or args[len(args) // 2].shape, self._dtype or last.dtype

    def _standard(self, lib: Any, *operands: Any) -> Any:
        if self.definition is not None:
            return self.definition(lib.xp, *operands)
        return getattr(lib.xp, self.name)(*operands)

    def evaluate(self, args: Sequence[Any], params: Params) -> Concrete:
        """A short way for the usual operands: one or two, of full precision, on one device."""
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

    def batched(
        self, size: int, args: Sequence[Value], mapped: Sequence[bool], params: Params
    ) -> Value:
        lane = max((x.shape[has:] for x, has in zip(args, mapped)), key=len)
        device = self.place(args, params)
        operands = []
        for x, has in zip(args, mapped):
            if x.shape:
                x = transfer(x, device)
                x = broadcast_lanes(x, lane) if has else broadcast(x, (size, *lane))
            operands.append(x)
        return self(*operands)

    def _partial(self, index: int) -> Partial:
        return self.partials[index] if self.partials else None

    def jvp(
        self, tangents: Sequence[Value | None], out: Value, args: Sequence[Value], params: Params
    ) -> Value | None:
        terms = [
            _times(tangent, partial(*args, out) if callable(partial) else partial)
            for index, tangent in enumerate(tangents)
            if tangent is not None and (partial := self._partial(index)) is not None
        ]
        result = total(terms)
        if result is None or result.shape == out.shape:
            return result
        return broadcast(transfer(result, out.device), out.shape)

    def vjp(self, index: int, out: Value, args: Sequence[Value], params: Params) -> Pullback | None:
        partial = self.partials[index] if self.partials else None
        if partial is None:
            return None
        if callable(partial):
            # A closure would be five objects, for the collector to walk again and again.
            pull: Pullback = functools.partial(_through, partial, (*args, out))
        else:
            pull = _unchanged if partial == 1 else _by(partial)
        if args[index].shape == out.shape:
            return pull
        axes = tuple(range(out.ndim))
        return lambda g: PRIMITIVES["sum"](pull(g), axes=axes)


class _Power(Elementwise):
    def _standard(self, lib: Any, *operands: Any) -> Any:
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


def _through(partial: Callable[..., Value], known: tuple[Value, ...], g: Value) -> Value:
    return _times(g, conj(partial(*known)))


def _unchanged(g: Value) -> Value:
    return g


def _by(constant: float) -> Pullback:
    return lambda g: _times(g, constant)


def _times(tangent: Value, partial: Any) -> Value:
    """A tangent or cotangent times a partial derivative: zero if either is zero."""
    if not isinstance(partial, Value):
        return tangent if partial == 1 else -tangent if partial == -1 else tangent * partial
    if partial.dtype is dtypes.bool_:
        return select(partial, tangent, 0)
    if is_literal(partial) and 0 < abs(partial.concrete("").data) < math.inf:
        return multiply(tangent, partial)
    return scale(tangent, partial)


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
scale = Elementwise(
    "scale",
    lambda a, b, y: b,
    lambda a, b, y: a,
    definition=lambda xp, a, b: xp.where((a == 0) | (b == 0), 0.0, a * b),
)
where = Elementwise("where", None, lambda c, a, b, y: c, lambda c, a, b, y: ~c)
where.computes = False
add = Elementwise("add", 1, 1)
subtract = Elementwise("subtract", 1, -1)
negative = Elementwise("negative", -1)
multiply = Elementwise("multiply", lambda a, b, y: b, lambda a, b, y: a)
divide = Elementwise("divide", lambda a, b, y: 1 / b, lambda a, b, y: -scale(y, 1 / b))
floor_divide = Elementwise("floor_divide")
remainder = Elementwise("remainder", 1, lambda a, b, y: -floor_divide(a, b))
power = _Power(
    "pow",
    lambda a, b, y: _times(a ** (b - 1), b),
    lambda a, b, y: scale(y, log(select(a.eq(0) & (real(b) >= 0), 1, a))),
)
sqrt = Elementwise("sqrt", lambda x, y: 0.5 / y)
hypot = Elementwise("hypot", lambda a, b, y: scale(a, 1 / y), lambda a, b, y: scale(b, 1 / y))

# Exponentials and logarithms

exp = Elementwise("exp", lambda x, y: y)
expm1 = Elementwise("expm1", lambda x, y: exp(x))
log: Elementwise = Elementwise("log", lambda x, y: 1 / x)
log1p = Elementwise("log1p", lambda x, y: 1 / (1 + x))
log2 = Elementwise("log2", lambda x, y: math.log2(math.e) / x)
log10 = Elementwise("log10", lambda x, y: math.log10(math.e) / x)
sigmoid = Elementwise(
    "sigmoid", lambda x, y: y * (1 - y), definition=lambda xp, x: 1 / (1 + xp.exp(-x))
)


def _share_of_sum(a: Value, b: Value, y: Value) -> Value:
    # Equal infinities have no difference to go by, and share as any other tie does.
    return sigmoid(select(a.eq(b) & absolute(a).eq(math.inf), 0, a - b))


logaddexp = Elementwise("logaddexp", _share_of_sum, lambda a, b, y: _share_of_sum(b, a, y))

# Trigonometry

sin = Elementwise("sin", lambda x, y: cos(x))
cos: Elementwise = Elementwise("cos", lambda x, y: -sin(x))
tan = Elementwise("tan", lambda x, y: 1 + y * y)
asin = Elementwise("asin", lambda x, y: 1 / sqrt((1 - x) * (1 + x)))
acos = Elementwise("acos", lambda x, y: -1 / sqrt((1 - x) * (1 + x)))
atan = Elementwise("atan", lambda x, y: 1 / (1 + x * x))
sinh = Elementwise("sinh", lambda x, y: cosh(x))
cosh: Elementwise = Elementwise("cosh", lambda x, y: sinh(x))
tanh = Elementwise("tanh", lambda x, y: 1 - y * y)
asinh = Elementwise(
    "asinh",
    lambda x, y: 1 / (sqrt(1 + x * x) if x.dtype.kind == "c" else hypot(x, literal(1, x.dtype))),
)
acosh = Elementwise("acosh", lambda x, y: 1 / (sqrt(x - 1) * sqrt(x + 1)))
atanh = Elementwise("atanh", lambda x, y: 1 / ((1 - x) * (1 + x)))


def _over_squared_radius(numerator: Value, a: Value, b: Value) -> Value:
    inverse = 1 / hypot(a, b)  # Squaring first would overflow long before the result does.
    return scale(scale(numerator, inverse), inverse)


atan2 = Elementwise(
    "atan2",
    lambda a, b, y: _over_squared_radius(b, a, b),
    lambda a, b, y: _over_squared_radius(-a, a, b),
)

# Kinks and steps


def _share_of_maximum(a: Value, b: Value) -> Value:
    return select(a.eq(b), 0.5, cast(~(a < b), a.dtype))


maximum = Elementwise(
    "maximum", lambda a, b, y: _share_of_maximum(a, b), lambda a, b, y: _share_of_maximum(b, a)
)
minimum = Elementwise(
    "minimum", lambda a, b, y: _share_of_maximum(b, a), lambda a, b, y: _share_of_maximum(a, b)
)
sign, floor, ceil, trunc, round_even = map(Elementwise, ["sign", "floor", "ceil", "trunc", "round"])
absolute = Elementwise("abs", lambda x, y: sign(x))
copysign = Elementwise("copysign", lambda a, b, y: sign(a) * sign(y), None)
nextafter = Elementwise("nextafter", 1, None, fuses=False)
relu = Elementwise(
    "relu", lambda x, y: ~(y <= 0), definition=lambda xp, x: xp.where(x <= 0, 0.0, x)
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
