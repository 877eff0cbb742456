"""What forward and reverse mode share: their values, and how arguments and results pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self

from xpgrad.core.array import Array, Key, Scalar
from xpgrad.core.boundary import boxed, entry, reboxed, rewrapped
from xpgrad.core.box import Box
from xpgrad.core.context import context
from xpgrad.core.errors import located
from xpgrad.core.interrupts import block
from xpgrad.core.primitive import Primitive
from xpgrad.core.store import Flow, store
from xpgrad.core.swallowed_errors import no_swallowing
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.completeness import Unseen, copyable
from xpgrad.core.tree.roles import mark, note_parameters
from xpgrad.core.tree.structure import MAKE_A_TREE, NUMBERS, Flat
from xpgrad.core.tuples import MultiPrimitive, TupleValue
from xpgrad.core.values import Params, Trace, Value, Values, Wrapper
from xpgrad.ops import movement
from xpgrad.transforms.ad.dropped import Dropped, DropTrace
from xpgrad.transforms.arguments import describe, is_floating, is_trained, leaf_value, like, settled


class Producer(NamedTuple):
    """The operation that made a value, as `provenance` tracks it."""

    kind: Literal["argument", "exponential", "root"]
    op: Primitive | None = None
    args: tuple[Value, ...] = ()
    params: Params | None = None
    #: How many operations lie between it and the one that gave it its kind.
    depth: int = 0


ARGUMENT = Producer("argument")


class ADValue(Wrapper):
    """A value whose derivative one trace is following."""

    __slots__ = ("producer",)
    #: Set only where it may change the derivative of a later operation.
    producer: Producer | None

    def over(self, primal: Value) -> ADValue:
        """A value with the same derivative and no producer, whose numbers are those of `primal`."""
        raise NotImplementedError

    def as_argument(self) -> Self:
        """Marks it as an argument, so that an infinity in it is not taken for an overflow."""
        self.producer = ARGUMENT
        return self

    @property
    def carries_derivative(self) -> bool:
        return self.trace.running or self.primal.carries_derivative


def producer_of(x: Value, trace: Trace, kind: str | None = None) -> Producer | None:
    producer = x.producer if isinstance(x, ADValue) and x.trace is trace else None
    return producer if producer and kind in (None, producer.kind) else None


def without_producer(x: Value, trace: Trace) -> Value:
    """`x` without its producer, which would keep that operation's operands alive."""
    producer = producer_of(x, trace)
    return x.over(x.primal) if isinstance(x, ADValue) and producer and producer.args else x


class ADTrace(Trace):
    """Forward or reverse mode."""

    #: Tracks the derivatives that cell writes drop. A trace inside a rule has none.
    drops: DropTrace | None = None

    def store(self, value: Value, line: str) -> Value:
        kept = store(primal_of(value, self), line=line)
        return kept if self.drops is None else self.drops.marked(kept, line)

    def with_drops(
        self, op: MultiPrimitive, args: Values, results: Values, params: Params
    ) -> TupleValue:
        """The results of `op`, marked where a cell write in its graph dropped a derivative."""
        if self.drops is None or not op.is_higher_order:
            return TupleValue(results)
        flows = op.flows([Flow(is_live=x.trace is self) for x in args], args, params)
        # A result with no derivative must not seem to lose one when it is written to a cell.
        results = [x if any(flow) else primal_of(x, self) for x, flow in zip(results, flows)]
        return self.drops.marked_results(results, flows)

    def require_whole(self, result: Value) -> None:
        """Raises if a cell has dropped a part of the derivative of `result`."""
        if self.drops is not None:
            self.drops.refuse(result)


def primal_of(value: Value, trace: Trace) -> Value:
    if type(value) is Dropped and value.trace.serves == trace.level:
        value = value.primal
    return value.primal if isinstance(value, ADValue) and value.trace is trace else value


