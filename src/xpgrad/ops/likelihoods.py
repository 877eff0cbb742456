"""The primitives of the classification losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from xpgrad.core.composite import Composite
from xpgrad.core.multiple import Derivatives
from xpgrad.core.values import Value, literal
from xpgrad.ops.elementwise import Elementwise, log, log1p, maximum, select
from xpgrad.ops.indexing import gather
from xpgrad.ops.movement import iota, reshape
from xpgrad.ops.reduction import spread


def is_label(labels: Value, x: Value, axis: int) -> Value:
    """Where along `axis` of `x` each of the labels is."""
    return iota(x.shape, axis, x.device).eq(spread(labels, x.shape, (axis,)))


def _pick(x: Value, labels: Value, *, axis: int) -> list[Value]:
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    rows, columns = (iota((outer, inner), n, x.device) for n in (0, 1))
    flat = (rows * x.shape[axis] + reshape(labels, (outer, inner))) * inner + columns
    return [reshape(gather(reshape(x, (x.size,)), reshape(flat, (flat.size,))), labels.shape)]


def _pick_back(
    cotangents: Derivatives,
    outs: Sequence[Value],
    wanted: Sequence[bool],
    x: Value,
    labels: Value,
    *,
    axis: int,
) -> Derivatives:
    # A comparison fuses with the rest of the gradient, where a scatter would need its own array.
    (g,) = cotangents
    return [g and select(is_label(labels, x, axis), spread(g, x.shape, (axis,)), 0), None]


pick_p = Composite("pick", lambda x, labels, *, axis: [(labels.shape, x.dtype)], _pick, _pick_back)


def pick(x: Value, labels: Value, axis: int) -> Value:
    """The elements of `x` at checked `labels`, which have its shape without `axis`."""
    return (pick_p.results if x.size else _pick)(x, labels, axis=axis)[0]


#: PyTorch's floors on a logarithm and on p(1 - p). They keep a certain mistake finite in its loss
#: and its slope, and leave it a slope to learn from.
_LEAST_LOG, _LEAST_VARIANCE = -100.0, 1e-12


def _at_least(x: Value, floor: float) -> Value:
    return maximum(x, literal(floor, x.dtype))


def _binary_cross_entropy(xp: Any, p: Any, target: Any) -> Any:
    yes, no = (xp.where(x < _LEAST_LOG, _LEAST_LOG, x) for x in (xp.log(p), xp.log1p(-p)))
    return (target - 1) * no - target * yes


binary_cross_entropy = Elementwise(
    "binary_cross_entropy",
    lambda p, target, y: (p - target) / _at_least(p * (1 - p), _LEAST_VARIANCE),
    lambda p, target, y: _at_least(log1p(-p), _LEAST_LOG) - _at_least(log(p), _LEAST_LOG),
    definition=_binary_cross_entropy,
)
