"""The primitives by family, each with its shape rule, definition and derivative beside it.

They take operands of matching dtypes and shapes: promotion and broadcasting end in `xp`.
"""

from xpgrad.ops import elementwise, indexing, linalg, movement, reduction, threefry

__all__ = ["elementwise", "indexing", "linalg", "movement", "reduction", "threefry"]
