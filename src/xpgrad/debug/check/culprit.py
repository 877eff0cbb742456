"""Finding the first wrong operation: in a device's code, in a rule, or in compiled code."""

from __future__ import annotations

import contextlib
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from xpgrad.core.backend import Native
from xpgrad.core.devices import CPU, Device
from xpgrad.core.tuples import tuple_item
from xpgrad.core.values import Value
from xpgrad.debug.check.cross_check import CrossCheck
from xpgrad.debug.check.function import are_alike, sandboxed
from xpgrad.debug.check.recording import is_user_stop, on_device, origin_of, parts
from xpgrad.debug.check.reference import Reference, to_host
from xpgrad.debug.check.report import Culprit
from xpgrad.debug.check.rules import device_specific_rule
from xpgrad.debug.check.subgraphs import Subgraph, is_operation, walk
from xpgrad.graph.graph import Graph, Node, ancestry, replay

#: The most operations that are tried for removal one by one, at one compilation each.
_FEW = 16
_NONE_ALONE = (
    "no operation is wrong alone. Look for code that depends on the device or on jit, "
    "and for a special case, such as where(x == 0, ...), whose own derivative is wrong"
)
_RANDOM = (
    "the function gives other numbers each time it is called. "
    "Draw from xg.random, and keep what changes in an nn.State"
)
_FLAKY = (
    "another run ({}, {}) ended otherwise. Look for a race, or for memory that is never written"
)


def _blame(node: Node, device: Device, phase: str = "", fused: Sequence[Node] = ()) -> Culprit:
    origin = origin_of(node)
    phase = phase or ("backward" if origin.backward else "forward")
    others = tuple(dict.fromkeys(f"{x.name} ({x.line})" for x in fused if x is not node))
    function = origin.function or node.name
    return Culprit(function, device, phase, str(origin), node.name, origin.layer, others)


