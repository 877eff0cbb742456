"""`scan`: a loop whose body is traced, differentiated and compiled once for all its steps."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.array import Scalar
from xpgrad.core.boundary import Call, rewrapped
from xpgrad.core.context import context
from xpgrad.core.errors import TraceError, located
from xpgrad.core.swallowed_errors import no_swallowing
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.structure import NUMBERS, Flat, Path, Static, dotted, tips
from xpgrad.core.values import Concrete, Value, Values
from xpgrad.graph import GraphTrace, Node
from xpgrad.graph.equivalence import Equivalence
from xpgrad.ops.movement import cast
from xpgrad.reads import Drift, Observer
from xpgrad.transforms.arguments import (
    as_result,
    describe,
    fitted,
    leaf_value,
    refuse_unsliceable,
    require_function,
)
from xpgrad.transforms.control_flow.scan_primitive import StagedBody, apply_scan, stage_body
from xpgrad.transforms.staging import Packed, assign

#: A body that changes what it reads is traced for each step, up to this many.
_MOST_TRACES = 1000


class _Retrace(Exception):
    """The body changed the kind or the dtype of a weak carry, so it has to be traced again."""


def _is_weak(leaf: Any) -> bool:
    return isinstance(leaf, (Scalar, *NUMBERS))


def _fitted(leaf: Any, old: Value, what: str) -> Value:
    dtype = leaf_value(leaf).dtype
    if dtype is not old.dtype and not _is_weak(leaf):
        raise TypeError(located(f"{what} has the dtype {dtype}, not {old.dtype}"))
    return fitted(leaf, old, what)


def _statics(flat: Flat) -> dict[Path, Any]:
    """The static parts of a tree. Plain tuples, lists and dicts are interchangeable."""
    containers = {
        path: (branch.cls, branch.extra)
        for _, branch, path, _ in flat.containers
        if branch.cls not in (tuple, list, dict)
    }
    return containers | {path: x for path, x in tips(flat.structure) if isinstance(x, Static)}


class _Carry:
    """The leaves of the carry.

    A Python number is weakly typed until the body turns it into an array, whose dtype it takes. A
    cell that the body returns stays the same cell. Any other is carried as a value.
    """

    def __init__(self, init: Any) -> None:
        self._flat = Flat(init)
        self._flat.refuse_hidden("scan")
        leaves = self._flat.leaves
        #: The first value of each leaf that is carried as a value, by its position.
        self.values = {n: leaf_value(x) for n, x in enumerate(leaves) if not isinstance(x, Cell)}
        self._weak = {n for n, leaf in enumerate(leaves) if _is_weak(leaf)}
        self._dtypes: dict[int, dtypes.DType] = {}
        self._replaced: list[int] = []

    def first(self) -> Values:
        self.values |= {n: leaf_value(self._flat.leaves[n]) for n in self._replaced}
        return [cast(x, self._dtypes.get(n, x.dtype)) for n, x in self.values.items()]

    def argument(self, values: Values) -> Any:
        leaves = list(self._flat.leaves)
        for n, value in zip(self.values, values):
            leaves[n] = Scalar(value) if n in self._weak else rewrapped(leaves[n], value)
        return self._flat.as_arguments(leaves)

    def following(self, tree: Any, before: Values) -> Values:
        """The values of the carry that the body returned."""
        leaves = self._flat.align(tree, "the carry that the body returned")
        for path, leaf in zip(self._flat.paths, leaves):
            if leaf is None:
                problem = f"The body returned None for {describe('the carry', path)}"
                raise ValueError(located(problem))
        self._require_same_statics(tree)
        olds = dict(zip(self.values, before))
        adapted = [self._adapt(n, leaf, olds.get(n)) for n, leaf in enumerate(leaves)]
        if any(adapted):
            raise _Retrace
        paths = self._flat.paths
        return [_fitted(leaves[n], x, describe("The new carry", paths[n])) for n, x in olds.items()]

    def _adapt(self, position: int, leaf: Any, old: Value | None) -> bool:
        """Records the kind of leaf that the body returned here. True if that needs a new trace."""
        if old is None:
            cell = self._flat.leaves[position]
            if isinstance(leaf, Cell) and leaf._identity() is cell._identity():
                return False
            self._replaced.append(position)
            return True
        if position not in self._weak:
            return False
        dtype = leaf_value(leaf).dtype
        if dtypes.outranks(old.dtype, dtype) or (_is_weak(leaf) and dtype is old.dtype):
            return False
        self._dtypes[position] = dtype
        if not _is_weak(leaf):
            self._weak.remove(position)
        return True

    def _require_same_statics(self, tree: Any) -> None:
        """The body is traced for the initial carry, so its static parts must not change."""
        before, after = _statics(self._flat), _statics(Flat(tree))
        for path in before | after:
            if before.get(path) != after.get(path):
                problem = f"The body changed {describe('the carry', path)}, which is no array"
                raise TypeError(located(problem, "Keep its type and its plain values as they are."))

    def result(self, values: Values) -> Any:
        leaves = list(self._flat.leaves)
        for n, value in zip(self.values, values):
            leaves[n] = as_result(leaves[n], value)
        return self._flat.update(leaves)


def _length(xs: Packed, length: int | None) -> int:
    for _, x in xs.flat.loose:
        refuse_unsliceable(x, "scan")
    sizes = {} if length is None else {"length": operator.index(length)}
    for path, x in zip(xs.flat.paths, xs.values):
        name = dotted(("xs", *path))
        if not x.shape:
            raise ValueError(located(f"scan cannot slice {name}, which has no axes"))
        sizes[name] = x.shape[0]
    if len(set(sizes.values())) != 1 or min(sizes.values()) < 0:
        listed = ", ".join(f"{size} from {name}" for name, size in sizes.items()) or "none"
        raise ValueError(located(f"scan needs one number of steps, got {listed}"))
    return sizes.popitem()[1]


class _UserBody:
    """The user's function as a step over values."""

    def __init__(self, f: Callable[..., Any], carry: _Carry, xs: Packed) -> None:
        self._f, self._carry, self._xs = f, carry, xs

    def __call__(self, carry: Values, slices: Values) -> tuple[Values, Values]:
        leaves = self._xs.leaves(slices, rewrapped)
        arguments = self._carry.argument(carry), self._xs.flat.as_arguments(leaves)
        observer = Observer()
        observer.add_call(self._f, Flat((arguments,)))
        with no_swallowing():
            returned = observer.call(self._f, *arguments)
        self.dependencies = observer.finish("scan")
        assert isinstance(context.staging, GraphTrace)
        #: The constants that it computed and cached in Python, where the next step finds them.
        self.released = context.staging.release(self.dependencies.cached)
        if not isinstance(returned, (tuple, list)) or len(returned) != 2:
            problem = f"The body of a scan must return a pair, not {type(returned).__name__}"
            raise TypeError(located(problem, "Return (carry, y), or (carry, None)."))
        following = self._carry.following(returned[0], carry)
        self.ys = Packed(returned[1], "scan", stay=lambda leaf: False)
        #: What each step left in its slice of a cell, for the cells whose slices are written.
        self.written = {
            whole: leaf._read()
            for whole, leaf, before in zip(self._xs.flat.leaves, leaves, slices)
            if isinstance(leaf, Cell) and leaf._read() is not before
        }
        assert context.transaction is not None
        if any(whole._identity() in context.transaction.values for whole in self.written):
            problem = "The body of a scan writes to the slices of a cell, and uses it as a whole"
            raise TraceError(located(problem, "Close over the cell alone, and index it by step."))
        return following, [*self.ys.values, *self.written.values()]


