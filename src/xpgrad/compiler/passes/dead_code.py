"""Dropping the results, carries and operands of loops and branches that nothing uses."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace

from xpgrad.compiler.context import CompileContext
from xpgrad.core.tuples import tuple_item
from xpgrad.core.values import Value
from xpgrad.graph import Graph, Node
from xpgrad.graph.graph import bodies, with_bodies
from xpgrad.graph.rewrite import make_graph, types_of
from xpgrad.transforms.control_flow.base import ControlFlow
from xpgrad.transforms.higher_order import at_its_line

Positions = frozenset[int]


def eliminate_dead_code(graph: Graph, context: CompileContext) -> Graph:
    """It looks into the bodies, to any depth. Elsewhere a graph has no dead nodes to begin with."""
    if not any(isinstance(x.op, ControlFlow) for x in graph.nodes):
        return graph
    return _Liveness().trimmed(graph, range(len(graph.inputs)), range(len(graph.outputs)))


class _Liveness:
    def __init__(self) -> None:
        self._live = functools.cache(self._find_live)

    def _find_live(self, graph: Graph, outputs: Positions) -> dict[Node, set[int]]:
        """The nodes that these outputs and the checks need, each with its results that they do."""
        live: dict[Node, set[int]] = {
            x: set() for x in (*map(graph.outputs.__getitem__, outputs), *graph.checks)
        }
        for node in (x for x in reversed(graph.nodes) if x in live):
            operands: Iterable[int] = range(len(node.args))
            if isinstance(node.op, ControlFlow):
                live[node], operands = self._through(node, live[node])
            for n in operands:
                live.setdefault(node.args[n], set())
            if node.op is tuple_item:
                live[node.args[0]].add(node.params["index"])
        return live

    def _through(self, node: Node, results: set[int]) -> tuple[set[int], set[int]]:
        """The results and the operands that a loop or a branch needs, to give these results."""
        spec = node.params.get("spec")
        carries = set(range(spec.num_carry if spec else 0))
        operands = {0} if "branches" in node.params or (spec and spec.has_flag) else set()
        while True:
            results = results | (operands & carries)
            for body in bodies(node.params):
                live = self._live(body, frozenset(results))
                operands |= {n for n, x in enumerate(body.inputs) if x in live}
            if operands & carries <= results:
                return results, operands | (results & carries)

    def trimmed(self, graph: Graph, inputs: Iterable[int], outputs: Iterable[int]) -> Graph:
        """`graph`, with only these inputs and outputs."""
        kept, wanted = [graph.inputs[n] for n in inputs], list(outputs)
        live = self._live(graph, frozenset(wanted))

        def copy(given: list[Node]) -> list[Value]:
            values: dict[Node, Value] = dict(zip(kept, given))
            parts: dict[Node, dict[int, Value]] = {}
            for node in (x for x in graph.nodes if x in live and x not in values):
                if isinstance(node.op, ControlFlow):
                    parts[node] = self._trimmed_call(node, live[node], values)
                elif node.op is tuple_item and node.args[0] in parts:
                    values[node] = parts[node.args[0]][node.params["index"]]
                else:
                    values[node] = at_its_line(node, [values[x] for x in node.args])
            return [values[graph.outputs[n]] for n in wanted]

        return make_graph(copy, types_of(kept))

    def _trimmed_call(
        self, node: Node, used: set[int], values: dict[Node, Value]
    ) -> dict[int, Value]:
        assert isinstance(node.op, ControlFlow)
        results, operands = map(sorted, self._through(node, used))
        params = with_bodies(node.params, lambda body: self.trimmed(body, operands, results))
        if spec := params.get("spec"):
            num_carry, num_xs, _ = map(
                sum, spec.split([n in operands for n in range(len(node.args))])
            )
            params["spec"] = replace(spec, num_carry=num_carry, num_xs=num_xs)
        if "mapped" in params:
            params["mapped"] = tuple(params["mapped"][n] for n in operands)
        return dict(
            zip(results, node.op.results(*(values[node.args[n]] for n in operands), **params))
        )
