"""The one hook through which debugging tools intercept a thread's operations.

A tool subclasses `Hook` and installs it with `scoped(hook=...)`. `detect_nonfinite` and `xg.check`
do so. While there is a hook, jitted functions run op by op.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec, TypeAlias, TypeVar

from xpgrad.core.context import context
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import Concrete, Params, Value, Values

P = ParamSpec("P")
R = TypeVar("R")

#: An edge of the tape: an earlier entry, and the pullback to it. For a primitive with several
#: results, the cotangent is a dict of them by position.
Edge: TypeAlias = tuple[int, Callable[[Any], Any]]


class Hook:
    #: Whether it is running an operation. The parts of that operation are not intercepted.
    is_busy = False

    def run_primitive(self, op: Primitive, args: Values, params: Params) -> Value:
        """Returns `op(*args, **params)`, which it has to call while `is_busy`."""
        raise NotImplementedError

    def run_function(
        self, name: str, pointwise: bool, function: Callable[..., R], /, *args: Any, **kwargs: Any
    ) -> R:
        """Calls a function that counts as one operation."""
        return function(*args, **kwargs)

    def wrap_edges(self, level: int, entry: int, edges: Sequence[Edge]) -> Sequence[Edge]:
        """Returns the edges to record for a new entry of the tape at `level`."""
        return edges

    def accumulating(self, pullback: Callable[[Any], Any]) -> AbstractContextManager[None]:
        """The block in which the tape adds a result of `pullback` to earlier cotangents."""
        return nullcontext()

    def note_literal(self, number: complex, value: Concrete) -> None:
        """Called when a Python number has been rounded to the operand `value`."""


def as_operation(
    function: Callable[P, R], name: str = "", pointwise: bool = False
) -> Callable[P, R]:
    """Has this thread's present hook, if any, see a call of `function` as one operation."""
    hook = context.hook
    if hook is None or hook.is_busy:
        return function
    return functools.partial(hook.run_function, name or function.__name__, pointwise, function)


def operation(function: Callable[P, R], name: str = "", pointwise: bool = False) -> Callable[P, R]:
    """Wraps `function` so that each call of it is one operation, whichever hook is then set."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if context.hook is None:
            return function(*args, **kwargs)
        return as_operation(function, name, pointwise)(*args, **kwargs)

    return wrapper
