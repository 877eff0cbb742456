"""PyTorch's `inplace=True`, which overwrites the input with the result."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

from xpgrad.core.array import Array, place_of
from xpgrad.core.boundary import entry
from xpgrad.core.box import Box
from xpgrad.core.errors import located
from xpgrad.core.tree.cells import Cell
from xpgrad.xp.operands import dtype_of, is_weak

P = ParamSpec("P")


def _native(name: str, result: Any) -> Any:
    """Unwraps `result`: inside a transform it is an `xg.Array` even for a native input."""
    if not isinstance(result, Array):
        return result
    purpose = f"Overwriting a native array in {name}"
    return result._constant(purpose).concrete(purpose).data


def _overwritten(name: str, input: Any, result: Any) -> Any:
    if is_weak(input):  # As with `+=`, there is nothing to overwrite in a number.
        return result
    repair = "Leave out inplace=True, and use the result."
    if place_of(input) is None:
        raise TypeError(located(f"{name} cannot overwrite a {type(input).__name__}", repair))
    if (before := dtype_of(input)) is not (after := dtype_of(result)):
        raise TypeError(located(f"In place, {name} cannot turn {before} into {after}", repair))
    try:
        input[...] = result if isinstance(input, Box) else _native(name, result)
    except (TypeError, ValueError, RuntimeError) as error:
        error.add_note(repair)
        raise
    return result if isinstance(input, Cell) else input


def inplace_entry(function: Callable[P, Any]) -> Callable[P, Any]:
    """As `entry`, and implements `inplace`, since `function` only sees a copy of its input."""
    function = entry(function)
    position = list(inspect.signature(function).parameters).index("inplace")

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        result = function(*args, **kwargs)
        if not (args[position] if len(args) > position else kwargs.get("inplace")):
            return result
        return _overwritten(function.__name__, args[0] if args else kwargs["input"], result)

    return wrapper
