"""Solvers that report the failure of a matrix, and never raise."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.values import Value, literal
from xpgrad.ops.elementwise import select
from xpgrad.ops.linalg import adjoint, transposed
from xpgrad.ops.matrices import (
    any_last,
    by_column,
    by_matrix,
    identity_like,
    is_finite,
    screened,
    stand_in_if_used,
    undefined_if_used,
)
from xpgrad.ops.movement import broadcast, cast
from xpgrad.ops.solving import cholesky_p, is_indefinite, is_singular, solve_p
from xpgrad.xp.linalg._operands import Matrices, hermitian
from xpgrad.xp.linalg._solving import System
from xpgrad.xp.operands import Operand


class ResultAndInfo(NamedTuple):
    result: Array
    info: Array


def _info(m: Matrices, a: Value, fails: Callable[[Value], Value]) -> Value:
    if m.is_empty:
        return m.constant(0, dtype=dtypes.int32)
    a, is_not_finite = screened(a.detach())
    return select(is_not_finite, 2, cast(fails(a), dtypes.int32))


def _finite(x: Value) -> Value:
    """`x`, with zero for each element that is not finite."""
    return stand_in_if_used(~is_finite(x), literal(0, x.dtype), x)


def _harmless(failed: Value, a: Value) -> Value:
    """`a` with the identity for each matrix that `failed`, so that zero cotangents stay zero.

    Derivatives still pass, so that the NaN of a result that is used reaches its matrix.
    """
    clean = _finite(a)
    return select(by_matrix(failed, a.shape), identity_like(a) + (clean - clean.detach()), a)


def _spoiled(failed: Value, x: Value) -> Value:
    return undefined_if_used(by_matrix(failed, x.shape), x)


def cholesky_ex(x: Operand, /, *, upper: bool = False) -> ResultAndInfo:
    """`cholesky`, with an int32 `info` for each matrix in place of an error.

    `info` is 0 for success, 1 if the matrix is not positive definite, and 2 if it is not finite.
    The factor of such a matrix is NaN. It reaches no gradient unless it is used.

    >>> xp.linalg.cholesky_ex(xp.asarray([[[4.0]], [[-4.0]]])).info.tolist()
    [0, 1]
    """
    m = Matrices("cholesky_ex", x, square=True)
    a = hermitian(adjoint(m.value) if upper else m.value)
    info = _info(m, a, lambda a: is_indefinite(a, *cholesky_p.results(a)))
    if a.size:
        (factor,) = cholesky_p.results(_harmless(info > 0, a))
        a = _spoiled(info > 0, adjoint(factor) if upper else factor)
    return ResultAndInfo(m.result(a), Array(info))


def solve_ex(x1: Operand, x2: Operand, /) -> ResultAndInfo:
    """`solve`, with an int32 `info` for each matrix of `x1` in place of an error.

    `info` is 0 for success, 1 if the matrix is singular, and 2 if it is not finite. The solution
    for such a matrix is NaN. It reaches no gradient unless it is used.

    >>> x, info = xp.linalg.solve_ex(xp.asarray([[[2.0]], [[0.0]]]), xp.asarray([1.0]))
    >>> x.tolist(), info.tolist()
    ([[0.5], [nan]], [0, 1])
    """
    system = System("solve_ex", x1, x2)
    info, x = _info(system.matrices, system.matrices.value, is_singular), system.b
    if x.size:
        failed = broadcast(info > 0, system.a.shape[:-2])
        bad_columns = by_column(any_last(transposed(~is_finite(x))), x.shape)
        x = solve_p(_harmless(failed, system.a), _finite(x))
        x = undefined_if_used(by_matrix(failed, x.shape) | bad_columns, x)
    return ResultAndInfo(system.arranged(x), Array(info))


def inv_ex(x: Operand, /) -> ResultAndInfo:
    """`inv`, with an `info` for each matrix in place of an error, as `solve_ex` has it.

    >>> xp.linalg.inv_ex(xp.ones((2, 2))).info.tolist()
    1
    """
    m = Matrices("inv_ex", x, square=True)
    info, a = _info(m, m.value, is_singular), m.value
    if a.size:
        a = _spoiled(info > 0, solve_p(_harmless(info > 0, a), identity_like(a)))
    return ResultAndInfo(m.result(a), Array(info))
