"""A small library for chains of masses and springs, written for the array API standard."""

from __future__ import annotations

from typing import Any

from array_api_compat import array_namespace, device


def stiffness_matrix(springs: Any) -> Any:
    """For unit masses in a row between two walls. There is one spring more than masses."""
    xp, count = array_namespace(springs), springs.shape[0] - 1
    matrix = xp.zeros((count, count), dtype=springs.dtype, device=device(springs))
    for n in range(count):
        matrix[n, n] = springs[n] + springs[n + 1]
        if n:
            matrix[n, n - 1] = matrix[n - 1, n] = -springs[n]
    return matrix


def frequencies(springs: Any) -> Any:
    """The chain's natural angular frequencies, lowest first."""
    xp = array_namespace(springs)
    return xp.sqrt(xp.linalg.eigvalsh(stiffness_matrix(springs)))
