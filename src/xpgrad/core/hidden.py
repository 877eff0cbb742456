"""Looking into what is no tree, for the arrays and cells that a walk would pass over unseen."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import UserDict, UserList, deque
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from xpgrad.core.box import Box
from xpgrad.core.cells import Cell
from xpgrad.core.devices import native_device
from xpgrad.core.objects import TreeObject

COLLECTIONS = (tuple, list, set, frozenset, deque, bytearray)
#: How far to look.
DEPTH = 4


def members(x: Any) -> list[tuple[Hashable, Any]]:
    """The items and attributes of an object that is not a tree, with their names."""
    if isinstance(x, (ModuleType, type, TreeObject, Box)) or native_device(x) is not None:
        return []
    found: list[tuple[Hashable, Any]] = []
    if isinstance(x, dict):
        found += x.items()
    elif isinstance(x, COLLECTIONS):
        found += enumerate(x)
    found += getattr(x, "__dict__", {}).items()
    for cls in type(x).__mro__:
        if "__slots__" in vars(cls):
            slots = [n for n, a in vars(cls).items() if isinstance(a, MemberDescriptorType)]
            found += [(name, getattr(x, name, None)) for name in slots]
    return found


def _holds(x: Any, wanted: Callable[[Any], object], depth: int = DEPTH) -> bool:
    inside = members(x) if depth and not callable(x) else []
    return bool(wanted(x)) or any(_holds(item, wanted, depth - 1) for _, item in inside)


def hides_arrays(x: Any, owned: bool = False) -> bool:
    """Whether `x`, which is no tree, holds what should have been leaves."""
    # A module may keep any object, such as a configuration or a tokeniser.
    if owned and not isinstance(x, (dict, UserDict, UserList, *COLLECTIONS)):
        return _holds(x, lambda item: isinstance(item, Cell))
    return _holds(x, lambda item: isinstance(item, (Box, TreeObject)) or native_device(item))


def wrapped_object(f: Any) -> TreeObject | None:
    """The module that `f` is a transform of, as `jit(layer)` is, if any."""
    if callable(f) and hasattr(f, "__wrapped__"):
        with contextlib.suppress(ValueError):  # It wraps itself.
            found = inspect.unwrap(f, stop=lambda x: isinstance(x, TreeObject))
            return found if isinstance(found, TreeObject) else None
    return None


def captured(f: Any, depth: int = 3) -> Iterator[Any]:
    """The objects that a function is bound to or closes over, as far as can be seen."""
    held: list[Any] = []
    if isinstance(f, MethodType):
        held = [f.__self__]
    elif isinstance(f, functools.partial):
        held = [f.func, *f.args, *f.keywords.values()]
    elif isinstance(f, FunctionType):
        held = list(f.__defaults__ or ())
        for variable in f.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has yet to be assigned.
                held.append(variable.cell_contents)
    elif callable(f) and hasattr(f, "__wrapped__"):
        held = [f.__wrapped__]
    for x in held:
        yield x
        if depth:
            yield from captured(x, depth - 1)
