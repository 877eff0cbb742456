"""Finding the first wrong operation: in a device's code, in a rule, or in compiled code."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from xpgrad.checking.differences import Differences
from xpgrad.checking.examination import Examination, Run
from xpgrad.checking.fragments import Fragment, is_operation, walk
from xpgrad.checking.origins import Origin
from xpgrad.checking.recording import kind_of, parts
from xpgrad.checking.reference import Reference
from xpgrad.checking.report import Culprit
from xpgrad.checking.subject import Subject
from xpgrad.core.array import Array
from xpgrad.core.devices import CPU, Device
from xpgrad.core.multiple import item
from xpgrad.core.values import Value
from xpgrad.graph.graph import Graph, Node, ancestry

#: The most operations that are tried for removal one by one, at one compilation each.
_FEW = 16


def _origin(node: Node) -> Origin:
    return node.line if isinstance(node.line, Origin) else Origin(node.line)


def _blame(node: Node, device: Device, phase: str, fused: Sequence[Node] = ()) -> Culprit:
    origin = _origin(node)
    others = tuple(dict.fromkeys(f"{x.name} ({x.line})" for x in fused if x is not node))
    function = origin.function or node.name
    return Culprit(function, device, phase, str(origin), node.name, origin.layer, others)


def _alone(node: Node, varying: set[Value]) -> Subject:
    """One operation, as a function of those of its operands that have a derivative."""
    op, known = node.op, [x.concrete("Checking") for x in node.args]
    assert op is not None

    def function(variables: list[Array]) -> list[Array]:
        given = iter(variables)
        operands = [next(given)._read() if x in varying else k for x, k in zip(node.args, known)]
        return [Array(part) for part in parts(op(*operands, **node.params))]

    return Subject(function, ([Array(k) for x, k in zip(node.args, known) if x in varying],), (0,))


def _wrong_rule(reference: Reference) -> Node | None:
    """The first of each kind is tried before the rest, which differ only in their numbers."""
    nodes = [
        x for x in reference.graph.nodes if x in reference.varying and x.op not in (None, item)
    ]
    firsts = set({kind_of(node): node for node in reversed(nodes)}.values())
    for node in sorted(nodes, key=lambda node: node not in firsts):
        verdicts = Differences(Reference(_alone(node, reference.varying))).verdicts()
        if any(verdict.ok is False for _, verdict in verdicts):
            return node
    return None


def _wrong_alone(graph: Graph, run: Run) -> Node | None:
    for node, values in walk(graph):
        if is_operation(node) and not Fragment([node], [node], values).judge(*run).ok:
            return node
    return None


class _Bisection:
    """Narrows down which operations are wrong when they are compiled together."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self._graph, self._device = graph, device
        *_, (_, self._values) = walk(graph, keep=True)

    def _is_wrong(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> bool:
        # One of several results cannot be passed in without the others.
        bundles = [x.args[0] for x in nodes if x.op is item]
        nodes = sorted({*nodes, *bundles}, key=lambda node: node.number)
        return not Fragment(nodes, outputs, self._values).judge(self._device, compiled=True).ok

    def _live(self, nodes: Sequence[Node], end: int) -> list[Node]:
        """What is needed of the first nodes. To ask for more would undo their fusion."""
        needed = {*self._graph.outputs, *(x for node in nodes[end:] for x in node.args)}
        return [x for x in nodes[:end] if x in needed]

    def _cones(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> Iterator[list[Node]]:
        own = set(nodes)
        for output in reversed(outputs[-_FEW:]):
            yield [x for x in ancestry([output], lambda x: x not in own) if x in own]

    def smallest(self) -> list[Node]:
        """The shortest wrong prefix, less all that it can do without. Empty if none is wrong."""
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
        return [x for x in nodes if x.op is not item]


def _miscompiled(graph: Graph, device: Device, suspect: Node | None) -> Culprit | None:
    nodes = [suspect] if suspect else _Bisection(graph, device).smallest()
    return _blame(nodes[-1], device, "compiled", nodes) if nodes else None


def find_culprit(whole: Examination) -> Culprit | None:
    reference = whole.reference
    if reference is None:
        return None
    rule = _wrong_rule(reference) if whole.has_wrong_rule else None
    for run, suspect in whole.failed.items():
        node = None if run.compiled else suspect or _wrong_alone(reference.whole, run)
        if node is not None and (rule is None or rule.op is node.op):
            # If the reference fails on this very operation, the other device is right to differ.
            device = run.device if rule is None else CPU
            return _blame(node, device, "backward" if _origin(node).backward else "forward")
    if rule is not None:
        return _blame(rule, CPU, "backward")
    # Long scans run compiled code even without jit.
    for run, suspect in whole.failed.items():
        if run.compiled and (culprit := _miscompiled(reference.whole, run.device, suspect)):
            return culprit
    return None


def is_repeatable(subject: Subject, device: Device) -> bool:
    """Whether two runs give the same numbers, to rounding."""
    try:
        first, second = (subject.run(device, compiled=False) for _ in range(2))
    except Exception:  # That has been reported already.
        return True
    return first.keys() == second.keys() and all(
        x.shape == y.shape and np.allclose(x.astype(complex), y.astype(complex), 1e-4, 0, True)
        for x, y in zip(first.values(), second.values())
    )
