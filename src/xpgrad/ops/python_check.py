"""The check that an operator on traced Python numbers would not have raised in Python."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from xpgrad.core.backend import Backend, Native
from xpgrad.core.errors import TraceError
from xpgrad.core.primitive import Primitive

#: Where IEEE arithmetic gives an infinity or a NaN, these raise or change type. With their signs.
PARTIAL_OPERATORS: dict[Callable[..., Any], str] = {
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.pow: "**",
    operator.lshift: "<<",
    operator.rshift: ">>",
}


def _run_in_python(
    lib: Backend, a: Native, b: Native, *, function: Callable[..., Any], gives: type, line: str
) -> Native:
    first, second = a.item(), b.item()
    try:
        result = function(first, second)
    except (ArithmeticError, ValueError) as error:
        problem = f"{first} {PARTIAL_OPERATORS[function]} {second}: {error.args[-1]} ({line})."
        raise type(error)(problem) from None
    if type(result) is not gives:
        raise TraceError(
            f"In Python, {first} to the power of {second} is {result}, but jit traced it as a "
            f"{gives.__name__} ({line}).\nUse xp.pow, or compute it outside the jitted function."
        )
    return a


python_check_p = Primitive(
    "python_check", lambda a, b, **params: (a.shape, a.dtype), _run_in_python
)
python_check_p.can_raise = True
