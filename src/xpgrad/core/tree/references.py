"""What a Python object refers to, read without running any of its code.

Trees use this to find arrays that lie outside them, and `jit` to guard what a function can read.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

SEQUENCES = (tuple, list, deque)
SETS = (set, frozenset)
MAPPINGS = (dict, MappingProxyType)
CONTAINERS = (*SEQUENCES, *SETS, *MAPPINGS)


def instance_dict(x: Any) -> dict[str, Any] | None:
    """The `__dict__` of an instance or a Python module, if it has one."""
    try:
        found = object.__getattribute__(x, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if isinstance(found, dict) else None


def slots(cls: type) -> dict[str, MemberDescriptorType]:
    """The attributes that instances keep outside a `__dict__`, as `functools.partial` does."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    }


def variables(f: FunctionType) -> dict[str, CellType]:
    """The variables that a function closes over."""
    return dict(zip(f.__code__.co_freevars, f.__closure__ or ()))


def closed_over(f: FunctionType) -> Iterator[tuple[str, Any]]:
    """The names and values of the `variables` that have been assigned."""
    for name, variable in variables(f).items():
        with contextlib.suppress(ValueError):
            yield name, variable.cell_contents


def items(x: Any) -> list[tuple[Hashable, Any]]:
    """The items of a built-in container or of a subclass, under their keys or positions."""
    base: Any = next((c for c in (OrderedDict, *CONTAINERS) if issubclass(type(x), c)), None)
    if base is None:
        return []
    return list(base.items(x) if issubclass(base, MAPPINGS) else enumerate(base.__iter__(x)))


def references(x: Any) -> Iterator[tuple[Hashable, Any]]:
    """All that `x` itself holds, by name: items, attributes, and what a callable is bound to.

    Classes, Python modules and the globals of a function are namespaces, and hold nothing here.
    """
    cls = type(x)
    if issubclass(cls, (type, ModuleType)):
        return
    yield from items(x)
    yield from list((instance_dict(x) or {}).items())
    if cls is FunctionType:
        yield "__defaults__", x.__defaults__
        yield "__kwdefaults__", x.__kwdefaults__
        yield from closed_over(x)
    elif cls is MethodType:
        yield "__self__", x.__self__
        yield "__func__", x.__func__
    elif cls is BuiltinMethodType:
        yield "__self__", x.__self__
    else:
        for name, member in slots(cls).items():
            with contextlib.suppress(AttributeError):  # It has yet to be assigned.
                yield name, member.__get__(x)
