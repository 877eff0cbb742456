"""Judging the derivative of each operation alone, on the operands that it had."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.box import default_device
from xpgrad.core.devices import CPU, Device
from xpgrad.core.tuples import tuple_item
from xpgrad.core.values import Value
from xpgrad.debug.check.finite_differences import has_wrong_gradient
from xpgrad.debug.check.function import CheckedFunction
from xpgrad.debug.check.recording import (
    kind_of,
    moved,
    parts,
    unambiguous,
    widest,
    without_overrides,
)
from xpgrad.debug.check.reference import Reference, replayed
from xpgrad.debug.check.rounding import Comparator, Tolerance, narrowest
from xpgrad.graph import Node
from xpgrad.graph.graph import NodeRule, ancestry, apply
from xpgrad.ops.linalg import adjoint
from xpgrad.ops.movement import cast
from xpgrad.ops.softmax import LogPartition, log_partition_p
from xpgrad.transforms.custom.primitives import Custom

#: Their rules hold for Hermitian changes, which are all that their functions let through.
_HERMITIAN = ("cholesky", "eigh", "eigvalsh")
#: They mean something only together with the operations around them.
PLUMBING = ("transfer", "stand_in", "stand_in_if_used")
#: A rule may well reach its value by another formula, or another count of iterations.
_SAME_VALUE = Tolerance(rtol=1e-3, atol=1e-12)
#: Cotangent scales. Each is a power of two, so it does not change a linear rule's rounding.
_WEIGHTS = (-0.5, 2.0**-40, 2.0**40)


def checked_results(node: Node, operands: Sequence[Value], rule: NodeRule = apply) -> list[Value]:
    """The floating results of an operation, in the form in which its derivative has to be right."""
    if node.name in _HERMITIAN:
        operands = [(operands[0] + adjoint(operands[0])) * 0.5]
    value = rule(node, list(operands))
    if node.op is log_partition_p:  # Only the sum of its two terms has a defined derivative.
        terms = LogPartition(*parts(value)).spread(operands[0].shape, node.params["axes"])
        return [terms.shifted(operands[0]) - terms.rest]
    return [x for x in unambiguous(node, value) if dtypes.is_inexact(x.dtype)]


def single_op(node: Node, varying: set[Value], weight: float = 1) -> Reference:
    """One operation times `weight`, as a function of its operands that have a derivative."""
    known = [x.concrete("Checking") for x in node.args]

    def function(variables: list[Array]) -> list[Array]:
        given = iter(variables)
        operands = [
            next(given)._read() if x in varying else moved(k, default_device())
            for x, k in zip(node.args, known)
        ]
        outs = checked_results(node, operands)
        return [Array(x if weight == 1 else cast(x, widest(x.dtype)) * weight) for x in outs]

    variables = [Array(k) for x, k in zip(node.args, known) if x in varying]
    return Reference(CheckedFunction(function, (variables,), (0,)))


def differentiated(reference: Reference) -> list[Node]:
    """The operations that the gradient passes through."""
    varying = reference.varying
    nodes = ancestry(reference.graph.outputs[:1], stop=lambda x: x not in varying)
    nodes = [x for x in nodes if x in varying and x.op not in (None, tuple_item)]
    return [x for x in nodes if x.name not in PLUMBING]


def _operations(reference: Reference, thorough: bool = False) -> list[Node]:
    """The first operation of each kind, and then if `thorough` the others."""
    nodes = differentiated(reference)
    firsts = set({kind_of(node): node for node in reversed(nodes)}.values())
    return [x for x in nodes if x in firsts] + [x for x in nodes if thorough and x not in firsts]


def wrong_rule(reference: Reference, thorough: bool) -> Node | None:
    """The first operation whose derivative finite differences refute."""
    nodes = _operations(reference, thorough)
    return next((x for x in nodes if has_wrong_gradient(single_op(x, reference.varying))), None)


def _customs(reference: Reference) -> list[Node]:
    return [node for node in _operations(reference) if isinstance(node.op, Custom)]


def is_linear(reference: Reference) -> bool:
    """Whether the gradients scale with the cotangent. A seed of 1 hides a rule that ignores it."""
    if not _customs(reference):
        return True
    first = len(reference.exact) - len(reference.point)
    scaled = reference.outcome(reference.point, _WEIGHTS[0])
    comparator = Comparator(reference.exact, dtypes.float64, reference.simulated, _SAME_VALUE)
    return all(comparator.judge(n, scaled[n] / _WEIGHTS[0]).ok for n in range(first, len(scaled)))


def nonlinear_rule(reference: Reference) -> Node | None:
    """The first custom function whose rule is right only for cotangents of some sizes."""
    for node, weight in itertools.product(_customs(reference), _WEIGHTS):
        if has_wrong_gradient(single_op(node, reference.varying, weight)):
            return node
    return None


def overflowing_rule(reference: Reference) -> Node | None:
    """The first custom function whose rule is not finite, though its dtype holds the answer."""
    for node in _customs(reference):
        own = single_op(node, reference.varying)
        with without_overrides():
            outcome = own.checked.run(CPU, compiled=False)
        with np.errstate(all="ignore"):
            is_lost = any(
                np.any(~np.isfinite(outcome[name]) & np.isfinite(exact.astype(outcome[name].dtype)))
                for name, exact in zip(own.quantities, own.exact)
            )
        values = (x for name, x in outcome.items() if name not in own.names)
        if is_lost and all(np.isfinite(x).all() for x in values):
            return node
    return None


def wrong_value_rule(reference: Reference) -> Node | None:
    """The first custom function whose rule gives another value than the function does."""
    for node in _customs(reference):
        own = single_op(node, reference.varying)
        plain = replayed(own.graph, own.point)[1:]
        comparator = Comparator(plain, dtypes.float64, own.simulated, _SAME_VALUE)
        if not all(comparator.judge(n, own.exact[n]).ok for n in range(len(plain))):
            return node
    return None


def device_specific_rule(reference: Reference, device: Device) -> tuple[Node, str] | None:
    """The first operation that does something else on `device`, or in its dtype, and the phase."""
    for node in _operations(reference):
        own = single_op(node, reference.varying)
        comparator = Comparator(own.exact, narrowest([node], own.graph.inputs), own.simulated)
        try:
            outcome = own.checked.run(device, compiled=False)
        except Exception:
            return node, "backward" if _runs(own.checked, device) else "forward"
        for n, name in enumerate(own.quantities):
            if not comparator.judge(n, outcome[name]).ok:
                return node, "backward" if name in own.names else "forward"
    return None


def _runs(checked: CheckedFunction, device: Device) -> bool:
    with contextlib.suppress(Exception), checked.on(device) as args:
        checked.f(*args)
        return True
    return False
