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
    found, terms, written = [], [x], 0
    while terms:
        term = terms.pop()
        if not isinstance(term, Node) or term.size != x.size or x.size < _WORTH_IT:
            return []
        if term.name == "scatter_add" or (term.name == "update_slice" and _is_zero(term.args[0])):
            found.append(term)
            written += term.args[-1].size
        elif term.name not in ("add", "reshape") and not _is_zero(term):
            return []
        if 4 * written > x.size:
            return []
        if not _is_zero(term):
            terms += term.args if term.name == "add" else term.args[:1]
    return found


def _is_carried(x: Value) -> bool:
    """Whether `x` is, but for a few rows, an operand of the body or a result of an inner loop."""
    while isinstance(x, Node) and x.name in ("reshape", "scatter_add", "scatter_set"):
        x = x.args[0]
    return isinstance(x, Node) and x.name in ("", "tuple_item")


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
    # Slices fuse with what is computed whole, as the gates of a recurrent layer are.
    if not scatters or not (_is_carried(total) or any(x.name == "scatter_add" for x in scatters)):
        return None
    return reshape(reduce(_add_rows, scatters, total), term.shape)
