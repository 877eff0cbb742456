"""Linear algebra and Fourier transforms, where NumPy and SciPy beat the generic path."""

from __future__ import annotations

import numpy as np

from xpgrad.core.backend import Implementation, Native

#: Up to this size, a stack of triangles goes faster a row at a time than a matrix at a time.
_SMALL = 8


def _substitute(a: Native, b: Native, lower: bool) -> Native:
    x, size = np.array(b), a.shape[-1]
    for row in range(size) if lower else reversed(range(size)):
        known, this = slice(0, row) if lower else slice(row + 1, size), slice(row, row + 1)
        x[..., this, :] -= a[..., this, known] @ x[..., known, :]
        x[..., this, :] /= a[..., this, this]
    return x


def _solve_triangular(a: Native, b: Native, *, lower: bool) -> Native:
    if a.shape[-1] <= _SMALL:
        return _substitute(a, b, lower)
    from scipy.linalg.blas import get_blas_funcs

    trsm, x = get_blas_funcs("trsm", dtype=b.dtype), np.empty(b.shape, b.dtype)
    for index in np.ndindex(a.shape[:-2]):
        # BLAS reads rows as columns, so the transposed system needs no copies.
        x[index] = trsm(1, a[index].T, b[index].T, side=1, lower=not lower).T
    return x


IMPLEMENTATIONS: dict[str, Implementation] = {
    "irfft": lambda x, *, axis, size: np.fft.irfft(x, size, axis, norm="forward"),
    "solve_triangular": _solve_triangular,
}
