"""Embedding lookup and one-hot encoding."""

from __future__ import annotations

import operator
from typing import Any

from xpgrad import xp
from xpgrad._validation import count, positive
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.context import context
from xpgrad.core.errors import TraceError, located
from xpgrad.core.tree.cells import Cell
from xpgrad.nn.functional.operands import checked_indices, on_device_of, upcast
from xpgrad.ops.indexing import gather
from xpgrad.ops.rescaling import shrunk
from xpgrad.transforms.staging import StagingTrace


def table_shape(shape: tuple[int, ...], padding_idx: int | None) -> tuple[int, int, int | None]:
    """The rows and columns of a table, and its padding row counted from the front."""
    if len(shape) != 2:
        raise ValueError(located(f"An embedding needs a matrix, got the shape {shape}"))
    rows, columns = shape
    if padding_idx is not None and not -rows <= operator.index(padding_idx) < rows:
        raise IndexError(located(f"padding_idx {padding_idx} is out of range for {rows} rows"))
    return rows, columns, None if padding_idx is None else padding_idx % rows


def _row_counts(positions: Array, rows: int) -> Array:
    """How often each row is read."""
    none = xp.zeros(rows, dtype=positions.dtype, device=positions.device)
    return xp.scatter_add(none, positions, xp.ones_like(positions))


def _tangent_only(x: Array) -> Array:
    """Zeros that have the derivatives of `x`."""
    return xp.subtract(x, xp.stop_gradient(x))


def _renormed(weight: Any, is_used: Array, max_norm: float, norm_type: float) -> Array:
    """The table with used rows scaled down to `max_norm`. Derivatives ignore the scaling."""
    table = xp.asarray(weight)
    x, dtype = upcast("embedding", xp.stop_gradient(table))
    # A norm can overflow even if no element does.
    smaller, factor = map(Array, shrunk(x._read(), (1,))) if x.size else (x, 1.0)
    norms = xp.linalg.vector_norm(smaller, axis=1, ord=norm_type)
    is_long = is_used & (norms > max_norm * factor)
    renormed = smaller * (max_norm / (norms + 1e-7 * factor))[:, None]
    kept = xp.astype(xp.where(is_long[:, None], renormed, x), dtype)
    table = kept + _tangent_only(table)
    if isinstance(weight, Cell):
        if isinstance(context.staging, StagingTrace):  # It returns writes without derivatives.
            problem = "max_norm cannot change a table inside scan, checkpoint or a custom function"
            raise TraceError(located(problem, "Look the rows up outside, and pass them in."))
        assert context.transaction is not None
        weight.value = kept
        context.transaction.bind(weight, table._read())  # Or later reads would have no gradient.
    return table


@entry
def embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    """The rows of `weight` at the integers `input`. The row `padding_idx` gets no gradient.

    An index that is negative or too large raises `IndexError`. Rows that are read are first scaled
    down to `max_norm`, and stay so if `weight` is a cell. `scale_grad_by_freq` divides the gradient
    of a row by how often it is read. `sparse` has no effect: gradients are dense.
    """
    given = xp.asarray(input)
    table = on_device_of("embedding", given, "a weight", weight)
    rows, columns, padding = table_shape(table.shape, padding_idx)
    problem = f"Embedding index {{}} is out of range for axis 0 with size {rows}"
    positions = checked_indices("embedding", xp.reshape(given, (given.size,)), rows, problem)
    if max_norm is not None:
        is_used, limit = _row_counts(positions, rows) > 0, positive("max_norm", max_norm)
        table = _renormed(weight if isinstance(weight, Cell) else table, is_used, limit, norm_type)
    found = Array(gather(table._read(), positions._read()))
    if scale_grad_by_freq:
        counts = _row_counts(positions, rows)[positions, None]
        found = xp.stop_gradient(found) + _tangent_only(found) / counts
    if padding is not None:
        found = xp.where(positions[:, None] == padding, xp.stop_gradient(found), found)
    return xp.reshape(found, (*given.shape, columns))


@entry
def one_hot(input: Any, num_classes: int = -1) -> Array:
    """int64 with a new last axis, which is 1 at each label and 0 elsewhere.

    Without `num_classes` the greatest label sets its size, which `jit` cannot do.
    """
    labels = xp.asarray(input)
    if count("num_classes", num_classes, least=-1) == -1:
        num_classes = max(int(xp.max(labels)) + 1, 1)
    problem = f"Class label {{}} is out of range for {num_classes} classes"
    labels = checked_indices("one_hot", labels, num_classes, problem)
    return xp.astype(labels[..., None] == xp.arange(num_classes, device=labels.device), xp.int64)
