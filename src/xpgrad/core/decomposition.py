"""Defining a primitive by other primitives, where no transform is to look inside."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xpgrad.core.backend import Backend, Native
from xpgrad.core.devices import served_by
from xpgrad.core.primitive import unstaged
from xpgrad.core.values import Concrete, Value


@dataclass(frozen=True)
class Decomposition:
    """The `impl` of a primitive that has all its own rules, as a function of values.

    Unlike that of a composite, it need not have a derivative: only the compiler sees its steps.
    """

    function: Callable[..., Value]

    def __call__(self, lib: Backend, *operands: Native, **params: Any) -> Native:
        device = served_by(lib)
        values = [Concrete(x, *lib.describe(x), device) for x in operands]
        with unstaged():  # A trace may be asking for the numbers of one of its nodes.
            return self.function(*values, **params).concrete("Evaluating a primitive").data
