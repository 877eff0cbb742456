"""Rewrites of the graph that come before fusion."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection
from functools import partial, reduce

from xpgrad.compiler.fusion.kinds import Kind, kind_of
from xpgrad.compiler.fusion.reductions import COMBINE
from xpgrad.compiler.kernel.buffers import FAILED, PASSED
from xpgrad.compiler.passes import attention, matmul as products, reductions
from xpgrad.compiler.passes.convolutions import CONVOLUTIONS, convolution
from xpgrad.compiler.passes.epilogues import fuse_epilogues
from xpgrad.compiler.passes.scans import optimize_scans
from xpgrad.compiler.passes.simplify import Simplifier
from xpgrad.compiler.primitives import beside, repeat
from xpgrad.compiler.target import Strategy, Target, sizes_of
from xpgrad.core import dtypes
from xpgrad.core.composite import Composite
from xpgrad.core.decomposition import Decomposition
from xpgrad.core.devices import Device
from xpgrad.core.primitive import Primitive
from xpgrad.core.tuples import TupleValue
from xpgrad.core.values import Params, Value, is_literal, literal
from xpgrad.graph import Graph, GraphTrace, Node, replay
from xpgrad.graph.graph import apply
from xpgrad.graph.task import Task
from xpgrad.ops.accumulation import accurate_scatter, product_drifts, scatter_drifts
from xpgrad.ops.elementwise import tanh, where
from xpgrad.ops.indexing import Bounds
from xpgrad.ops.linalg import accurate_product, matmul, transposed
from xpgrad.ops.linear import full
from xpgrad.ops.movement import concat
from xpgrad.ops.reduction import max_p, min_p


def _small_exponent(base: Value, exponent: Value) -> int | None:
    if base.dtype.kind != "f" or not is_literal(exponent):
        return None
    number = exponent.concrete("").data
    return int(number) if number in (-1, 0, 1, 2, 3, 4) else None


def _by_multiplying(x: Value, exponent: int) -> Value:
    if exponent <= 0:
        return 1 / x if exponent else full(x.shape, 1, x.dtype, x.device)
    return reduce(operator.mul, [x] * exponent)


def _wanted_transposed(graph: Graph) -> set[Node]:
    """The values that are only used with their last two axes swapped, as a weight's gradient is."""
    uses: dict[Node, list[bool]] = defaultdict(list, {node: [False] for node in graph.outputs})
    found = set()
    for node in reversed(graph.nodes):
        if uses[node] and all(uses[node]):
            found.add(node)
        swap = (*range(node.ndim - 2), node.ndim - 1, node.ndim - 2)
        swaps = node.name == "permute" and node.params["axes"] == swap
        for arg in node.args:
            uses[arg].append(swaps or (node.name in ("add", "cast") and node in found))
    return found


