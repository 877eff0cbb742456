"""Choosing how each matmul runs: as a reduction, a tiled loop or a library call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.kernel.tensors import Tensor, as_matrices
from xpgrad.compiler.passes.expand import in_float32
from xpgrad.compiler.passes.library import library_call
from xpgrad.compiler.passes.reductions import split_length
from xpgrad.compiler.primitives import reduced_matmul, tiled_matmul
from xpgrad.compiler.target import Layouts, Strategy, Target, sizes_of
from xpgrad.core import dtypes
from xpgrad.core.values import Value
from xpgrad.graph import Graph, Node
from xpgrad.graph.rewrite import rewrite, rewrite_to_fixpoint
from xpgrad.ops.accumulation import matmul_drifts, split_k_matmul
from xpgrad.ops.complex_parts import complex_p
from xpgrad.ops.complexes import parts
from xpgrad.ops.linalg import accurate_matmul, matmul, transposed
from xpgrad.ops.movement import cast, widened

#: Tiled loops and libraries count along each axis of a matmul in 32 bits.
LONGEST = 2**31 - 1


def transpose_matmuls(graph: Graph, context: CompileContext) -> Graph:
    """Computes `a @ b` as `(b.mT @ a.mT).mT` if it is only used transposed.

    This is usual for a weight's gradient. The transposes then cancel, so its users read in order.
    """

    def is_only_transposed(node: Node) -> bool:
        swap = (*range(node.ndim - 2), node.ndim - 1, node.ndim - 2)
        pending, seen = [node], set[Node]()
        while pending:
            for user in graph.uses[pending.pop()]:
                if user is not None and user.name in ("add", "cast"):
                    pending += {user} - seen
                    seen.add(user)
                elif user is None or user.name != "permute" or user.params["axes"] != swap:
                    return False
        return True

    def rule(node: Node, args: list[Value]) -> Value:
        return transposed(matmul(transposed(args[1]), transposed(args[0]), **node.params))

    return rewrite(graph, rule, lambda x: x.op is matmul and is_only_transposed(x))


def lower_matmuls(graph: Graph, context: CompileContext) -> Graph:
    """Lowers each matmul by the strategy that the target picks. The rest are host calls."""
    target = context.target

    def has_library(node: Node) -> bool:
        is_too_narrow = dtypes.is_half(node.dtype) and not target.half_matmul
        return not is_too_narrow and not target.avoids_library(node.name, node.args, node.params)

    def is_lowered(node: Node) -> bool:
        if node.op is not matmul:
            return False
        is_generated = node.dtype.kind == "c" or _strategy(node, context) is not Strategy.LIBRARY
        is_split_or_widened = matmul_drifts(*node.args) or dtypes.is_half(node.dtype)
        return is_generated or is_split_or_widened or has_library(node)

    def rule(node: Node, args: list[Value]) -> Value:
        a, b = args
        if (strategy := _strategy(node, context)) is not Strategy.LIBRARY:
            return generated_matmul(a, b, strategy, target)
        if node.dtype.kind == "c":
            return _by_parts(matmul, a, b)
        if matmul_drifts(a, b):
            return accurate_matmul(a, b, **node.params)
        if has_library(node):
            return library_call(node, args, matmul_layouts(a.ndim))
        return in_float32(node, args)

    return rewrite_to_fixpoint(graph, rule, is_lowered)


def _strategy(node: Node, context: CompileContext) -> Strategy:
    sizes, kind = sizes_of(*node.args), dtypes.kind(node.dtype)
    if kind not in "fc" or max(sizes) > LONGEST or not sizes.work:
        return Strategy.REDUCTION
    real = dtypes.real_of(node.dtype) if kind == "c" else node.dtype
    return context.target.matmul_strategy(sizes, real, node.params.get("tf32", False))


def _by_parts(multiply: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """A complex matmul as four real ones. Three would do, but lose a part that is the smaller."""
    (p, q), (r, s) = parts(a), parts(b)
    return complex_p(multiply(p, r) - multiply(q, s), multiply(p, s) + multiply(q, r))


def matmul_layouts(ndim: int) -> Layouts:
    order = tuple(range(ndim))
    return Layouts((order, order), (order,), _blas_accepts)


def _blas_accepts(position: int, tensor: Tensor) -> bool:
    return as_matrices(tensor) is not None if position < 2 else tensor.strides == (1,)


def generated_matmul(a: Value, b: Value, strategy: Strategy, target: Target) -> Value:
    """`a @ b` without a library. Half precision is accumulated in float32."""
    dtype, a, b = a.dtype, widened(a), widened(b)
    if strategy is Strategy.REDUCTION:
        return cast(reduced_matmul(a, b), dtype)
    if dtype.kind == "c":
        return _by_parts(partial(generated_matmul, strategy=strategy, target=target), a, b)
    sizes = sizes_of(a, b)
    if (splits := target.split_k(sizes)) == 1:
        return cast(tiled_matmul(a, b), dtype)
    return cast(split_k_matmul(tiled_matmul, a, b, split_length(sizes.inner, splits)), dtype)
