"""Moving and casting whole trees."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from xpgrad.core import dtypes
from xpgrad.core.array import Key, value_of
from xpgrad.core.boundary import Call, home_of, rewrapped
from xpgrad.core.box import Box, default_device
from xpgrad.core.devices import CPU, NOWHERE, Device, opened, resolve
from xpgrad.core.errors import located, mismatch
from xpgrad.core.transactions.sharing import together
from xpgrad.core.tree.cells import Cell, Param
from xpgrad.core.tree.completeness import copyable, whole
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.structure import Flat, Path, build, dotted
from xpgrad.core.values import Value
from xpgrad.ops.movement import cast, transfer

Tree = TypeVar("Tree")


def _converted(flat: Flat, convert: Callable[[Value], Value]) -> list[Any]:
    """New cells and arrays for the leaves. Whatever belongs to no device is only copied."""
    leaves = []
    for leaf in flat.leaves:
        value = value_of(leaf)
        if value is not None:
            value = value if value.device is NOWHERE else convert(value)
            leaf = rewrapped(leaf, value)
        leaves.append(leaf)
    return leaves


def _copied(flat: Flat, leaves: list[Any]) -> Any:
    """The tree with new `leaves`. Unless it has a model, each copy is linked to its original."""
    built: dict[int, Any] = {}
    tree = build(flat.structure, leaves, built)
    if not any(isinstance(leaf, Param) for leaf in leaves):
        for node, branch, _, _ in flat.containers:
            if isinstance(node, TreeObject):
                built[id(branch)]._stand_in_for(node)
    return tree


def to_device(tree: Tree, device: Any) -> Tree:
    """A copy of `tree` on `device`: arrays, models, optimisers, loaders, containers of them.

    Ties within one call are kept, and cells are new even if the device is the same.
    """
    target = resolve(device)
    with Call((tree,)) as call:
        flat = copyable(tree, "to_device")
        leaves = _converted(flat, lambda value: transfer(value, target))
        for old, new in zip(flat.leaves, leaves):
            if isinstance(old, Cell) and old._place() is not new._place():
                new._ancestor = old._token
        moved: Tree = call.result(_copied(flat, leaves))
        return moved


def _cast_floating(value: Value, dtype: dtypes.DType) -> Value:
    return cast(value, dtype) if dtypes.kind(value.dtype) == "f" else value


def astype(tree: Tree, dtype: Any) -> Tree:
    """A copy of `tree` with its floating leaves cast to `dtype`.

    An optimiser's moments, a moving average and running statistics stay float32 or wider, and a
    rate float64.
    """
    target = dtypes.canonical(dtype)
    if dtypes.kind(target) != "f":
        raise TypeError(located(f"astype casts a tree to a floating dtype, got {target}"))
    with Call((tree,)) as call:
        flat = copyable(tree, "astype")
        leaves = _converted(flat, lambda x: _cast_floating(x, target))
        own = {id(c): d for node in flat.objects for c, d in node._cast_dtypes(target).items()}
        for position, leaf in enumerate(flat.leaves):
            if id(leaf) in own:
                leaves[position] = leaf._like(_cast_floating(leaf._read(), own[id(leaf)]))
        converted: Tree = call.result(_copied(flat, leaves))
        return converted


def to_numpy(tree: Any) -> Any:
    """`tree` with NumPy arrays for its arrays and bare cells. A module's cells go to the CPU."""
    flat = copyable(tree, "to_numpy")
    leaves = together(flat.leaves, lambda: _converted(flat, lambda value: transfer(value, CPU)))
    for position, (leaf, owned) in enumerate(zip(leaves, flat.owned)):
        stays = isinstance(leaf, Key) or (owned and isinstance(leaf, Cell))
        if isinstance(leaf, Box) and not stays:
            leaves[position] = leaf._export("to_numpy")
    return flat.rebuild(leaves)


def device_of(tree: Any) -> Device:
    """The one device that `tree` is on. A tree with no arrays is on the default device."""
    flat = whole(tree, "device_of")
    found: dict[Device, Path] = {}
    for leaf, path in zip(flat.leaves, flat.paths):
        if (device := home_of(leaf)) is not None:
            found.setdefault(device, path)
    if len(found) > 1:
        listed = " and ".join(f"{dotted(path)!r} on {device}" for device, path in found.items())
        raise mismatch(f"The tree has {listed}")
    return next(iter(found), default_device())


def synchronize(device: Any = None) -> None:
    """Waits for the work queued on `device`, or on every device that has been used."""
    for each in opened() if device is None else [resolve(device)]:
        each.backend.synchronize()
