"""A procedure as a node of a graph."""

from __future__ import annotations

from collections.abc import Sequence

from xpgrad.compiler.primitives import procedure_call
from xpgrad.compiler.procedure.ir import Place, Procedure
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.values import Value, Values
from xpgrad.transforms.control_flow.base import devices_of


def call(procedure: Procedure, operands: Values, device: Device | None = None) -> Sequence[Value]:
    """Its results. They and the operands are in the order in which the builder declared them.

    It runs on `device`, or else on that of the operands.
    """
    device, types = (
        device or next(iter(devices_of(operands, ())), NOWHERE),
        tuple(procedure.written),
    )
    outs = procedure_call.results(*operands, procedure=procedure, types=types, device=device)
    return outs[: sum(x.place is Place.RESULT for x in procedure.arrays)]
