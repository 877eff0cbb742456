"""Making sure that the gradients from which a `grad_scaler` divides its scale were multiplied.

The record is a cell, so it is kept by compiled code too, which runs no Python.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xpgrad import xp
from xpgrad.core.cells import Cell, State
from xpgrad.core.roles import ScaledGradient, are_gradients
from xpgrad.core.values import Value
from xpgrad.ops.indexing import Bounds, check
from xpgrad.transforms.differential import Differential

#: When `opt.scale` was last called.
_NEVER, _BEFORE_LAST_UPDATE, _SINCE_LAST_UPDATE = range(3)
_PROBLEM = (
    "The rule has a grad_scaler, but the loss was not scaled, so the step would be too small. "
    "Differentiate opt.scale(loss)"
)


def new_record(scale: Cell) -> State:
    return State(xp.asarray(_NEVER, device=scale.device))


def note_scaled(record: State, loss: Value) -> None:
    record[...] = _SINCE_LAST_UPDATE
    while isinstance(loss, Differential):
        loss.trace.is_scaled, loss = True, loss.primal


def require_scaled(record: State, gradients: Sequence[Any]) -> None:
    """Raises `ValueError` if these leaves cannot have come from `opt.scale`."""
    # The usual step is known to be right as it is traced, and so waits for no check.
    if not any(isinstance(leaf, ScaledGradient) for leaf in gradients):
        # What is not marked as a gradient may be one from before the last update.
        least = _SINCE_LAST_UPDATE if are_gradients(gradients) else _BEFORE_LAST_UPDATE
        check(record._read(), Bounds(least, _SINCE_LAST_UPDATE, ValueError, _PROBLEM))
    record[...] = _BEFORE_LAST_UPDATE
