"""Tracing the user's body of a loop or a branch, which has to be the same whenever it runs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.context import context
from xpgrad.core.errors import TraceError
from xpgrad.core.swallowed_errors import no_swallowing
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.structure import Flat
from xpgrad.core.values import Concrete, Value, Values, literal
from xpgrad.graph import GraphTrace, Node
from xpgrad.graph.equivalence import Equivalence
from xpgrad.ops.threefry import random_bits
from xpgrad.reads import Drift, Observer
from xpgrad.transforms.control_flow.carry import Carry, Retrace
from xpgrad.transforms.control_flow.scan_primitive import StagedBody, stage_body
from xpgrad.transforms.control_flow.transfers import with_transfers_hoisted

#: A body that changes what it reads is traced for each step, up to this many.
_MOST_TRACES = 1000
#: In a longer loop it has to stop changing within this many.
_TRACES_TO_SETTLE = 8
#: What the position of the random stream is hashed with. `random.keys` uses other numbers.
_INNER_STREAM = literal(-(2**63), dtypes.int64)
#: Whether an enclosing body, which changed no state, is being traced again for comparison.
_is_confirming = ContextVar("is_confirming", default=False)


class UserBody:
    """The user's code as a step over values. A subclass calls it through `observed`."""

    #: The name of the transform, for error messages.
    name: str

    def __call__(self, carry: Values, slices: Values) -> tuple[Values, Values]:
        raise NotImplementedError

    def observed(
        self, f: Callable[..., Any], *arguments: Any, calling: Sequence[Callable[..., Any]] = ()
    ) -> Any:
        """Calls `f`, and notes the Python state that it depends on.

        If `f` is ours, `calling` has the user's functions that it calls.
        """
        observer = Observer()
        for each in calling or [f]:
            observer.add_call(each, Flat((arguments,)))
        with no_swallowing():
            returned = observer.call(f, *arguments)
        self.dependencies = observer.finish(self.name)
        assert isinstance(context.staging, GraphTrace)
        #: The constants that it computed and cached in Python, where the next step finds them.
        self.released = context.staging.release(self.dependencies.cached)
        return returned


def is_stream(cell: Cell) -> bool:
    return cell._is_lent


def split_stream(position: Value) -> tuple[Value, Value]:
    """Where the random stream starts inside a loop or a branch, and where it goes on afterwards.

    How many keys are drawn inside depends on data. The host, which keeps the position, would have
    to wait for the device to learn that.
    """
    return random_bits(position, _INNER_STREAM), position + 1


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


def _stage_again(body: UserBody, init: Values, xs: Values) -> StagedBody:
    """The bodies inside it were checked the first time, and are now compared as part of it.

    To trace each of them twice again would double the time with every level of nesting.
    """
    token = _is_confirming.set(body.dependencies.drift is None)
    try:
        return stage_body(body, init, xs, body.name)
    finally:
        _is_confirming.reset(token)


def _stage_until_stable(body: UserBody, init: Values, xs: Values, count: int) -> StagedBody:
    """Traces the body until it gives the same graph twice, and changes no state that it reads."""
    name = body.name
    first, found, released = stage_body(body, init, xs, name), body.dependencies, body.released
    if not found.ran_users_code or (_is_confirming.get() and found.drift is None):
        return first
    try:
        for traces in range(2, count + 1):
            again, drift = _stage_again(body, first.init, xs), body.dependencies.drift
            if (line := _difference(first, released, again, drift is not None)) is not None:
                raise (drift or found.drift or Drift.unseen(line)).error(name)
            if drift is None:
                return again
            if count > _MOST_TRACES and traces == _TRACES_TO_SETTLE:
                raise drift.error(name)
    except TraceError as error:
        found.restore()
        if found.overwritten:  # The second step has started from a tracer of the first.
            raise Drift.of(found.overwritten[0]).error(name) from error
        raise
    return first


def stage_checked(body: UserBody, init: Values, xs: Values, count: int) -> StagedBody:
    """The one graph that serves all of up to `count` steps."""
    return with_transfers_hoisted(_stage_until_stable(body, init, xs, count), len(xs))


def stage_loop(body: UserBody, carry: Carry, xs: Values, count: int) -> StagedBody:
    """As `stage_checked`, once the weak leaves of the carry have found their dtypes."""
    while True:
        with contextlib.suppress(Retrace):
            return stage_checked(body, carry.first(), xs, count)
