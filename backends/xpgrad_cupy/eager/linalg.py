"""Linear algebra, where CuPy differs from NumPy or beats the generic path."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import cupyx
import numpy as np
from array_api_compat import cupy as namespace

from xpgrad.core.backend import Implementation, Native
from xpgrad.ops.grading import Solver, graded_eig, graded_svd


def _in_double(routine: Callable[[Native], Any], a: Native) -> Any:
    """As on the generic path. CuPy reports a failure of cuSOLVER only when it is asked to."""
    wide = a.astype(np.promote_types(a.dtype, np.float64), order="C")
    with cupyx.errstate(linalg="raise"):
        return routine(wide)


def _is_graded(stack: Native) -> Native:
    """For each matrix, whether a row or a column is far smaller than the largest, yet not zero."""
    sizes = cupy.abs(stack)
    lines = cupy.concatenate([sizes.max(axis=1), sizes.max(axis=2)], axis=1)
    return ((lines > 0) & (lines < 2.0**-16 * lines.max(axis=1, keepdims=True))).any(axis=1)


def _batched(routine: Callable[[Native], Any], a: Native) -> list[Native]:
    """Runs `routine` on a stack, and again on each matrix for which that is not enough.

    cuSOLVER uses Jacobi's method for a stack, and a better one for a single matrix. Jacobi's gives
    up sooner, and stops before the small values of a graded matrix have converged.
    """
    if a.ndim == 2:
        return list(routine(a))
    stack = a.reshape(-1, *a.shape[-2:])
    try:
        results = list(routine(stack))
    except np.linalg.LinAlgError:
        results = [cupy.stack(parts) for parts in zip(*map(routine, stack))]
    else:
        for n in cupy.flatnonzero(_is_graded(stack)).tolist():
            for result, part in zip(results, routine(stack[n])):
                result[n] = part
    return [x.reshape(a.shape[:-2] + x.shape[1:]) for x in results]


def _spectral(
    graded: Callable[..., tuple[Native, ...]], routine: Solver, values_at: int = 0
) -> Implementation:
    """Scales a matrix to about one first, as LAPACK does and cuSOLVER may not."""

    def run(a: Native) -> tuple[Native, ...]:
        largest = cupy.abs(a).max(axis=(-2, -1), keepdims=True)
        # A power of two changes no digit.
        unit = cupy.exp2(cupy.clip(cupy.floor(cupy.log2(largest)), -500, 500))
        results = list(graded(namespace, partial(_batched, routine), a / unit))
        results[values_at] = results[values_at] * unit[..., 0]
        return tuple(x.astype(x.dtype, order="C", copy=False) for x in results)

    return partial(_in_double, run)


def _svd(a: Native) -> tuple[Native, ...]:
    u, s, vh = cupy.linalg.svd(a, full_matrices=False)
    # Jacobi's method finds `u` by normalising columns, and at low rank some of those vanish.
    if a.ndim > 2 and not cupy.allclose(u.conj().swapaxes(-2, -1) @ u, cupy.eye(s.shape[-1])):
        raise np.linalg.LinAlgError("The singular vectors are not orthonormal")
    return u, s, vh


def _cholesky(a: Native) -> tuple[Native]:
    try:
        return (_in_double(cupy.linalg.cholesky, a).astype(a.dtype, order="C"),)
    except np.linalg.LinAlgError:  # It does not tell which matrix failed, so halve the stack.
        stack = a.reshape(-1, *a.shape[-2:])
    if len(stack) == 1:
        return (cupy.full(a.shape, np.nan, a.dtype),)
    halves = stack[: len(stack) // 2], stack[len(stack) // 2 :]
    return (cupy.concatenate([_cholesky(half)[0] for half in halves]).reshape(a.shape),)


def _solve_triangular(a: Native, b: Native, *, lower: bool) -> Native:
    from cupyx.scipy.linalg import solve_triangular

    return solve_triangular(a, b, lower=lower) if b.size else b


IMPLEMENTATIONS: dict[str, Implementation] = {
    "cholesky": _cholesky,
    "eig": _spectral(graded_eig, cupy.linalg.eig),
    "eigh": _spectral(graded_eig, cupy.linalg.eigh),
    "eigvalsh": _spectral(graded_eig, lambda a: [cupy.linalg.eigvalsh(a)]),
    "solve_triangular": _solve_triangular,
    "stand_in": cupy.where,
    "stand_in_if_used": cupy.where,
    "svd": _spectral(graded_svd, _svd, values_at=1),
    "svdvals": _spectral(graded_svd, lambda a: [cupy.linalg.svd(a, compute_uv=False)]),
}
