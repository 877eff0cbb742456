"""Refusing arrays with a mask, a unit or their own arithmetic, which xpgrad would drop."""

from __future__ import annotations

import functools
import sys
from typing import Any

from xpgrad.core.errors import located

#: The attributes that change what the numbers mean, and how to do without each.
_QUALIFIERS = {
    "mask": "Fill in the masked elements, as with x.filled(0), and pass the mask as an array.",
    "unit": "Pass the numbers in the unit that you mean, as with x.to_value(unit).",
    "units": "Pass the numbers in the unit that you mean, as with x.to(unit).magnitude or .value.",
}
#: The libraries whose arrays can be subclassed, with their classes.
_BASES = {"numpy": "ndarray", "cupy": "ndarray", "torch": "Tensor"}
#: A subclass that replaces one of these computes by rules of its own.
_ARITHMETIC = (
    *("__add__", "__sub__", "__mul__", "__truediv__", "__matmul__", "__pow__"),
    *("__array_ufunc__", "__array_function__", "__torch_dispatch__"),
)
_NUMBERS = {bool, int, float, complex}


@functools.cache
def _traits(cls: type) -> tuple[list[str], bool]:
    """The qualifiers that an instance may have, and whether it has an arithmetic of its own."""
    bases = (getattr(sys.modules.get(library), name, None) for library, name in _BASES.items())
    base = next((base for base in bases if base and issubclass(cls, base)), None)
    if base is None:  # A data frame has a method `mask`, and gives its columns as attributes.
        return [name for name in _QUALIFIERS if not callable(getattr(cls, name, callable))], False
    own = cls.__mro__[: cls.__mro__.index(base)]
    has_arithmetic = any(name in vars(ancestor) for ancestor in own for name in _ARITHMETIC)
    return list(_QUALIFIERS) if own else [], has_arithmetic


def require_plain(x: Any) -> None:
    """Raises `TypeError` if `x` has a mask, a unit, or an arithmetic of its own."""
    cls: type = type(x)
    qualifiers, has_arithmetic = _traits(cls)
    for name in qualifiers:
        if getattr(x, name, None) is not None:
            problem = f"A {cls.__name__} would lose its {name}"
            raise TypeError(located(problem, _QUALIFIERS[name]))
    if has_arithmetic:
        problem = f"A {cls.__name__} has an arithmetic of its own, which would be lost"
        raise TypeError(located(problem, "Convert it to a plain array, as with np.asarray(x)."))


def require_plain_items(x: Any) -> None:
    """As `require_plain`, for what NumPy is about to convert. That may be nested lists."""
    if not isinstance(x, (list, tuple)):
        require_plain(x)
        if isinstance(getattr(type(x), "data", None), property):  # xarray wraps any array.
            require_plain(x.data)
    elif not _NUMBERS.issuperset(map(type, x)):
        for item in x:
            require_plain_items(item)
