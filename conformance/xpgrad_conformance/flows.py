"""xpgrad's control flow, and the same in plain Python, on NumPy's arrays or xpgrad's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import xpgrad as xg
from xpgrad import xp
from xpgrad_conformance.cases import Function


class Flow:
    """The loops and branches that a program is given, and the array namespace `lib`."""

    lib: Any = xp
    cond: Function = staticmethod(xp.cond)
    switch: Function = staticmethod(xp.switch)
    while_loop: Function = staticmethod(xp.while_loop)
    fori_loop: Function = staticmethod(xp.fori_loop)
    scan: Function = staticmethod(xp.scan)
    associative_scan: Function = staticmethod(xp.associative_scan)
    custom_root: Function = staticmethod(xg.custom_root)
    custom_linear_solve: Function = staticmethod(xg.custom_linear_solve)
    vmap: Function = staticmethod(xg.vmap)


class PythonFlow(Flow):
    """Each stacked operand or result is one array, not a tree."""

    def __init__(self, lib: Any) -> None:
        self.lib = lib

    def cond(self, pred: Any, true_fun: Function, false_fun: Function, *operands: Any) -> Any:
        return (true_fun if pred else false_fun)(*operands)

    def switch(self, index: Any, branches: Sequence[Function], *operands: Any) -> Any:
        return branches[int(index)](*operands)

    def while_loop(self, cond_fun: Function, body_fun: Function, val: Any) -> Any:
        while cond_fun(val):
            val = body_fun(val)
        return val

    def fori_loop(self, lower: Any, upper: Any, body_fun: Function, val: Any) -> Any:
        for i in range(int(lower), int(upper)):
            val = body_fun(i, val)
        return val

    def scan(self, f: Function, carry: Any, xs: Any, reverse: bool = False) -> tuple[Any, Any]:
        ys = [None] * len(xs)
        for i in range(len(xs))[:: -1 if reverse else 1]:
            carry, ys[i] = f(carry, xs[i, ...])
        return carry, self.lib.stack(ys)

    def associative_scan(self, fn: Function, elems: Any, reverse: bool = False) -> Any:
        order = -1 if reverse else 1
        prefixes = [elems[::order][:1]]
        for i in range(1, len(elems)):
            prefixes.append(fn(prefixes[-1], elems[::order][i : i + 1]))
        return self.lib.concat(prefixes[::order])

    def custom_root(self, f: Function, initial_guess: Any, solve: Function) -> Any:
        """Derivatives pass through the solver, so they are right if it converges."""
        return solve(f, initial_guess)

    custom_linear_solve = custom_root

    def vmap(self, f: Function) -> Function:
        return lambda *xs: self.lib.stack([f(*(x[i, ...] for x in xs)) for i in range(len(xs[0]))])


TRACED, IN_PYTHON, IN_NUMPY = Flow(), PythonFlow(xp), PythonFlow(np)