class Variables:
    """The arguments that a derivative is taken with respect to."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.flat = flat = Flat(tuple(arguments))
        _refuse_undifferentiable(flat)
        self._unseen = Unseen(flat)
        self._unseen.refuse("A derivative")
        #: The value of each leaf that has a derivative, by its position.
        self.primals = {
            position: leaf_value(leaf)
            for position, (leaf, owned) in enumerate(zip(flat.leaves, flat.owned))
            if is_trained(leaf, owned)
        }
        note_parameters(flat.leaves[position] for position in self.primals)

    @block
    def traced(self, trace: Trace, values: dict[int, Value]) -> Iterator[tuple[Any, ...]]:
        """Runs `trace`, and yields the arguments with `values` in place of some of the primals.

        Cells are bound rather than replaced, so they are differentiated however they are reached.
        """
        transaction = context.transaction
        assert transaction is not None
        leaves, cells = list(self.flat.leaves), []
        drops = DropTrace(trace)
        if isinstance(trace, ADTrace):
            trace.drops = drops
        with trace.run(), no_swallowing():
            for position, leaf in enumerate(leaves):
                if position not in values:
                    leaves[position] = boxed(leaf)
                elif isinstance(leaf, Cell):
                    transaction.bind(leaf, values[position])
                    cells.append(leaf)
                elif isinstance(leaf, (Scalar, *NUMBERS)):
                    leaves[position] = Scalar(values[position])
                else:
                    leaves[position] = reboxed(leaf, values[position])
            try:
                drops.running = True
                yield self.flat.as_arguments(leaves)
            finally:
                drops.running = False
                # Not by `bind`, or `jit` would take these variables to be closed over.
                for cell in transaction.written:
                    if drops.line_of(transaction.values[cell]):
                        transaction.values[cell] = primal_of(transaction.values[cell], trace)
                for cell in cells:
                    transaction.bind(cell, primal_of(transaction.read(cell), trace))

    def shaped(self, derivatives: dict[int, Value], is_scaled: bool = False) -> tuple[Any, ...]:
        """Puts `derivatives` in a tree like the arguments, with None for the other leaves."""
        leaves = [
            like(leaf, derivatives[position]) if position in derivatives else None
            for position, leaf in enumerate(self.flat.leaves)
        ]
        for leaf in leaves:
            mark(leaf, is_scaled)
        return tuple(self._unseen.rebuild_apart(leaves))


def _refuse_undifferentiable(flat: Flat) -> None:
    for leaf, path in zip(flat.leaves, flat.paths):
        if isinstance(leaf, int) or (len(path) == 1 and not is_floating(leaf)):
            kind = type(leaf).__name__ if isinstance(leaf, NUMBERS) else f"{leaf_value(leaf).dtype}"
            problem = f"Cannot differentiate with respect to {describe(f'the {kind}', path[1:])}"
            raise TypeError(located(problem, "Make it floating, or pass it as another argument."))
    for path, x in flat.loose:
        if x is not None and (len(path) == 1 or not (isinstance(x, (str, bytes)) or callable(x))):
            what = describe(f"the {type(x).__name__}", path[1:])
            raise TypeError(located(f"Cannot differentiate with respect to {what}", MAKE_A_TREE))


class Results:
    """The result of a differentiated function, flattened while its trace still runs."""

    def __init__(self, tree: Any, trace: Trace) -> None:
        self.flat, self._trace = Flat(tree), trace
        self.values = [leaf_value(leaf) for leaf in self.flat.leaves]

    def lowered(self, keep_scalars: bool = False) -> Any:
        """The same tree with the primal of each value."""
        leaves: list[Any] = []
        for leaf, value in zip(self.flat.leaves, self.values):
            value = primal_of(value, self._trace)
            if isinstance(leaf, Cell):
                leaves.append(leaf if leaf._level < self._trace.level else leaf._like(value))
            elif isinstance(leaf, Key) or (keep_scalars and isinstance(leaf, Scalar)):
                leaves.append(type(leaf)(value))
            elif keep_scalars and isinstance(leaf, NUMBERS):
                leaves.append(leaf)
            else:
                leaves.append(Array(settled(value)))
        return self.flat.update(leaves)


def split_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        got = type(result).__name__
        raise TypeError(located(f"With has_aux=True the function must return a pair, not {got}"))
    return result[0], result[1]


@entry
def stop_gradient(tree: Any) -> Any:
    """A copy of `tree` that is constant to every derivative. Its cells are new, so untied."""
    flat = copyable(tree, "stop_gradient")
    leaves = [
        rewrapped(leaf, movement.stop_gradient(leaf._read())) if isinstance(leaf, Box) else leaf
        for leaf in flat.leaves
    ]
    return flat.rebuild(leaves)
