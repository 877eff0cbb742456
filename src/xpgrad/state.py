"""The numbers in a model, an optimiser or a loader, by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array, place_of
from xpgrad.core.boundary import Call
from xpgrad.core.cells import Cell
from xpgrad.core.devices import NOWHERE
from xpgrad.core.errors import LoadError, located
from xpgrad.core.objects import TreeObject
from xpgrad.core.structure import Flat, dotted
from xpgrad.core.values import Value, from_host
from xpgrad.ops.movement import cast, transfer
from xpgrad.transforms.differential import leaf_value


def _names(flat: Flat) -> dict[str, int]:
    """The position of the array or cell that is saved under each name."""
    flat.refuse_hidden("A state dict")
    unsaved = {
        (*container.path, name)
        for container in flat.containers
        if isinstance(container.node, TreeObject)
        for name in container.node._unsaved
    }
    names: dict[str, int] = {}
    for path, position in flat.positions.items():
        if place_of(flat.leaves[position]) is None:
            continue
        if any(flat.paths[position][: len(prefix)] == prefix for prefix in unsaved):
            continue
        if names.setdefault(dotted(path), position) != position:
            raise ValueError(located(f"Two different leaves have the name {dotted(path)!r}"))
    return names


def state_dict(tree: Any) -> dict[str, Any]:
    """A snapshot of the cells and arrays in `tree`, as in {"0.weight": array}, under every path."""
    with Call((tree,)) as call:
        flat = Flat(tree)
        arrays = {name: Array(leaf_value(flat.leaves[i])) for name, i in _names(flat).items()}
        return dict(call.result(arrays))


def _fitted(given: Any, leaf: Any) -> Value:
    """`given` in the dtype and on the device of `leaf`."""
    value, wanted = xp.asarray(given)._read(), leaf_value(leaf)
    if value.shape != wanted.shape:
        raise ValueError(f"has the shape {value.shape}, not {wanted.shape}")
    if dtypes.is_inexact(value.dtype) and dtypes.outranks(value.dtype, wanted.dtype):
        raise ValueError(f"has the dtype {value.dtype}, not {wanted.dtype}")
    if isinstance(leaf, np.ndarray) and not leaf.flags.writeable:
        raise ValueError("is read-only in the tree")
    exact, value = value, cast(value, wanted.dtype)
    narrowed = not dtypes.is_inexact(wanted.dtype) and value is not exact
    if narrowed and xp.any(Array(cast(value, exact.dtype).ne(exact))):
        raise ValueError(f"has values that do not fit {wanted.dtype}")
    if wanted.device is NOWHERE:
        return from_host(value.host("Loading"), wanted.dtype)
    return transfer(value, wanted.device)


def load_state_dict(
    tree: Any, d: Mapping[str, Any], strict: bool = True
) -> tuple[list[str], list[str]]:
    """Fills `tree` in place from `d`, moving and casting, and returns (missing, unexpected) names.

    One path is enough for a tied cell. If anything does not fit, or if `strict` and a name is
    missing or unexpected, it raises `LoadError` and changes nothing.
    """
    if not isinstance(d, Mapping):
        raise TypeError(
            located(f"load_state_dict takes the tree, then a dict, not {type(d).__name__}")
        )
    with Call((tree,)):
        flat = Flat(tree)
        names = _names(flat)
        values: dict[int, tuple[str, Value]] = {}
        problems = []
        for name in filter(d.__contains__, names):
            try:
                value = _fitted(d[name], flat.leaves[names[name]])
            except (TypeError, ValueError) as error:
                problems.append(f"{name!r} {error}")
                continue
            first, known = values.setdefault(names[name], (name, value))
            if known is not value and not xp.all(
                Array(known.eq(value) | (known.ne(known) & value.ne(value)))
            ):
                problems.append(f"{name!r} differs from {first!r}, which it is tied to")
        matched = {names[name] for name in names if name in d}
        missing = [name for name, position in names.items() if position not in matched]
        unexpected = [name for name in d if name not in names]
        if strict or not matched:
            problems += [f"{name!r} is missing" for name in missing]
            problems += [f"{name!r} is unexpected" for name in unexpected]
        if problems:
            listed = "\n".join(f"  {problem}" for problem in problems)
            raise LoadError(located("The state does not fit the tree", listed))
        _fill(flat, {position: value for position, (_, value) in values.items()})
        return missing, unexpected


def _fill(flat: Flat, values: dict[int, Value]) -> None:
    for position, value in values.items():
        leaf = flat.leaves[position]
        if isinstance(leaf, (Cell, Array)):
            leaf._write(value)
        else:
            value.device.backend.assign(leaf, value.concrete("Loading").data)
    for node, _, path, _ in flat.containers:
        if isinstance(node, TreeObject) and any(flat.paths[i][: len(path)] == path for i in values):
            node._after_load()
