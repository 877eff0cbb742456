"""Initial values for parameters, drawn from the implicit random stream."""

from __future__ import annotations

from typing import Any

from xpgrad import random, xp
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry

__all__ = ["normal", "ones", "uniform", "zeros"]


@entry
def uniform(shape: Any, a: float = 0.0, b: float = 1.0, *, dtype: Any = xp.float32) -> Array:
    """Uniform between `a` and `b`."""
    return xp.add(random.uniform(random.next_key(), shape, dtype) * (b - a), a)


@entry
def normal(shape: Any, mean: float = 0.0, std: float = 1.0, *, dtype: Any = xp.float32) -> Array:
    """Normal with the given mean and standard deviation."""
    return xp.add(random.normal(random.next_key(), shape, dtype) * std, mean)


@entry
def zeros(shape: Any, *, dtype: Any = xp.float32) -> Array:
    """All zeros."""
    return xp.zeros(shape, dtype=dtype)


@entry
def ones(shape: Any, *, dtype: Any = xp.float32) -> Array:
    """All ones."""
    return xp.ones(shape, dtype=dtype)
