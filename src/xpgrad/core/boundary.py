"""The API boundary: it boxes arguments, unboxes results, and commits a call's cell writes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, Self

import numpy as np

from xpgrad.core.array import Array, Key, Scalar, place_of, value_of
from xpgrad.core.box import Box, default_device
from xpgrad.core.context import context, scoped
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.errors import DeviceMismatchError
from xpgrad.core.forks import cached_property
from xpgrad.core.hooks import as_operation
from xpgrad.core.interrupts import block
from xpgrad.core.transactions.transaction import Transaction
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.structure import Flat, dotted
from xpgrad.core.values import Value

P = ParamSpec("P")

_BARE = frozenset({Array, np.ndarray, bool, int, float, str, type(None)})


def home_of(leaf: Any) -> Device | None:
    """The device that a leaf belongs to, if any. A key has none, wherever it was computed."""
    device = None if isinstance(leaf, Key) else place_of(leaf)
    return None if device is NOWHERE else device


def first_device(leaves: Iterable[Any]) -> Device | None:
    """The device of the first leaf that has one."""
    for leaf in leaves:
        if (device := home_of(leaf)) is not None:
            return device if context.transaction is None else context.transaction.place(device)
    return None


def wants_arrays(leaves: Iterable[Any]) -> bool:
    """Whether a call with these arguments returns `xg.Array` rather than native arrays."""
    return context.transaction is not None or Array in map(type, leaves)


def reboxed(leaf: Any, value: Value) -> Array:
    """A new box for `value`, of the kind that `leaf` has or would have."""
    return type(leaf)(value) if isinstance(leaf, Array) else Array(value)


def rewrapped(leaf: Any, value: Value) -> Any:
    """As `reboxed`, but a cell gives a new cell."""
    return leaf._like(value) if isinstance(leaf, Cell) else reboxed(leaf, value)


def boxed(leaf: Any) -> Any:
    """Puts an array argument in a new box, so that the function's writes stay inside it."""
    if type(leaf) is Array:
        return Array(leaf._read())
    value = None if isinstance(leaf, Cell) else value_of(leaf)
    return leaf if value is None else reboxed(leaf, value)


def unboxed(leaf: Any) -> Any:
    """Converts a result to a native array, for a caller outside xpgrad."""
    if not isinstance(leaf, Array) or isinstance(leaf, Key):
        return leaf
    value = leaf._read()
    if value.is_traced:  # The caller is working for a transform in another thread.
        return leaf
    native = value.concrete("Returning x").copy()
    return leaf._unbox(native) if isinstance(leaf, Scalar) else native


def name_culprit(error: DeviceMismatchError, tree: Flat, skip: int = 0) -> None:
    """Adds to `error` the path of its cell in `tree`, if any, without the first `skip` keys."""
    if isinstance(error._cell, Cell):
        error._cell = error._cell._identity()
        for leaf, path in zip(tree.leaves, tree.paths):
            if isinstance(leaf, Cell) and leaf._identity() is error._cell and path[skip:]:
                kind = type(leaf).__name__
                error._whereabouts = f"The {kind} {dotted(path[skip:])!r} is on {leaf.device}."


class Call(scoped):
    """One call into xpgrad, as a context manager. The outermost one owns the transaction."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        *,
        owner: object = None,
        like: Call | None = None,
    ) -> None:
        """`owner` is the module called. `like` is the call that a pullback continues."""
        self._args, self._kwargs = args, kwargs or {}
        # A layer is seldom given a container, and a walk would cost as much as its arithmetic.
        leaves = [*args, *self._kwargs.values()]
        self._is_bare = _BARE.issuperset(map(type, leaves)) or all(
            type(x) in _BARE or isinstance(x, Box) for x in leaves
        )
        leaves = leaves if self._is_bare else self.arguments.leaves
        leaves = like.arguments.leaves + leaves if like else leaves
        #: Whether the caller works with `xg.Array`, and not with native arrays.
        self.as_arrays = wants_arrays(leaves)
        #: Where new arrays go.
        self.device = first_device(leaves) or first_device(Flat(owner).leaves) or default_device()
        self._outer = {"transaction": context.transaction, "device": context.device}

    @cached_property
    def arguments(self) -> Flat:
        return Flat((self._args, self._kwargs))

    def __enter__(self) -> Self:
        self.transaction = context.transaction or Transaction()
        self._outer_log = self.transaction.begin_call()
        self._changes = {"transaction": self.transaction, "device": self.device}
        return scoped.__enter__(self)

    def _leave(self, error: BaseException | None) -> None:
        self._restore()
        if isinstance(error, DeviceMismatchError):
            name_culprit(error, self.arguments, skip=2)
        if context.transaction is not None:
            self.transaction.end_call(self._outer_log, failed=error is not None)
            return
        if error is None:
            self.transaction.commit()
        self.transaction.release()

    def _abandon(self) -> None:
        self._restore()
        if context.transaction is None and hasattr(self, "transaction"):
            self.transaction.release()

    @block
    def placing(self) -> Iterator[None]:
        """Sets the default device and explains mismatches, for `jit`, which commits by itself."""
        try:
            with scoped(device=self.device):
                yield
        except DeviceMismatchError as error:
            name_culprit(error, self.arguments, skip=2)
            raise

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments, boxed."""
        if self._is_bare:
            kwargs = {k: boxed(x) for k, x in self._kwargs.items()} if self._kwargs else {}
            return tuple(map(boxed, self._args)), kwargs
        args, kwargs = self.arguments.update([boxed(leaf) for leaf in self.arguments.leaves])
        return args, kwargs

    def result(self, tree: Any) -> Any:
        """`tree`, unboxed unless the caller works with `xg.Array`."""
        if self.as_arrays:
            return tree
        if isinstance(tree, Array):
            return unboxed(tree)
        flat = Flat(tree)
        return flat.update([unboxed(leaf) for leaf in flat.leaves])


def entry(function: Callable[P, Any]) -> Callable[P, Any]:
    """Makes a function written on `xg.Array` take and return any library's arrays."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        with Call(args, kwargs) as call:
            positional, keywords = call.inputs()
            return call.result(as_operation(function)(*positional, **keywords))

    return wrapper
