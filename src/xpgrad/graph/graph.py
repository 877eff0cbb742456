"""The graph IR: a function as a list of primitive applications."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeAlias, TypeVar

from xpgrad.core.backend import Native
from xpgrad.core.devices import Device
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.forks import cached_property
from xpgrad.core.primitive import Primitive
from xpgrad.core.tuples import MultiPrimitive, ShapeDtype
from xpgrad.core.values import Concrete, Params, Trace, Value, is_literal

T = TypeVar("T")


class NodeTrace(Trace):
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
    trace: NodeTrace

    def __init__(self, trace: NodeTrace, shape: Shape, dtype: DType, device: Device) -> None:
        self.trace, self.shape, self.dtype, self.device = trace, shape, dtype, device
        #: Greater than that of every node it depends on.
        self.number = trace.next_number()
        self.op: Primitive | None = None
        #: The name of `op`, or empty.
        self.name = ""
        self.args: tuple[Node, ...] = ()
        self.params: Params = {}
        #: The user's line that made it.
        self.line = ""
        #: Its value, if that is known while tracing. A constant's always is.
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
        body_can = isinstance(self.op, MultiPrimitive) and self.op.may_raise(self.params)
        return body_can or (self.op is not None and self.op.can_raise)

    @property
    def has_effect(self) -> bool:
        return self.op is not None and (
            self.op.has_effect or any(body.has_effect for body in bodies(self.params))
        )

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
        """The live nodes, in order of computation."""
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

    @cached_property
    def has_effect(self) -> bool:
        return any(node.has_effect for node in self.checks)

    def walk(self) -> Iterator[Node]:
        """The live nodes, and those of their bodies, to any depth."""
        for node in self.nodes:
            yield node
            for body in bodies(node.params):
                yield from body.walk()

    def sole_user(self, node: Node | None, *names: str) -> Node | None:
        """The user of `node`, if it has just one use, and that is by one of these primitives."""
        user = self.uses[node][0] if node is not None and len(self.uses[node]) == 1 else None
        return user if user is not None and user.name in names else None

    @cached_property
    def last_uses(self) -> dict[Node, list[Node]]:
        """For each node, the operands that nothing needs after it."""
        dying: dict[Node, list[Node]] = {}
        for node, users in self.uses.items():
            if users and users[-1] is not None:
                dying.setdefault(users[-1], []).append(node)
        return dying


def bodies(params: Params) -> Sequence[Graph]:
    """The graphs that a higher-order primitive holds. Each has an input for each operand."""
    return (params["graph"],) if "graph" in params else params.get("branches", ())


def with_bodies(params: Params, change: Callable[[Graph], Graph]) -> Params:
    """The parameters of a higher-order primitive, with `change` applied to each of its graphs."""
    if "graph" in params:
        return params | {"graph": change(params["graph"])}
    return params | {"branches": tuple(map(change, params["branches"]))}


#: Computes one node from the values of its operands. A constant has none.
NodeRule: TypeAlias = Callable[[Node, list[Value]], Value]


def apply(node: Node, args: list[Value]) -> Value:
    """The rule that computes a node just as it was traced."""
    if node.op is None:
        assert node.known is not None
        return node.known
    return node.op(*args, **node.params)


def replay(graph: Graph, inputs: Sequence[Value], rule: NodeRule = apply) -> list[Value]:
    """Evaluates `graph` node by node, and frees each value after its last use."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    last_uses = graph.last_uses
    for node in graph.nodes:
        if node not in values:
            values[node] = rule(node, [values[arg] for arg in node.args])
            for arg in last_uses.get(node, ()):
                del values[arg]
    return [values[output] for output in graph.outputs]


#: The length of a loop that only its flag ends.
UNBOUNDED = 2**63 - 1


@dataclass(frozen=True)
class ScanSpec:
    """How a loop repeats its body.

    The body's inputs are `num_carry` carries, one slice of each of `num_xs` arrays, and constants.
    Its outputs are the next carries, and one slice of each stacked result.
    """

    num_carry: int
    num_xs: int
    length: int
    reverse: bool
    #: Whether the first carry is a flag, which ends the loop once it is false. A loop with a
    #: length has one only to stop after an error, and may also ignore it.
    has_flag: bool = False

    @property
    def order(self) -> range:
        return range(self.length)[:: -1 if self.reverse else 1]

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The carries, the sliced arrays and the constants."""
        first, second = self.num_carry, self.num_carry + self.num_xs
        return list(operands[:first]), list(operands[first:second]), list(operands[second:])

    def result_types(self, body: Graph) -> list[ShapeDtype]:
        return [
            ShapeDtype(x.shape if n < self.num_carry else (self.length, *x.shape), x.dtype)
            for n, x in enumerate(body.outputs)
        ]
