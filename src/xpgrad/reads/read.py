"""One read of Python state, and the ways to make one. None of them runs the user's code."""

from __future__ import annotations

import enum
import functools
import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, EllipsisType, FunctionType, NoneType
from typing import Any, TypeAlias

import numpy as np

from xpgrad.core.devices import Device
from xpgrad.core.tree.references import MAPPINGS, instance_dict, items

#: Called as `get(holder, key, MISSING)`, like `getattr` and `dict.get`.
Getter: TypeAlias = Callable[[Any, Any, Any], Any]


class _Marker(enum.Enum):
    MISSING = enum.auto()
    UNKNOWN = enum.auto()


#: What a read gives if there is nothing there, and what cannot be told without running code.
MISSING, UNKNOWN = _Marker

_PLAIN = {NoneType, EllipsisType, bool, int, float, complex, str, bytes, range, _Marker}
_VALUES = (np.number, np.bool_, np.character, np.datetime64, np.dtype, Device)

#: They hold objects, and have no attribute by which to read them.
VIEWS = (type(functools.cache(int)), *map(type, [{}.keys(), {}.values(), {}.items()]))


def is_atom(x: Any) -> bool:
    """Whether `x` is an immutable value whose identity does not matter."""
    return type(x) in _PLAIN or issubclass(type(x), _VALUES)


def same_atom(first: Any, second: Any) -> bool:
    """1, 1.0 and True all differ, as do 0.0 and -0.0. A NaN is the same as a NaN."""
    cls = type(first)
    if cls is not type(second):
        return False
    if issubclass(cls, np.generic):
        return bool(first.dtype == second.dtype and first.tobytes() == second.tobytes())
    return bool(repr(first) == repr(second) if cls in (float, complex) else first == second)


class GuardBy(enum.Enum):
    #: The value is an object, which other reads may look into.
    OBJECT = enum.auto()
    #: It is a list of those.
    LISTING = enum.auto()
    #: It describes the holder, and is compared by `==`.
    SUMMARY = enum.auto()


@dataclass(eq=False, slots=True)
class Read:
    get: Getter
    holder: Any
    key: Any
    value: Any
    comparison: GuardBy
    #: The name of the value and the user's line, for messages.
    name: str
    line: str

    def objects(self) -> list[Any]:
        """What it gave, as a list of the objects that other reads may look into."""
        if self.comparison is GuardBy.LISTING:
            return list(self.value)
        return [self.value] if self.comparison is GuardBy.OBJECT else []

    def again(self) -> Any:
        return self.get(self.holder, self.key, MISSING)


def class_attribute(cls: type, name: str, default: Any) -> Any:
    """The class's or a base's entry for `name`, without calling any descriptor."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), default)


def is_in_python(cls: type, method: str) -> bool:
    return type(class_attribute(cls, method, None)) is FunctionType


def cell_contents(cell: CellType, name: str, default: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return default


def sequence_item(sequence: Any, index: int, default: Any) -> Any:
    return sequence[index] if -len(sequence) <= index < len(sequence) else default


def slot(x: Any, name: str, default: Any) -> Any:
    """An attribute that is kept in a slot, or in a field of a built-in type."""
    try:
        return object.__getattribute__(x, name)
    except Exception:  # Such types raise what they like for a field that has no value.
        return default


def is_stable(get: Getter, x: Any, name: str) -> bool:
    """Whether a read gives the same each time. A built-in type may make an attribute anew."""
    first = get(x, name, MISSING)
    return is_atom(first) or first is get(x, name, MISSING)


def class_of(x: Any, *_: Any) -> type:
    return type(x)


def namespace(x: Any, *_: Any) -> Any:
    return instance_dict(x)


def referent(x: Any, _: Any, default: Any) -> Any:
    """What a weak reference or a weak proxy stands for."""
    try:
        return x.__init__.__self__ if type(x) in weakref.ProxyTypes else weakref.ref.__call__(x)
    except (AttributeError, ReferenceError):
        return default


def context_value(variable: Any, _: Any, default: Any) -> Any:
    return variable.get(default)


def length(container: Any, *_: Any) -> int:
    return len(container)


def is_filled(container: Any, *_: Any) -> bool:
    return bool(container)


def keys(mapping: Any, *_: Any) -> list[Any]:
    return list(mapping)


def members(container: Any, *_: Any) -> list[Any]:
    """The items of a container. Those of a mapping are its keys, and then its values."""
    if type(container) in (list, tuple):
        return list(container)
    if type(container) in VIEWS:  # An order of their own would change with every use of a cache.
        return sorted(gc.get_referents(container), key=id)
    if issubclass(type(container), np.ndarray):
        return list(np.asarray(container).flat)
    pairs = items(container)
    names = [key for key, _ in pairs] if issubclass(type(container), MAPPINGS) else []
    return names + [value for _, value in pairs]
