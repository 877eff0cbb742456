"""Reading what a value remembers."""

from __future__ import annotations

from xpgrad.core.values import Trace, Value
from xpgrad.transforms.ad.base import ADValue, Origin


def origin_of(x: Value, trace: Trace, kind: str | None = None) -> Origin | None:
    origin = x.origin if isinstance(x, ADValue) and x.trace is trace else None
    return origin if origin and kind in (None, origin.kind) else None


def forgetful(x: Value, trace: Trace) -> Value:
    """`x` without the operands that its origin holds."""
    origin = origin_of(x, trace)
    return x.over(x.primal) if isinstance(x, ADValue) and origin and origin.args else x
