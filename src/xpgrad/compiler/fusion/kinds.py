"""What sort of code each node of a prepared graph takes."""

from __future__ import annotations

from enum import Enum, auto

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.fusion.reductions import COMBINE, SHORT, terms
from xpgrad.compiler.fusion.views import VIEWS
from xpgrad.compiler.kernel import complexes
from xpgrad.compiler.target import Target
from xpgrad.core.composite import Composite, Decomposition
from xpgrad.graph import Node
from xpgrad.ops.elementwise import Elementwise

SCATTERS = {"scatter_add": "add", "scatter_max": "maximum"}


class Kind(Enum):
    GIVEN = auto()  # An input or a constant.
    VIEW = auto()
    POINTWISE = auto()  # Each element is a short expression in elements of the operands.
    REDUCTION = auto()
    TILED_MATMUL = auto()
    CONCAT = auto()
    SCATTER = auto()
    LIBRARY = auto()
    PROCEDURE = auto()
    REPEAT = auto()
    SWITCH = auto()
    TUPLE_ITEM = auto()  # One of the results of its operand.
    HOST_CALL = auto()


#: These are computed where they are used, unless they are materialised.
INLINE = (Kind.VIEW, Kind.POINTWISE)

_BY_NAME = {
    "tiled_matmul": Kind.TILED_MATMUL,
    "concat": Kind.CONCAT,
    "set_rows": Kind.SCATTER,
    "library": Kind.LIBRARY,
    "procedure": Kind.PROCEDURE,
    "scan": Kind.REPEAT,
    "while": Kind.REPEAT,
    "switch": Kind.SWITCH,
    "tuple_item": Kind.TUPLE_ITEM,
}
_HAVE_CODE = {
    *(*_BY_NAME, *VIEWS, *COMBINE, *SCATTERS),
    *("matmul", "mean", "conv", "conv_input", "conv_weight", "optimization_barrier"),
}
_TAKE_COMPLEX = {
    *complexes.OPERATIONS,
    *("mul_no_nan", "one_less_square", "sigmoid"),  # By their definitions.
    *("sum", "prod", "scatter_add", "matmul", "conv", "conv_input", "conv_weight"),
}


def _is_unrolled(reduction: Node, target: Target) -> bool:
    """Short reductions are unrolled, except over a few rows, where a loop fuses better."""
    (x,), count = reduction.args, terms(reduction)
    if x.dtype.kind == "c":  # No accumulator is complex, so `lower_reductions` has made it short.
        return True
    is_row = tuple(reduction.params["axes"]) == (x.ndim - 1,) and count > 4
    is_matmul = any(arg.name == "broadcast" for arg in x.args) and x.name == "multiply"
    return count <= SHORT and not (is_row and reduction.size <= target.few_rows and not is_matmul)


def has_expression(node: Node) -> bool:
    """False if the kernel IR cannot express the primitive, or not on complex operands."""
    if isinstance(node.op, Elementwise) and not node.op.fuses:
        return False
    is_arithmetic = node.op is not None and node.op.computes and node.name != "complex"
    is_complex = any(arg.dtype.kind == "c" for arg in node.args)
    return not (is_arithmetic and is_complex) or node.name in _TAKE_COMPLEX


def _is_pointwise(node: Node) -> bool:
    is_plain = node.op is not None and node.op.pointwise
    return is_plain or node.name in ("iota", "gather", "update_slice", "update_rows")


def needs_lowering(node: Node) -> bool:
    """Whether neither fusion nor a pass of its own can make code of a primitive."""
    assert node.op is not None
    is_defined = isinstance(node.op, Composite) or isinstance(node.op.impl, Decomposition)
    is_known = is_defined or _is_pointwise(node) or node.name in _HAVE_CODE
    return not (is_known and has_expression(node))


def kind_of(node: Node, context: CompileContext) -> Kind:
    name, target = node.name, context.target
    if node.op is None:
        return Kind.GIVEN
    if not has_expression(node):
        return Kind.HOST_CALL
    if name in VIEWS:
        return Kind.VIEW
    if _is_pointwise(node):
        return Kind.POINTWISE
    if name in COMBINE:
        return Kind.POINTWISE if _is_unrolled(node, target) else Kind.REDUCTION
    if name in SCATTERS:
        return Kind.SCATTER
    return _BY_NAME.get(name, Kind.HOST_CALL)
