"""Telling parameters from their gradients, which are trees of the same structure."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from xpgrad.core.tree.cells import Param, State, original
from xpgrad.core.tree.structure import Flat


class Gradient(Param):
    """A `Param` in a gradient. The mark is a class so that it survives copies and `jit`."""

    __slots__ = ()


class ScaledGradient(Gradient):
    """The gradient of a loss that went through `opt.scale`."""

    __slots__ = ()


class ScalingRecord(State):
    """When an optimiser last scaled a loss for a derivative. A plain run leaves another value."""

    __slots__ = ()


def mark(gradient: Any, is_scaled: bool) -> None:
    """Marks a new leaf as a gradient, if it is a plain `Param`."""
    if unmarked(type(gradient)) is Param:
        gradient.__class__ = ScaledGradient if is_scaled else Gradient


def unmarked(cls: type[Any]) -> type[Any]:
    """`cls` without the mark of a gradient."""
    return Param if issubclass(cls, Gradient) else cls


#: By id, the leaves that have served as parameters. A native array can carry no mark of its own.
_parameters: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note_parameters(leaves: Iterable[Any]) -> None:
    """Remembers that these leaves were differentiated by, or trained."""
    for leaf in map(original, leaves):
        if id(leaf) not in _parameters and type(leaf).__weakrefoffset__:
            _parameters[id(leaf)] = leaf


def _is_noted(leaf: Any) -> bool:
    return id(original(leaf)) in _parameters


def are_gradients(leaves: Sequence[Any]) -> bool:
    """Whether the `Param` cells among these leaves, of which there are some, hold gradients."""
    cells = [leaf for leaf in leaves if isinstance(leaf, Param)]
    return bool(cells) and all(isinstance(cell, Gradient) for cell in cells)


def are_swapped(parameters: Sequence[Any], grads: Any) -> bool:
    """Whether these leaves are known to be gradients, or the tree `grads` to be parameters."""
    if any(map(_is_noted, parameters)):
        return False
    gradients = Flat(grads).leaves
    if any(isinstance(x, Gradient) for x in gradients):
        return False
    has_cells = any(isinstance(x, Param) for x in gradients)
    return (has_cells and are_gradients(parameters)) or any(map(_is_noted, gradients))
