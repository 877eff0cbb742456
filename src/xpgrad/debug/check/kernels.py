"""Searches for the kernel that made an eager run go wrong, the simplest search first."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from xpgrad.core.backend import Native
from xpgrad.core.devices import Device
from xpgrad.core.values import Value
from xpgrad.debug.check.function import sandboxed
from xpgrad.debug.check.recording import on_device, parts
from xpgrad.debug.check.reference import Reference, to_host
from xpgrad.debug.check.subgraphs import Subgraph, is_operation, walk
from xpgrad.graph.graph import Graph, Node, replay


def _each_alone(graph: Graph) -> Iterator[tuple[Node, Subgraph]]:
    return ((x, Subgraph([x], [x], values)) for x, values in walk(graph) if is_operation(x))


def wrong_alone(reference: Reference, device: Device) -> Node | None:
    """The first operation that is wrong on right operands, those that decide branches included."""
    found = (pair for x in (reference.decisions, reference.joint) for pair in _each_alone(x))
    return next((node for node, alone in found if not alone.judge(device, False).ok), None)


def wrong_now_and_then(graph: Graph, device: Device) -> Node | None:
    """The first operation that is wrong in any of a few runs."""
    return next((node for node, alone in _each_alone(graph) if alone.is_ever_wrong(device)), None)


def overwritten(graph: Graph, device: Device) -> Node | None:
    """The first operation whose result changes before its use, as a reused workspace would."""
    copies: dict[Node, list[Native]] = {}
    found: list[Node] = []

    def rule(node: Node, args: list[Value]) -> Value:
        for source, x in zip(node.args, args):
            pairs = zip(copies.get(source, ()), to_host(parts(x)))
            if any(np.asarray(a).tobytes() != np.asarray(b).tobytes() for a, b in pairs):
                found.append(source)
        for source in graph.last_uses.get(node, ()):
            copies.pop(source, None)
        value = on_device(device, node, args)
        if is_operation(node):
            copies[node] = to_host(parts(value))
        return value

    with sandboxed(device):
        try:
            replay(graph, [on_device(device, x, []) for x in graph.inputs], rule)
        except Exception:  # That has been reported already.
            return None
    return next(iter(found), None)
