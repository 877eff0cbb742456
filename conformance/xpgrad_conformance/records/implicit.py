"""Roots and linear solves, whose solvers have no derivative, against closed forms."""

from __future__ import annotations

from typing import Any

import numpy as np

import xpgrad as xg
from xpgrad import xp
from xpgrad_conformance.cases import case, large, record
from xpgrad_conformance.inputs import plane, real, single


def _smoothed(x: Any) -> Any:
    return 3 * x + xp.roll(x, 1)


def _exponential(a: Any) -> Any:
    """The elements of its equation are coupled, and its Jacobian is not symmetric."""

    def f(x: Any) -> Any:
        return _smoothed(xp.log(x) - a)

    return xg.custom_root(f, a, lambda f, guess: xp.exp(xg.stop_gradient(guess)))


def _rank_one_solve(u: Any, b: Any) -> Any:
    """Solves with the identity plus a matrix whose columns are all `u`."""

    def solve(matvec: Any, b: Any) -> Any:
        return xg.stop_gradient(b - u * xp.sum(b) / (1 + xp.sum(u)))

    def transpose_solve(vecmat: Any, b: Any) -> Any:
        return xg.stop_gradient(b - xp.sum(u * b) / (1 + xp.sum(u)))

    return xg.custom_linear_solve(lambda x: x + u * xp.sum(x), b, solve, transpose_solve)


RECORDS = [
    record(
        "xp.custom_root",
        [
            case("dense", real(3, -1, 1)),
            case("complex", plane(2, -1, 1)).lightly(),
            large("krylov", single(520, -1, 1)),
        ],
        np.exp,
        _exponential,
    ),
    record(
        "xp.custom_linear_solve",
        [
            case("real", real(3, 0, 1), real(3)),
            case("complex", plane(3, 0, 1), plane(3)).lightly(),
        ],
        lambda u, b: np.linalg.solve(np.eye(len(u)) + u[:, None], b),
        _rank_one_solve,
    ),
]
