"""Cotangents of float16 values, which stay in float32 for as long as no library needs them.

float16 has so little range that the cotangent of a mean of a million terms is subnormal, and that
of more is zero. So from one elementwise operation to the next, a cotangent is not rounded.
"""

from __future__ import annotations

from xpgrad.core import dtypes
from xpgrad.core.primitive import Primitive, Pullback
from xpgrad.core.values import Params, Value
from xpgrad.ops.elementwise import Elementwise
from xpgrad.ops.movement import cast, cast_p

#: Beside those of elementwise primitives, these pullbacks take a cotangent of any width.
_ANY_WIDTH = frozenset({"sum", "reshape", "permute", "broadcast", "flip", "roll", "concat"})


def carried(cotangent: Value) -> Value:
    """Widens the seed cotangent of a float16 output to float32."""
    return cast(cotangent, dtypes.float32) if cotangent.dtype is dtypes.float16 else cotangent


def rounded(cotangent: Value | None, primal: Value) -> Value | None:
    """A cotangent in the dtype of its primal."""
    if cotangent is None or primal.dtype is not dtypes.float16:
        return cotangent
    return cast(cotangent, primal.dtype)


def vjp_in_float16(
    op: Primitive, index: int, out: Value, args: list[Value], params: Params
) -> Pullback | None:
    """As `op.vjp`, but the pullback also takes float32 for float16, and may give it."""
    if op is cast_p and out.dtype is dtypes.float32:
        return lambda g: g
    pull = op.vjp(index, out, args, params)
    takes_wide = type(op).vjp is Elementwise.vjp or op is cast_p or op.name in _ANY_WIDTH
    if pull is None or takes_wide or out.dtype is not dtypes.float16:
        return pull
    return lambda g: pull(cast(g, dtypes.float16))
