"""Finding the first wrong operation, by examining each alone on the operands that it had."""

from __future__ import annotations

from collections.abc import Sequence

from xpgrad.checking.examination import Examination, Tolerance
from xpgrad.checking.report import FINITE_DIFFERENCES, Comparison, Culprit
from xpgrad.checking.subject import Subject
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.devices import NOWHERE, resolve
from xpgrad.core.multiple import Bundle, item
from xpgrad.graph import Node


def _alone(node: Node) -> Subject:
    op, params = node.op, node.params
    assert op is not None

    def function(floating: list[Array], *others: Array) -> list[Array]:
        varying, fixed = iter(floating), iter(others)
        operands = [next(varying if _varies(arg) else fixed)._read() for arg in node.args]
        out = op(*operands, **params)
        return [Array(part) for part in (out.parts if isinstance(out, Bundle) else [out])]

    floating = [Array(arg.detach()) for arg in node.args if _varies(arg)]
    others = [Array(arg.detach()) for arg in node.args if not _varies(arg)]
    return Subject(function, (floating, *others), (0,))


def _varies(operand: Node) -> bool:
    return dtypes.is_inexact(operand.dtype) and operand.device is not NOWHERE


def _is_forward(failure: Comparison) -> bool:
    return failure.mode == "eager" and not failure.quantity.startswith("gradient")


def _blamed(node: Node, failures: Sequence[Comparison]) -> Culprit:
    # If the reference itself is wrong, it is the CPU that the other devices rightly differ from.
    first = min(failures, key=lambda c: (c.mode != FINITE_DIFFERENCES, not _is_forward(c)))
    phase = "compiled" if all(c.mode == "jit" for c in failures) else "backward"
    phase = "forward" if any(map(_is_forward, failures)) else phase
    return Culprit(node.params.get("name", node.name), resolve(first.device), phase, node.line)


def find_culprit(whole: Examination) -> Culprit | None:
    failures = whole.failures
    if not failures or whole.reference is None:
        return None
    devices = list(dict.fromkeys(resolve(failure.device) for failure in failures))
    compiled = all(failure.mode == "jit" for failure in failures)
    # A wrong function also spoils the rules that use it, which may come first.
    seeks_forward, runner_up = any(map(_is_forward, failures)), None
    for node in whole.reference.graph.nodes:
        if node.op in (None, item) or "device" in node.params:
            continue
        found = Examination(_alone(node), devices, Tolerance(), compiled).failures
        if found:
            culprit = _blamed(node, found)
            if culprit.phase == "forward" or not seeks_forward:
                return culprit
            runner_up = runner_up or culprit
    return runner_up
