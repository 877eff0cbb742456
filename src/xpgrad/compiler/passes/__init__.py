"""Passes over the graph. Each is a function `(graph, options) -> graph`, listed in `pipeline`."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from xpgrad.compiler.target import Target
from xpgrad.core.devices import Device
from xpgrad.graph import Node


class PassOptions(NamedTuple):
    target: Target
    device: Device
    #: The names of the primitives that the backend overrides.
    overrides: Collection[str] = ()
    #: For each of the task's last outputs, the position of the input whose cell it is written to.
    written: tuple[int, ...] = ()
    #: How many scans enclose the graph.
    depth: int = 0

    def may_lower(self, node: Node) -> bool:
        """False for an overridden primitive, which has to reach the backend as it is."""
        return node.name not in self.overrides
