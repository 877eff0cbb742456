"""Checks on the settings of layers, rules, schedules and loaders."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection
from numbers import Real
from typing import Any, TypeVar

from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array, value_of
from xpgrad.core.context import context
from xpgrad.core.errors import located
from xpgrad.transforms.range_checks import demand

Choice = TypeVar("Choice", bound=str | None)


def not_flag(name: str, value: Any) -> Any:
    """`value`, unless it is True: a flag in the wrong position would pass for the number 1."""
    if value is True:
        raise TypeError(located(f"{name} must be a number, got True", "Give the flag by its name."))
    return value


def number(name: str, value: Any) -> Any:
    """`value` as a float. Inside a transform an array stays one, as it may be traced."""
    if isinstance(value, Real):
        return float(not_flag(name, value))
    array = value_of(value)
    if array is None or dtypes.kind(array.dtype) == "c":
        kind = type(value).__name__ if array is None else array.dtype
        raise TypeError(located(f"{name} must be a real number, got {kind}"))
    if array.shape:
        raise ValueError(located(f"{name} must be one number, got the shape {array.shape}"))
    if context.level and isinstance(value, Array):
        return value if dtypes.is_inexact(value.dtype) else xp.astype(value, xp.float64)
    return float(Array(array))


def bounded(name: str, value: Any, below: float = math.inf) -> Any:
    """A number in [0, below)."""
    value, limit = number(name, value), f"below {below}" if below < math.inf else "finite"
    demand((value >= 0) & (value < below), f"{name} must be at least 0 and {limit}", value)
    return value


def positive(name: str, value: Any) -> Any:
    """A number above 0, infinity included."""
    value = number(name, value)
    demand(value > 0, f"{name} must be above 0", value)
    return value


def probability(name: str, value: Any) -> Any:
    """`value` unconverted, since it may be a cell. It must lie in [0, 1]."""
    if value_of(value) is None:
        number(name, value)
    demand((value >= 0) & (value <= 1), f"{name} must lie between 0 and 1", value)
    return value


def fraction(name: str, value: Any) -> Any:
    """A number in [0, 1]."""
    return probability(name, number(name, value))


def count(name: str, value: Any, least: int = 0) -> int:
    """An integer that is no less than `least`."""
    if not hasattr(value, "__index__") or isinstance(value, bool):
        raise TypeError(located(f"{name} must be an integer, got {value!r}"))
    demand(operator.index(value) >= least, f"{name} must be at least {least}", value)
    return operator.index(value)


def sequence(name: str, values: Any, length: int | None = None) -> tuple[Any, ...]:
    """The items of a list or the like."""
    if isinstance(values, str) or not hasattr(values, "__iter__"):
        raise TypeError(located(f"{name} must be a sequence, got {values!r}"))
    items = tuple(values)
    if length not in (None, len(items)):
        raise ValueError(located(f"{name} must have {length} items, got {len(items)}"))
    return items


def one_of(name: str, value: Choice, choices: Collection[Choice]) -> Choice:
    """One of a few named options."""
    if not isinstance(value, str | None) or value not in choices:
        listed = ", ".join("None" if known is None else f'"{known}"' for known in choices)
        raise ValueError(located(f"{name} must be one of {listed}, got {value!r}"))
    return value


def is_used(setting: Any) -> bool:
    """Whether a term that is multiplied by `setting` has to be computed."""
    return not isinstance(setting, Real) or bool(setting)
