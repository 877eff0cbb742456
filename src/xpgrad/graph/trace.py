"""The trace that records primitives instead of running them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from xpgrad.core.array import Array
from xpgrad.core.composite import Composite
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.errors import TraceError, located, user_line
from xpgrad.core.interrupts import block
from xpgrad.core.primitive import Primitive
from xpgrad.core.scopes import refusal
from xpgrad.core.tuples import MultiPrimitive, TupleValue, tuple_item
from xpgrad.core.values import Concrete, Params, Running, Value, is_literal
from xpgrad.graph.graph import Graph, Node, NodeTrace, ancestry


def _key(op: Primitive, args: tuple[Node, ...], params: Params) -> Hashable:
    return (op, args, *params.items()) if params else (op, args)


class GraphTrace(NodeTrace):
    """Records every primitive that runs in it. Equal applications share one node (CSE)."""

    node_type = Node
    #: The name of the transform, for error messages.
    name = "jit"

    def __init__(self) -> None:
        super().__init__()
        #: The source line of new nodes, while they stand for an old one. None looks at the stack.
        self.line: str | None = None
        self._inputs: list[Node] = []
        self._checks: list[Node] = []
        self._recorded: dict[Hashable, Node] = {}

    @property
    def is_final(self) -> bool:
        """Whether the graph will only be run, and never differentiated or mapped."""
        return not self.once

    @block
    def run(self) -> Iterator[None]:
        try:
            with Running(self, staging=self):
                yield
        finally:
            self._recorded.clear()

    def input(self, shape: Shape, dtype: DType, device: Device) -> Node:
        node = self.node_type(self, shape, dtype, device)
        self._inputs.append(node)
        return node

    def lift(self, value: Value) -> Node:
        """`value` as a node: a constant, unless it is one of this trace's already."""
        if value.trace is self and isinstance(value, Node):
            return value
        if value.carries_derivative:
            raise refusal(f"{self.name} would drop a derivative that another thread is taking")
        while value.trace is not self and (primal := value.detach()) is not value:
            value = primal
        if isinstance(value, Node) and value.trace is self:
            return value
        known = value.concrete("Closing over x")
        key = (known.dtype, known.data.tobytes()) if is_literal(known) else known
        if key not in self._recorded:
            self._recorded[key] = self.node_type(self, known.shape, known.dtype, known.device)
            self._recorded[key].known = known
        return self._recorded[key]

    def decomposes(self, op: Composite, args: tuple[Value, ...], params: Params) -> bool:
        return self.is_final and not op.place(args, params).backend.replaces(op, args, params)

    def apply(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        if not self.running:
            raise self._escaped()
        device = op.place(args, params)
        if device is NOWHERE and all(type(arg) is Concrete for arg in args):
            return op.evaluate(args, params)
        node = self._record(
            op, tuple(map(self.lift, args)), params, *op.abstract_eval(*args, **params), device
        )
        if not isinstance(op, MultiPrimitive):
            return node
        results = enumerate(zip(op.abstract_results(*args, **params), op.places(args, params)))
        return TupleValue(
            [self._record(tuple_item, (node,), {"index": n}, *x, at) for n, (x, at) in results]
        )

    def copy(self, node: Node, args: tuple[Node, ...]) -> Node:
        """Records a node again on operands of the same types, with no abstract evaluation."""
        assert node.op is not None
        self.line = node.line
        return self._record(node.op, args, node.params, node.shape, node.dtype, node.device)

    def _record(self, op: Primitive, args: tuple[Node, ...], params: Params, *like: Any) -> Node:
        key = _key(op, args, params)
        if (node := self._recorded.get(key)) is None or node.has_effect:
            self._recorded[key] = node = self.node_type(self, *like)
            node.op, node.name, node.args, node.params = op, op.name, args, params
            node.line = user_line() if self.line is None else self.line
            if op.can_raise or (op.multiple_results and node.can_raise):
                self._checks.append(node)
        return node

    def substitute(self, known: Value, equal: Value) -> Node:
        """From now on, the application that gave `known` gives `equal`, which is returned."""
        node, other = self.lift(known), self.lift(equal)
        if node.op is not None:
            self._recorded[_key(node.op, node.args, node.params)] = other
        return other

    def evaluate(self, node: Node, purpose: str) -> Concrete:
        """The value of a node that depends on no unknown input."""
        if not self.running:
            raise self._escaped()
        needed = [n for n in ancestry([node], stop=lambda n: n.known) if n.known is None]
        if any(n.op is None for n in needed):
            raise self._unknown(purpose)
        for n in needed:
            assert n.op is not None
            n.known = n.op.evaluate([arg.known for arg in n.args], n.params)
        assert node.known is not None
        return node.known

    def peek(self, node: Node) -> Concrete | None:
        """As `evaluate`, but None if an argument or a cell feeds `node`, and nothing is cached."""
        nodes = ancestry([node], stop=lambda n: n.known)
        values = {n: n.known or self._closed_over(n) for n in nodes if n.known or n.op is None}
        if None in values.values():
            return None
        for n in nodes:
            if n.op is not None and n not in values:
                values[n] = n.op.evaluate([values[arg] for arg in n.args], n.params)
        return values[node]

    def _closed_over(self, node: Node) -> Concrete | None:
        """The value of an input, if it is an array that the function closes over."""
        return None

    def release(self, arrays: Iterable[Array]) -> dict[Node, Concrete]:
        """Makes concrete the constants that the function has cached, so that they outlive it."""
        released = {}
        for array in arrays:
            node = array._value
            if isinstance(node, Node) and node.trace is self and (known := self.peek(node)):
                released[node], array._value, array._alias = known, known, None
        return released

    def graph(self, outputs: Iterable[Value]) -> Graph:
        """What has been recorded so far, as a function from the inputs to `outputs`."""
        return Graph(tuple(self._inputs), tuple(map(self.lift, outputs)), tuple(self._checks))

    def _unknown(self, purpose: str) -> TraceError:
        repair = (
            "Choose with xp.where or xg.cond instead of branching or masking, loop with "
            "xg.while_loop, pass it as a Python int or bool, which are static, or do this outside "
            "the jitted function."
        )
        problem = f"{purpose} needs numbers that jit does not know while it traces"
        return TraceError(located(problem, repair))

    def _escaped(self) -> TraceError:
        problem = f"This array was traced by {self.name}, and has outlived the call that made it"
        repair = "Return it from the function, or keep it in an nn.State."
        return TraceError(located(problem, repair))
