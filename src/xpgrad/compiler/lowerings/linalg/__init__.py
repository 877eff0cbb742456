"""Solvers and determinants of small matrices as generated code, with a lane for each matrix."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.lowerings.linalg import routines
from xpgrad.compiler.lowerings.linalg.code import Array, Code
from xpgrad.compiler.primitives import subroutine
from xpgrad.compiler.procedure.builder import ProcedureBuilder
from xpgrad.compiler.procedure.from_graph import Held, call_graph
from xpgrad.compiler.target import How, Lowering, Lowerings
from xpgrad.core.dtypes import DType
from xpgrad.core.tuples import MultiPrimitive, ShapeDtype, TupleValue
from xpgrad.core.values import Value, Values
from xpgrad.graph import Node
from xpgrad.graph.graph import apply
from xpgrad.graph.rewrite import make_graph
from xpgrad.ops.linear import full
from xpgrad.ops.matrices import columns, double_of, repeated
from xpgrad.ops.movement import cast, concat, permute, reshape, transfer
from xpgrad.ops.solving import SMALL
from xpgrad.transforms.control_flow.lanes import element

#: The largest matrices whose code has no loops, if they are real and if they are complex.
_UNROLLED = {"f": 4, "c": 3}
#: A lane solves for at most this many columns. More are shared out among lanes.
_MOST_COLUMNS = 64
#: Laplace's expansion grows like a factorial.
_LARGEST_EXPANDED = 4

_ROUTINES: dict[str, Callable[..., list[Array]]] = {
    "cholesky": routines.cholesky,
    "cofactors": routines.cofactors,
    "det": routines.det,
    "indefinite": routines.indefinite,
    "singular": routines.singular,
    "slogdet": routines.slogdet,
    "solve": routines.solve,
    "solve_triangular": routines.solve_triangular,
}
#: These give double precision, whatever they are given.
_WIDE = ("cofactors", "det")


def _is_derivative(node: Node) -> bool:
    return node.name == "cofactors" and len(node.args) > 1


def _is_small(node: Node) -> bool:
    return node.args[0].shape[-1] <= (_LARGEST_EXPANDED if _is_derivative(node) else SMALL)


def _is_unrolled(node: Node) -> bool:
    a = node.args[0]
    return _is_derivative(node) or a.shape[-1] <= _UNROLLED[a.dtype.kind]


def _types(node: Node, args: Values) -> list[ShapeDtype]:
    """Those of the results of `node`'s primitive on these operands."""
    assert node.op is not None
    if isinstance(node.op, MultiPrimitive):
        return [ShapeDtype(*x) for x in node.op.abstract_results(*args, **node.params)]
    return [ShapeDtype(*node.op.abstract_eval(*args, **node.params))]


def _as_result(node: Node, outs: Values) -> Value:
    return TupleValue(outs) if isinstance(node.op, MultiPrimitive) else outs[0]


def _narrowest(node: Node, args: Values) -> Values:
    """The operands, but a matrix as it was before it was widened, which takes less code."""
    a = args[0]
    if node.name in _WIDE and len(args) == 1 and isinstance(a, Node) and a.name == "cast":
        (given,) = a.args
        is_single = (
            given.dtype.kind == a.dtype.kind and 2 * given.dtype.itemsize == a.dtype.itemsize
        )
        return [given] if is_single and a.dtype is double_of(a.dtype) else args
    return args


def _write(node: Node, dtype: DType, builder: ProcedureBuilder, *operands: Held) -> list[Array]:
    code = Code(builder, operands[0].shape[-1], _is_unrolled(node))
    routine = routines.cofactor_derivatives if _is_derivative(node) else _ROUTINES[node.name]
    return list(routine(code, dtype, *map(code.operand, operands), **node.params))


def _on_one_matrix(node: Node, context: CompileContext, args: Values) -> Values:
    wanted, is_wide = _types(node, args), node.name in _WIDE and len(args) == 1
    types = tuple(ShapeDtype(shape, double_of(x) if is_wide else x) for shape, x in wanted)
    write = partial(_write, node, args[0].dtype)
    return subroutine.results(
        *args, name=node.name, write=write, types=types, device=context.device
    )


def on_stack(
    node: Node, args: Values, context: CompileContext, routine: Callable[[Values], Values]
) -> Value:
    """`node` by a `routine` that takes stacks with one leading axis, and gives any precision."""
    types, batch = _types(node, args), args[0].shape[:-2]
    if not all(x.size for x in args):
        return _as_result(node, [full(shape, 0, dtype, context.device) for shape, dtype in types])
    placed = (transfer(x, context.device) for x in _narrowest(node, args))
    outs = zip(
        routine([reshape(x, (math.prod(batch), *x.shape[len(batch) :])) for x in placed]), types
    )
    return _as_result(node, [cast(reshape(x, shape), dtype) for x, (shape, dtype) in outs])


def _in_a_lane(node: Node, args: list[Value], context: CompileContext) -> Value:
    def one_by_one(stacks: Values) -> Values:
        numbers = range(stacks[0].shape[0])
        each = (_on_one_matrix(node, context, [element(x, n) for x in stacks]) for n in numbers)
        return [concat([reshape(x, (1, *x.shape)) for x in parts], 0) for parts in zip(*each)]

    return on_stack(node, args, context, one_by_one)


def _as_kernel(node: Node, args: list[Value], context: CompileContext) -> Value:
    def lane_for_each(stacks: Values) -> Values:
        types = [(x.shape[1:], x.dtype, context.device) for x in stacks]
        graph = make_graph(partial(_on_one_matrix, node, context), types)
        count, mapped = stacks[0].shape[0], [True] * len(stacks)
        has_loops = not _is_unrolled(node) or stacks[-1].shape[-1] > routines.MOST_UNROLLED_COLUMNS
        return call_graph(graph, count, stacks, mapped, lambda x: x, context, transposes=has_loops)

    if args[-1].shape[-1] > _MOST_COLUMNS and args[-1].size:
        return _in_groups(node, *args)
    return on_stack(node, args, context, lane_for_each)


def _in_groups(node: Node, a: Value, b: Value) -> Value:
    """Solves for many columns as a stack of systems with few, which all have the same matrix."""
    *batch, size, count = b.shape
    groups, n = -(-count // _MOST_COLUMNS), len(batch)
    width = -(-count // groups)
    padding = full((*batch, size, groups * width - count), 0, b.dtype, b.device)
    # Neighbouring lanes take neighbouring columns.
    sides = reshape(concat([b, padding], n + 1), (*batch, size, width, groups))
    matrices = repeated(reshape(a, (*batch, 1, size, size)), (*batch, groups))
    x = apply(node, [matrices, permute(sides, (*range(n), n + 2, n, n + 1))])
    x = reshape(permute(x, (*range(n), n + 1, n + 2, n)), (*batch, size, groups * width))
    return columns(x, range(count))


LOWERINGS: Lowerings = dict.fromkeys(
    _ROUTINES,
    (Lowering(How.UNROLLED, _in_a_lane, _is_small), Lowering(How.KERNEL, _as_kernel, _is_small)),
)
