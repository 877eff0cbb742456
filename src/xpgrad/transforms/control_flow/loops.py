"""`while_loop` and `fori_loop`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from xpgrad.core.array import Scalar
from xpgrad.core.boundary import Call
from xpgrad.core.context import scoped
from xpgrad.core.devices import NOWHERE
from xpgrad.core.values import Value, Values
from xpgrad.graph.graph import UNBOUNDED, Graph
from xpgrad.ops.movement import transfer
from xpgrad.transforms.arguments import require_function
from xpgrad.transforms.control_flow.base import devices_of
from xpgrad.transforms.control_flow.carry import Carry
from xpgrad.transforms.control_flow.conditions import as_integer, as_predicate
from xpgrad.transforms.control_flow.deferred_errors import is_deferred, raise_if
from xpgrad.transforms.control_flow.residuals import bytes_kept
from xpgrad.transforms.control_flow.scan_primitive import StagedBody, scan_flat
from xpgrad.transforms.control_flow.tracing import UserBody, is_stream, split_stream, stage_loop
from xpgrad.transforms.control_flow.while_primitive import apply_while, first_carry
from xpgrad.transforms.higher_order import run
from xpgrad.transforms.staging import assign

#: Reverse mode through a counted loop keeps every carry, if they come to no more bytes than this.
_MOST_KEPT = 2**27
_TEST = "The result of cond_fun"


class _WithFirst(Carry):
    """A carry after some `leading` values that the user does not see."""

    def __init__(self, leading: Values, init: Any, name: str) -> None:
        super().__init__(init, name)
        self.leading = leading

    def first(self) -> Values:
        return [*self.leading, *super().first()]


class _WithTest(_WithFirst):
    """A carry after its condition. That starts on the carry's device, which saves a trace."""

    def first(self) -> Values:
        test, *values = super().first()
        return [transfer(test, next(iter(devices_of([test, *values], ())), NOWHERE)), *values]


class _WhileBody(UserBody):
    """A step, and then the test for the next."""

    name = "while_loop"

    def __init__(self, cond_fun: Callable[..., Any], body_fun: Callable[..., Any], carry: Carry):
        self._cond_fun, self._body_fun, self._carry = cond_fun, body_fun, carry

    def __call__(self, state: Values, slices: Values) -> tuple[Values, Values]:
        carry, following = self._carry, list[Value]()

        def step_and_test(val: Any) -> Any:
            following.extend(carry.following(self._body_fun(val), state[1:]))
            return self._cond_fun(carry.argument(following))

        functions = self._body_fun, self._cond_fun
        goes_on = self.observed(step_and_test, carry.argument(state[1:]), calling=functions)
        return [as_predicate(goes_on, _TEST), *following], []


def _staged(body: UserBody, carry: _WithFirst, count: int) -> StagedBody | None:
    """The traced body. None if that raised what matters only if the loop takes a step."""
    try:
        with scoped(is_conditional=True):
            return stage_loop(body, carry, [], count)
    except Exception as error:
        if not is_deferred(error):
            raise
        raise_if(carry.leading[0], error)
        return None


def _run(staged: StagedBody, apply: Callable[[Graph, Values], Values] = apply_while) -> Values:
    """The last carry. It also writes the cells that were carried."""
    body, operands, init, cells = staged
    operands, after = list(operands), {}
    for n, cell in enumerate(cells, len(init)):
        if is_stream(cell):
            operands[n], after[n] = split_stream(operands[n])
    last = [after.get(n, x) for n, x in enumerate(apply(body, operands))]
    assign(cells, last[len(init) :])
    return last[: len(init)]


def _apply_counted(count: int, body: Graph, operands: Values) -> Values:
    init, constants = first_carry(body, operands), operands[len(body.outputs) :]
    return scan_flat(lambda xs, _: (run(body, [*xs, *constants]), []), init, [], count, False)[0]


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """Runs `val = body_fun(val)` while `cond_fun(val)` is true, and returns the last `val`.

    `val` is a tree that keeps its shapes and dtypes. Both functions are traced, so they cannot
    branch on it in Python. Each step sees what earlier ones wrote to cells, and draws its own
    random keys. Both modes of derivative work, for any number of steps: reverse mode keeps at most
    64 carries, and recomputes the others.

    >>> int(xg.while_loop(lambda n: n < 100, lambda n: 3 * n, 1))
    243
    """
    require_function(cond_fun, "while_loop")
    require_function(body_fun, "while_loop")
    with Call((init_val,), owner=(cond_fun, body_fun)) as call:
        carry = _WithTest([], init_val, "while_loop")
        carry.leading = [as_predicate(cond_fun(carry.argument(Carry.first(carry))), _TEST)]
        staged = _staged(_WhileBody(cond_fun, body_fun, carry), carry, UNBOUNDED)
        return call.result(carry.result((_run(staged) if staged else carry.first())[1:]))


class _CountingBody(UserBody):
    """A step that carries whether another follows, and its index."""

    name = "fori_loop"

    def __init__(self, body_fun: Callable[..., Any], carry: Carry, upper: Value) -> None:
        self._body_fun, self._carry, self._upper = body_fun, carry, upper

    def __call__(self, state: Values, slices: Values) -> tuple[Values, Values]:
        _, index, *values = state
        returned = self.observed(self._body_fun, Scalar(index), self._carry.argument(values))
        return [index + 1 < self._upper, index + 1, *self._carry.following(returned, values)], []


def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Any, Any], Any], init_val: Any) -> Any:
    """Runs `val = body_fun(i, val)` for each `i` in `range(lower, upper)`, and returns the last.

    The bounds may be traced. `i` is always traced, and is weakly typed, as a Python int is. `val`
    and derivatives are as in `while_loop`.

    >>> int(xg.fori_loop(1, 5, lambda i, product: product * i, 1))
    24
    """
    require_function(body_fun, "fori_loop")
    with Call((lower, upper, init_val), owner=body_fun) as call:
        first, end = as_integer(lower, "lower"), as_integer(upper, "upper")
        carry = _WithFirst([first < end, first], init_val, "fori_loop")
        is_counted = isinstance(lower, int) and isinstance(upper, int)
        count = max(upper - lower, 0) if is_counted else UNBOUNDED
        if not (staged := _staged(_CountingBody(body_fun, carry, end), carry, count)):
            return call.result(carry.result(carry.first()[2:]))
        is_short = count * bytes_kept(staged.body) <= _MOST_KEPT
        last = _run(staged, partial(_apply_counted, count) if is_short else apply_while)
        return call.result(carry.result(last[2:]))