def _difference(
    first: StagedBody, released: Mapping[Node, Value], second: StagedBody, must_be_sure: bool
) -> str | None:
    """None if two traces of a body are equal, and else the line where they differ, if known."""
    operands, equivalence = dict(zip(second.body.inputs, second.operands)), Equivalence()
    if released:  # What the first trace computed and cached is an input of the second.
        before = {**dict(zip(first.body.inputs, first.operands)), **released}
        pairs = itertools.product(before, operands)
        equivalence = Equivalence(x for x in pairs if _is_same(before[x[0]], operands[x[1]]))
        same = equivalence.same(*((x.body.outputs, x.body.checks) for x in (first, second)))
    else:
        same = equivalence.same((first.body, first.operands), (second.body, second.operands))
    same &= [*map(id, first.cells)] == [*map(id, second.cells)]
    return None if same and (equivalence.is_certain or not must_be_sure) else equivalence.line


def _is_same(first: Value, second: Value) -> bool:
    return first is second or (isinstance(first, Concrete) and Equivalence().same(first, second))


def _staged(body: _UserBody, init: Values, xs: Values, count: int) -> StagedBody:
    """The one graph that serves all steps.

    The body is traced until it gives the same graph twice, and changes no state that it reads.
    """
    first, found, released = stage_body(body, init, xs), body.dependencies, body.released
    if not found.ran_users_code:
        return first
    try:
        for traces in range(2, count + 1):
            again, drift = stage_body(body, first.init, xs), body.dependencies.drift
            if (line := _difference(first, released, again, drift is not None)) is not None:
                raise (drift or found.drift or Drift.unseen(line)).error("scan")
            if drift is None:
                return again
            if traces == _MOST_TRACES:
                raise drift.error("scan")
    except TraceError as error:
        found.restore()
        if found.overwritten:  # The second step has started from a tracer of the first.
            raise Drift.of(found.overwritten[0]).error("scan") from error
        raise
    return first


def scan(
    f: Callable[[Any, Any], Any],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each slice `x` of `xs`, along the first axis.

    Gives the last carry and the stacked `y`. All three are trees, and the carry keeps its shapes
    and dtypes. `f` is traced, so it cannot branch on them. Each step sees what earlier ones wrote
    to cells, and draws its own random keys. `reverse` goes from the last slice to the first.
    """
    require_function(f, "scan")
    with Call((init, xs), owner=f) as call:
        carry, sliced = _Carry(init), Packed(xs, "scan", stay=lambda leaf: False)
        count, body = _length(sliced, length), _UserBody(f, carry, sliced)
        while True:
            try:
                staged = _staged(body, carry.first(), sliced.values, count)
                break
            except _Retrace:
                continue
        last, stacks = apply_scan(staged, len(sliced.values), count, bool(reverse))
        ys, written = stacks[: len(body.ys.values)], stacks[len(body.ys.values) :]
        assign(list(body.written), written)
        result: tuple[Any, Any] = call.result((carry.result(last), body.ys.unpack(ys, as_result)))
        return result
