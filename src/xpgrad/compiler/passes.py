"""Rewrites of the graph that come before fusion."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Collection
from functools import reduce
from operator import and_, mul

import numpy as np

from xpgrad.compiler.program import FAILED, PASSED, Target
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import Value, is_literal, literal
from xpgrad.graph import Graph, GraphTrace, Node, replay
from xpgrad.graph.graph import apply
from xpgrad.graph.task import Task
from xpgrad.ops.elementwise import where
from xpgrad.ops.indexing import Bounds
from xpgrad.ops.linalg import matmul, transposed
from xpgrad.ops.linear import full
from xpgrad.ops.movement import broadcast, concat, permute, reshape, update_slice
from xpgrad.ops.parts import complex_p, imag, real
from xpgrad.ops.reduction import Axes, max_p, min_p, sum_p

#: The scalar operation that each reduction combines with.
COMBINE = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def identity(reduction: str, dtype: DType) -> float:
    if reduction in ("sum", "prod"):
        return reduction == "prod"
    if dtype.kind == "f":
        return -math.inf if reduction == "max" else math.inf
    return int(np.iinfo(dtype).min if reduction == "max" else np.iinfo(dtype).max)


def product_sizes(a: Value, b: Value) -> tuple[int, int, int, int]:
    """The batch, rows, columns and inner length of a product."""
    return math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1]


def _small_exponent(power: Node) -> int | None:
    exponent = power.args[1].known
    if (
        exponent is None
        or power.dtype.kind != "f"
        or not is_literal(exponent)
        or exponent.data not in (-1, 0, 1, 2, 3, 4)
    ):
        return None
    return int(exponent.data)


def _by_multiplying(x: Value, exponent: int) -> Value:
    if exponent <= 0:
        return 1 / x if exponent else full(x.shape, 1, x.dtype, x.device)
    return reduce(mul, [x] * exponent)


class _Rewriter:
    def __init__(self, graph: Graph, target: Target, opaque: Collection[str]) -> None:
        self.trace, self._target, self._opaque = GraphTrace(), target, opaque
        self._users = Counter([arg for node in graph.nodes for arg in node.args] + [*graph.outputs])
        self._operands: dict[Node, list[Value]] = {}
        #: Each check, with the least and the greatest integer that it sees.
        self.extremes: list[tuple[Node, Value, Value]] = []

    def rewrite(self, node: Node, args: list[Value]) -> Value:
        self.trace.line = node.line
        if node.op is None or node.name in self._opaque:
            return apply(node, args)
        if node.name == "check":
            axes = tuple(range(node.ndim))
            least, greatest = (self._reduce(op, args[0], axes) for op in (min_p, max_p))
            self.extremes.append((node, least, greatest))
        elif not node.size:
            return full(node.shape, 0, node.dtype, node.device)
        elif node.name in COMBINE:
            axes = node.params["axes"]
            if not args[0].size:
                return full(node.shape, identity(node.name, node.dtype), node.dtype, node.device)
            return self._reduce(node.op, args[0], axes)
        elif node.name == "pow" and (exponent := _small_exponent(node)) is not None:
            return _by_multiplying(args[0], exponent)
        elif node.name == "concat":
            return concat([part for part in args if part.size], node.params["axis"])
        elif node.name == "matmul":
            if not args[0].size:
                return full(node.shape, 0, node.dtype, node.device)
            self._operands[node] = args
            return self._product(*args)
        elif node.name == "permute" and self._transposes_product(node):
            # The gradient of a layer's weight. Computed this way round, it needs no transposing.
            a, b = self._operands[node.args[0]]
            return self._product(transposed(b), transposed(a))
        return apply(node, args)

    def _transposes_product(self, node: Node) -> bool:
        swap = (*range(node.ndim - 2), node.ndim - 1, node.ndim - 2)
        (source,) = node.args
        return source in self._operands and self._users[source] == 1 and node.params["axes"] == swap

    def _product(self, a: Value, b: Value) -> Value:
        sizes = product_sizes(a, b)
        fits_blas = dtypes.is_inexact(a.dtype) and max(sizes) < 2**31
        if fits_blas and (not self._target.inlines_product(*sizes) or self._opaque):
            return matmul(a, b)
        *batch, rows, inner = a.shape
        shape = (*batch, rows, b.shape[-1], inner)
        left = broadcast(reshape(a, (*batch, rows, 1, inner)), shape)
        right = broadcast(reshape(transposed(b), (*batch, 1, b.shape[-1], inner)), shape)
        return self._reduce(sum_p, left * right, (len(shape) - 1,))

    def _reduce(self, op: Primitive, x: Value, axes: Axes) -> Value:
        """A reduction, in stages if it is too long for the target to do in one."""
        if not axes:
            return x
        if x.dtype.kind == "c":
            if op is not sum_p:
                return op(x, axes=axes)
            return complex_p(self._reduce(op, real(x), axes), self._reduce(op, imag(x), axes))
        shape, terms = op.infer(x, axes=axes)[0], math.prod(x.shape[axis] for axis in axes)
        results = math.prod(shape)
        piece = self._target.reduction_piece(results, terms)
        if piece is None:
            return op(x, axes=axes)
        pieces = -(-terms // piece)
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        rows = reshape(permute(x, [*kept, *axes]), (results, terms))
        if terms % piece:
            padding = full((results, pieces * piece), identity(op.name, x.dtype), x.dtype, x.device)
            rows = update_slice(padding, rows, (range(results), range(terms)))
        partial = op(permute(reshape(rows, (results, pieces, piece)), (1, 0, 2)), axes=(2,))
        return reshape(self._reduce(op, partial, (0,)), shape)


def _without_half_arithmetic(graph: Graph) -> Graph:
    """Each operation on half precision is done in float32 and then rounded, as it is eagerly."""
    if not any(dtypes.is_half(node.dtype) for node in graph.nodes):
        return graph
    trace = GraphTrace()

    def rewrite(node: Node, args: list[Value]) -> Value:
        trace.line = node.line
        if node.op and node.op.computes and args and dtypes.is_half(args[-1].dtype):
            return node.op.in_float32(operator.call, args, node.params)
        return apply(node, args)

    with trace.run():
        inputs = [trace.input(node.shape, node.dtype, node.device) for node in graph.inputs]
        return trace.graph(replay(graph, inputs, rewrite))


def prepare(task: Task, target: Target, opaque: Collection[str]) -> tuple[Graph, list[Node]]:
    """The graph of `task` made ready for fusion, and its checks.

    Compiled code cannot raise. So the checks become a status, in extra outputs after the others,
    and each cell keeps its old value unless all of them pass.
    """
    graph = _without_half_arithmetic(task.graph)
    rewriter = _Rewriter(graph, target, opaque)
    trace = rewriter.trace
    with trace.run():
        inputs = [trace.input(node.shape, node.dtype, node.device) for node in graph.inputs]
        outputs = replay(graph, inputs, rewriter.rewrite)
        if rewriter.extremes:
            passed = reduce(and_, (_passes(*extremes) for extremes in rewriter.extremes))
            cells, first = inputs[len(inputs) - task.cells :], len(outputs) - len(task.writes)
            for position, cell in enumerate(task.writes, first):
                outputs[position] = where(passed, outputs[position], cells[cell])
            verdicts = (literal(verdict, dtypes.int64) for verdict in (PASSED, FAILED))
            outputs.append(where(passed, *verdicts))
            outputs += [value for _, *pair in rewriter.extremes for value in pair]
        ready = trace.graph(outputs)
    calls = tuple(node for node in ready.checks if node.name != "check" or "check" in opaque)
    return Graph(ready.inputs, ready.outputs, calls), [node for node, _, _ in rewriter.extremes]


def _passes(check: Node, least: Value, greatest: Value) -> Value:
    bounds: Bounds = check.params["bounds"]
    return (least >= bounds.low) & (greatest <= bounds.high)
