"""Records one run as a graph, and evaluates its nodes on any device or in float64."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.backend import Backend
from xpgrad.core.composite import Composite
from xpgrad.core.context import scoped
from xpgrad.core.devices import CPU, NOWHERE, Device
from xpgrad.core.dtypes import DType
from xpgrad.core.forks import ForkSafeLock
from xpgrad.core.interrupts import block
from xpgrad.core.primitive import Primitive
from xpgrad.core.tuples import TupleValue
from xpgrad.core.values import Params, Value
from xpgrad.debug.check.provenance import ProvenanceTracker, SourceLine
from xpgrad.graph import GraphTrace, Node
from xpgrad.graph.graph import NodeRule, apply, replay
from xpgrad.graph.rewrite import make_graph, types_of
from xpgrad.ops.complex_parts import conj
from xpgrad.ops.movement import cast, stop_gradient, transfer
from xpgrad.ops.reduction import sum_p
from xpgrad.transforms.custom.primitives import Custom
from xpgrad.transforms.implicit.primitives import Implicit
from xpgrad.transforms.staging import passes_derivative

MATMULS = ("matmul", "conv", "conv_input", "conv_weight", "attention", "attention_backward")
#: Libraries differ in the signs and phases of their vectors, which later operations settle.
AMBIGUOUS = ("qr", "eigh", "svd", "eig")
_SWAPPING = ForkSafeLock(threading.RLock)


class _KnownNode(Node):
    """A node with a known value. Detaching it records a `stop_gradient`."""

    __slots__ = ()
    trace: Recording

    @property
    def carries_derivative(self) -> bool:
        return self.trace.running and self in self.trace.varying

    def concrete(self, purpose: str) -> Any:
        if purpose != "Checking" and self.trace.running:
            self.trace.decisions[self] = None
        return self.known or super().concrete(purpose)

    def detach(self) -> Value:
        if not self.trace.running:
            return self.concrete("Checking")  # type: ignore[no-any-return]
        return stop_gradient(self) if self in self.trace.varying else self


class Recording(GraphTrace):
    """A trace with concrete inputs, so that Python branches and masks work."""

    node_type = _KnownNode
    name = "check"

    def __init__(self, at_once: bool) -> None:
        """`at_once` runs each primitive as it is recorded, so that it raises where it would."""
        super().__init__()
        self._at_once, self.tracker = at_once, ProvenanceTracker()
        #: The nodes that carry a derivative.
        self.varying: set[Value] = set()
        #: The nodes whose values the function asked for, as a branch or a mask does.
        self.decisions: dict[Node, None] = {}
        #: The last operation that raised, and its error.
        self.refused: tuple[Node, Exception] | None = None

    @block
    def run(self) -> Iterator[None]:
        with scoped(hook=self.tracker), super().run():
            yield

    def variable(self, value: Value) -> Node:
        node = self.input(value.shape, value.dtype, value.device)
        node.known = value.concrete("Checking")
        self.varying.add(node)
        return node

    def apply(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        if not self.running:
            return op(*(arg.detach() if arg.trace is self else arg for arg in args), **params)
        if op.has_effect:  # The graph is replayed many times, on numbers that the user never had.
            return args[0]
        return super().apply(op, args, params)

    def _record(self, op: Primitive, args: tuple[Node, ...], params: Params, *like: Any) -> Node:
        node = super()._record(op, args, params, *like)
        if not isinstance(node.line, SourceLine):
            node.line = self.tracker.current()
        if passes_derivative(node) and not self.varying.isdisjoint(args):
            self.varying.add(node)
        if self._at_once:
            try:
                node.concrete("Checking")
            except Exception as error:
                self.refused = node, error
                raise
        return node


@functools.cache
def _as_shipped() -> Backend:
    return type(CPU.backend)()  # type: ignore[call-arg]


@block
def without_overrides() -> Iterator[None]:
    """Suspends the CPU's overrides, since the CPU is being checked like any other device."""
    backend, shipped = CPU.backend, _as_shipped()
    with _SWAPPING.lock:
        own = backend.overrides, backend.implementations
        backend.overrides, backend.implementations = {}, dict(shipped.implementations)
        try:
            yield
        finally:
            backend.overrides, backend.implementations = own


