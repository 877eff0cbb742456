"""`vmap`: each value carries a leading batch dimension that the function never sees."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Scalar
from xpgrad.core.boundary import Call, boxed, rewrapped
from xpgrad.core.composite import Composite
from xpgrad.core.context import context
from xpgrad.core.errors import TraceError, located
from xpgrad.core.primitive import Primitive, innermost
from xpgrad.core.store import store
from xpgrad.core.swallowed_errors import no_swallowing
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.structure import NUMBERS, Flat, Leaf, Path, Static, dotted, tips
from xpgrad.core.tuples import TupleValue
from xpgrad.core.values import Concrete, Params, Running, Trace, Value, Wrapper, from_host
from xpgrad.ops.barrier import optimization_barrier_p
from xpgrad.ops.linear import with_batch_dim
from xpgrad.ops.movement import inverse, permute, preceded, to_front
from xpgrad.ops.reduction import max_p
from xpgrad.transforms.arguments import (
    as_result,
    describe,
    leaf_value,
    refuse_unsliceable,
    require_function,
)


class Batched(Value):
    """One element of `batch`, whose first axis is the batch dimension."""

    __slots__ = ("batch", "trace")
    trace: BatchTrace

    def __init__(self, trace: BatchTrace, batch: Value) -> None:
        self.trace, self.batch = trace, batch
        self.shape, self.dtype, self.device = batch.shape[1:], batch.dtype, batch.device

    @property
    def carries_derivative(self) -> bool:
        return self.batch.carries_derivative

    @property
    def lost_derivative(self) -> bool:
        return self.batch.lost_derivative

    @property
    def batched_at(self) -> int:
        return self.trace.level

    def detach(self) -> Value:
        batch = self.batch.detach()
        return self if batch is self.batch else Batched(self.trace, batch)

    def concrete(self, purpose: str) -> Concrete:
        problem = f"{purpose} needs one set of numbers, but vmap has one for each batch element"
        raise TraceError(
            located(problem, "Choose with xp.where or xg.cond instead of branching or masking.")
        )


def layers(x: Value) -> list[Value]:
    """`x`, then each value that its wrappers hold, from the outside in."""
    if isinstance(x, (Batched, Wrapper)):
        return [x, *layers(x.batch if isinstance(x, Batched) else x.primal)]
    return [x]


class BatchTrace(Trace):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def run(self) -> Running:
        index = Batched(self, from_host(np.arange(self.size), dtypes.int64))
        return Running(self, batch_indices=(*context.batch_indices, index))

    def batch_of(self, value: Value) -> Value:
        """`value` with the batch dimension first, broadcast along it if it is not batched."""
        if isinstance(value, Batched) and value.trace is self:
            return value.batch
        return with_batch_dim(value, self.size)

    def decomposes(self, op: Composite, args: tuple[Value, ...], params: Params) -> bool:
        return op.batch is op

    def store(self, value: Value, line: str) -> Value:
        return Batched(self, store(self.batch_of(value), line=line))

    def apply(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        if not self.running:
            problem = "This array is batched by a vmap, and has outlived the call that made it"
            raise TraceError(located(problem, "Return it from the function."))
        mapped = [arg.trace is self for arg in args]
        operands = [self.batch_of(x) if has else x for x, has in zip(args, mapped)]
        out = op.batched(self.size, operands, mapped, params)
        if isinstance(out, TupleValue):
            return TupleValue([Batched(self, part) for part in out.parts])
        return out if op is optimization_barrier_p and not mapped[0] else Batched(self, out)


class _UpperBound(Primitive):
    """An integer that is no less than its operand, and that no `vmap` batches.

    A loop that runs so many times keeps the elements of a batch in step.
    """

    computes = False

    def __call__(self, *args: Value, **params: Any) -> Value:
        (x,) = args
        if isinstance(x, Batched) and x.trace is innermost(args):
            return self(max_p(preceded(x.batch, 0, 0), axes=(0,)))
        return super().__call__(x)


upper_bound_p = _UpperBound("upper_bound", lambda x: (x.shape, x.dtype), lambda lib, x: x)


def _axes(flat: Flat, axes: Any, name: str) -> list[int | None]:
    """The axis of each leaf, from a tree of ints and None that may stop short of the leaves."""
    spec = Flat(axes)
    given: dict[Path, Any] = {
        path: spec.leaves[tip.position] if isinstance(tip, Leaf) else tip.value
        for path, tip in tips(spec.structure)
    }
    unused = set(given) - {()}
    loose = {path for path, _ in flat.loose}
    found: dict[int, int | None] = {}
    for path, tip in tips(flat.structure):
        prefix = next((path[:n] for n in range(len(path) + 1) if path[:n] in given), None)
        unused.discard(prefix or ())
        if isinstance(tip, Static):
            if path in loose and prefix is not None and given[prefix] is not None:
                refuse_unsliceable(tip.value, "vmap")
            continue
        if prefix is None:
            raise ValueError(located(f"{name} gives no axis for {dotted(path)!r}"))
        axis = given[prefix]
        if isinstance(axis, bool) or not isinstance(axis, (int, np.integer, NoneType)):
            raise TypeError(located(f"{name} must be made of ints and None, got {axis!r}"))
        if found.setdefault(tip.position, None if axis is None else int(axis)) != axis:
            raise ValueError(located(f"{name} gives the tied cell {dotted(path)!r} two axes"))
    if unused := unused - {container.path for container in flat.containers}:
        absent = dotted(min(unused))
        raise ValueError(located(f"{name} has an axis for {absent!r}, which is absent"))
    return [found[position] for position in range(len(flat.leaves))]


def _to_front(ndim: int, axis: int, what: str) -> list[int]:
    if not -ndim <= axis < ndim:
        raise ValueError(located(f"vmap cannot use axis {axis} of {what}, which has {ndim} axes"))
    return to_front(axis % ndim, ndim)


class _Mapped:
    """The arguments of one call, with a `Batched` value in place of each mapped leaf."""

    def __init__(self, flat: Flat, axes: Sequence[int | None]) -> None:
        self._flat = flat
        self._orders: dict[int, list[int]] = {}
        self._batch: dict[int, Value] = {}
        self._wholes: dict[int, Value] = {}
        for position, (leaf, path, axis) in enumerate(zip(flat.leaves, flat.paths, axes)):
            if axis is not None:
                value = self._wholes[position] = leaf_value(leaf)
                self._orders[position] = _to_front(value.ndim, axis, f"argument {dotted(path)}")
                self._batch[position] = permute(value, self._orders[position])
        sizes = {dotted(flat.paths[n]): batch.shape[0] for n, batch in self._batch.items()}
        if len(set(sizes.values())) != 1:
            listed = ", ".join(f"{size} in {name!r}" for name, size in sizes.items()) or "none"
            raise ValueError(located(f"vmap needs mapped axes of one size, got {listed}"))
        self.trace = BatchTrace(sizes.popitem()[1])
        self._cells: dict[int, Cell] = {}

    def arguments(self) -> Any:
        leaves = []
        for position, leaf in enumerate(self._flat.leaves):
            if position not in self._batch:
                leaves.append(boxed(leaf))
                continue
            element = Batched(self.trace, self._batch[position])
            leaves.append(rewrapped(leaf, element))
            if isinstance(leaf, Cell):
                self._cells[position] = leaves[-1]
        return self._flat.as_arguments(leaves)

    def write_back(self) -> None:
        """Copies what the function wrote to each mapped cell into the caller's cell."""
        for position, cell in self._cells.items():
            if (batch := self.trace.batch_of(cell._read())) is not self._batch[position]:
                whole = self._flat.leaves[position]
                if leaf_value(whole) is not self._wholes[position]:
                    what = describe(f"the {type(whole).__name__}", self._flat.paths[position])
                    problem = f"Under vmap, {what} was written both by slice and as a whole"
                    raise TraceError(located(problem, "Reach it through the mapped argument."))
                whole._write(permute(batch, inverse(self._orders[position])))


