"""`Array`: a mutable box whose writes become functional updates of an immutable value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from xpgrad.core.backend import Native
from xpgrad.core.box import Box
from xpgrad.core.context import context
from xpgrad.core.devices import NOWHERE, Device, native_device
from xpgrad.core.errors import TraceError, located
from xpgrad.core.scopes import join
from xpgrad.core.values import Concrete, Value, from_host, from_native


class View(NamedTuple):
    """How a view is read from its base array and written back into it."""

    get: Callable[[Value], Value]
    #: From the whole and the new part to the new whole. None if the view is read-only.
    put: Callable[[Value, Value], Value] | None
    #: Whether it shows all the elements in their order, and so can share their memory.
    reshapes: bool = False


class _Chain(NamedTuple):
    """A view of a view of ... a base array."""

    view: View
    earlier: _Chain | None

    def views(self) -> list[View]:
        views: list[View] = []
        link: _Chain | None = self
        while link is not None:
            views.append(link.view)
            link = link.earlier
        return views[::-1]


class Array(Box):
    """The array type of `xg.xp`, and of every array argument inside a transform or a layer.

    Make one with `xp.asarray`. It behaves as a NumPy array does, views and assignment
    included, on every device and under every transform.
    """

    __slots__ = ("_alias",)

    def __init__(self, value: Value) -> None:
        if not isinstance(value, Value):
            raise TypeError(located("Array cannot be called directly", "Use xp.asarray."))
        self._value = value
        self._level = context.level
        # For a view: its base, its chain, and the base's value when `_value` was derived.
        self._alias: tuple[Array, _Chain, Value] | None = None

    def _through(self, view: View) -> Array:
        """Returns a view of this array."""
        result = Array(view.get(self._read()))
        base, chain = self._alias[:2] if self._alias else (self, None)
        result._alias = base, _Chain(view, chain), base._value
        return result

    def _base(self) -> Array:
        return self._alias[0] if self._alias else self

    def _lend(self, purpose: str) -> Native:
        if self._alias and not all(view.reshapes for view in self._alias[1].views()):
            return super()._lend(purpose)
        # Other arrays may share the present buffer, so the base moves to one of its own.
        base = self._base()
        value = base._constant(purpose).concrete(purpose)
        base._value = Concrete(value.copy(), value.shape, value.dtype, value.device)
        return self._read().concrete(purpose).data

    def _place(self) -> Device:
        return self._read().device

    def _read(self) -> Value:
        if self._level == context.level and self._alias is None:
            return self._value
        if self._level > context.level:  # It may be from a transform in another thread.
            join(self._level)
        value, ours = self._value, self._level >= context.level
        if self._alias is not None:
            base, chain, seen = self._alias
            if base._value is not seen:
                value = base._read()
                for view in chain.views():
                    value = view.get(value)
                if ours:  # Otherwise a traced value would outlive its transform in this box.
                    self._value, self._alias = value, (base, chain, base._value)
                return value
        if ours or context.transaction is None:
            return value
        return context.transaction.close_over(self, value)

    def _write(self, value: Value) -> None:
        base = self._base()
        if base._level < context.level:
            repair = "Keep what changes in an nn.State, or write to a copy and return it."
            raise TraceError(located("This array was made outside the transform", repair))
        if self._alias is not None:
            views, wholes = self._alias[1].views(), [base._value]
            for view in views[:-1]:
                wholes.append(view.get(wholes[-1]))
            for view, whole in zip(reversed(views), reversed(wholes)):
                if view.put is None:
                    repair = "Copy it first: xp.asarray(x, copy=True)"
                    raise ValueError(located("A broadcast array cannot be written to", repair))
                value = view.put(whole, value)
        base._value = value

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(self._base(), _Snapshot):
            problem = "This array was read from a cell or a module, which would not see the write"
            repair = "Write to an nn.State directly, as in cell[i, j] = v, or to x.copy()."
            raise (TraceError if context.level else ValueError)(located(problem, repair))
        super().__setitem__(key, value)

    def __copy__(self) -> Self:
        return type(self)(self._read())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def __getstate__(self) -> tuple[Native, Device]:
        return self._export("Pickling"), self._place()

    def __setstate__(self, state: tuple[Native, Device]) -> None:
        Array.__init__(self, uploaded(*state))


class _Snapshot(Array):
    __slots__ = ()


_WHOLE = View(lambda whole: whole, lambda whole, part: part)


def snapshot(value: Value) -> Array:
    """A read-only array for a value that was read from a cell or a module.

    A user would expect a write to reach the source, and it cannot, so this array and its views
    refuse assignment. In-place operators work, as `cell[i] += v` needs.
    """
    return _Snapshot(value)._through(_WHOLE)


class Scalar(Array):
    """A traced Python scalar. Like a plain one, it is weakly typed and belongs to no device."""

    __slots__ = ()
    _weak = True

    def _unbox(self, native: Native) -> Any:
        """The plain scalar that a caller gets, from a 0-d NumPy array."""
        return native[()]


class Key(Array):
    """One random key or an array of them. Keys belong to no device."""

    __slots__ = ()

    def __init__(self, value: Value) -> None:
        if isinstance(value, Concrete) and value.device is not NOWHERE:  # Derived from data there.
            value = from_host(value.host(""), value.dtype)
        super().__init__(value)

    def _through(self, view: View) -> Array:
        return Key(view.get(self._read()))

    def __repr__(self) -> str:
        return f"Key({'traced' if (shown := self._shown()) is None else shown})"


def uploaded(host: Native, device: Device) -> Concrete:
    """A NumPy array as a value on `device`."""
    data = device.backend.upload(host)
    return Concrete(data, *device.backend.describe(data), device)


def value_of(x: object) -> Value | None:
    """The present value of an array, a cell or a native array. None for anything else."""
    if isinstance(x, Box):
        return x._read()
    device = native_device(x)
    if device is None:
        return None
    transaction = context.transaction
    return from_native(x, device) if transaction is None else transaction.snapshot(x, device)


def place_of(x: object) -> Device | None:
    """The device of an array, a cell or a native array, which may be `NOWHERE`."""
    return x._place() if isinstance(x, Box) else native_device(x)


def holds_arrays(x: object, axes_left: int = 64) -> bool:
    """Whether `x` is an array or a cell, or nested lists with one of those in them."""
    if isinstance(x, (list, tuple)):
        if not axes_left:
            raise ValueError(located("The list contains itself, or is too deep to be an array"))
        return any(type(y) not in (int, float) and holds_arrays(y, axes_left - 1) for y in x)
    return isinstance(x, Box) or native_device(x) is not None
