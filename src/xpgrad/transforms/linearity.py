"""Telling whether a rule is linear, as it has to be for its transpose to give the other mode."""

from __future__ import annotations

from xpgrad.core import dtypes
from xpgrad.core.multiple import item
from xpgrad.graph.graph import Graph, Node
from xpgrad.ops.elementwise import Elementwise
from xpgrad.ops.linear import Bilinear, Linear
from xpgrad.transforms.iteration import Scan
from xpgrad.transforms.nested import Flags, reached

_SUMS = ("add", "subtract", "negative", "where")
_PRODUCTS = ("multiply", "scale", "divide")


def _is_product(node: Node) -> bool:
    return node.name in _PRODUCTS or isinstance(node.op, Bilinear)


def _is_sum(node: Node) -> bool:
    return node.name in _SUMS or (isinstance(node.op, Linear) and not _is_product(node))


def _zeros(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in graph.nodes:
        terms = [x in found for x in node.args if x.dtype is not dtypes.bool_]
        if node.op is None:
            is_zero = node.known is not None and not node.known.data.any()
        else:
            is_zero = (
                any(terms) if _is_product(node) else _is_sum(node) and bool(terms) and all(terms)
            )
        if is_zero:
            found.add(node)
    return found


def first_nonlinear(graph: Graph, flags: Flags, is_inner: bool = False) -> Node | None:
    """The first node that is plainly not linear in the inputs that `flags` marks.

    An operand of an inner graph may be zero, so there a sum may have any other terms.
    """
    linear, zeros = reached(graph, flags), _zeros(graph)
    for node in graph.nodes:
        marks = [x in linear for x in node.args]
        if not any(marks) or node.op is item:
            continue
        if "graph" in node.params:
            marks = node.op.in_any_step(marks, node.params) if isinstance(node.op, Scan) else marks
            if culprit := first_nonlinear(node.params["graph"], marks, is_inner=True):
                return culprit
        elif not _keeps_linearity(node, marks, is_inner, zeros):
            return node
    constant = (x for x in graph.outputs if x not in linear and x not in zeros)
    return None if is_inner else next(constant, None)


def _keeps_linearity(node: Node, marks: Flags, is_inner: bool, zeros: set[Node]) -> bool:
    assert node.op is not None
    if not (node.op.multiple or dtypes.is_inexact(node.dtype)):
        return False
    if _is_product(node):
        return sum(marks) == 1 and (node.name != "divide" or marks[0])
    if _is_sum(node):
        others = [x for x, mark in zip(node.args, marks) if not mark and dtypes.is_inexact(x.dtype)]
        return is_inner or zeros.issuperset(others)
    # Others, such as solvers, are linear in some operands, and are given the benefit of the doubt.
    return not isinstance(node.op, Elementwise) and node.name not in ("max", "min", "prod")
