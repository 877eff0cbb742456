"""Embedding lookup, one-hot encoding and rotary position embeddings."""

from __future__ import annotations

import operator
from typing import Any

from xpgrad import xp
from xpgrad._validation import count, positive
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.context import context
from xpgrad.core.errors import TraceError, located
from xpgrad.core.tree.cells import Cell
from xpgrad.nn.functional.operands import checked_indices, on_device_of, upcast
from xpgrad.ops.indexing import gather
from xpgrad.ops.rescaling import shrunk
from xpgrad.transforms.range_checks import demand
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


def _position_array(name: str, given: Any, x: Array, has_length: bool) -> Array:
    """Positions or offsets, shaped to broadcast against all axes of `x` but the last."""
    numbers = on_device_of("rotary_embedding", x, name, given)
    if dtypes.kind(numbers.dtype) in "bc":
        raise TypeError(located(f"{name} must be integer or real, got {numbers.dtype}"))
    # Broadcasting from the right would take (batch, length) for (heads, length).
    own = numbers.shape if has_length and numbers.shape else (*numbers.shape, 1)
    shape = (*own[:-1], *(1,) * (x.ndim - 1 - len(own)), own[-1])
    fits = all(size in (1, full) for size, full in zip(shape, x.shape))
    if len(shape) >= x.ndim or not fits or (has_length and shape[-1] != x.shape[-2]):
        wanted = f"({x.shape[-2]},) or (batch, {x.shape[-2]})" if has_length else "() or (batch,)"
        problem = f"For an input of shape {x.shape}, {name} needs the shape {wanted}"
        raise ValueError(located(f"{problem}, got {numbers.shape}"))
    return xp.reshape(xp.astype(numbers, xp.float64), shape)


@entry
def rotary_embedding(
    input: Any,
    positions: Any = None,
    *,
    offset: Any = 0,
    rotary_dim: int | None = None,
    base: float = 10000.0,
    interleaved: bool = False,
) -> Array:
    """Queries or keys of shape (..., length, width), with feature pairs rotated by position.

    Pair i rotates by `(position + offset) * base ** (-2 * i / rotary_dim)`. It is features i and i
    + rotary_dim / 2, or with `interleaved` 2i and 2i + 1. Those past `rotary_dim` stay as they are.
    `positions` is (length,) or (batch, length), and counts from zero by default. `offset` is a
    number or (batch,).
    """
    x, dtype = upcast("rotary_embedding", input)
    if x.ndim < 2:
        raise ValueError(located(f"rotary_embedding needs (..., length, width), got {x.shape}"))
    width = x.shape[-1] if rotary_dim is None else rotary_dim
    if width % 2 or not 0 < width <= x.shape[-1]:
        problem = f"rotary_embedding turns an even number of features, at most {x.shape[-1]} here"
        raise ValueError(located(f"{problem}, got {width}", "Set rotary_dim."))
    demand(base > 0, "base must be positive", base)
    positions = xp.arange(x.shape[-2]) if positions is None else positions
    places = _position_array("positions", positions, x, has_length=True)
    places = places + _position_array("offset", offset, x, has_length=False)
    # In float32, the angles at position 100,000 would be off by a hundredth.
    angles = places[..., None] * base ** (xp.arange(0, width, 2, dtype=xp.float64) / -width)
    cos, sin = (xp.astype(wave(angles), x.dtype) for wave in (xp.cos, xp.sin))
    leading, half, axis = x.shape[:-1], width // 2, -1 if interleaved else -2
    pairs = xp.reshape(x[..., :width], (*leading, half, 2) if interleaved else (*leading, 2, half))
    # Flipping the pairs, unlike taking them apart and joining them, fuses in both passes.
    sines = xp.stack([-sin, sin], axis=axis)
    rotated = pairs * xp.expand_dims(cos, axis=axis) + xp.flip(pairs, axis=axis) * sines
    out = xp.reshape(rotated, (*leading, width))
    if width < x.shape[-1]:
        out = xp.concat([out, x[..., width:]], axis=-1)
    return xp.astype(out, dtype)
