"""Checks on the range of a number, which hold whether or not it is traced."""

from __future__ import annotations

from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.context import context
from xpgrad.core.errors import located
from xpgrad.ops.indexing import Bounds, check
from xpgrad.ops.movement import cast
from xpgrad.transforms.arguments import leaf_value


def demand(condition: Any, problem: str, number: Any) -> None:
    """Raises `ValueError` unless `condition` holds of all of `number`, under `jit` as it runs."""
    if not isinstance(condition, bool):
        value = leaf_value(condition)
        if context.staging is not None or value.shape or value.batched_at:
            check(cast(value, dtypes.int64), Bounds(1, 1, ValueError, problem))
            return
    if not condition:
        raise ValueError(located(f"{problem}, got {number}"))
