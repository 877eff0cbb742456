"""Sorting the large rows and columns of a matrix first, before a solver gets it.

Householder reflections work from the top left corner. If the elements fall off from there, small
eigenvalues and singular values keep their relative accuracy. In another order they are accurate
only relative to the largest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from xpgrad.core.backend import Native

#: From matrices to their values, or to their values and vectors in the order of the standard.
Solver: TypeAlias = Callable[[Native], Sequence[Native]]


def _rows(xp: Any, a: Native, order: Native) -> Native:
    return xp.take_along_axis(a, order[..., :, None], axis=-2)


def _columns(xp: Any, a: Native, order: Native) -> Native:
    return xp.take_along_axis(a, order[..., None, :], axis=-1)


def graded_eig(xp: Any, solver: Solver, a: Native) -> tuple[Native, ...]:
    order = xp.argsort(-xp.abs(xp.linalg.diagonal(a)), axis=-1, stable=True)
    values, *vectors = solver(_columns(xp, _rows(xp, a, order), order))
    return (values, *(_rows(xp, v, xp.argsort(order, axis=-1)) for v in vectors))


def graded_svd(xp: Any, solver: Solver, a: Native) -> tuple[Native, ...]:
    sizes = xp.abs(a)
    rows, columns = (xp.argsort(-xp.max(sizes, axis=n), axis=-1, stable=True) for n in (-1, -2))
    found = solver(_columns(xp, _rows(xp, a, rows), columns))
    if len(found) == 1:
        return tuple(found)
    u, s, vh = found
    rows, columns = (xp.argsort(order, axis=-1) for order in (rows, columns))
    return _rows(xp, u, rows), s, _columns(xp, vh, columns)
