"""The host arrays that cases are made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy import inf, nan
from numpy.random import RandomState

Host: TypeAlias = "np.ndarray[Any, Any]"
Size: TypeAlias = int | tuple[int, ...]

FLOATS = ("float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")


@dataclass(frozen=True)
class Draw:
    """An input that is made when its case runs, from that case's own seed."""

    make: Callable[[RandomState], Any]
    #: Whether its values are in general position: no ties, no kinks, none large or small.
    ordinary: bool = False


def real(shape: Size, low: float = -2.0, high: float = 2.0, dtype: str = "float64") -> Draw:
    """Ordinary numbers, at which finite differences can be trusted."""
    return Draw(lambda rng: rng.uniform(low, high, shape).astype(dtype), ordinary=True)


def single(shape: Size, low: float = -2.0, high: float = 2.0) -> Draw:
    """`real` in float32."""
    return real(shape, low, high, "float32")


def whole(shape: Size, low: int = -5, high: int = 6, dtype: str = "int64") -> Draw:
    """Whole numbers from `low` up to but not including `high`. A narrow range is full of ties."""
    return Draw(lambda rng: rng.randint(low, high, shape, dtype=np.int64).astype(dtype))


def mask(shape: Size) -> Draw:
    return whole(shape, 0, 2, "bool")


def exact(numbers: Any, dtype: str | None = None) -> Host:
    """Just these numbers. A plain list would reach the function as a list."""
    return np.array(numbers, dtype=dtype)


def extremes(dtype: str) -> Host:
    """The values of a dtype at which operations go wrong.

    None leads to a float32 subnormal, which a GPU flushes to zero, or to the brink of overflow.
    """
    if dtype == "bool":
        return exact([False, True])
    if dtype in FLOATS:
        huge = 1e30 if dtype == "float32" else 1e300
        sizes = [0.0, 1 / huge, 0.5, 1.0, 2.0, 2.5, 3.0, 50.0, 800.0, huge, inf]
        return exact([nan, *sizes, *(-size for size in sizes)], dtype)
    limits = np.iinfo(dtype)
    numbers = {limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 7, limits.max - 1, limits.max}
    numbers |= {limits.bits - 1, limits.bits, limits.bits + 1}
    return exact(sorted(n for n in numbers if n >= limits.min), dtype)


def pairs(first: Host, second: Host | None = None) -> list[Host]:
    """Two arrays that between them hold every pairing of the values."""
    return list(np.meshgrid(first, first if second is None else second, indexing="ij"))
