"""A function as a list of primitive applications."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeAlias

from xpgrad.core.backend import Native
from xpgrad.core.devices import Device
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.forks import cached_property
from xpgrad.core.primitive import Primitive
from xpgrad.core.tuples import MultiPrimitive
from xpgrad.core.values import Concrete, Params, Trace, Value, is_literal


class Recorder(Trace):
    """What a node needs of the `GraphTrace` that made it."""

    def __init__(self) -> None:
        super().__init__()
        self.next_number = itertools.count().__next__

    def evaluate(self, node: Node, purpose: str) -> Concrete:
        raise NotImplementedError

    def peek(self, node: Node) -> Concrete | None:
        raise NotImplementedError


class Node(Value):
    """A value in a graph: the result of `op`, or else an input or a constant."""

    __slots__ = ("args", "known", "line", "name", "number", "op", "params", "trace")
    trace: Recorder

    def __init__(self, trace: Recorder, shape: Shape, dtype: DType, device: Device) -> None:
        self.trace, self.shape, self.dtype, self.device = trace, shape, dtype, device
        #: Greater than that of every node it depends on.
        self.number = trace.next_number()
        self.op: Primitive | None = None
        #: That of `op`, or empty.
        self.name = ""
        self.args: tuple[Node, ...] = ()
        self.params: Params = {}
        #: The user's line that made it.
        self.line = ""
        #: Its numbers, if they are known while tracing. A constant's always are.
        self.known: Concrete | None = None

    @property
    def constant(self) -> Concrete | None:
        return self.known if self.op is None else None

    @property
    def literal(self) -> Native | None:
        """Its number, if it is a scalar constant."""
        return known.data if (known := self.constant) and is_literal(known) else None

    @property
    def can_raise(self) -> bool:
        op = self.op
        if isinstance(op, MultiPrimitive) and op.may_raise(self.params):
            return True
        return op is not None and op.can_raise

    def concrete(self, purpose: str) -> Concrete:
        return self.trace.evaluate(self, purpose)

    def __repr__(self) -> str:
        operands = "".join(f" %{arg.number}" for arg in self.args)
        definition = f" = {self.name}{operands}" if self.op else ""
        return f"%{self.number}: {self.dtype}{list(self.shape)}{definition}"


def ancestry(roots: Iterable[Node], stop: Callable[[Node], object] | None = None) -> list[Node]:
    """`roots` and all they depend on, in order of computation. `stop` hides a node's operands."""
    found = set(roots)
    pending = list(found)
    for node in pending:
        if stop is None or not stop(node):
            for arg in node.args:
                if arg not in found:
                    found.add(arg)
                    pending.append(arg)
    return sorted(pending, key=attrgetter("number"))


@dataclass(frozen=True, eq=False)
class Graph:
    """A pure function in SSA form. Its nodes are those that the outputs and checks depend on."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    #: The nodes that can raise. They run whether or not anything uses them.
    checks: tuple[Node, ...] = ()

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node that has to run, and its operands, in order. Dead work is not among them."""
        return ancestry([*self.outputs, *self.checks])

    @cached_property
    def uses(self) -> Mapping[Node, Sequence[Node | None]]:
        """The users of each node and input, once for each operand. None stands for an output."""
        uses: dict[Node, list[Node | None]] = {node: [] for node in (*self.inputs, *self.nodes)}
        for node in self.nodes:
            for arg in node.args:
                uses[arg].append(node)
        for output in self.outputs:
            uses[output].append(None)
        return uses

    def sole_user(self, node: Node | None, *names: str) -> Node | None:
        """The user of `node`, if it has just one use, and that is by one of these primitives."""
        user = self.uses[node][0] if node is not None and len(self.uses[node]) == 1 else None
        return user if user is not None and user.name in names else None

    @cached_property
    def last_uses(self) -> dict[Node, list[Node]]:
        """For each node, the operands that nothing needs after it."""
        last = {arg: node for node in self.nodes for arg in node.args}
        for output in self.outputs:
            last.pop(output, None)
        dying: dict[Node, list[Node]] = {}
        for arg, node in last.items():
            dying.setdefault(node, []).append(arg)
        return dying


#: Computes one node from the values of its operands. A constant has none.
Rule: TypeAlias = Callable[[Node, list[Value]], Value]


def apply(node: Node, args: list[Value]) -> Value:
    """The rule that computes a node just as it was traced."""
    if node.op is None:
        assert node.known is not None
        return node.known
    return node.op(*args, **node.params)


def replay(graph: Graph, inputs: Sequence[Value], rule: Rule = apply) -> list[Value]:
    """Evaluates `graph` node by node, and frees each value after its last use."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    last_uses = graph.last_uses
    for node in graph.nodes:
        if node not in values:
            values[node] = rule(node, [values[arg] for arg in node.args])
            for arg in last_uses.get(node, ()):
                del values[arg]
    return [values[output] for output in graph.outputs]
