"""`scan`: a loop whose body is traced, differentiated and compiled once for all its steps."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from xpgrad.core.boundary import Call, rewrapped
from xpgrad.core.context import context
from xpgrad.core.errors import TraceError, located
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.structure import dotted
from xpgrad.core.values import Values
from xpgrad.transforms.arguments import (
    as_result,
    refuse_unsliceable,
    require_function,
)
from xpgrad.transforms.control_flow.carry import Carry
from xpgrad.transforms.control_flow.scan_primitive import apply_scan
from xpgrad.transforms.control_flow.tracing import UserBody, stage_loop
from xpgrad.transforms.staging import Packed, assign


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


class _ScanBody(UserBody):
    name = "scan"

    def __init__(self, f: Callable[..., Any], carry: Carry, xs: Packed) -> None:
        self._f, self._carry, self._xs = f, carry, xs

    def __call__(self, carry: Values, slices: Values) -> tuple[Values, Values]:
        leaves = self._xs.leaves(slices, rewrapped)
        returned = self.observed(
            self._f, self._carry.argument(carry), self._xs.flat.as_arguments(leaves)
        )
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
        carry, sliced = Carry(init, "scan"), Packed(xs, "scan", stay=lambda leaf: False)
        count, body = _length(sliced, length), _ScanBody(f, carry, sliced)
        staged = stage_loop(body, carry, sliced.values, count)
        last, stacks = apply_scan(staged, len(sliced.values), count, bool(reverse))
        ys, written = stacks[: len(body.ys.values)], stacks[len(body.ys.values) :]
        assign(list(body.written), written)
        result: tuple[Any, Any] = call.result((carry.result(last), body.ys.unpack(ys, as_result)))
        return result
