"""Linear and bilinear maps."""

from __future__ import annotations

from typing import Any

from xpgrad import xp
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.errors import located
from xpgrad.nn.functional.operands import on_device_of


@entry
def linear(input: Any, weight: Any, bias: Any = None) -> Array:
    """`input @ weight.mT + bias`."""
    x = xp.asarray(input)
    w = on_device_of("linear", x, "a weight", weight)
    if not w.ndim:
        raise ValueError(located("linear needs a weight of shape (out, in) or (in,), got ()"))
    if x.shape[-1:] != w.shape[-1:]:
        problem = f"linear needs {w.shape[-1]} features in the last axis, got {x.shape}"
        raise ValueError(located(problem))
    out = x @ (w if w.ndim == 1 else w.mT)
    return xp.asarray(out if bias is None else out + bias)


@entry
def bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Array:
    """`input1 @ weight[k] @ input2 + bias[k]` for each output `k`."""
    a = xp.asarray(input1)
    b = on_device_of("bilinear", a, "another", input2)
    w = on_device_of("bilinear", a, "a weight", weight)
    if w.ndim != 3 or a.shape[:-1] != b.shape[:-1] or a.shape[-1:] + b.shape[-1:] != w.shape[1:]:
        problem = (
            "bilinear needs the shapes (..., m), (..., n) and a weight of (k, m, n), "
            f"got {a.shape}, {b.shape} and {w.shape}"
        )
        raise ValueError(located(problem))
    outputs, first, second = w.shape
    halfway = linear(b, xp.reshape(w, (outputs * first, second)))
    forms = xp.reshape(halfway, (*a.shape[:-1], outputs, first)) * a[..., None, :]
    return xp.sum(forms, axis=-1) if bias is None else xp.sum(forms, axis=-1) + bias
