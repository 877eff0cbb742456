"""What all the passes and stages that compile one task share, also within its bodies."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

from xpgrad.compiler.kernel.buffers import Buffer
from xpgrad.compiler.kernel.ir import Loop
from xpgrad.compiler.target import Target
from xpgrad.core.devices import Device
from xpgrad.core.values import Concrete, Value
from xpgrad.graph import Node


@dataclass(frozen=True)
class CompileContext:
    target: Target
    device: Device
    #: The names of the primitives that the backend overrides, which become host calls.
    overrides: Collection[str] = ()
    #: For each of the task's last outputs, the position of the input whose cell it is written to.
    written: Sequence[int] = ()
    #: How many loops and branches enclose the graph.
    depth: int = 0
    #: How many of those are loops.
    repeats: int = 0
    #: Whether the graph is to become the scalar code of one lane.
    is_in_lane: bool = False
    #: The bounds checks. An error's code is a position among them, counted from one.
    checks: list[Node] = field(default_factory=list)
    constants: dict[Concrete, Buffer] = field(default_factory=dict)
    #: The constants that lowerings compute, by what they hold.
    tables: dict[Hashable, Value] = field(default_factory=dict)
    #: The first of each set of equal loops. Sharing its name lets the others share its code.
    loops: dict[Loop, Loop] = field(default_factory=dict)
