"""Attributes and items of outside objects, looked up as Python would, but running no code."""

from __future__ import annotations

import threading
import weakref
from types import (
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from xpgrad.core.box import Box
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.references import SEQUENCES, instance_dict
from xpgrad.core.tuples import ShapeDtype
from xpgrad.reads import buffers, read
from xpgrad.reads.origins import Origin, is_mutable_class, is_users_function, origin_of
from xpgrad.reads.read import MISSING, UNKNOWN, Getter, Read, is_atom
from xpgrad.reads.results import Result, result_of
from xpgrad.reads.snapshot import Snapshot

#: The attributes of an array that tell nothing of its numbers.
_LAYOUT = {"device", "dtype", "itemsize", "nbytes", "ndim", "shape", "size"}
#: The descriptors of slots, of the fields of built-in types, and of those of named tuples.
_FIELDS = (MemberDescriptorType, GetSetDescriptorType, type(vars(ShapeDtype)["shape"]))


def is_key(x: Any) -> bool:
    """Whether `x` can be hashed and compared without running the user's code."""
    return all(map(is_key, x)) if type(x) is tuple else type(x) is type or is_value(x)


def is_value(x: Any) -> bool:
    return is_atom(x) and x is not UNKNOWN and x is not MISSING


def _is_basic_index(x: Any) -> bool:
    parts = x if type(x) is tuple else (x,)
    return x is not None and all(
        part is None or part is ... or type(part) in (int, slice) or isinstance(part, np.integer)
        for part in parts
    )


def attribute(snapshot: Snapshot, x: Any, name: str) -> Result:
    """`x.name`, whose value is `MISSING` if there is none."""
    cls, found = type(x), Result()
    if issubclass(cls, Box) or (name in _LAYOUT and buffers.is_array(x)):
        return found
    if name in buffers.TENSOR_STATE and buffers.is_array(x):
        return _field(snapshot, read.slot, x, name)
    if name in ("T", "mT") and buffers.address(x) and (name == "T" or x.ndim == 2):
        snapshot.transposed[id(x)] = x
        return Result(members=(x,))  # No numbers are read, so it depends on where the view goes.
    if buffers.is_array(x) or cls in weakref.ProxyTypes:
        return Result(escaping=[x])
    if issubclass(cls, type):
        _bind(found, _member(snapshot, found, x, name), None, x)
        return found
    if issubclass(cls, threading.local):
        return _field(snapshot, getattr, x, name)
    member = read.class_attribute(cls, name, MISSING)
    if type(member) in _FIELDS or (issubclass(cls, TreeObject) and name in cls._aliases):
        return _field(snapshot, read.slot, x, name)
    if not hasattr(type(member), "__set__") and (place := own(snapshot, found, x, name)):
        found.value = found.take(place)
        if issubclass(cls, TreeObject) and buffers.is_array(found.value):
            found.value = UNKNOWN  # The module makes an `xg.Array` of it.
        if place.value is not MISSING:
            return found
    if is_mutable_class(cls):
        found.take(snapshot.record(read.class_of, x))
    _bind(found, _member(snapshot, found, cls, name), x, cls)
    return found


def own(snapshot: Snapshot, found: Result, x: Any, name: str) -> Read | None:
    """The read of `name` in the `__dict__` of `x`. The way there is added to `found`."""
    if issubclass(type(x), TreeObject):
        attributes: Any = snapshot.attributes_of(x)
    elif (attributes := instance_dict(x)) is not None and type(x) is not ModuleType:
        attributes = found.take(snapshot.record(read.namespace, x, "__dict__"))
    if attributes is None or attributes is UNKNOWN:
        return None
    return snapshot.record(dict.get, attributes, name, f"{snapshot.name_of(x)}.{name}")


def _field(snapshot: Snapshot, get: Getter, x: Any, name: str) -> Result:
    if not read.is_stable(get, x, name):
        return Result(escaping=[x, get(x, name, MISSING)])
    return result_of(snapshot.record(get, x, name, f"{snapshot.name_of(x)}.{name}"))


def _member(snapshot: Snapshot, found: Result, cls: type, name: str) -> Any:
    if is_mutable_class(cls):
        return found.take(snapshot.class_member(cls, name))
    return read.class_attribute(cls, name, MISSING)


def _bind(found: Result, member: Any, x: Any, cls: type) -> None:
    """Sets the value to what a member of `cls` gives for the instance `x`, or for the class."""
    kind, owner = type(member), cls if x is None else x
    if member is MISSING:
        # A metaclass or a `__getattr__` may yet answer.
        is_final = x is not None and type(x) is not ModuleType and not hasattr(cls, "__getattr__")
        found.value = MISSING if is_final else UNKNOWN
        fallback = (instance_dict(x) or {}).get("__getattr__")
        found.escaping += [] if is_final else [fallback] if type(x) is ModuleType else [owner]
    elif kind is staticmethod:
        found.value = member.__func__
    elif kind is classmethod:
        found.value = MethodType(member.__func__, cls)
    elif kind in (FunctionType, MethodDescriptorType):
        found.value = member if x is None else member.__get__(x, cls)
    elif hasattr(kind, "__get__"):
        is_followed = kind is property and is_users_function(member.fget)
        found.value = UNKNOWN
        found.escaping += [member.fget] if is_followed else [member, owner]
        if origin_of(member) is Origin.USER and not read.is_in_python(kind, "__get__"):
            found.opened = (owner,)  # A library's compiled descriptor may read any attribute.
    else:
        found.value = member


def item_place(snapshot: Snapshot, x: Any, key: Any, method: str) -> Read | None:
    """The read of `x[key]`, if `method` is that of a built-in container."""
    cls = type(x)
    if read.is_in_python(cls, method):
        return None
    if issubclass(cls, dict) and is_key(key):
        return snapshot.record(dict.get, x, key, f"{snapshot.name_of(x)}[{key!r}]")
    is_position = method != "__contains__" and (type(key) is int or isinstance(key, np.integer))
    if issubclass(cls, SEQUENCES) and is_position and not read.is_in_python(cls, "__getitem__"):
        return snapshot.record(read.sequence_item, x, int(key), f"{snapshot.name_of(x)}[{key}]")
    return None


def item(snapshot: Snapshot, x: Any, key: Any, method: str = "__getitem__") -> Result | None:
    """`x[key]`, or None if it cannot be told."""
    if (place := item_place(snapshot, x, key, method)) is not None:
        found = result_of(place)
        has_default = method == "__getitem__" and hasattr(type(x), "__missing__")
        return None if has_default and found.value is MISSING else found
    is_native = buffers.holds_only_numbers(x) and not issubclass(type(x), Box)
    if not (is_native and method == "__getitem__" and _is_basic_index(key)):
        return None
    part = snapshot.contents(x, key)
    return None if part is None else Result(reads=[part])


def attribute_place(snapshot: Snapshot, found: Result, x: Any, name: str) -> Read | None:
    """The read of what assigning to `x.name` replaces, unless the assignment runs code."""
    cls = type(x)
    if read.is_in_python(cls, "__setattr__") or buffers.is_array(x):
        return None
    if issubclass(cls, type):
        return snapshot.class_member(x, name)
    member = read.class_attribute(cls, name, MISSING)
    if type(member) is MemberDescriptorType or issubclass(cls, threading.local):
        get: Getter = getattr if issubclass(cls, threading.local) else read.slot
        return snapshot.record(get, x, name, f"{snapshot.name_of(x)}.{name}")
    is_plain = not hasattr(type(member), "__set__") and not issubclass(cls, dict)
    return own(snapshot, found, x, name) if is_plain else None
