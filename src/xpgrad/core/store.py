"""The `store` primitive, which drops the derivative of a value that is written to a cell.

The stored value is marked with the line of the write, and so is all that is computed from it, since
a derivative that passes through it would be incomplete.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.errors import user_line
from xpgrad.core.primitive import Primitive, innermost
from xpgrad.core.values import PRIMITIVES, Params, Value


class Flow(NamedTuple):
    """How a value depends on what is differentiated. A result has the `max` of its operands'."""

    #: The line of a write that dropped a derivative on the way, if one did.
    dropped_at: str = ""
    #: Whether it carries a derivative itself.
    is_live: bool = False


class _Store(Primitive):
    """The identity, which drops the derivative and notes `line`. No backend ever sees it."""

    computes = False

    def __init__(self) -> None:
        super().__init__("store", lambda x, *, line: (x.shape, x.dtype), lambda lib, x, *, line: x)
        del PRIMITIVES[self.name]

    def __call__(self, *args: Value, **params: Any) -> Value:
        (x,), top = args, innermost(args)
        if top is None or x.trace is None or not dtypes.is_inexact(x.dtype):
            return x
        return top.store(x, params["line"])

    def evaluate(self, args: Sequence[Any], params: Params) -> Any:
        return args[0]


store = _Store()


def stored(value: Value) -> Value:
    """`value` without its derivative, for a write at the user's current line."""
    return value if value.trace is None else store(value, line=user_line())


def restored(value: Value) -> Value:
    """As `stored`, to replay a traced write, whose dropped derivative is already noted."""
    return store(value, line="")
