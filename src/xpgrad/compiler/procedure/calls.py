"""A procedure as a node of a graph."""

from __future__ import annotations

from collections.abc import Sequence

from xpgrad.compiler.primitives import procedure_call
from xpgrad.compiler.procedure.ir import Place, Procedure
from xpgrad.core.values import Value, Values


def call(procedure: Procedure, operands: Values) -> Sequence[Value]:
    """Its results. They and the operands are in the order in which the builder declared them."""
    outs = procedure_call.results(*operands, procedure=procedure, types=tuple(procedure.written))
    return outs[: sum(x.place is Place.RESULT for x in procedure.arrays)]
