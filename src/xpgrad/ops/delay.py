"""Keeping `jit` from computing something early, where it is computed again to save memory."""

from __future__ import annotations

from collections.abc import Sequence

from xpgrad.core.context import context
from xpgrad.core.values import Value, literal
from xpgrad.ops.elementwise import where
from xpgrad.ops.movement import reshape, take_slice


def after(signal: Value, values: Sequence[Value]) -> Sequence[Value]:
    """`values` as they are, but in a graph they depend on `signal`, if that shares their device."""
    if context.staging is None or context.staging.is_transposed or not signal.size:
        return values
    first = reshape(take_slice(signal, (range(1),) * signal.ndim), ())
    # True for any number. It fuses, where an opaque call would split a CUDA graph.
    ready = first.eq(first) | first.ne(first)
    return [
        where(ready, x, literal(0, x.dtype)) if x.device is signal.device else x for x in values
    ]
