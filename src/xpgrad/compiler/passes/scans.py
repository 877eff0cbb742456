"""Moving out of a scan what need not be done step by step.

Loop-invariant work is hoisted. Small matmuls are slow, so those that do not depend on the carry
become one large matmul before the loop, and those that are only summed, as a weight's gradient is,
become one after it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.fusion.costs import work_of
from xpgrad.compiler.target import sizes_of
from xpgrad.core.devices import Device
from xpgrad.core.dtypes import DType
from xpgrad.core.tuples import TupleValue
from xpgrad.core.values import Value
from xpgrad.graph import Graph, Node
from xpgrad.graph.graph import UNBOUNDED, ScanSpec, ancestry
from xpgrad.graph.rewrite import make_graph, rewrite
from xpgrad.ops.linalg import matmul, transposed
from xpgrad.ops.linear import after_batch_dim
from xpgrad.ops.movement import permute, reshape
from xpgrad.transforms.control_flow.base import on_device
from xpgrad.transforms.control_flow.scan_primitive import Scan
from xpgrad.transforms.higher_order import vmap_flat

#: A matmul with more multiplications than this is efficient as it is.
_SMALL_MATMUL = 2**27
#: Moving a matmul out keeps its arrays for all steps at once. This limits their bytes.
_MOST_BYTES = 2**29
#: An invariant that takes less work for each element is quicker computed again than loaded.
_EXPENSIVE = 10


class _Varies(IntEnum):
    """What makes a value of the body differ from step to step."""

    NEVER = 0
    BY_SLICE = 1
    BY_CARRY = 2


def _evaluate(roots: Sequence[Node], known: Mapping[Node, Value], device: Device) -> list[Value]:
    """Records the part of a body that lies between the `known` nodes and `roots`."""
    values = dict(known)
    for node in ancestry(roots, stop=known.__contains__):
        if node not in values:
            values[node] = on_device(device, node, [values[arg] for arg in node.args])
    return [values[root] for root in roots]


def _read_as(graph: Graph, scan: Node) -> dict[int, set[DType]]:
    """For each used result of a scan, the dtypes in which its users read it."""
    return {
        x.params["index"]: {(y if y and y.name == "cast" else x).dtype for y in graph.uses[x]}
        for x in graph.uses[scan]
        if x is not None
    }


def _commutes_with_sums(node: Node) -> bool:
    """Only a cast from bfloat16 commutes, since a sum could overflow any other narrow dtype."""
    if node.name == "cast":
        return node.args[0].dtype.name == "bfloat16"
    return node.name in ("add", "permute", "reshape")


class _ScanOptimizer:
    """One scan, with the work outside its loop recorded in the current trace."""

    def __init__(self, outer: Graph, scan: Node, args: Sequence[Value], device: Device) -> None:
        body: Graph = scan.params["graph"]
        spec: ScanSpec = scan.params["spec"]
        assert isinstance(scan.op, Scan)
        self._op, self._body, self._spec, self._device = scan.op, body, spec, device
        self._read_as = _read_as(outer, scan)
        self._given = dict(zip(body.inputs, args))
        self._nodes, self._uses, self._bytes = body.nodes, body.uses, 0
        groups = zip(spec.split(body.inputs), reversed(_Varies))
        self._varies = {x: varies for inputs, varies in groups for x in inputs}
        for node in self._nodes:
            stays = node.can_raise or (node.op is not None and node.op.multiple_results)
            inherited = max((self._varies[arg] for arg in node.args), default=_Varies.NEVER)
            self._varies.setdefault(node, _Varies.BY_CARRY if stays else inherited)

    def results(self) -> list[Value]:
        body, spec = self._body, self._spec
        sums = {n: found for n in range(spec.num_carry) if (found := self._summed(n))}
        carried = [n for n in range(spec.num_carry) if n not in sums]
        stacked = list(body.outputs[spec.num_carry :])
        stacked += [x for _, matmuls in sums.values() for each in matmuls for x in each.args]
        last, stacks = self._run(carried, stacked)

        results = dict(zip(carried, last))
        for n, (term, matmuls) in sums.items():
            totals = {each: _total(each, *(stacks[x] for x in each.args)) for each in matmuls}
            results[n] = self._given[body.inputs[n]] + _evaluate([term], totals, self._device)[0]
        return [results.get(n) or stacks[x] for n, x in enumerate(body.outputs)]

    def _is_worth_moving(self, node: Node, kept: Sequence[Node]) -> bool:
        """Whether to move a matmul out. If so, `kept` counts against the budget of bytes."""
        added = self._spec.length * sum(x.size * x.dtype.itemsize for x in kept)
        if sizes_of(*node.args).work > _SMALL_MATMUL or self._bytes + added > _MOST_BYTES:
            return False
        self._bytes += added
        return True

    def _summed(self, carry: int) -> tuple[Node, list[Node]] | None:
        """If a carry only accumulates a sum of matmuls: that sum, and the matmuls."""
        before, after = self._body.inputs[carry], self._body.outputs[carry]
        if after.name != "add" or before not in after.args or self._spec.length == UNBOUNDED:
            return None
        term = after.args[after.args[0] is before]
        if len(self._uses[before]) > 1 or len(self._uses[after]) > 1 or term.shape != after.shape:
            return None
        # If a wide accumulator is only read rounded, one matmul is as accurate.
        is_rounded = term.name == "cast" and self._read_as.get(carry) == {term.args[0].dtype}
        matmuls, pending = [], [term.args[0] if is_rounded else term]
        while pending:
            node = pending.pop()
            if node.op is matmul and node.ndim == 2 and self._is_worth_moving(node, node.args):
                matmuls.append(node)
            elif _commutes_with_sums(node) and len(self._uses[node]) == 1:
                pending += node.args
            else:
                return None
        return term, matmuls

    def _is_hoisted(self, node: Node) -> bool:
        varies = [self._varies[arg] for arg in node.args]
        if self._varies[node] is _Varies.NEVER:
            narrows = node.name == "cast" and node.dtype.itemsize < node.args[0].dtype.itemsize
            is_expensive = (
                node.op is not None and node.op.computes and work_of(node.name) >= _EXPENSIVE
            )
            return narrows or is_expensive
        is_shared_matrix = node.op is matmul and node.ndim == 2 and min(varies) is _Varies.NEVER
        if self._varies[node] is not _Varies.BY_SLICE or not is_shared_matrix:
            return False
        # What leads up to it is computed for all steps at once too.
        moved = ancestry([node], lambda x: self._varies[x] is _Varies.NEVER)
        made = [x for x in moved if x.op is not None and self._varies[x] is _Varies.BY_SLICE]
        return self._is_worth_moving(node, [max(made, key=lambda x: x.size)])

    def _outside(self, node: Node, stacked: bool) -> Value:
        """Computes before the loop a value that no carry feeds, for all steps if `stacked`."""
        inputs = [x for x in self._body.inputs if self._varies[x] is not _Varies.BY_CARRY]
        values = [self._given[x] for x in inputs]

        def compute(values: Sequence[Value]) -> list[Value]:
            return _evaluate([node], dict(zip(inputs, values)), self._device)

        mapped = [self._varies[x] is _Varies.BY_SLICE for x in inputs]
        if not stacked:
            return compute(values)[0]
        return vmap_flat(compute, self._spec.length, values, mapped)[0]

    def _operands(self, roots: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """The slices and the constants that a body needs to compute `roots`."""
        hoisted = {node for node in self._nodes if self._is_hoisted(node)}
        read = ancestry(roots, hoisted.__contains__)
        read = [x for x in read if x in hoisted or x in self._given]
        slices = [x for x in read if self._varies[x] is _Varies.BY_SLICE]
        return slices, [x for x in read if self._varies[x] is _Varies.NEVER]

    def _run(
        self, carried: Sequence[int], wanted: Sequence[Node]
    ) -> tuple[Sequence[Value], dict[Node, Value]]:
        """The last values of some carries, and the values of `wanted` in every step."""
        body = self._body
        bases = {x: x.args[0] if x.name == "permute" else x for x in wanted}
        sliced = self._spec.split(body.inputs)[1]
        made = [x for x in dict.fromkeys(bases.values()) if x not in sliced]
        # A carry that becomes minus another one is kept negated. It is then only an older value of
        # that one, which needs no write.
        following = {body.inputs[n]: body.outputs[n] for n in carried}
        negated = {
            x for x, y in following.items() if y.name == "negative" and y.args[0] in following
        }
        outputs = [*(y.args[0] if x in negated else y for x, y in following.items()), *made]
        slices, constants = self._operands([*outputs, *body.checks])
        inputs = [*following, *slices, *constants]
        operands = [self._given.get(x) or self._outside(x, x in slices) for x in inputs]

        def signed(values: Sequence[Value]) -> list[Value]:
            return [-value if x in negated else value for x, value in zip(inputs, values)]

        def step(given: list[Node]) -> list[Value]:
            known = dict(zip(inputs, signed(given)))
            return _evaluate([*outputs, *body.checks], known, self._device)[: len(outputs)]

        trimmed = make_graph(step, [(x.shape, x.dtype, self._device) for x in inputs])
        spec = replace(self._spec, num_carry=len(carried), num_xs=len(slices))
        outs = self._op.placed(signed(operands), {"graph": trimmed, "spec": spec}, self._device)

        stacks = {**self._given, **dict(zip(made, outs[len(carried) :]))}
        for x, base in bases.items():
            if x is not base:
                stacks[x] = permute(stacks[base], (0, *after_batch_dim(x.params["axes"])))
        return signed(outs[: len(carried)]), stacks


def _total(node: Node, a: Value, b: Value) -> Value:
    """The sum over all steps of the matmuls of stacked matrices."""
    a, b = (reshape(x, (x.shape[0] * x.shape[1], x.shape[2])) for x in (transposed(a), b))
    return matmul(transposed(a), b, **node.params)


def optimize_scans(graph: Graph, context: CompileContext) -> Graph:
    """Moves work out of each loop, and puts all the inputs of its body on the task's device."""

    def rule(node: Node, args: list[Value]) -> Value:
        return TupleValue(_ScanOptimizer(graph, node, args, context.device).results())

    return rewrite(graph, rule, lambda x: isinstance(x.op, Scan))
