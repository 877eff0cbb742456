"""Keys that tell when two calls can share a trace. What a key leaves out is guarded."""

from __future__ import annotations

import enum
import types
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from xpgrad.core.box import Box
from xpgrad.core.devices import NOWHERE, Device, native_device
from xpgrad.core.dtypes import scalar_dtype
from xpgrad.core.numbers import is_traced_number
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.nodes import Keys, node_kind
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.references import CONTAINERS, references
from xpgrad.core.tree.structure import DEEPEST, NUMBERS, Branch, Flat, Leaf, Structure

#: Something hashable, which a type checker cannot see of a tuple with a class in it.
Signature: TypeAlias = Any

_BY_VALUE = (
    *(type(None), bool, int, str, bytes, range, frozenset),
    *(enum.Enum, types.MethodType, np.dtype, Device),
)
_BY_IDENTITY = (TreeObject, Cell)
_BY_REPR = (float, complex, np.generic, slice)
_BY_CONTENTS = (*CONTAINERS, bytearray)


class Same:
    """Wraps an object so that a key compares it by identity."""

    def __init__(self, x: object) -> None:
        self.x = x

    def __hash__(self) -> int:
        return id(self.x)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.x is self.x


def is_opaque_collection(x: Any) -> bool:
    """Whether `x` is a set or the like: not a tree, yet keyed by its contents."""
    return isinstance(x, _BY_CONTENTS) and node_kind(type(x)) is None


def static_key(x: Any, inside: tuple[int, ...] = ()) -> Signature:
    """A key by value, or else by identity. 1, 1.0 and True all differ, as do 0.0 and -0.0."""
    if isinstance(x, _BY_VALUE):
        return type(x), x
    if isinstance(x, _BY_REPR):
        return type(x), repr(x)
    if isinstance(x, bytearray):
        return type(x), bytes(x)
    if not isinstance(x, CONTAINERS) or id(x) in inside or len(inside) == DEEPEST:
        return Same(x)
    inside = (*inside, id(x))
    return type(x), *((static_key(name), static_key(item, inside)) for name, item in references(x))


def _typed(keys: Keys) -> Signature:
    return keys, *map(type, keys)


def structure_key(structure: Structure) -> Signature:
    if isinstance(structure, Leaf):
        return structure.position
    if isinstance(structure, Branch):
        children = map(structure_key, structure.children)
        return structure.cls, _typed(structure.keys), static_key(structure.extra), *children
    return static_key(structure.value)


def leaf_key(leaf: Any) -> tuple[Any, ...]:
    """What a trace assumes about a leaf. If it is traced, this ends in shape, dtype and device."""
    if isinstance(leaf, Box):
        trained = isinstance(leaf, Cell) and leaf._is_trained()
        return type(leaf), trained, leaf.shape, leaf.dtype, leaf._place()
    if is_traced_number(leaf):
        return type(leaf), (), scalar_dtype(leaf), NOWHERE
    if (device := native_device(leaf)) is not None:
        return *device.backend.describe(leaf), device
    return (static_key(leaf),)


def tree_key(flat: Flat) -> Signature:
    return structure_key(flat.structure), *map(leaf_key, flat.leaves)


def fast_key(items: Iterable[Any], roots: list[Any], depth: int = DEEPEST) -> Signature:
    """A key for some arguments, in which cells and objects go by identity, unopened.

    Those, and the leaves outside them, are the call's roots, and are added to `roots`.
    """
    key: list[Signature] = []
    for x in items:
        if issubclass(type(x), _BY_IDENTITY):  # `isinstance` would ask each array for its class.
            key.append(id(x))
        elif (device := native_device(x)) is not None:
            key.append((type(x), x.shape, x.dtype, id(device)))
        elif isinstance(x, (Box, *NUMBERS)):
            key.append(float if type(x) is float else leaf_key(x))
        else:
            key.append(_fast_key_inside(x, roots, depth - 1))
            continue
        roots.append(x)
    return tuple(key)


def _fast_key_inside(x: Any, roots: list[Any], depth: int) -> Signature:
    cls = type(x)
    if depth < 0:  # At once, for a tree whose branches are shared may have no end of paths.
        raise RecursionError
    if cls is tuple or cls is list:
        return cls, fast_key(x, roots, depth)
    if (kind := node_kind(cls)) is None:
        return static_key(x)
    keys, children, extra = kind.split(x)
    extra = None if extra is None else static_key(extra)
    return cls, _typed(keys), extra, fast_key(children, roots, depth)
