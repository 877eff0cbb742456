"""The standard's linear algebra, and a few more solvers. Matrices are the last two axes."""

from xpgrad.core.public import publish
from xpgrad.xp._linalg import matmul as matmul, tensordot as tensordot, vecdot as vecdot
from xpgrad.xp._manipulation import matrix_transpose as matrix_transpose
from xpgrad.xp.linalg._factorisations import (
    cholesky as cholesky,
    eig as eig,
    eigh as eigh,
    eigvals as eigvals,
    eigvalsh as eigvalsh,
    qr as qr,
    svd as svd,
    svdvals as svdvals,
)
from xpgrad.xp.linalg._norms import matrix_norm as matrix_norm, vector_norm as vector_norm
from xpgrad.xp.linalg._products import (
    cross as cross,
    diagonal as diagonal,
    outer as outer,
    trace as trace,
)
from xpgrad.xp.linalg._reporting import (
    cholesky_ex as cholesky_ex,
    inv_ex as inv_ex,
    solve_ex as solve_ex,
)
from xpgrad.xp.linalg._solving import (
    det as det,
    inv as inv,
    matrix_power as matrix_power,
    matrix_rank as matrix_rank,
    pinv as pinv,
    slogdet as slogdet,
    solve as solve,
    solve_triangular as solve_triangular,
)

publish(globals())
