"""What fusion and the passes both need to know about reductions."""

from __future__ import annotations

import math

import numpy as np

from xpgrad.core.dtypes import DType, Shape
from xpgrad.graph import Node
from xpgrad.ops.reduction import Axes

#: The scalar operation that each reduction combines with.
COMBINE = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
#: A reduction over no more terms than this can be unrolled.
SHORT = 16


def terms(reduction: Node) -> int:
    return math.prod(reduction.args[0].shape[axis] for axis in reduction.params["axes"])


def identity(reduction: str, dtype: DType) -> float:
    if reduction in ("sum", "prod"):
        return reduction == "prod"
    if dtype.kind == "f":
        return -math.inf if reduction == "max" else math.inf
    return int(np.iinfo(dtype).min if reduction == "max" else np.iinfo(dtype).max)


def around(shape: Shape, axes: Axes) -> tuple[int, int, int]:
    """`shape` as three sizes: that before the adjacent `axes`, theirs, and that after."""
    first, end = min(axes), max(axes) + 1
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])
