"""What xpgrad gives for a sweep: the value, and each derivative in both modes.

The points are laid out once for each variable, and in each copy only that variable has a tangent.
So one pass gives every derivative, and the function is compiled once.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import xpgrad as xg
from xpgrad.core.boundary import entry
from xpgrad_conformance.accuracy.oracle import By, Oracle
from xpgrad_conformance.accuracy.sweeps import Sweep
from xpgrad_conformance.inputs import Host
from xpgrad_conformance.problems import fetched


def _derivatives(
    sweep: Sweep, passes: int, ones: Any, operands: Sequence[Any], tangents: Sequence[Any]
) -> dict[str, Sequence[Any]]:
    """The first pass is in reverse mode. The second and third differentiate it, in each mode."""

    def function(*variables: Any) -> Any:
        replaced = dict(zip(sweep.variables, variables))
        return sweep.function(*(replaced.get(n, x) for n, x in enumerate(operands)))

    def with_gradient(*variables: Any) -> tuple[Any, Any]:
        value, pullback = xg.vjp(function, *variables)
        return value, tuple(pullback(ones))

    variables = [operands[n] for n in sweep.variables]
    if passes == 1:
        value, gradient = with_gradient(*variables)
        return {"value": [value], "reverse": gradient}
    (value, gradient), (slope, second) = xg.jvp(with_gradient, variables, tangents)
    found = {"value": [value], "forward": [slope], "reverse": gradient}
    found["forward over reverse"] = second
    if passes == 3:
        _, pullback = xg.vjp(lambda *xs: with_gradient(*xs)[1], *variables)
        found["reverse over reverse"] = pullback(tuple(tangents))
    return found


def computed(
    oracle: Oracle, device: str, is_compiled: bool, passes: int = 3
) -> list[tuple[str, By, Host]]:
    """Each result at the points of `oracle`, in float64, after the way in which it was computed."""
    dtype, variables = oracle.form.dtype, oracle.sweep.variables
    count = len(oracle.operands[0])
    padded = -(-count // 32) * 32  # A loop of whole vectors has no remainder to compile.
    operands = [
        np.tile(np.resize(x, padded), len(variables)).astype(dtype) for x in oracle.operands
    ]
    tangents = list(np.eye(len(variables)).repeat(padded, axis=1).astype(dtype))
    ones = np.ones_like(operands[0])
    function = (xg.jit if is_compiled else entry)(partial(_derivatives, oracle.sweep, passes))
    results: list[tuple[str, By, Host]] = []
    for way, outs in function(*xg.to_device((ones, operands, tangents), device)).items():
        for i, out in zip(variables, fetched(list(outs), [ones] * len(outs), device)):
            for j, copy in zip(variables, np.split(out.astype(np.float64), len(variables))):
                by = {"value": (), "forward": (j,), "reverse": (i,)}.get(way, sorted((i, j)))
                if "forward" in way or len(by) == 2 or j == variables[0]:
                    results.append((way, tuple(by), copy[:count]))
    return results
