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
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

#: The dtypes of the standard. There are also the two of half precision.
ALL = (
    *(bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64),
    *(float32, float64, complex64, complex128),
)
_CANONICAL: dict[Any, DType] = {dtype: dtype for dtype in (*ALL, float16)}

_RANK = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def bfloat16() -> DType:
    """The one dtype that NumPy lacks. Its library loads on first use."""
    import ml_dtypes

    dtype = np.dtype(ml_dtypes.bfloat16)
    return _CANONICAL.setdefault(dtype, dtype)


def canonical(dtype: Any) -> DType:
    """The one object that stands for `dtype`, so that dtypes compare by identity."""
    found = _CANONICAL.get(dtype)
    if found is None and dtype is not None:
        try:
            if (dtype if isinstance(dtype, str) else np.dtype(dtype).name) == "bfloat16":
                return bfloat16()
            found = _CANONICAL.get(np.dtype(dtype).newbyteorder("="))
        except TypeError:
            repair = "Write xp.float32 and the like, or xp.asarray(x).dtype for that of an array."
            problem = f"Expected a dtype of NumPy's, got {dtype!r}"
            raise TypeError(located(problem, repair)) from None
    if found is None:
        names = ", ".join(map(str, (*ALL, float16, "bfloat16")))
        raise TypeError(located(f"xpgrad has no dtype {dtype}", f"Cast to one of: {names}."))
    return found


def kind(dtype: DType) -> str:
    """One of "b", "i", "u", "f" and "c". NumPy's own letter for bfloat16 is "V"."""
    return "f" if dtype.kind == "V" else dtype.kind


def is_inexact(dtype: DType) -> bool:
    """Whether it is floating or complex, and so can have a derivative."""
    return dtype.kind in "fcV"


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and dtype.kind in "fV"


def widened(dtype: DType) -> DType:
    """float32 for half precision, and any other dtype as it is."""
    return float32 if is_half(dtype) else dtype


def real_of(dtype: DType) -> DType:
    """The dtype of the real part."""
    return float32 if dtype is complex64 else float64 if dtype is complex128 else dtype


def complex_of(dtype: DType) -> DType:
    """The narrowest complex dtype that holds an inexact one."""
    return complex128 if real_of(dtype) is float64 else complex64


def outranks(first: DType, second: DType) -> bool:
    """Whether `first` is of a higher kind: bool, integer, floating, complex."""
    return _RANK[kind(first)] > _RANK[kind(second)]


def promote(first: DType, second: DType) -> DType:
    """The standard's table. Beyond it, the dtype of the higher kind, and float32 for two halves."""
    if first is second:
        return first
    if is_inexact(first) and is_inexact(second):
        return canonical(np.promote_types(widened(first), widened(second)))
    if outranks(first, second) or outranks(second, first):
        return first if outranks(first, second) else second
    result = canonical(np.promote_types(first, second))
    if outranks(result, first):
        problem = f"No integer dtype holds both {first} and {second}"
        raise TypeError(located(problem, "Cast one of them with xp.astype."))
    return result


def with_weak(strong: DType, weak: DType) -> DType:
    """A weak scalar keeps its kind, and takes its width from the array that it meets."""
    if not outranks(weak, strong):
        return strong
    return complex_of(strong) if is_inexact(strong) else weak


def scalar_dtype(x: object) -> DType | None:
    """The default dtype of a Python or NumPy scalar, or None for anything else."""
    if isinstance(x, (float, np.floating)):
        return float64
    if isinstance(x, (bool, np.bool_)):
        return bool_
    if isinstance(x, (int, np.integer)) and not isinstance(x, np.timedelta64):
        return int64
    if isinstance(x, (complex, np.complexfloating)):
        return complex128
    return float64 if isinstance(x, np.generic) and x.dtype.name == "bfloat16" else None
