"""`xg.precision`: what it rounds, and what it must leave alone."""

from __future__ import annotations

from typing import Any

import numpy as np

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad_conformance.cases import Function, Record, case, fact
from xpgrad_conformance.inputs import exact

#: Either half precision rounds it to 1, and float32 holds it.
FINE = 1 + 2.0**-12
DIAGONAL, IDENTITY = (exact(np.eye(2) * scale, "float32") for scale in (FINE, 1))


def _giving(name: str, f: Function, full: float, mixed: float) -> Record:
    """`f` of the two matrices gives a multiple of the identity: `mixed` in half precision."""

    def within(mode: str, a: Any, b: Any) -> Any:
        with xg.precision(mode):
            return xp.reshape(f(a, b), (2, 2))

    factors = {"float32": full, "bfloat16": mixed, "float16": mixed}
    cases = [
        case(mode, mode, DIAGONAL, IDENTITY).gives(np.eye(2) * factor).value_only()
        for mode, factor in factors.items()
    ]
    return fact(f"precision-{name}", within, *cases)


RECORDS = [
    _giving("linear", nn.linear, FINE, 1),
    _giving("gradient", lambda a, b: xg.grad(lambda x: xp.sum((x @ a) * b))(b), FINE, 1),
    _giving("convolution", lambda a, b: nn.conv1d(a, b[..., None]), FINE, 1),
    _giving("attention", lambda a, b: nn.scaled_dot_product_attention(256 * b, b, a), FINE, 1),
    _giving("matrix_power", lambda a, b: xp.linalg.matrix_power(a, 2), FINE**2, FINE**2),
]
