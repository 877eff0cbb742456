"""The data types and how they promote. Every device uses NumPy's dtype objects as names."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from xpgrad.core.errors import located

DType: TypeAlias = "np.dtype[Any]"
Shape: TypeAlias = tuple[int, ...]

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")

ALL = (bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64)
_CANONICAL: dict[Any, DType] = {dtype: dtype for dtype in ALL}

#: A weak scalar keeps its kind and takes its width from the arrays it meets.
DEFAULTS = {"b": bool_, "i": int64, "u": int64, "f": float64}
_RANK = {"b": 0, "i": 1, "u": 1, "f": 2}


def canonical(dtype: Any) -> DType:
    """The one object that stands for `dtype`, so that dtypes compare by identity."""
    found = _CANONICAL.get(dtype)
    if found is None and dtype is not None:
        found = _CANONICAL.get(np.dtype(dtype).newbyteorder("="))
    if found is None:
        names = ", ".join(map(str, ALL))
        raise TypeError(located(f"xpgrad has no dtype {dtype}", f"Cast to one of: {names}."))
    return found


def outranks(first: DType, second: DType) -> bool:
    """Whether `first` is of a higher kind: bool, then integer, then floating."""
    return _RANK[first.kind] > _RANK[second.kind]


def promote(first: DType, second: DType) -> DType:
    """The standard's table within a kind; between kinds, the dtype of the higher one."""
    if first is second or outranks(first, second):
        return first
    if outranks(second, first):
        return second
    result = canonical(np.promote_types(first, second))
    if outranks(result, first):
        problem = f"No integer dtype holds both {first} and {second}"
        raise TypeError(located(problem, "Cast one of them with xp.astype."))
    return result


def scalar_dtype(x: object) -> DType | None:
    """The default dtype of a Python or NumPy scalar, or None for anything else."""
    if isinstance(x, (float, np.floating)):
        return float64
    if isinstance(x, (bool, np.bool_)):
        return bool_
    if isinstance(x, (int, np.integer)):
        return int64
    return None
