"""Linear algebra, where CuPy differs from NumPy or beats the generic path."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cupy
import cupyx
import numpy as np

from xpgrad.core.backend import Implementation, Native


def _in_double(routine: Callable[[Native], tuple[Native, ...]]) -> Implementation:
    """As on the generic path. CuPy reports a failure of cuSOLVER only when it is asked to."""

    def run(a: Native) -> tuple[Native, ...]:
        wide = a.astype(np.promote_types(a.dtype, np.float64), order="C")
        with cupyx.errstate(linalg="raise"):
            results = routine(wide)
        real = np.finfo(a.dtype).dtype
        own = {"f": real, "c": np.promote_types(real, np.complex64)}
        return tuple(x.astype(own[x.dtype.kind], order="C") for x in results)

    return run


def _persistently(routine: Callable[[Native], Any], a: Native) -> list[Native]:
    """A stack goes to Jacobi's method, which gives up sooner than that for a single matrix."""
    try:
        return list(routine(a))
    except np.linalg.LinAlgError:
        if a.ndim == 2:
            raise
    each = [routine(matrix) for matrix in a.reshape(-1, *a.shape[-2:])]
    return [cupy.stack(parts).reshape(a.shape[:-2] + parts[0].shape) for parts in zip(*each)]


def _spectral(routine: Callable[[Native], Any], values_at: int = 0) -> Implementation:
    """LAPACK brings a matrix near to one before it iterates, and cuSOLVER may not."""

    def run(a: Native) -> tuple[Native, ...]:
        largest = cupy.abs(a).max(axis=(-2, -1), keepdims=True)
        # A power of two changes no digit.
        unit = cupy.exp2(cupy.clip(cupy.floor(cupy.log2(largest)), -500, 500))
        results = _persistently(routine, a / unit)
        results[values_at] = results[values_at] * unit[..., 0]
        return tuple(results)

    return _in_double(run)


def _svd(a: Native) -> tuple[Native, ...]:
    u, s, vh = cupy.linalg.svd(a, full_matrices=False)
    # Jacobi's method finds `u` by normalising columns, and at low rank some of those vanish.
    if a.ndim > 2 and not cupy.allclose(u.conj().swapaxes(-2, -1) @ u, cupy.eye(s.shape[-1])):
        raise np.linalg.LinAlgError("The singular vectors are not orthonormal")
    return u, s, vh


def _cholesky(a: Native) -> tuple[Native]:
    try:
        return (cupy.linalg.cholesky(a),)
    except np.linalg.LinAlgError:  # The caller raises, whichever matrix it was.
        return (cupy.full_like(a, np.nan),)


def _solve_triangular(a: Native, b: Native, *, lower: bool) -> Native:
    from cupyx.scipy.linalg import solve_triangular

    return solve_triangular(a, b, lower=lower) if b.size else b


IMPLEMENTATIONS: dict[str, Implementation] = {
    "cholesky": _in_double(_cholesky),
    "eig": _spectral(cupy.linalg.eig),
    "eigh": _spectral(cupy.linalg.eigh),
    "eigvalsh": _spectral(lambda a: [cupy.linalg.eigvalsh(a)]),
    "solve_triangular": _solve_triangular,
    "stand_in": cupy.where,
    "svd": _spectral(_svd, values_at=1),
    "svdvals": _spectral(lambda a: [cupy.linalg.svd(a, compute_uv=False)]),
}
