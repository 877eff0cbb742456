"""How much scalar code a graph comes to, if one lane is to run all of it."""

from __future__ import annotations

import math

from xpgrad.core.composite import Composite
from xpgrad.graph import Graph, Node
from xpgrad.graph.graph import bodies
from xpgrad.ops.indexing import check_p
from xpgrad.ops.special.primitive import Special

#: An array of up to this many elements is held in a lane's registers.
MOST_ELEMENTS = 128

#: These do no arithmetic, and leave a large array in memory.
_FREE = {
    *("reshape", "permute", "broadcast", "flip", "slice", "transfer", "stop_gradient", "store"),
    "tuple_item",
}
#: These take about twenty operations for each element. Beyond 4 by 4 they have loops.
_ELIMINATING = {"solve", "singular", "det", "slogdet", "cofactors"}
#: For each element. The CPU has these as polynomials.
_REAL_WORK = {
    **dict.fromkeys(
        ["exp", "expm1", "log", "log1p", "log2", "log10", "sigmoid", "erf", "erfc"], 25
    ),
    **dict.fromkeys(["sinh", "cosh", "tanh", "sech_squared", "asinh", "acosh", "atanh"], 35),
    **dict.fromkeys(["sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot"], 45),
    **dict.fromkeys(["pow", "logaddexp", "random_bits"], 70),
}
#: For each element of its operands.
_COMPOSITE_WORK = 40
#: For each complex element, with the special values and the real functions that it takes.
_COMPLEX_WORK = {
    **dict.fromkeys(["multiply", "mul_no_nan"], 4),
    **dict.fromkeys(["divide", "div_no_nan"], 20),
    **dict.fromkeys(["sqrt", "log", "exp", "sigmoid"], 150),
    **dict.fromkeys(["sin", "cos", "tan", "sinh", "cosh", "tanh", "pow"], 300),
    **dict.fromkeys(["asin", "acos", "atan", "asinh", "acosh", "atanh"], 400),
}
#: These touch only some rows of their first operand.
_BY_ROWS = ("gather", "scatter_set", "scatter_add")


def lane_work(graph: Graph, most_elements: int = MOST_ELEMENTS) -> float:
    """About how many scalar instructions `graph` comes to. Infinite if a lane cannot hold it."""
    return sum(_work(node, most_elements) for node in graph.nodes if node.op is not None)


def _work(node: Node, most_elements: int) -> float:
    if inner := bodies(node.params):
        each = sum(lane_work(body, most_elements) for body in inner)
        return math.inf if "mapped" in node.params else each
    if node.name in _FREE:
        return 0
    largest = max(x.size for x in (node, *node.args[node.name == "searchsorted" :]))
    if node.name in _BY_ROWS:
        largest = node.args[1].size * math.prod(node.shape[1:])
    if largest > most_elements or (node.can_raise and node.op is not check_p):
        return math.inf
    if isinstance(node.op, Special) and not node.op.fuses:
        return largest * node.op.work
    if node.name in ("fft", "rfft", "irfft"):  # At worst, for a prime length, a complex matmul.
        return 4 * largest * max(x.shape[node.params["axis"]] for x in (node, *node.args))
    if node.name == "matmul":
        return node.size * node.args[0].shape[-1] * (4 if node.dtype.kind == "c" else 1)
    if node.name in _ELIMINATING:
        *batch, size, _ = node.args[0].shape
        return 20 * math.prod(batch) * min(size, 4) ** 2
    if isinstance(node.op, Composite):
        return largest * _COMPOSITE_WORK
    is_squared = node.name == "pow" and node.args[1].literal in (1, 2, 3)
    table = _COMPLEX_WORK if node.dtype.kind == "c" else _REAL_WORK
    return largest * table.get("multiply" if is_squared else node.name, 1)
