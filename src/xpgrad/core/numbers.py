"""`Number`: what a jitted function gets in place of a Python or NumPy scalar."""

from __future__ import annotations

import functools
import sys
from typing import Any, ClassVar

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Scalar
from xpgrad.core.backend import Native
from xpgrad.core.dtypes import DType
from xpgrad.core.errors import is_ours

_TRACEABLE = {float, np.longlong, np.ulonglong, np.float16, *(dtype.type for dtype in dtypes.ALL)}
#: These ask for the class of an object on behalf of their caller.
_INTERMEDIARIES = ("abc", "functools")


class Number(Scalar):
    """A traced scalar that, among other scalars, behaves as its Python or NumPy type does.

    Beside an array it is weak, as the plain scalar is. So its value has the default dtype of its
    kind, even if the type is narrower.
    """

    __slots__ = ()
    #: The type that it stands for, such as `float` or `numpy.int8`.
    _type: ClassVar[Any]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """What `isinstance` goes by. Code that tests for a float must take the same branch."""
        caller = sys._getframe(1)
        while caller.f_back and caller.f_globals.get("__name__") in _INTERMEDIARIES:
            caller = caller.f_back
        return type(self) if is_ours(caller) else self._type

    @property
    def dtype(self) -> DType:
        return dtypes.canonical(self._type)

    def _unbox(self, native: Native) -> Any:
        return self._type(native.item())


@functools.cache
def number_class(cls: Any) -> type[Number]:
    """The class for numbers of the type `cls`. A copy of a box keeps its class, and so its type."""
    return type(cls.__name__, (Number,), {"__slots__": (), "_type": cls})


def is_traceable(cls: type) -> bool:
    """Whether a `Number` can stand for this type. A subclass may have rules of its own."""
    return cls in _TRACEABLE


def is_traced_number(leaf: Any) -> bool:
    # A traced integer is an int64, so one that does not fit has to be static.
    too_large = isinstance(leaf, np.unsignedinteger) and int(leaf) >= 2**63
    return is_traceable(type(leaf)) and not too_large
