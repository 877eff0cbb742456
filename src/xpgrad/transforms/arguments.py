"""Converting and checking the arguments and results of transforms."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array, Key, Scalar, value_of
from xpgrad.core.boundary import rewrapped
from xpgrad.core.box import Box, default_device
from xpgrad.core.devices import NOWHERE, native_device
from xpgrad.core.errors import located, mismatch
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.structure import NUMBERS, Path, dotted
from xpgrad.core.values import Value, Wrapper, from_host, literal
from xpgrad.ops import movement


def leaf_value(leaf: Any) -> Value:
    """The value of any leaf. A number has its default dtype and belongs to no device."""
    value = value_of(leaf)
    if value is None:
        return literal(leaf, dtypes.scalar_dtype(leaf) or dtypes.canonical(type(leaf)))
    return unwrapped(value)


def exact_value(leaf: Any) -> Value:
    """As `leaf_value`, but a number keeps all of its digits, and a NumPy scalar its dtype."""
    if not isinstance(leaf, NUMBERS):
        return leaf_value(leaf)
    host = np.asarray(leaf)
    return from_host(host, dtypes.canonical(host.dtype))


def unwrapped(value: Value) -> Value:
    """Strips the wrappers of finished traces, which would hide `value` from running ones."""
    while isinstance(value, Wrapper) and not value.trace.running:
        value = value.primal
    return value


def is_floating(leaf: Any) -> bool:
    if isinstance(leaf, NUMBERS):
        return isinstance(leaf, (float, complex, np.inexact))
    device = native_device(leaf)
    return dtypes.is_inexact(leaf.dtype if device is None else device.backend.describe(leaf)[1])


def is_trained(leaf: Any, owned: bool) -> bool:
    """Whether a leaf has a gradient: an unfrozen `Param`, or a floating leaf outside a module."""
    return (leaf._is_trained() if isinstance(leaf, Cell) else not owned) and is_floating(leaf)


def settled(value: Value) -> Value:
    """Puts `value` on the default device, if it belongs to none."""
    return movement.transfer(value, default_device()) if value.device is NOWHERE else value


def like(leaf: Any, value: Value) -> Box:
    """Boxes `value` as a derivative of `leaf`: in a new cell for a cell, so that ties are kept."""
    return leaf._like(settled(value)) if isinstance(leaf, Cell) else Array(settled(value))


def as_result(leaf: Any, value: Value) -> Any:
    """As `rewrapped`, but what was a number is an array like any other."""
    return rewrapped(leaf, value) if isinstance(leaf, (Cell, Key)) else Array(settled(value))


def fitted(leaf: Any, primal: Value, what: str) -> Value:
    """Checks a user's tangent or cotangent against its primal, and returns its value."""
    value = leaf_value(leaf)
    if value.shape != primal.shape:
        raise ValueError(located(f"{what} has the shape {value.shape}, not {primal.shape}"))
    weak = isinstance(leaf, (Scalar, *NUMBERS)) or primal.device is NOWHERE
    if value.dtype is not primal.dtype and (not weak or dtypes.outranks(value.dtype, primal.dtype)):
        raise TypeError(located(f"{what} has the dtype {value.dtype}, not {primal.dtype}"))
    value = movement.cast(value, primal.dtype)
    if primal.device is NOWHERE:
        return value
    if value.device is not primal.device and value.device is not NOWHERE:
        raise mismatch(f"{what} is on {value.device} and its primal on {primal.device}")
    return movement.transfer(value, primal.device)


def describe(what: str, path: Path) -> str:
    return f"{what} {dotted(path)!r}" if path else what


def refuse_unsliceable(x: Any, transform: str) -> None:
    """Raises for a sequence that is not a leaf, and so would be passed whole instead of sliced."""
    if isinstance(x, (range, Iterator)):
        problem = f"{transform} slices arrays, and cannot slice a {type(x).__name__}"
        raise TypeError(located(problem, "Use xp.arange, xp.asarray or xp.stack."))


def require_function(f: Callable[..., Any], transform: str) -> None:
    if not callable(f):
        repair = f"Write {transform}(f)(x), not {transform}(f(x))."
        raise TypeError(located(f"{transform} takes a function, got {type(f).__name__}", repair))
