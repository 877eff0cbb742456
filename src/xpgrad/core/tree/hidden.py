"""Finding the arrays and cells that the walk passes over, in the static values of a tree.

No cell may lie there, since it would never be trained, moved or saved. An array may, as a
constant: in the closure of a function, or in an object that a module keeps, such as a tokeniser.
"""

from __future__ import annotations

import gc
from collections import UserDict, UserList
from collections.abc import Container, Iterable, Iterator
from numbers import Number
from types import FunctionType
from typing import Any

import numpy as np

from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.contents import contents, is_a, is_array_or_cell, search
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.references import CONTAINERS, instance_dict

COLLECTIONS = (*CONTAINERS, UserDict, UserList)
_LARGE = 64
_ARRAY_METHODS = ("__array__", "__array_interface__", "__arrow_c_stream__", "toarray", "typecode")


def is_array_like(x: Any) -> bool:
    """Whether `x` has numbers in bulk, as a data frame or a sparse matrix has."""
    return not is_a(x, np.generic) and any(hasattr(type(x), a) for a in _ARRAY_METHODS)


def hides_arrays(x: Any) -> bool:
    """Whether `x` is data that holds what should have been leaves. A callable is not data."""
    found = search(x, lambda holder: () if callable(holder) else contents(holder))
    return any(is_a(each, TreeObject) or is_array_or_cell(each) for each in found)


def hides_cells(x: Any) -> bool:
    """As `hides_arrays`, for an object that a module keeps, whose arrays are constants."""
    if is_a(x, COLLECTIONS):
        return hides_arrays(x)

    def inside(holder: Any) -> Iterable[Any]:
        return () if callable(holder) or is_a(holder, TreeObject) else _skimmed(holder)

    return any(is_a(each, Cell) for each in search(x, inside))


def hides_numbers(x: Any) -> bool:
    """Whether the collection `x` has numbers, or has collections that do."""
    found = search(x, lambda holder: contents(holder) if is_a(holder, COLLECTIONS) else ())
    collections = (each for each in found if is_a(each, COLLECTIONS))
    return any(is_a(item, Number) for each in collections for item in contents(each))


def hidden_data(x: Any, owned: bool, parts: Container[int]) -> Any:
    """An array or a module in `x` that is neither a constant nor among `parts`, or None."""
    if owned and not (is_a(x, COLLECTIONS) or is_array_like(x)):
        return None

    def inside(holder: Any) -> list[Any]:
        is_code = callable(holder) if owned else is_a(holder, (FunctionType, type))
        return [] if is_code or id(holder) in parts else contents(holder)

    for found in search(x, inside):
        is_module = is_a(found, TreeObject) and not callable(x)
        if is_module or (
            id(found) not in parts and (is_array_or_cell(found) or is_array_like(found))
        ):
            return found
    return None


def is_wrapper(x: Any) -> bool:
    """Whether `x` is a function made of another, as by `jit`."""
    return callable(x) and "__wrapped__" in (instance_dict(x) or ())


def is_variable(x: Any) -> bool:
    """Whether `x` is a cell, or PyTorch's kind of one."""
    return is_a(x, Cell) or (type(x).__name__ == "Parameter" and is_array_or_cell(x))


def is_loader(x: Any) -> bool:
    return is_a(x, TreeObject) and hasattr(type(x), "__iter__") and not callable(x)


def _skimmed(x: Any, parts: Container[int] = ()) -> Iterable[Any]:
    """As `contents`, but of a large collection only what the garbage collector tracks.

    That is every cell, but no array, and no tuple or dict of plain values. So a vocabulary costs
    next to nothing.
    """
    if type(x) in (dict, tuple) and len(x) > _LARGE and not gc.is_tracked(x):
        return ()
    held = contents(x, parts)
    return filter(gc.is_tracked, held) if len(held) > _LARGE else held


def reached(x: Any, parts: Container[int], thorough: bool) -> Iterator[Any]:
    """What `x` holds, short of what is inside `parts`, and inside loaders, which are data.

    It has the arrays in large collections only if it is `thorough`.
    """
    opened = contents if thorough else _skimmed
    return search(x, lambda y: () if id(y) in parts or is_loader(y) else opened(y, parts))
