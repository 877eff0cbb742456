"""`Box`, the base of arrays and cells: a mutable reference to an immutable value."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from xpgrad.core.backend import Native
from xpgrad.core.context import context
from xpgrad.core.devices import CPU, NOWHERE, Device
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.errors import TraceError, located
from xpgrad.core.methods import ArrayMethods
from xpgrad.core.values import Value

_LIFT = "If a native array is indexed by it or called with it, lift that array with xp.asarray."


def default_device() -> Device:
    return context.device or CPU


class Box(ArrayMethods):
    """Something that reads as an array and can be written to.

    The underscored members are shared across xpgrad, and are no part of its API.
    """

    __slots__ = ("__weakref__", "_level", "_value")
    #: The last value held. It may be out of date, but its shape and dtype never are.
    _value: Value
    #: The level of the transform in which the box was made.
    _level: int
    #: Whether it stands for a Python scalar, and so takes its width from the arrays it meets.
    _weak = False

    def _read(self) -> Value:
        raise NotImplementedError

    def _write(self, value: Value) -> None:
        raise NotImplementedError

    def _place(self) -> Device:
        """The device of the value, which may be `NOWHERE`."""
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self._value.shape)

    @property
    def size(self) -> int:
        return math.prod(self._value.shape)

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes in all elements."""
        return self.size * self.itemsize

    @property
    def device(self) -> Device:
        device = self._place()
        return default_device() if device is NOWHERE else device

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(located("A 0-d array has no length"))
        return self.shape[0]

    def _constant(self, purpose: str) -> Value:
        """The value, for export. Raises if that would drop a derivative."""
        value = self._read()
        if value.lost_derivative and not value.carries_derivative:
            problem = f"{purpose} would drop the derivative of what this call wrote to a cell"
            raise TraceError(located(problem, "To get the numbers, use xg.stop_gradient(x)."))
        if value.carries_derivative:
            repair = (
                f"If it should be a constant, use xg.stop_gradient(x). {_LIFT} SciPy keeps "
                "derivatives with SCIPY_ARRAY_API=1, and scikit-learn with array_api_dispatch=True."
            )
            raise TraceError(located(f"{purpose} would drop the derivative of x", repair))
        return value

    def _export(self, purpose: str) -> Native:
        """The numbers on the host."""
        return self._constant(purpose).host(purpose)

    def _lend(self, purpose: str) -> Native:
        """The native array that holds the numbers, not a copy: a write to it changes this box."""
        problem = f"{purpose} cannot export a cell, or a view other than a reshape, without a copy"
        raise BufferError(located(problem))

    def _one(self, purpose: str, error: type[Exception] = TypeError) -> Value:
        if self.size != 1:
            raise error(located(f"{purpose} needs one element, but the shape is {self.shape}"))
        return self._read()

    def __bool__(self) -> bool:
        return bool(self._one("A branch on x", ValueError).host("A branch on x").item())

    def __int__(self) -> int:
        return int(self._one("int(x)").host("int(x)").item())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.shape:
            raise TypeError(located(f"Expected a 0-d integer, got {self.dtype}{list(self.shape)}"))
        return operator.index(self._read().host("Using x as a Python int").item())

    def __float__(self) -> float:
        self._one("float(x)")
        return float(self._export("float(x)").item())

    def __complex__(self) -> complex:
        self._one("complex(x)")
        return complex(self._export("complex(x)").item())

    def __round__(self, ndigits: int | None = None) -> Any:
        # As with int(x), no derivative is dropped: that of a step is zero.
        return round(self._one("round(x)").host("round(x)").item(), ndigits)

    def item(self) -> Any:
        """The one element as a Python number."""
        self._one("x.item()", ValueError)
        return self._export("x.item()").item()

    def tolist(self) -> Any:
        """The elements as nested Python lists."""
        return self._export("x.tolist()").tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Native:
        if copy is False:
            raise ValueError(located("An xpgrad array cannot become a NumPy one without a copy"))
        value = self._constant("np.asarray(x)")
        try:
            return np.asarray(value.host("np.asarray(x)"), dtype=dtype)
        except TraceError as error:
            raise TraceError(f"{error} {_LIFT}") from None

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        value = self._constant("DLPack").concrete("DLPack")
        data = self._lend("DLPack") if copy is False else value.copy()
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
        return data.__dlpack__(**{name: x for name, x in options.items() if x is not None})

    def __dlpack_device__(self) -> Any:
        return self._place().backend.upload(np.zeros(1)).__dlpack_device__()

    def _shown(self) -> Native | None:
        try:
            return self._read().host("Printing")
        except TraceError:
            return None

    def __format__(self, spec: str) -> str:
        shown = self._shown() if spec else None
        return str(self) if shown is None else format(shown, spec)

    def __str__(self) -> str:
        shown = self._shown()
        return repr(self) if shown is None else str(shown)

    def __repr__(self) -> str:
        name, shown = type(self).__name__, self._shown()
        if shown is None:
            numbers = f"traced, shape={self.shape}"
        else:
            numbers = np.array2string(shown, separator=", ", prefix=f"{name}(")
        return f"{name}({numbers}, dtype={self.dtype}, device={self.device.name!r})"