def origin_of(node: Node) -> SourceLine:
    return node.line if isinstance(node.line, SourceLine) else SourceLine(node.line)


def is_user_stop(node: Node) -> bool:
    """Whether the user stops a gradient here. In a rule, that would lose higher derivatives."""
    return node.op is stop_gradient and not origin_of(node).in_rule


def parts(value: Value) -> tuple[Value, ...]:
    return value.parts if isinstance(value, TupleValue) else (value,)


def unambiguous(node: Node, value: Value) -> Sequence[Value]:
    """The results of a node, as far as every library has to agree on them."""
    if node.name not in AMBIGUOUS:
        return parts(value)
    if node.name == "eig":  # Not even their order is fixed.
        w = parts(value)[0]
        return [sum_p(x, axes=(w.ndim - 1,)) for x in (w, w * w)]
    sizes = [x * conj(x) if x.ndim == node.args[0].ndim else x for x in parts(value)]
    return [*sizes, _multiplied_out(node.name, *map(Array, parts(value)))._read()]


def _multiplied_out(name: str, *factors: Array) -> Array:
    """The matrix that was factorised. Whichever signs the factors have, they must fit together."""
    if name == "qr":
        return factors[0] @ factors[1]
    if name == "eigh":
        factors = factors[1], factors[0], xp.conj(factors[1]).mT
    left, values, right = factors
    count = values.shape[-1]
    return (left[..., :count] * values[..., None, :]) @ right[..., :count, :]


def widest(dtype: DType) -> DType:
    """float64 or complex128 for an inexact dtype, and any other as it is."""
    return dtypes.promote(dtype, dtypes.float64) if dtypes.is_inexact(dtype) else dtype


def moved(value: Value, device: Device) -> Value:
    return value if value.device is NOWHERE else transfer(value, device)


def on_device(device: Device, node: Node, args: list[Value]) -> Value:
    """Computes a node on `device`, wherever it was recorded."""
    if node.op is None:
        return moved(apply(node, args), device)
    if node.name == "transfer":
        return transfer(args[0], device)
    if node.params.get("device", NOWHERE) is not NOWHERE:
        return node.op(*args, **node.params | {"device": device})
    return apply(node, args)


def keeps_precision(node: Node) -> bool:
    """Whether a node runs opaque code or a solver, which is written for the dtypes that it has."""
    return node.name == "callback" or isinstance(node.op, Implicit)


def eval_float64(node: Node, args: list[Value]) -> Value:
    """Computes a node on the CPU, in float64."""
    if node.name == "cast":
        return cast(args[0], widest(node.dtype))
    if keeps_precision(node):
        args = [cast(x, arg.dtype) for x, arg in zip(args, node.args)]
    value = on_device(CPU, node, args)
    if isinstance(value, TupleValue):
        return TupleValue([cast(part, widest(part.dtype)) for part in value.parts])
    return cast(value, widest(value.dtype))


def decomposed(node: Node, args: list[Value], rule: NodeRule) -> Value | None:
    """Computes a composite or a custom function part by part, by `rule`. None for any other node.

    Such a node is a formula, which rounds at each step and not only at its end.
    """
    if isinstance(node.op, Custom):
        return TupleValue(replay(node.params["graph"], args, rule))
    if not isinstance(node.op, Composite):
        return None
    decompose = node.op.decompose
    graph = make_graph(lambda inputs: decompose(*inputs, **node.params), types_of(node.args))
    return TupleValue(replay(graph, args, rule))


def cost(node: Node) -> float:
    """Roughly what a node costs, in passes over one element."""
    if node.name not in MATMULS:
        return 3000 + node.size + (sum(x.size for x in node.args) if not node.shape else 0)
    # Two operands and a result share three extents, whose product is the count of terms.
    sizes = [x.size for x in (node, *node.args)]
    return 3000 + sum(sizes) + math.sqrt(math.prod(sorted(sizes)[-3:])) / 10


def kind_of(node: Node) -> tuple[Any, ...]:
    """A key that is equal for nodes that run the same code."""
    options = node.params.get("name") or tuple(node.params.items())
    return node.op, options, *((x.shape, x.dtype) for x in node.args)
