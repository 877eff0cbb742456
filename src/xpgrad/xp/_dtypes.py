"""Functions about dtypes and devices."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.box import default_device
from xpgrad.core.devices import Device, devices, resolve
from xpgrad.core.dtypes import DType
from xpgrad.core.errors import located
from xpgrad.ops import movement
from xpgrad.xp.operands import Operand, array, cast, chosen_device, common_dtype, dtype_of, is_weak

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


def astype(x: Operand, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    """`x` in another dtype. Casting to an integer drops the derivative, which is zero."""
    x = array(x)
    before = x._read()
    value = cast(before, dtypes.canonical(dtype))
    if device is not None:
        value = movement.transfer(value, resolve(device))
    return x if value is before and not copy else Array(value)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that these promote to."""
    if not arrays_and_dtypes:
        raise ValueError(located("result_type needs at least one array or dtype"))
    return common_dtype((dtype_of(x), is_weak(x)) for x in arrays_and_dtypes)


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promotion can take `from_` to `to`."""
    try:
        return dtypes.promote(dtype_of(from_), dtypes.canonical(to)) is dtypes.canonical(to)
    except TypeError:
        return False


class FloatInfo(NamedTuple):
    """The standard's fields, then NumPy's others."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType
    tiny: float
    smallest_subnormal: float
    epsneg: float
    resolution: float
    precision: int
    nmant: int
    minexp: int
    maxexp: int


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating dtype, or of the parts of a complex one, as Python numbers."""
    dtype = dtypes.real_of(dtype_of(type))
    if dtype.kind == "V":
        import ml_dtypes

        library: Any = ml_dtypes
    else:
        library = np
    limits = library.finfo(dtype)
    found = (getattr(limits, name) for name in FloatInfo._fields)
    fields: list[Any] = [x.item() if isinstance(x, np.generic) else x for x in found]
    return FloatInfo(*fields)._replace(dtype=dtype)


def iinfo(type: Any, /) -> Any:
    """The limits of an integer dtype."""
    return np.iinfo(dtype_of(type))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of a kind such as "real floating"."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return dtypes.canonical(dtype) is dtypes.canonical(kind)
    if kind not in _KINDS:
        raise ValueError(located(f"There is no kind {kind!r}", f"Use one of {list(_KINDS)}."))
    return dtypes.kind(dtypes.canonical(dtype)) in _KINDS[kind]


class Info:
    """The standard's inspection API."""

    def capabilities(self) -> dict[str, Any]:
        """What arrays can do without `jit`."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 32}

    def default_device(self) -> Device:
        """Where new arrays go."""
        return default_device()

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        """The dtype of each kind, which is the same on every device."""
        return {
            "real floating": dtypes.float64,
            "complex floating": dtypes.complex128,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def devices(self) -> tuple[Device, ...]:
        """The usable NumPy and CuPy devices."""
        return tuple(devices())

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """The dtypes by name, or those of one kind."""
        held = filter(chosen_device(device).backend.holds, dtypes.ALL)
        return {d.name: d for d in held if kind is None or isdtype(d, kind)}
