"""The signatures and docstrings of the methods of arrays and cells, as editors see them.

`xp/_methods.py` composes the implementations from primitives, and installs them in their place.
"""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from xpgrad.core.array import Array

_Axis: TypeAlias = int | tuple[int, ...] | None


class ArrayMethods:
    __slots__ = ()

    def __neg__(self) -> Array: ...
    def __add__(self, other: Any, /) -> Array: ...
    def __iadd__(self, other: Any, /) -> Any: ...
    def __eq__(self, other: object, /) -> Any: ...
    def __getitem__(self, key: Any) -> Array: ...
    def __setitem__(self, key: Any, value: Any) -> None: ...
    def __contains__(self, item: Any) -> bool: ...
    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any: ...

    __pos__ = __abs__ = __invert__ = conj = conjugate = __neg__
    __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = __add__
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __add__
    __pow__ = __rpow__ = __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __add__
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __add__
    __lt__ = __le__ = __gt__ = __ge__ = __add__
    __isub__ = __imul__ = __imatmul__ = __itruediv__ = __ifloordiv__ = __imod__ = __iadd__
    __ipow__ = __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = __iadd__
    __ne__ = __eq__

    def sum(
        self, axis: _Axis = None, dtype: Any = None, out: None = None, keepdims: bool = False
    ) -> Array: ...
    def max(self, axis: _Axis = None, out: None = None, keepdims: bool = False) -> Array: ...
    def var(
        self,
        axis: _Axis = None,
        dtype: Any = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        correction: float = 0,
    ) -> Array: ...
    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Array: ...

    prod = mean = sum
    min = any = all = argmax = argmin = max
    std = var
    cumprod = cumsum

    def argsort(self, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array: ...
    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array: ...
    def trace(
        self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
    ) -> Array: ...
    def dot(self, b: Any) -> Array: ...
    def swapaxes(self, axis1: int, axis2: int) -> Array: ...
    def round(self, decimals: int = 0) -> Array: ...
    def nonzero(self) -> tuple[Array, ...]: ...

    @property
    def real(self) -> Array:
        """A view of the real part."""

    @real.setter
    def real(self, value: Any) -> None: ...
    @property
    def imag(self) -> Array:
        """A view of the imaginary part."""

    @imag.setter
    def imag(self, value: Any) -> None: ...

    @property
    def mT(self) -> Array:
        """The array with its last two axes swapped."""

    def transpose(self, *axes: Any) -> Array:
        """The array with its axes in the given order, or reversed."""

    def reshape(self, *shape: Any, order: str = "C") -> Array:
        """The array in another shape, given as a tuple or as separate sizes."""

    def ravel(self, order: str = "C") -> Array:
        """A 1-d view."""

    def flatten(self, order: str = "C") -> Array:
        """A 1-d copy."""

    def squeeze(self, axis: _Axis = None) -> Array:
        """The array without some axes of length one, or without all of them."""

    def astype(self, dtype: Any, *, copy: bool = True) -> Array:
        """The array in another dtype."""

    def copy(self, order: str = "C") -> Array:
        """A copy, which keeps the derivative. No layout can be seen, so `order` has no effect."""

    def clip(self, min: Any = None, max: Any = None, out: None = None) -> Array:
        """The array limited to a range."""

    def take(self, indices: Any, axis: int | None = None) -> Array:
        """The elements at `indices` along an axis, or in the flattened array."""

    def repeat(self, repeats: Any, axis: int | None = None) -> Array:
        """Each element repeated along an axis, or in the flattened array."""

    def searchsorted(self, v: Any, side: str = "left", sorter: Any = None) -> Array:
        """Where each element of `v` would go in this sorted array."""

    def sort(self, axis: int = -1) -> None:
        """Sorts the array in place."""

    def to_device(self, device: Any, /, *, stream: None = None) -> Array:
        """The array on another device."""

    # These need nothing from `xp`.

    def __divmod__(self, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Array, Array]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __iter__(self: Any) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    @property
    def T(self) -> Array:
        """The array with its axes reversed."""
        return self.transpose()

    def fill(self, value: Any) -> None:
        """Sets every element to `value`."""
        self[...] = value
