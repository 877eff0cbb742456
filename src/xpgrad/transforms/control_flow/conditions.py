"""Checking the scalars that steer a loop or a branch."""

from __future__ import annotations

from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.errors import located
from xpgrad.core.tree.structure import Flat
from xpgrad.core.values import Value
from xpgrad.ops.elementwise import select
from xpgrad.ops.movement import cast
from xpgrad.transforms.arguments import leaf_value


def _scalar(x: Any, what: str, wanted: str, repair: str) -> Value:
    if [id(leaf) for leaf in Flat(x).leaves] != [id(x)]:
        raise TypeError(located(f"{what} must be {wanted}, got {type(x).__name__}"))
    value = leaf_value(x)
    if value.shape:
        problem = f"{what} must be {wanted}, got an array of shape {value.shape}"
        raise ValueError(located(problem, repair))
    return value


def as_predicate(x: Any, what: str) -> Value:
    """Any number counts as true unless it is zero, as in Python."""
    repair = "Reduce it with xp.any or xp.all, or map the function with xg.vmap."
    return cast(_scalar(x, what, "one boolean", repair).detach(), dtypes.bool_)


def as_integer(x: Any, what: str) -> Value:
    value = _scalar(x, what, "one integer", "Map the function with xg.vmap.")
    if value.dtype.kind not in "iub":
        raise TypeError(located(f"{what} must be one integer, got {value.dtype}"))
    wide = cast(value, dtypes.int64)
    # The upper half of uint64 would wrap round.
    return select(wide < 0, 2**63 - 1, wide) if value.dtype is dtypes.uint64 else wide
