"""Overwrites the leaves of a tree in place: cells, arrays and numbers, in any container."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xpgrad.core.array import Array
from xpgrad.core.backend import Backend
from xpgrad.core.box import Box
from xpgrad.core.devices import native_device
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.structure import NUMBERS, Flat, Leaf
from xpgrad.core.values import Concrete, Value

#: Overwrites one leaf of a tree.
Writer = Callable[[Value], object]


def _numbers(value: Value) -> Concrete:
    return Array(value)._constant("Loading x outside a cell").concrete("Loading")


def as_leaf(leaf: Any, value: Value) -> Any:
    """`value` as a number or a native array, whichever `leaf` is."""
    if not isinstance(leaf, NUMBERS):
        return _numbers(value).copy()
    number = _numbers(value).host("Loading")[()]
    return number if isinstance(leaf, np.generic) else type(leaf)(number.item())


def _can_assign(backend: Backend) -> bool:
    scratch = backend.upload(np.zeros(1, bool))
    try:
        backend.assign(scratch, backend.copy(scratch))
    except (TypeError, ValueError):
        return False
    return True


def _setters(flat: Flat) -> dict[int, Callable[[Any], object]]:
    """For each leaf whose container can be changed, how to put another in its place."""
    setters: dict[int, Callable[[Any], object]] = {}
    for node, branch, _, _ in flat.containers:
        is_open = dataclasses.is_dataclass(node) and not node.__dataclass_params__.frozen  # type: ignore[union-attr]
        by_name = is_open or isinstance(node, TreeObject)
        if by_name or type(node) is list or isinstance(node, dict):
            put: Any = setattr if by_name else operator.setitem
            for key, child in zip(branch.keys, branch.children):
                if isinstance(child, Leaf):
                    setters[child.position] = partial(put, node, key)
    return setters


def leaf_writers(flat: Flat) -> tuple[dict[int, Writer], dict[int, str]]:
    """How to overwrite each leaf that can be, and for each of the others the reason why not."""
    writers: dict[int, Writer] = {}
    fixed: dict[int, str] = {}
    setters = _setters(flat)
    for position, leaf in enumerate(flat.leaves):
        device = native_device(leaf)
        if isinstance(leaf, Box):
            writers[position] = leaf._write
        elif isinstance(leaf, np.ndarray) and not leaf.flags.writeable:
            fixed[position] = "is read-only in the tree"
        elif device is not None and _can_assign(device.backend):
            writers[position] = partial(_assign, leaf)
        elif position in setters:
            writers[position] = partial(_replace, setters[position], leaf)
        else:
            fixed[position] = "cannot be changed in place: keep it in a dict or an nn.State"
    return writers, fixed


def _assign(array: Any, value: Value) -> None:
    value.device.backend.assign(array, _numbers(value).data)


def _replace(put: Callable[[Any], object], leaf: Any, value: Value) -> None:
    put(as_leaf(leaf, value))