def _gathered(leaf: Any, value: Value, axis: int | None, trace: BatchTrace, what: str) -> Any:
    is_outside_cell = isinstance(leaf, Cell) and leaf._level < trace.level
    if axis is None:
        if value.batched_at == trace.level:
            raise ValueError(located(f"out_axes is None for {what}, which is batched"))
        if is_outside_cell or isinstance(leaf, NUMBERS):
            return leaf
        if isinstance(leaf, Scalar):
            return type(leaf)(value)
    else:
        order = inverse(_to_front(value.ndim + 1, axis, what))
        value = permute(trace.batch_of(value), order)
    return as_result(leaf, value)


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`f` applied to each slice along an axis of its arguments, with the results stacked.

    `in_axes` and `out_axes` are an axis, None for what is not mapped, or a tree of those that may
    stop short of the leaves. Keyword arguments are not mapped. Each batch element writes its own
    slice of a mapped cell, and draws its own keys from the implicit stream.

    >>> xg.vmap(xp.sum)(np.ones((2, 3))).tolist()
    [3.0, 3.0]
    """
    require_function(f, "vmap")

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if isinstance(in_axes, (tuple, list)) and len(in_axes) != len(args):
            problem = f"in_axes has {len(in_axes)} entries for {len(args)} arguments"
            raise ValueError(located(problem))
        with Call(args, kwargs) as call:
            flat, keywords = Flat(args), Flat(kwargs)
            flat.refuse_hidden("vmap")
            inputs = _Mapped(flat, _axes(flat, in_axes, "in_axes"))
            with inputs.trace.run(), no_swallowing():
                named = keywords.as_arguments([boxed(leaf) for leaf in keywords.leaves])
                out = Flat(f(*inputs.arguments(), **named))
                out.refuse_hidden("vmap")
                values = [leaf_value(leaf) for leaf in out.leaves]
            call.transaction.settle(inputs.trace.level)
            inputs.write_back()
            leaves = [
                _gathered(leaf, value, axis, inputs.trace, f"the result {dotted(path)}".rstrip())
                for leaf, value, path, axis in zip(
                    out.leaves, values, out.paths, _axes(out, out_axes, "out_axes")
                )
            ]
            return call.result(out.update(leaves))

    return mapped
