"""What all the passes and stages that compile one task share, also within its scans."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from xpgrad.compiler.kernel.buffers import Buffer
from xpgrad.compiler.kernel.ir import Loop
from xpgrad.compiler.target import Target
from xpgrad.core.devices import Device
from xpgrad.core.values import Concrete
from xpgrad.graph import Node


@dataclass(frozen=True)
class CompileContext:
    target: Target
    device: Device
    #: The names of the primitives that the backend overrides, which become host fallbacks.
    overrides: Collection[str] = ()
    #: For each of the task's last outputs, the position of the input whose cell it is written to.
    written: Sequence[int] = ()
    #: How many scans enclose the graph.
    depth: int = 0
    constants: dict[Concrete, Buffer] = field(default_factory=dict)
    #: The first of each set of equal loops. Sharing its name lets the others share its code.
    loops: dict[Loop, Loop] = field(default_factory=dict)

    def may_lower(self, node: Node) -> bool:
        """False for an overridden primitive, which has to reach the backend as it is."""
        return node.name not in self.overrides
