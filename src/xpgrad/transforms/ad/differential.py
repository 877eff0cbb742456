"""What forward and reverse mode share: their values, and how arguments and results pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array, Key, Scalar, value_of
from xpgrad.core.boundary import boxed, entry, reboxed, rewrapped
from xpgrad.core.box import Box, default_device
from xpgrad.core.context import context
from xpgrad.core.devices import NOWHERE, native_device
from xpgrad.core.errors import located, mismatch
from xpgrad.core.interrupts import block
from xpgrad.core.multiple import Bundle, Multiple
from xpgrad.core.primitive import Primitive
from xpgrad.core.swallowing import no_swallowing
from xpgrad.core.transactions.storing import Flow, store
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.roles import mark, note_parameters
from xpgrad.core.tree.structure import MAKE_A_TREE, NUMBERS, Flat, Path, dotted
from xpgrad.core.tree.whole import Unseen, copyable
from xpgrad.core.values import Params, Trace, Value, Wrapper, literal
from xpgrad.ops import movement
from xpgrad.transforms.ad.dropped import Dropped, DropTrace


class Origin(NamedTuple):
    """The operation that made a value."""

    kind: Literal["argument", "exponential", "root"]
    op: Primitive | None = None
    args: tuple[Value, ...] = ()
    params: Params | None = None
    #: How many operations lie between it and the one that gave it its kind.
    depth: int = 0


ARGUMENT = Origin("argument")


class Differential(Wrapper):
    """A value whose derivative one trace is following."""

    __slots__ = ("origin",)
    #: What made it, if that may bear on the derivative of what is made from it.
    origin: Origin | None

    def over(self, primal: Value) -> Differential:
        """A value with the same derivative and no origin, whose numbers are those of `primal`."""
        raise NotImplementedError

    def as_argument(self) -> Self:
        """Notes that it is an argument, so an infinity in it is no overflow."""
        self.origin = ARGUMENT
        return self

    @property
    def carries_derivative(self) -> bool:
        return self.trace.running or self.primal.carries_derivative


class DifferentialTrace(Trace):
    """Forward or reverse mode."""

    #: What follows the derivatives that cells drop. The traces that rules run have no need of it.
    drops: DropTrace | None = None

    def store(self, value: Value, line: str) -> Value:
        kept = store(primal_of(value, self), line=line)
        return kept if self.drops is None else self.drops.marked(kept, line)

    def with_drops(
        self, op: Multiple, args: Sequence[Value], results: Sequence[Value], params: Params
    ) -> Bundle:
        """The results of `op`, marked where a function that it holds has dropped a derivative."""
        if self.drops is None or not op.is_nested:
            return Bundle(results)
        flows = op.flows([Flow(is_live=x.trace is self) for x in args], args, params)
        # One that no derivative reaches must not seem to lose one if it is written to a cell.
        results = [x if any(flow) else primal_of(x, self) for x, flow in zip(results, flows)]
        return self.drops.marked_results(results, flows)

    def require_whole(self, result: Value) -> None:
        """Raises if a cell has dropped a part of the derivative of `result`."""
        if self.drops is not None:
            self.drops.refuse(result)


def primal_of(value: Value, trace: Trace) -> Value:
    if type(value) is Dropped and value.trace.serves == trace.level:
        value = value.primal
    return value.primal if isinstance(value, Differential) and value.trace is trace else value


def leaf_value(leaf: Any) -> Value:
    """The value of any leaf. A number has its default dtype and belongs to no device."""
    value = value_of(leaf)
    if value is None:
        return literal(leaf, dtypes.scalar_dtype(leaf) or dtypes.canonical(type(leaf)))
    return unwrapped(value)


def unwrapped(value: Value) -> Value:
    """`value` without the finished traces that would hide it from those that still run."""
    while isinstance(value, Wrapper) and not value.trace.running:
        value = value.primal
    return value


def is_floating(leaf: Any) -> bool:
    if isinstance(leaf, NUMBERS):
        return isinstance(leaf, (float, complex, np.inexact))
    device = native_device(leaf)
    return dtypes.is_inexact(leaf.dtype if device is None else device.backend.describe(leaf)[1])


def is_trained(leaf: Any, owned: bool) -> bool:
    """Whether a leaf has a gradient: an unfrozen `Param`, or a floating leaf outside a module."""
    return (leaf._is_trained() if isinstance(leaf, Cell) else not owned) and is_floating(leaf)


def settled(value: Value) -> Value:
    """`value` on the default device, if it belongs to none."""
    return movement.transfer(value, default_device()) if value.device is NOWHERE else value


def like(leaf: Any, value: Value) -> Box:
    """`value` as a derivative of `leaf`: a new cell for a cell, so that ties are kept."""
    return leaf._like(settled(value)) if isinstance(leaf, Cell) else Array(settled(value))


def fitted(leaf: Any, primal: Value, what: str) -> Value:
    """A tangent or cotangent that the user gave, checked against its primal."""
    value = leaf_value(leaf)
    if value.shape != primal.shape:
        raise ValueError(located(f"{what} has the shape {value.shape}, not {primal.shape}"))
    weak = isinstance(leaf, (Scalar, *NUMBERS)) or primal.device is NOWHERE
    if value.dtype is not primal.dtype and (not weak or dtypes.outranks(value.dtype, primal.dtype)):
        raise TypeError(located(f"{what} has the dtype {value.dtype}, not {primal.dtype}"))
    value = movement.cast(value, primal.dtype)
    if primal.device is NOWHERE:
        return value
    if value.device is not primal.device and value.device is not NOWHERE:
        raise mismatch(f"{what} is on {value.device} and its primal on {primal.device}")
    return movement.transfer(value, primal.device)


def describe(what: str, path: Path) -> str:
    return f"{what} {dotted(path)!r}" if path else what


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
        if isinstance(trace, DifferentialTrace):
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
        """A tree like the arguments, with None for each leaf that has no derivative."""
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
    """What a differentiated function returned, taken apart while its trace still runs."""

    def __init__(self, tree: Any, trace: Trace) -> None:
        self.flat, self._trace = Flat(tree), trace
        self.values = [leaf_value(leaf) for leaf in self.flat.leaves]

    def lowered(self, keep_scalars: bool = False) -> Any:
        """The same tree, with nothing of the trace left in it."""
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


def refuse_unsliceable(x: Any, transform: str) -> None:
    """Raises for a sequence that is no leaf, which every lane or step would get whole."""
    if isinstance(x, (range, Iterator)):
        problem = f"{transform} slices arrays, and cannot slice a {type(x).__name__}"
        raise TypeError(located(problem, "Use xp.arange, xp.asarray or xp.stack."))


def require_function(f: Callable[..., Any], transform: str) -> None:
    if not callable(f):
        repair = f"Write {transform}(f)(x), not {transform}(f(x))."
        raise TypeError(located(f"{transform} takes a function, got {type(f).__name__}", repair))


@entry
def stop_gradient(tree: Any) -> Any:
    """A copy of `tree` that is constant to every derivative. Its cells are new, so untied."""
    flat = copyable(tree, "stop_gradient")
    leaves = []
    for leaf in flat.leaves:
        if isinstance(leaf, Box):
            value = movement.stop_gradient(leaf._read())
            leaf = rewrapped(leaf, value)
        leaves.append(leaf)
    return flat.rebuild(leaves)
