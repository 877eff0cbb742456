"""Which public functions a debugging hook sees as one operation, though they run several.

The others are one primitive of their own name, or only move elements. Elementwise formulas are
marked by the factories in `_elementwise.py`, since other functions call them directly.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from xpgrad.core.hooks import operation
from xpgrad.core.methods import ArrayMethods
from xpgrad.xp import _dispatch, fft, linalg, special

_COMPOUND = {
    *("allclose", "diff", "dot", "einsum", "inner", "isclose", "linspace", "mean", "prod", "std"),
    *("tensordot", "var", "vdot", "vecdot"),
}
#: In `fft`, `linalg` and `special`, every function is compound but these.
_SIMPLE = {"diagonal", "fftfreq", "fftshift", "ifftshift", "matmul", "matrix_transpose", "rfftfreq"}
#: In `special`, every function is pointwise but these.
_REDUCING = {"log_softmax", "logsumexp", "softmax"}


def install(namespace: dict[str, Any]) -> None:
    """Wraps them in `xp`, in its submodules, among `Array`'s methods and for NumPy's dispatch."""

    @functools.cache  # So that a function with two names stays one object.
    def wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__
        return operation(function, pointwise=hasattr(special, name) and name not in _REDUCING)

    for module in (fft, linalg, special):
        for name in set(vars(module)["__all__"]) - _SIMPLE:
            setattr(module, name, wrapped(getattr(module, name)))
    for name in _COMPOUND:
        if name in namespace:
            namespace[name] = wrapped(namespace[name])
        if hasattr(ArrayMethods, name):
            setattr(ArrayMethods, name, wrapped(getattr(ArrayMethods, name)))
        if name in _dispatch.OWN:
            _dispatch.FUNCTIONS[name] = wrapped(_dispatch.FUNCTIONS[name])
