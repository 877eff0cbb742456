"""Cells: the variables of a model. The same cell reached twice is one variable."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array, Scalar, holds_arrays, snapshot, uploaded, value_of
from xpgrad.core.backend import Native
from xpgrad.core.box import Box, default_device
from xpgrad.core.context import context
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.errors import DeviceMismatchError, TraceError, located, mismatch
from xpgrad.core.forks import ForkSafeLock
from xpgrad.core.plain_arrays import require_plain_items
from xpgrad.core.store import stored
from xpgrad.core.transactions import sharing
from xpgrad.core.transactions.transaction import Transaction
from xpgrad.core.transactions.workers import check_worker_write, level_of_new_cell, seen_by_worker
from xpgrad.core.values import PRIMITIVES, Concrete, Value, from_host, literal

_pinning = ForkSafeLock()


def _on(value: Value, device: Device) -> Value:
    return value if value.device is device else PRIMITIVES["transfer"](value, device=device)


def _without_history(value: Value) -> Value:
    """A cell outlasts the graph that PyTorch may have recorded for its value."""
    if type(value) is not Concrete:
        return value
    data = value.device.backend.detach(value.data)
    return value if data is value.data else Concrete(data, value.shape, value.dtype, value.device)


def _numbers(x: Any) -> Native:
    """A number, or nested lists of them, as a NumPy array."""
    if holds_arrays(x):  # NumPy would bring them to the host, and without their derivatives.
        raise TypeError(located("A cell holds one array, not a list", "Join them with xp.stack."))
    require_plain_items(x)
    return np.asarray(x)


class Cell(Box):
    """A value that changes over time, with a fixed shape, dtype and device.

    At first a cell only refers to an immutable value. Once compiled code has used it, it is
    pinned: it has a buffer of its own for life, which that code updates in place, and which
    every other read copies out of and every other write copies into.
    """

    __slots__ = ("_ancestor", "_pinned", "_token", "_trained")
    __hash__ = object.__hash__
    #: Whether each call borrows its value, as from the random stream, so that it needs no lock.
    _is_lent = False

    def __init__(self, array: Any) -> None:
        value = value_of(array)
        if value is None:
            host = _numbers(array)
            value = from_host(host, dtypes.canonical(host.dtype))
        if value.device is NOWHERE:
            value = _on(value, default_device())
        self._start(_without_history(self._initial(value)), isinstance(self, Param))

    def _start(self, value: Value, trained: bool) -> None:
        self._value = value
        self._level = context.level or (level_of_new_cell() if context.parent_levels else 0)
        self._trained = trained
        self._pinned = False
        self._token = object()
        #: The token of the cell on another device that `to_device` made this one from.
        self._ancestor: object = None

    @classmethod
    def _holding(cls, value: Value, trained: bool = False) -> Self:
        """A cell with exactly this value, even one that carries a derivative."""
        cell = cls.__new__(cls)
        cell._start(value, trained)
        return cell

    def _like(self, value: Value) -> Self:
        """A new cell of the same kind."""
        return self._holding(value, self._is_trained())

    def _identity(self) -> Cell:
        """The real cell behind this one, which may be a stand-in while `jit` traces."""
        return self if context.transaction is None else context.transaction.resolve(self)

    def _is_trained(self) -> bool:
        return self._identity()._trained

    def _initial(self, value: Value) -> Value:
        return stored(value)

    def _assignable(self, value: Value) -> Value:
        return stored(value)

    def _load(self) -> Value:
        value = self._value
        if self._pinned and isinstance(value, Concrete):
            return Concrete(value.copy(), value.shape, value.dtype, value.device)
        return value

    def _check_out(self, transaction: Transaction) -> Value:
        """The value that `transaction` starts from."""
        return transaction.committed(self)

    def _store(self, value: Value) -> None:
        if self._pinned:
            source = value.concrete("Keeping x in a cell").data
            value.device.backend.assign(self._pin(), source)
        else:
            self._value = _without_history(value)

    def _pin(self) -> Native:
        """The cell's own buffer: contiguous, and at the same address from now on."""
        with _pinning.lock:
            value = self._value.concrete("Passing a cell to compiled code")
            if not self._pinned:
                value = Concrete(value.copy(), value.shape, value.dtype, value.device)
                self._value, self._pinned = value, True
            return value.data

    def _place(self) -> Device:
        transaction = context.transaction
        if transaction is None:
            return self._value.device
        return transaction.place(self._value.device)

    def _read(self) -> Value:
        if context.transaction is not None:
            return context.transaction.read(self)
        value = sharing.latest(self)
        return seen_by_worker(self, value) if context.parent_levels else value

    def _write(self, value: Value) -> None:
        name, device = type(self).__name__, self._place()
        if value.shape != self.shape:
            problem = f"A {name} of shape {self.shape} cannot take the shape {value.shape}"
            raise ValueError(located(problem, f"Make a new {name} instead."))
        if value.dtype is not self.dtype:
            problem = f"A {name} of dtype {self.dtype} cannot take the dtype {value.dtype}"
            raise TypeError(located(problem, "Cast the new value, or the model with xg.astype."))
        if value.device is not device and value.device is not NOWHERE:
            raise mismatch(f"A {name} on {device} was given an array on {value.device}", self)
        if context.parent_levels:
            check_worker_write(self)
        if value.batched_at > self._level:
            problem = f"Under vmap, each batch element would write its own value to this one {name}"
            raise TraceError(located(problem, "Map the cell too, or return the values."))
        value = _on(self._assignable(value), device)
        if context.transaction is None:
            sharing.write([self], partial(self._store, value.concrete("Keeping x in a cell")))
        else:
            context.transaction.write(self, value)

    @property
    def value(self) -> Any:
        """A snapshot: a native array, or an `xg.Array` inside a transform or a layer."""
        if context.transaction is not None or (context.parent_levels and self._read().is_traced):
            return Array(self._read())
        return sharing.copy_of(self)

    @value.setter
    def value(self, new: Any) -> None:
        value = value_of(new)
        if value is None:
            host = _numbers(new)
            dtype = dtypes.scalar_dtype(new) or dtypes.canonical(host.dtype)
            if not dtypes.outranks(dtype, self.dtype):
                dtype = self.dtype
            value = from_host(new, dtype) if host.ndim else literal(host.item(), dtype)
        if isinstance(new, Scalar) and not (self.shape or dtypes.outranks(new.dtype, self.dtype)):
            self[...] = new  # Which casts it, and raises as a plain number would if it overflows.
        else:
            self._write(value)

    def __getitem__(self, key: Any) -> Array:
        try:
            return snapshot(self._read())[key]
        except DeviceMismatchError as error:
            error._cell = self
            raise

    def __copy__(self) -> Self:
        return self._like(self._read())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._like(sharing.for_deepcopy(self, memo))

    def __getstate__(self) -> tuple[Any, ...]:
        return *sharing.for_pickle(self), self._place(), self._trained

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, host, device, trained = state
        self._start(uploaded(host, device), trained)


def original(x: Any) -> Any:
    """The real cell behind a stand-in of `jit`'s, and anything else as it is."""
    return x._identity() if issubclass(type(x), Cell) else x


class Param(Cell):
    """A cell that is trained: a weight or a bias. It holds a copy of `array`."""

    __slots__ = ()

    def _initial(self, value: Value) -> Value:
        if not dtypes.is_inexact(value.dtype):
            repair = "Cast it, or keep it in an nn.State if it is not trained."
            raise TypeError(located(f"A Param needs a floating dtype, got {value.dtype}", repair))
        return value

    def _assignable(self, value: Value) -> Value:
        if value.carries_derivative:
            repair = (
                "To differentiate through an update, build a new model: "
                "xg.tree.map(lambda p, g: p - lr * g, model, grads)"
            )
            raise TraceError(located("Assigning to a Param would drop a derivative", repair))
        return stored(value)


class State(Cell):
    """A cell that is not trained: a running statistic, a cache, an optimiser's moment.

    It holds a copy of `array`. Whatever is written to it loses its derivative, so reading that
    back into a differentiated result raises `TraceError`, unless through `stop_gradient`.
    """

    __slots__ = ()
