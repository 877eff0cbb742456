"""Taking out of a scan what need not be done step by step.

Results that nothing uses go. What is the same in every step is done before the loop. Small
products are slow, so those that do not depend on the carry become one large product before it,
and those that are only summed, as a weight's gradient is, become one after it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum

from xpgrad.compiler.fusion.reductions import COMBINE
from xpgrad.compiler.target import sizes_of
from xpgrad.core.devices import Device
from xpgrad.core.dtypes import DType
from xpgrad.core.tuples import TupleValue, tuple_item
from xpgrad.core.values import Value
from xpgrad.graph import Graph, GraphTrace, Node, replay
from xpgrad.graph.graph import ancestry, apply
from xpgrad.ops.linalg import matmul, transposed
from xpgrad.ops.linear import after_batch_dim, full
from xpgrad.ops.movement import permute, reshape, transfer, transfer_p
from xpgrad.transforms.control_flow.scan_execution import Loop, loop_p
from xpgrad.transforms.higher_order import at_its_line, vmap_flat

#: A product with more multiplications than this is efficient as it is.
_SMALL_PRODUCT = 2**27
#: Moving a product out keeps its arrays for all steps at once. This limits their bytes.
_MOST_BYTES = 2**29


class _Varies(IntEnum):
    NEVER = 0
    BY_SLICE = 1
    BY_CARRY = 2


def _evaluate(roots: Sequence[Node], known: Mapping[Node, Value], device: Device) -> list[Value]:
    values = dict(known)
    for node in ancestry(roots, stop=known.__contains__):
        if node not in values:
            args = [values[arg] for arg in node.args]
            is_move = node.op is transfer_p
            values[node] = transfer(args[0], device) if is_move else at_its_line(node, args)
    return [values[root] for root in roots]


def _needed(loop: Loop, used: set[int]) -> tuple[set[int], set[Node]]:
    """The results that the `used` ones depend on, in any number of steps, and the body's nodes."""
    body = loop.body
    while True:
        nodes = set(ancestry([*(body.outputs[n] for n in used), *body.checks]))
        carried = {n for n in range(loop.steps.carried) if body.inputs[n] in nodes}
        if carried <= used:
            return used, nodes
        used = used | carried


def _used_results(graph: Graph) -> dict[Node, set[int]]:
    live, used = {*graph.outputs, *graph.checks}, dict[Node, set[int]]()
    for node in (node for node in reversed(graph.nodes) if node in live):
        if node.op is loop_p:
            loop: Loop = node.params["loop"]
            used[node], inner = _needed(loop, used.get(node, set()))
            live.update(arg for arg, x in zip(node.args, loop.body.inputs) if x in inner)
            live.update(node.args[n] for n in used[node] if n < loop.steps.carried)
            continue
        live.update(node.args)
        if node.op is tuple_item and node.args[0].op is loop_p:
            used.setdefault(node.args[0], set()).add(node.params["index"])
    return used


def _read_as(graph: Graph) -> dict[Node, dict[int, set[DType]]]:
    """For each result of each scan, the dtypes in which it is used."""
    uses = [(x, x.dtype) for x in graph.outputs]
    uses += [(x, (y if y.name == "cast" else x).dtype) for y in graph.nodes for x in y.args]
    found: dict[Node, dict[int, set[DType]]] = defaultdict(lambda: defaultdict(set))
    for x, dtype in uses:
        if x.op is tuple_item:
            found[x.args[0]][x.params["index"]].add(dtype)
    return found


def _commutes_with_sums(node: Node) -> bool:
    """Of the casts, only that of bfloat16 does: a total could overflow any other narrow dtype."""
    if node.name == "cast":
        return node.args[0].dtype.name == "bfloat16"
    return node.name in ("add", "permute", "reshape")