class _Preparer(Simplifier):
    """Records each primitive as the ones that the target has loops or library calls for."""

    def __init__(self, target: Target, opaque: Collection[str], device: Device) -> None:
        super().__init__()
        self._target, self._opaque, self._device = target, opaque, device
        #: Each check, with the least and the greatest integer that it sees.
        self.extremes: list[tuple[Node, Value, Value]] = []

    def rewritten(self, graph: Graph) -> tuple[list[Node], list[Value]]:
        """The inputs and the outputs of `graph` in this trace."""
        graph = optimize_scans(graph, self._device)
        swapped = set() if self._opaque else _wanted_transposed(graph)

        def rewrite(node: Node, args: list[Value]) -> Value:
            self.line = node.line
            if node.name == "check" and node.size and "check" not in self._opaque:
                axes = tuple(range(node.ndim))
                self.extremes.append((node, min_p(args[0], axes=axes), max_p(args[0], axes=axes)))
            elif node.op is not None and not node.size and not node.op.multiple_results:
                return full(node.shape, 0, node.dtype, node.device)
            elif node.op is matmul and node in swapped:
                return transposed(matmul(transposed(args[1]), transposed(args[0]), **node.params))
            return apply(node, args)

        inputs = [self.input(node.shape, node.dtype, node.device) for node in graph.inputs]
        return inputs, replay(graph, inputs, rewrite)

    def apply(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        name, is_ours = op.name, op.name not in self._opaque
        if is_ours and (found := self._as_whole(op, args, params)) is not None:
            return found
        if op.computes and args and dtypes.is_half(args[-1].dtype):
            return op.in_float32(operator.call, args, params)  # As it is done eagerly.
        # An override has to see the very operands that it would see eagerly.
        record = partial(GraphTrace.apply, self) if self._opaque else super().apply
        if not is_ours:
            return record(op, args, params)
        if name in COMBINE:
            return reductions.reduce(op, args[0], params["axes"], self._target, record)
        if name == "mean":
            return reductions.mean(args[0], params["axes"])
        if name == "scatter_add" and scatter_drifts(args[2]):
            return accurate_scatter(lambda *xs: record(op, xs, params), *args)
        if name == "pow" and (exponent := _small_exponent(*args)) is not None:
            return _by_multiplying(args[0], exponent)
        if name == "sech_squared" and self._target.store_tanh_derivative:
            return beside(record(op, args, params), tanh(*args))
        if name == "concat" and not all(part.size for part in args):
            return concat([part for part in args if part.size], params["axis"])
        return record(op, args, params)

    def _as_whole(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value | None:
        """The primitives that are a good deal of work each, and that take half precision."""
        if op is matmul:
            return self._product(args[0], args[1], params)
        if isinstance(op.impl, Decomposition):
            return op.impl.function(*args, **params)
        if op.name == "loop":
            return self._repeated(args, params)
        if op.name not in CONVOLUTIONS and not isinstance(op, Composite):
            return None
        if (layouts := self._target.layouts(op.name, args, params)) is not None:
            outs = products.by_library(op, args, params, layouts)
            return TupleValue(outs) if op.multiple_results else outs[0]
        if isinstance(op, Composite):
            if count := attention.queries_at_a_time(op.name, args, self._target.max_scores):
                return TupleValue(attention.in_blocks(op, args, params, count))
            return TupleValue(op.decompose(*args, **params))
        is_real = dtypes.kind(args[0].dtype) == "f"
        if is_real and self._target.split_k and not self._opaque:
            return convolution(op, args[0], args[1], params, self._target)
        return None

    def _product(self, a: Value, b: Value, params: Params) -> Value | None:
        sizes, kind = sizes_of(a, b), dtypes.kind(a.dtype)
        if kind not in "fc" or max(sizes) > products.LONGEST or not sizes.work:
            return products.product(a, b, Strategy.REDUCTION, self._target)
        real = dtypes.real_of(a.dtype) if kind == "c" else a.dtype
        way = self._target.matmul_strategy(sizes, real, params.get("tf32", False))
        if self._opaque or (kind == "c" and way is not Strategy.REDUCTION):
            way = Strategy.LIBRARY
        if way is not Strategy.LIBRARY:
            return products.product(a, b, way, self._target)
        if product_drifts(a, b):
            return accurate_product(a, b, params)
        is_too_narrow = dtypes.is_half(a.dtype) and not self._target.half_matmul
        if kind == "c" or is_too_narrow or not self._target.library_matmul((a, b), params):
            return None
        return products.by_library(matmul, (a, b), params, products.matmul_layouts(a.ndim))[0]

    def _repeated(self, args: tuple[Value, ...], params: Params) -> Value | None:
        """A scan that runs without Python, unless its body can raise or needs eager code."""
        loop, inner = params["loop"], _Preparer(self._target, self._opaque, self._device)
        if loop.body.checks:
            return None
        with inner.run():
            body = inner.graph(inner.rewritten(loop.body)[1])
        if any(
            kind_of(node, self._target, self._opaque) is Kind.HOST_FALLBACK for node in body.nodes
        ):
            return None
        body = fuse_epilogues(body, self._target)
        return repeat(*args, body=body, steps=loop.steps, device=self._device)


def prepare(task: Task, target: Target, opaque: Collection[str]) -> tuple[Graph, list[Node]]:
    """The graph of `task` made ready for fusion, and its checks.

    Compiled code cannot raise. So the checks become a status, in extra outputs after the others,
    and each cell keeps its old value unless all of them pass.
    """
    trace = _Preparer(target, opaque, task.device)
    with trace.run():
        inputs, outputs = trace.rewritten(task.graph)
        if trace.extremes:
            passed = reduce(operator.and_, (_passes(*extremes) for extremes in trace.extremes))
            cells, first = inputs[len(inputs) - task.cells :], len(outputs) - len(task.writes)
            for position, cell in enumerate(task.writes, first):
                outputs[position] = where(passed, outputs[position], cells[cell])
            verdicts = (literal(verdict, dtypes.int64) for verdict in (PASSED, FAILED))
            outputs.append(where(passed, *verdicts))
            outputs += [value for _, *pair in trace.extremes for value in pair]
        ready = trace.graph(outputs)
    ready = fuse_epilogues(ready, target)
    calls = tuple(node for node in ready.checks if node.name != "check" or "check" in opaque)
    graph = Graph(ready.inputs, ready.outputs, calls)
    return graph, [node for node, _, _ in trace.extremes]


def _passes(check: Node, least: Value, greatest: Value) -> Value:
    bounds: Bounds = check.params["bounds"]
    return (least >= bounds.low) & (greatest <= bounds.high)
