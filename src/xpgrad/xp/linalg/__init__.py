"""The standard's linear algebra, and `solve_triangular`. Matrices are the last two axes."""

from xpgrad.core.public import publish
from xpgrad.xp._linalg import matmul, tensordot, vecdot
from xpgrad.xp._manipulation import matrix_transpose
from xpgrad.xp.linalg._factorisations import (
    cholesky,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    qr,
    svd,
    svdvals,
)
from xpgrad.xp.linalg._norms import matrix_norm, vector_norm
from xpgrad.xp.linalg._products import cross, diagonal, outer, trace
from xpgrad.xp.linalg._solving import (
    det,
    inv,
    matrix_power,
    matrix_rank,
    pinv,
    slogdet,
    solve,
    solve_triangular,
)

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

publish(globals())
