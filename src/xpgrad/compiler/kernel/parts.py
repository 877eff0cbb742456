"""Half-precision scalars, held as their bits, since not every renderer has those dtypes."""

from __future__ import annotations

from xpgrad.compiler.kernel.scalars import Expr, Math
from xpgrad.core.dtypes import DType, float16, float32, uint16, uint32


def widened(m: Math, half: Expr) -> Expr:
    bits = m.cast(half.operands[0], uint32)
    if half.dtype is not float16:
        return m.bitcast(bits << 16, float32)
    size = bits & 0x7FFF
    normal = (size << 13) + ((127 - 15) << 23)
    subnormal = m.bitcast(m.cast(size, float32) * 2.0**-24, uint32)
    wide = m.where(size < 0x400, subnormal, m.where(size < 0x7C00, normal, normal | 0x7F800000))
    return m.bitcast(wide | ((bits & 0x8000) << 16), float32)


def _rounded_off(bits: Expr, count: int) -> Expr:
    """Drops the last `count` bits, rounding to nearest and ties to even."""
    return (bits + ((bits >> count) & 1) + ((1 << count) // 2 - 1)) >> count


def narrowed(m: Math, x: Expr, dtype: DType) -> Expr:
    bits = m.bitcast(x, uint32)
    if dtype is not float16:
        return m.join(dtype, m.cast(m.where(x != x, 0x7FC0, _rounded_off(bits, 16)), uint16))
    size = m.abs(x)
    normal = _rounded_off((bits & 0x7FFFFFFF) - ((127 - 15) << 23), 13)
    # The spacing of float32 above one half is that of float16's subnormals.
    subnormal = m.bitcast(size + 0.5, uint32) & 0x7FF
    narrow = m.where(size < 2.0**-14, subnormal, m.minimum(normal, 0x7C00))
    return m.join(dtype, m.cast(m.where(x != x, 0x7E00, narrow) | ((bits >> 16) & 0x8000), uint16))
