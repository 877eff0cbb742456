"""Checks on the range of a number, which hold whether or not it is traced."""

from __future__ import annotations

from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.context import context
from xpgrad.core.errors import located
from xpgrad.ops.indexing import Bounds, check
from xpgrad.ops.movement import cast
from xpgrad.transforms.differential import leaf_value


def demand(condition: Any, problem: str, number: Any) -> None:
    """Raises `ValueError` unless `condition` holds of `number`: under `jit`, as the call runs."""
    if context.staging is not None and not isinstance(condition, bool):
        check(cast(leaf_value(condition), dtypes.int64), Bounds(1, 1, ValueError, problem))
    elif not condition:
        raise ValueError(located(f"{problem}, got {number}"))
