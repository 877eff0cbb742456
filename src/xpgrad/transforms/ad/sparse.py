"""Adding up cotangents that are zero but for a few rows, as those of `table[i]` are.

The rows are added straight to the total, which a compiled loop can do in place. A whole array of
zeros in each step would make the backward pass quadratic.
"""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.context import context
from xpgrad.core.values import Value, from_host
from xpgrad.graph import Node
from xpgrad.ops.indexing import scatter_add
from xpgrad.ops.movement import cast, reshape, transfer

#: A sum of fewer elements than this is quicker whole.
_WORTH_IT = 129


def _is_zero(x: Node) -> bool:
    while x.name in ("broadcast", "transfer"):
        x = x.args[0]
    return x.literal == 0


def _scatters(x: Value) -> list[Node]:
    """The writes of a few elements into zeros that `x` is the sum of, if it is that."""
    found = []
    while isinstance(x, Node) and x.name in ("reshape", "scatter_add"):
        found += [x] * (x.name == "scatter_add")
        x = x.args[0]
    if isinstance(x, Node) and x.name == "update_slice":
        found.append(x)
        x = x.args[0]
    written = sum(scatter.args[-1].size for scatter in found)
    is_sparse = isinstance(x, Node) and _is_zero(x) and x.size >= max(4 * written, _WORTH_IT)
    return found if is_sparse else []


def _add_rows(total: Value, scatter: Node) -> Value:
    shape, rows = scatter.shape, cast(scatter.args[-1], total.dtype)
    if scatter.name == "scatter_add":
        return scatter_add(reshape(total, shape), scatter.args[1], rows)
    # The axes up to the last that the window cuts become one axis of rows.
    cut = 1 + max(axis for axis, size in enumerate(shape) if rows.shape[axis] < size)
    positions = np.ravel_multi_index(np.ix_(*scatter.params["window"][:cut]), shape[:cut]).ravel()
    table = reshape(total, (math.prod(shape[:cut]), *shape[cut:]))
    rows = reshape(rows, (positions.size, *shape[cut:]))
    return scatter_add(table, transfer(from_host(positions, dtypes.int64), table.device), rows)


def sparse_sum(total: Value, term: Value) -> Value | None:
    """The sum, in the dtype of `total`, if this is the body of a loop and either is sparse."""
    if context.staging is None or not context.staging.repeats or total.device is not term.device:
        return None
    if not (scatters := _scatters(term)) and total.dtype is term.dtype:
        scatters, total = _scatters(total), term
    return reshape(reduce(_add_rows, scatters, total), term.shape) if scatters else None
