"""Judging the derivative of each operation alone, on the operands that it had."""

from __future__ import annotations

import contextlib

from xpgrad.checking.differences import Differences
from xpgrad.checking.recording import kind_of, moved, unambiguous, widened
from xpgrad.checking.reference import Reference, hosted, on_cpu, trusted
from xpgrad.checking.rounding import Tolerance, Yardstick, narrowest
from xpgrad.checking.subject import Subject
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.box import default_device
from xpgrad.core.devices import Device
from xpgrad.core.multiple import item
from xpgrad.core.values import Value
from xpgrad.graph import Node, replay
from xpgrad.ops.linalg import adjoint
from xpgrad.transforms.custom_call import Custom

#: Their rules hold for Hermitian changes, which are all that their functions let through.
_HERMITIAN = ("cholesky", "eigh", "eigvalsh")
#: They mean something only together with the operations around them.
_PLUMBING = ("transfer", "stand_in")
#: A rule may well reach its value by another formula, or another count of iterations.
_SAME_VALUE = Tolerance(rtol=1e-3, atol=1e-12)


def _alone(node: Node, varying: set[Value]) -> Subject:
    """One operation, as a function of those of its operands that have a derivative."""
    op, known = node.op, [x.concrete("Checking") for x in node.args]
    assert op is not None

    def function(variables: list[Array]) -> list[Array]:
        given = iter(variables)
        operands = [
            next(given)._read() if x in varying else moved(k, default_device())
            for x, k in zip(node.args, known)
        ]
        if op.name in _HERMITIAN:
            operands = [(operands[0] + adjoint(operands[0])) * 0.5]
        return [Array(part) for part in unambiguous(node, op(*operands, **node.params))]

    return Subject(function, ([Array(k) for x, k in zip(node.args, known) if x in varying],), (0,))


def _operations(reference: Reference, thorough: bool) -> list[tuple[Node, Subject]]:
    """The first of each kind. If `thorough`, then the rest, which differ only in their numbers."""
    varying = reference.varying
    nodes = [x for x in reference.graph.nodes if x in varying and x.op not in (None, item)]
    nodes = [x for x in nodes if x.name not in _PLUMBING]
    firsts = set({kind_of(node): node for node in reversed(nodes)}.values())
    chosen = (node for node in nodes if thorough or node in firsts)
    return [(x, _alone(x, varying)) for x in sorted(chosen, key=lambda x: x not in firsts)]


def wrong_rule(reference: Reference, thorough: bool) -> Node | None:
    """The first operation whose derivative finite differences refute."""
    found = _operations(reference, thorough)
    return next((node for node, alone in found if Differences(Reference(alone)).refute()), None)


def two_faced_rule(reference: Reference) -> Node | None:
    """The first custom function whose rule gives another value than the function does."""
    for node, alone in _operations(reference, thorough=False):
        if isinstance(node.op, Custom):
            own = Reference(alone)
            with trusted():
                plain = hosted(replay(own.graph, on_cpu(own.point), widened)[1:])
            yardstick = Yardstick(plain, dtypes.float64, own.simulated, _SAME_VALUE)
            if not all(yardstick.judge(n, own.exact[n]).ok for n in range(len(plain))):
                return node
    return None


def fickle_rule(reference: Reference, device: Device) -> tuple[Node, str] | None:
    """The first operation that does something else on `device`, or in its dtype, and the phase."""
    for node, alone in _operations(reference, thorough=False):
        own = Reference(alone)
        yardstick = Yardstick(own.exact, narrowest([node], own.graph.inputs), own.simulated)
        try:
            outcome = alone.run(device, compiled=False)
        except Exception:
            return node, "backward" if _runs(alone, device) else "forward"
        for n, name in enumerate(own.quantities):
            if not yardstick.judge(n, outcome[name]).ok:
                return node, "backward" if name in own.names else "forward"
    return None


def _runs(subject: Subject, device: Device) -> bool:
    with contextlib.suppress(Exception), subject.on(device) as args:
        subject.f(*args)
        return True
    return False
