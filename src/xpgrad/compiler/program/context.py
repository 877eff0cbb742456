"""What the lowering of a graph shares with that of the scans in it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from xpgrad.compiler.kernel.buffers import Buffer
from xpgrad.compiler.kernel.ir import Loop
from xpgrad.compiler.target import Target
from xpgrad.core.values import Concrete


@dataclass(frozen=True)
class Context:
    target: Target
    #: The names of the primitives that the backend has overridden, which become host fallbacks.
    overrides: Collection[str]
    constants: dict[Concrete, Buffer] = field(default_factory=dict)
    #: The first of each set of equal loops. Sharing its name lets the others share its code.
    loops: dict[Loop, Loop] = field(default_factory=dict)
    #: How many scans enclose the graph.
    depth: int = 0

    def suits_libraries(self, buffer: Buffer) -> bool:
        return not self.target.fixed_libraries or (buffer.is_fixed and buffer.is_aligned)
