"""Telling whether a rule is linear, as it has to be for its transpose to give the other mode."""

from __future__ import annotations

from xpgrad.core import dtypes
from xpgrad.core.composite import Composite
from xpgrad.core.tuples import tuple_item
from xpgrad.core.values import Flags, Value
from xpgrad.graph.graph import Graph, Node, bodies, with_bodies
from xpgrad.graph.rewrite import rewrite
from xpgrad.ops.linear import BilinearOp, LinearOp
from xpgrad.transforms.control_flow.scan_primitive import Scan
from xpgrad.transforms.custom.primitives import Custom
from xpgrad.transforms.higher_order import reached
from xpgrad.transforms.staging import StagingTrace

_QUOTIENTS = ("divide", "div_no_nan", "mul_ratio_no_nan")
_PRODUCTS = ("multiply", "mul_no_nan", *_QUOTIENTS)
_STAND_INS = ("stand_in", "stand_in_if_used")
_SUMS = ("add", "subtract", "negative", "where", *_STAND_INS)
#: These are linear in any one operand, except for this many leading ones.
_SOLVERS = {"solve": 1, "solve_triangular": 1, "cofactors": 1, "stein": 2}
_SOLVERS |= {
    f"{f}_{rule}": 1 for f in ("product", "cumulative_prod") for rule in ("slope", "gradient")
}


def _is_product(node: Node) -> bool:
    return node.name in _PRODUCTS or isinstance(node.op, BilinearOp)


def _is_sum(node: Node) -> bool:
    return node.name in _SUMS or (isinstance(node.op, LinearOp) and not _is_product(node))


def _zeros(graph: Graph) -> set[Node]:
    """The nodes that hold nothing but zeros, and the NaN that marks a result as undefined."""
    found: set[Node] = set()
    for node in graph.nodes:
        terms = [x in found for x in node.args if x.dtype is not dtypes.bool_]
        if node.op is None:
            is_zero = node.known is not None and not (abs(node.known.data) > 0).any()
        else:
            is_zero = any(terms) and (_is_product(node) or (_is_sum(node) and all(terms)))
        if is_zero:
            found.add(node)
    return found


def _contributing(graph: Graph, zeros: set[Node]) -> list[Node]:
    """The nodes that the outputs are made of, less those that only look for an undefined one."""
    needed = set(graph.outputs) - zeros
    for node in reversed(graph.nodes):
        if node in needed:
            needed |= set(node.args[1:] if node.name in _STAND_INS else node.args) - zeros
    return [node for node in graph.nodes if node in needed]


def first_nonlinear(graph: Graph, flags: Flags, is_inner: bool = False) -> Node | None:
    """The first node that keeps the outputs from being linear in the inputs that `flags` marks.

    An operand of an inner graph may be zero, so there a sum may have any other terms.
    """
    linear, zeros = reached(graph, flags), _zeros(graph)
    nodes = _contributing(graph, zeros)
    # `solve` joins columns of its own to the right side, and cuts them off the solution.
    solves = any(node.name == "solve" for node in nodes)
    for node in nodes:
        marks = [x in linear for x in node.args]
        if not any(marks) or node.op is tuple_item:
            continue
        if node.name == "custom_linear_solve":  # Its solver need not look linear.
            if any(marks[node.params["unknowns"] : node.params["count"]]):
                return node
        elif inner := bodies(node.params):
            marks = node.op.in_any_step(marks, node.params) if isinstance(node.op, Scan) else marks
            for body in inner:
                if culprit := first_nonlinear(body, marks, is_inner=True):
                    return culprit
        elif not _keeps_linearity(node, marks):
            return node
        elif _is_sum(node) and not (is_inner or (solves and node.name == "concat")):
            others = (x for x in node.args if x not in linear and dtypes.is_inexact(x.dtype))
            if not zeros.issuperset(others):
                return node
    constant = (x for x in graph.outputs if x not in linear and x not in zeros)
    return None if is_inner else next(constant, None)


def with_linear_calls(graph: Graph, flags: Flags) -> Graph:
    """`graph`, with each custom call told which of its operands are the `linear` ones."""
    linear = reached(graph, flags)

    def rule(node: Node, args: list[Value]) -> Value:
        assert node.op is not None
        marks = [x in linear for x in node.args]
        marks = node.op.in_any_step(marks, node.params) if isinstance(node.op, Scan) else marks
        params = with_bodies(node.params, lambda body: with_linear_calls(body, marks))
        if isinstance(node.op, Custom):
            params["linear"] = tuple(marks)
        return node.op(*args, **params)

    calls = {x for x in linear if bodies(x.params)}
    return rewrite(graph, rule, calls.__contains__, StagingTrace("a rule"))


def _keeps_linearity(node: Node, marks: Flags) -> bool:
    # A callback raises an error of its own, and a composite gets the benefit of the doubt.
    if node.name == "callback" or isinstance(node.op, Composite):
        return True
    if not dtypes.is_inexact(node.dtype):
        return False
    if node.name in _SOLVERS:
        return sum(marks) == 1 and not any(marks[: _SOLVERS[node.name]])
    if _is_product(node):
        return sum(marks) == 1 and not (node.name in _QUOTIENTS and marks[-1])
    return _is_sum(node)
