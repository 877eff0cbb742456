"""Checks that the gradients that a `grad_scaler` unscales came from a scaled loss.

The record is a cell, so that compiled code, which runs no Python, updates it too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xpgrad import xp
from xpgrad.core.array import Array
from xpgrad.core.scopes import enclosing, parent_scopes
from xpgrad.core.tree.cells import Cell, State
from xpgrad.core.tree.roles import ScaledGradient, ScalingRecord, are_gradients
from xpgrad.core.values import Value
from xpgrad.ops.indexing import Bounds, check
from xpgrad.transforms.ad.base import ADTrace, ADValue
from xpgrad.transforms.arguments import leaf_value
from xpgrad.xp.operands import is_weak

#: When `opt.scale` was last called.
_NEVER, _BEFORE_LAST_UPDATE, _SINCE_LAST_UPDATE = range(3)
_PROBLEM = (
    "The rule has a grad_scaler, but the loss was not scaled, so the step would be too small. "
    "Differentiate opt.scale(loss)"
)


def new_record(scale: Cell) -> State:
    return ScalingRecord(xp.asarray(_NEVER, device=scale.device))


def note_scaled(record: State, operand: Any) -> None:
    """Notes a call of `opt.scale` on `operand`, unless that can have no effect on a gradient."""
    value = leaf_value(operand)
    is_differentiated = any(isinstance(scope.trace, ADTrace) for scope in enclosing())
    if not (is_differentiated or value.shape or value.batched_at or is_weak(operand)):
        # The operand is a loss that was differentiated already, unless it is 1: a cotangent seed.
        is_one = xp.asarray(xp.equal(Array(value), 1), device=record.device)
        record.value = xp.where(is_one, _SINCE_LAST_UPDATE, record)
    elif not parent_scopes():  # A worker may not write it.
        # It is not read, so threads that take gradients side by side do not conflict.
        record.value = _SINCE_LAST_UPDATE


def mark_traces(scaled: Value) -> None:
    """Tells the transforms that differentiate `scaled` to mark their gradients as scaled."""
    while isinstance(scaled, ADValue):
        scaled.trace.is_scaled, scaled = True, scaled.primal


def require_scaled(record: State, gradients: Sequence[Any]) -> None:
    """Raises `ValueError` if these leaves cannot have come from `opt.scale`."""
    # Usually the gradients are marked at trace time, and no run-time check is needed.
    if not any(isinstance(leaf, ScaledGradient) for leaf in gradients):
        # An unmarked tree may hold gradients from before the last update.
        least = _SINCE_LAST_UPDATE if are_gradients(gradients) else _BEFORE_LAST_UPDATE
        check(record._read(), Bounds(least, _SINCE_LAST_UPDATE, ValueError, _PROBLEM))
    record[...] = _BEFORE_LAST_UPDATE
