"""The primitives by family, each with its shape rule, definition and derivative beside it.

They take operands of matching dtypes and shapes: promotion and broadcasting end in `xp`.
"""

from xpgrad.ops import (
    convolution,
    cumulative,
    elementwise,
    indexing,
    linalg,
    movement,
    pooling,
    reduction,
    resampling,
    searching,
    threefry,
)

__all__ = [
    "convolution",
    "cumulative",
    "elementwise",
    "indexing",
    "linalg",
    "movement",
    "pooling",
    "reduction",
    "resampling",
    "searching",
    "threefry",
]