class _Trimmed:
    """One scan, with the work outside its loop recorded in the current trace."""

    def __init__(
        self,
        loop: Loop,
        args: Sequence[Value],
        used: set[int],
        read_as: Mapping[int, set[DType]],
        device: Device,
    ) -> None:
        self._read_as = read_as
        self._body, self._steps, self._device = loop.body, loop.steps, device
        self._given = dict(zip(loop.body.inputs, args))
        self._used, self._bytes = sorted(used), 0
        outputs = [loop.body.outputs[n] for n in self._used]
        self._nodes = ancestry([*outputs, *loop.body.checks])
        self._users = Counter([*(arg for node in self._nodes for arg in node.args), *outputs])
        groups = zip(loop.steps.split(loop.body.inputs), reversed(_Varies))
        self._varies = {x: varies for inputs, varies in groups for x in inputs}
        for node in self._nodes:
            stays = node.op is not None and (node.op.multiple_results or node.op.can_raise)
            inherited = max((self._varies[arg] for arg in node.args), default=_Varies.NEVER)
            self._varies.setdefault(node, _Varies.BY_CARRY if stays else inherited)

    def results(self) -> list[Value]:
        body, steps = self._body, self._steps
        sums = {n: found for n in self._used if n < steps.carried and (found := self._summed(n))}
        carried = [n for n in self._used if n < steps.carried and n not in sums]
        stacked = [body.outputs[n] for n in self._used if n >= steps.carried]
        stacked += [x for _, products in sums.values() for each in products for x in each.args]
        last, stacks = self._run(carried, stacked)

        results = dict(zip(carried, last))
        results |= {n: stacks[body.outputs[n]] for n in self._used if n >= steps.carried}
        for n, (term, products) in sums.items():
            totals = {each: _total(each, *(stacks[x] for x in each.args)) for each in products}
            results[n] = self._given[body.inputs[n]] + _evaluate([term], totals, self._device)[0]
        specs = enumerate(steps.specs(body))
        return [
            results.get(n) or full(shape, 0, dtype, self._device) for n, (shape, dtype) in specs
        ]

    def _is_worth_moving(self, product: Node, kept: Sequence[Node]) -> bool:
        added = self._steps.length * sum(x.size * x.dtype.itemsize for x in kept)
        if sizes_of(*product.args).work > _SMALL_PRODUCT or self._bytes + added > _MOST_BYTES:
            return False
        self._bytes += added
        return True

    def _summed(self, carry: int) -> tuple[Node, list[Node]] | None:
        """If a carry only collects a term that is made of products: the term, and those."""
        before, after = self._body.inputs[carry], self._body.outputs[carry]
        if after.name != "add" or before not in after.args:
            return None
        term = after.args[after.args[0] is before]
        if self._users[before] > 1 or self._users[after] > 1 or term.shape != after.shape:
            return None
        # A wide accumulator that is rounded afterwards asks no more than one product gives.
        is_rounded = term.name == "cast" and self._read_as[carry] == {term.args[0].dtype}
        products, pending = [], [term.args[0] if is_rounded else term]
        while pending:
            node = pending.pop()
            if node.op is matmul and node.ndim == 2 and self._is_worth_moving(node, node.args):
                products.append(node)
            elif _commutes_with_sums(node) and self._users[node] == 1:
                pending += node.args
            else:
                return None
        return term, products

    def _is_hoisted(self, node: Node) -> bool:
        varies = [self._varies[arg] for arg in node.args]
        if self._varies[node] is _Varies.NEVER:
            narrows = node.name == "cast" and node.dtype.itemsize < node.args[0].dtype.itemsize
            return narrows or node.op is matmul or node.name in COMBINE
        is_shared_matrix = node.op is matmul and node.ndim == 2 and min(varies) is _Varies.NEVER
        if self._varies[node] is not _Varies.BY_SLICE or not is_shared_matrix:
            return False
        # What leads up to it is computed for all steps at once too.
        moved = ancestry([node], lambda x: self._varies[x] is _Varies.NEVER)
        made = [x for x in moved if x.op is not None and self._varies[x] is _Varies.BY_SLICE]
        return self._is_worth_moving(node, [max(made, key=lambda x: x.size)])

    def _outside(self, node: Node, stacked: bool) -> Value:
        """A value that no carry reaches, for all steps at once if `stacked`."""
        inputs = [x for x in self._body.inputs if self._varies[x] is not _Varies.BY_CARRY]
        values = [self._given[x] for x in inputs]

        def compute(values: Sequence[Value]) -> list[Value]:
            return _evaluate([node], dict(zip(inputs, values)), self._device)

        mapped = [self._varies[x] is _Varies.BY_SLICE for x in inputs]
        if not stacked:
            return compute(values)[0]
        return vmap_flat(compute, self._steps.length, values, mapped)[0]

    def _operands(self, roots: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """What a loop that computes `roots` is handed from outside: slices, and constants."""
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
        sliced = self._steps.split(body.inputs)[1]
        made = [x for x in dict.fromkeys(bases.values()) if x not in sliced]
        # A carry that takes over minus another is kept negated, so that it need not be written.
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

        trace = GraphTrace()
        with trace.run():
            given = [trace.input(x.shape, x.dtype, self._device) for x in inputs]
            known = dict(zip(inputs, signed(given)))
            values = _evaluate([*outputs, *body.checks], known, self._device)
            lean = trace.graph(values[: len(outputs)])
        steps = replace(self._steps, carried=len(carried), sliced=len(slices))
        outs = loop_p.results(*signed(operands), loop=Loop(lean, steps), device=self._device)

        stacks = {**self._given, **dict(zip(made, outs[len(carried) :]))}
        for x, base in bases.items():
            if x is not base:
                stacks[x] = permute(stacks[base], (0, *after_batch_dim(x.params["axes"])))
        return signed(outs[: len(carried)]), stacks


def _total(product: Node, a: Value, b: Value) -> Value:
    """The sum over all steps of the products of stacked matrices."""
    a, b = (reshape(x, (x.shape[0] * x.shape[1], x.shape[2])) for x in (transposed(a), b))
    return matmul(transposed(a), b, **product.params)


def optimize_scans(graph: Graph, device: Device) -> Graph:
    """`graph` with the bodies of its scans trimmed, and with all their inputs on `device`."""
    used = _used_results(graph)
    if not used:
        return graph
    trace, read_as = GraphTrace(), _read_as(graph)

    def rewrite(node: Node, args: list[Value]) -> Value:
        trace.line = node.line
        if node not in used:
            return apply(node, args)
        trimmed = _Trimmed(node.params["loop"], args, used[node], read_as[node], device)
        return TupleValue(trimmed.results())

    with trace.run():
        inputs = [trace.input(node.shape, node.dtype, node.device) for node in graph.inputs]
        return trace.graph(replay(graph, inputs, rewrite))
