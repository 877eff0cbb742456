"""One element of an elementwise primitive or of a short reduction, in a loop or in a procedure."""

from __future__ import annotations

from collections.abc import Sequence

from xpgrad.compiler.kernel.scalars import Expr, Math
from xpgrad.compiler.primitives import Inlined
from xpgrad.graph import Node


def elementwise(m: Math, node: Node, operands: Sequence[Expr]) -> Expr:
    if isinstance(node.op, Inlined):
        found: Expr = node.op.expansion(m, *operands)
        return found
    if node.name == "clamp":  # The call will raise, but until then nothing may read out of bounds.
        bounds = node.params["bounds"]
        return m.minimum(m.maximum(operands[0], bounds.low), bounds.high)
    return m.cast(operands[0], node.dtype) if node.name == "cast" else m.apply(node.name, *operands)


def pairwise(m: Math, combine: str, terms: Sequence[Expr]) -> Expr:
    """Combines in pairs, which rounds less and leaves work to overlap."""
    while len(terms) > 1:
        pairs = [m.apply(combine, a, b) for a, b in zip(terms[::2], terms[1::2])]
        terms = [*pairs, *terms[2 * len(pairs) :]]
    # Any other sum starts from zero, and so is never minus zero.
    return terms[0] + 0 if combine == "add" and terms[0].dtype.kind == "f" else terms[0]
