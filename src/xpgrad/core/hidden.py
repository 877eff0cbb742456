"""Looking into what is no tree, for the arrays and cells that a walk would pass over unseen."""

from __future__ import annotations

import contextlib
import functools
from collections import UserDict, UserList, deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from xpgrad.core.box import Box
from xpgrad.core.cells import Cell
from xpgrad.core.devices import native_device
from xpgrad.core.objects import TreeObject


def hides_arrays(x: Any, owned: bool) -> bool:
    """Whether `x`, which is no tree, holds what should have been leaves."""
    if isinstance(x, (dict, UserDict)):
        items: Any = x.values()
    elif isinstance(x, (list, tuple, set, frozenset, deque, UserList)):
        items = x
    elif callable(x) or isinstance(x, ModuleType):
        return False
    else:
        items = getattr(x, "__dict__", {}).values()
        if owned:  # A module may keep any object, such as a configuration or a tokeniser.
            return any(isinstance(item, Cell) for item in items)
    return any(isinstance(item, (Box, TreeObject)) or native_device(item) for item in items)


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
