"""Objects that are trees of their attributes: modules, optimisers and loaders."""

from __future__ import annotations

import sys
from functools import cached_property
from types import MemberDescriptorType, MethodType, NoneType
from typing import TYPE_CHECKING, Any, ClassVar, Self

from xpgrad.core.array import Array, snapshot, value_of
from xpgrad.core.context import context, revision
from xpgrad.core.devices import native_device
from xpgrad.core.errors import TraceError, is_ours, located
from xpgrad.core.tree.cells import Cell, Param, State

#: What most attributes are. A forward pass reads dozens, so these are let through at once.
_NEVER_ARRAYS = frozenset({Param, State, MethodType, type, dict, tuple, NoneType, bool, int, float})


class TreeObject:
    """An object whose cells and arrays are leaves, and whose other attributes are structure."""

    __slots__ = ("__dict__", "__weakref__", "_level", "_reports", "_watched")
    _level: int
    #: Whether compiled code depends on its attributes.
    _watched: bool
    #: Whether all changes to its attributes go through `__setattr__`. That ends once the user
    #: has read its `__dict__`.
    _reports: bool
    #: The attributes that `state_dict` leaves out.
    _unsaved: ClassVar[tuple[str, ...]] = ()
    #: The cells that older files lack, and what each is then loaded as.
    _defaults: ClassVar[dict[str, int]] = {}
    #: The attributes whose containers nothing changes in place, so that `jit` need not look.
    _sealed: ClassVar[tuple[str, ...]] = ()
    #: The properties that only hand out an object of the user's, so that `jit` may follow them.
    _aliases: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, member in vars(cls).items():
            if isinstance(member, (Cell, TreeObject, MemberDescriptorType)):
                problem = f"{cls.__name__}.{name} would never be trained, moved or saved"
                raise TypeError(located(problem, "Set it in __init__, and use no __slots__."))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "_level", context.level)
        object.__setattr__(self, "_watched", False)
        object.__setattr__(self, "_reports", True)
        return self

    if not TYPE_CHECKING:  # A type checker would take this to mean that any attribute exists.

        def __getattribute__(self, name):
            if name == "__dict__" and not is_ours(sys._getframe(1)):
                self._stop_reporting()
            if context.transaction is None:
                return object.__getattribute__(self, name)
            if context.staging is not None:
                context.transaction.notice(self)
            # A bare array behaves alike on every device, and whether or not a transform boxed it.
            found = object.__getattribute__(self, name)
            if type(found) in _NEVER_ARRAYS:
                return found
            if isinstance(found, Array):
                self._refuse_caching(name, found)
            return found if native_device(found) is None else snapshot(value_of(found))

    def __setattr__(self, name: str, value: Any) -> None:
        attributes = vars(self)
        if hasattr(getattr(type(self), name, None), "__set__"):  # A property has its own setter.
            object.__setattr__(self, name, value)
        elif name not in attributes or attributes[name] is not value:
            if isinstance(attributes.get(name), Cell) and not isinstance(value, Cell):
                kind = type(attributes[name]).__name__
                problem = f"{type(self).__name__}.{name} is a {kind}, not a {type(value).__name__}"
                raise TypeError(located(problem, f"To change its value, assign to .{name}.value"))
            self._before_change(name)
            attributes[name] = value
            self._after_change()

    def __delattr__(self, name: str) -> None:
        self._before_change(name)
        object.__delattr__(self, name)
        self._after_change()

    def _before_change(self, name: str) -> None:
        if self._level < context.level:
            problem = f"{type(self).__name__}.{name} cannot be set inside a transform"
            repair = "Keep what changes in an nn.State, or set it outside."
            raise TraceError(located(problem, repair))

    def _refuse_caching(self, name: str, array: Array) -> None:
        """A `cached_property` goes round `__setattr__`, and would be a constant from then on."""
        is_cached = isinstance(getattr(type(self), name, None), cached_property)
        if is_cached and array._value.carries_derivative:
            del vars(self)[name]
            problem = f"Caching {type(self).__name__}.{name} would drop its later derivatives"
            raise TraceError(located(problem, "Use a plain property."))

    def _after_change(self) -> None:
        if self._watched:
            revision.advance()

    def _stop_reporting(self) -> None:
        if self._reports:
            object.__setattr__(self, "_reports", False)
            self._after_change()

    def _after_load(self) -> None:
        """Called when `load_state_dict` has filled this object's cells."""

    def _stand_in_for(self, original: Self) -> None:
        """Called on a copy that `to_device` or `astype` has made, unless a model came with it."""

    def _cast_dtypes(self, dtype: Any) -> dict[Cell, Any]:
        """The cells that `xg.astype` must give a dtype other than the one asked for."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)  # Here, and not in `copy` or `pickle`, so that it still reports.