class _Bisection:
    """Narrows down which operations are wrong when they are compiled together."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self._graph, self._device = graph, device
        *_, (_, self._values) = walk(graph, keep=True)

    def _subgraph(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> Subgraph:
        # A tuple cannot be an input, so include the operation that makes it.
        tuples = [x.args[0] for x in nodes if x.op is tuple_item]
        nodes = sorted({*nodes, *tuples}, key=lambda node: node.number)
        return Subgraph(nodes, outputs, self._values)

    def _is_wrong(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> bool:
        return not self._subgraph(nodes, outputs).judge(self._device, compiled=True).ok

    def is_wrong_eagerly(self, nodes: Sequence[Node]) -> bool:
        """Whether the nodes are also wrong without the compiler."""
        return self._subgraph(nodes, nodes[-1:]).is_ever_wrong(self._device)

    def _live(self, nodes: Sequence[Node], end: int) -> list[Node]:
        """The live results of the first `end` nodes. More outputs would undo their fusion."""
        needed = {*self._graph.outputs, *(x for node in nodes[end:] for x in node.args)}
        return [x for x in nodes[:end] if x in needed]

    def _cones(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> Iterator[list[Node]]:
        own = set(nodes)
        for output in reversed(outputs[-_FEW:]):
            yield [x for x in ancestry([output], lambda x: x not in own) if x in own]

    def smallest(self) -> list[Node]:
        """The shortest wrong prefix, minimised further. Empty if no prefix is wrong."""
        nodes = [x for x in self._graph.nodes if x.op is not None]
        ends = range(1, len(nodes) + 1)
        end = 1 + bisect_left(
            ends, True, key=lambda n: self._is_wrong(nodes[:n], self._live(nodes, n))
        )
        if end > len(nodes):
            return []
        nodes, outputs = nodes[:end], self._live(nodes, end)
        for cone in self._cones(nodes, outputs):
            if self._is_wrong(cone, cone[-1:]):
                nodes, outputs = cone, cone[-1:]
                break

        def stays_wrong(kept: Sequence[Node]) -> bool:
            return self._is_wrong(kept, [x for x in outputs if x in kept])

        start = bisect_left(range(1, len(nodes)), True, key=lambda n: not stays_wrong(nodes[n:]))
        nodes = nodes[start:]
        for node in nodes[-2::-1] if len(nodes) <= _FEW else ():
            if stays_wrong(rest := [x for x in nodes if x is not node]):
                nodes = rest
        return [x for x in nodes if x.op is not tuple_item]


def _each_alone(graph: Graph) -> Iterator[tuple[Node, Subgraph]]:
    return ((x, Subgraph([x], [x], values)) for x, values in walk(graph) if is_operation(x))


def _wrong_alone(reference: Reference, device: Device) -> Node | None:
    """The first operation that is wrong on right operands, those that decide branches included."""
    found = (pair for x in (reference.decisions, reference.joint) for pair in _each_alone(x))
    return next((node for node, alone in found if not alone.judge(device, False).ok), None)


def _wrong_now_and_then(graph: Graph, device: Device) -> Node | None:
    """The first operation that is wrong in any of a few runs."""
    return next((node for node, alone in _each_alone(graph) if alone.is_ever_wrong(device)), None)


def _overwritten(graph: Graph, device: Device) -> Node | None:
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


def _in_a_backend(runs: CrossCheck, reference: Reference) -> Culprit | None:
    rule = runs.wrong_rule
    for run, suspect in runs.failed.items():
        node = None if run.compiled else suspect or _wrong_alone(reference, run.device)
        if node is not None and (rule is None or rule.op is node.op):
            # If the reference fails on this very operation, the other device is right to differ.
            return _blame(node, run.device if rule is None else CPU)
    for run in runs.failed if rule is None else ():
        for search in () if run.compiled else (_wrong_now_and_then, _overwritten):
            if (node := search(reference.joint, run.device)) is not None:
                return _blame(node, run.device)
    return None


def _in_a_rule(runs: CrossCheck, reference: Reference) -> Culprit | None:
    if runs.wrong_rule is not None:
        return _blame(runs.wrong_rule, CPU, runs.rule_phase)
    for node in reference.graph.nodes if runs.has_wrong_rule else ():
        if node.name == "stop_gradient" and not is_user_stop(node):
            return _blame(node, CPU, "backward")
    for run in runs.failed:
        if not run.compiled and (found := device_specific_rule(reference, run.device)):
            return _blame(found[0], run.device, found[1])
    return None


def _in_the_compiler(runs: CrossCheck, reference: Reference) -> Culprit | None:
    for run, suspect in runs.failed.items():
        if run.compiled:
            bisection = _Bisection(reference.joint, run.device)
            nodes = [suspect] if suspect else bisection.smallest()
            if nodes and bisection.is_wrong_eagerly(nodes):
                return _blame(nodes[-1], run.device)
            if nodes:
                return _blame(nodes[-1], run.device, "compiled", nodes)
    return None


def _in_a_transform(runs: CrossCheck, reference: Reference) -> Culprit | None:
    """Blames a loop, branch or checkpoint: the reference inlines them, so they are untested."""
    around = next(filter(None, (origin_of(node).around for node in reference.graph.nodes)), None)
    run = next(iter(runs.failed), None)
    if around is None or run is None or not runs.is_repeatable(run):
        return None
    wrong = {c.quantity for c in runs.comparisons if not c.ok and c.mode == run.mode}
    phase = "backward" if wrong.issubset(reference.names) else "forward"
    name, line = around
    return Culprit(name, run.device, "compiled" if run.compiled else phase, line, name)


def find_culprit(runs: CrossCheck) -> Culprit | None:
    if runs.missed_error is not None:
        node, run = runs.missed_error
        return _blame(node, run.device, "compiled" if run.compiled else "")
    if (reference := runs.reference) is None:
        return None
    searches = _in_a_backend, _in_a_rule, _in_the_compiler, _in_a_transform
    return next(filter(None, (search(runs, reference) for search in searches)), None)


def why_none(runs: CrossCheck) -> str:
    """Where to look, when no operation is to blame."""
    flaky = [run for run in runs.failed if not runs.is_repeatable(run)]
    if not flaky:
        return _NONE_ALONE
    with contextlib.suppress(Exception):
        if not are_alike(*(runs.checked.run(CPU, compiled=False) for _ in range(2))):
            return _RANDOM
    return _FLAKY.format(flaky[0].device, flaky[0].mode)
