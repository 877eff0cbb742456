"""Linear systems, inverses, determinants and rank."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.core.values import Value, literal
from xpgrad.ops.complex_parts import conj
from xpgrad.ops.complexes import magnitude
from xpgrad.ops.determinants import det_p, slogdet_p
from xpgrad.ops.elementwise import select
from xpgrad.ops.exponents import inverse_unit
from xpgrad.ops.linalg import transposed
from xpgrad.ops.matrices import (
    any_last,
    by_column,
    by_matrix,
    columns,
    diagonal,
    double_of,
    height,
    identity_like,
    identity_where,
    is_finite,
    max_last,
    repeated,
    screened,
    stand_in,
    sum_last,
    undefined,
)
from xpgrad.ops.movement import cast, inverse, permute, reshape, transfer
from xpgrad.ops.pseudoinverse import pinv_p
from xpgrad.ops.solving import is_singular, refuse, solve_and_judge, solve_p, solve_triangular_p
from xpgrad.xp._linalg import matmul
from xpgrad.xp.linalg._factorisations import singular_values
from xpgrad.xp.linalg._operands import Matrices, require_matrices
from xpgrad.xp.operands import (
    Operand,
    array,
    checked_broadcast,
    common_shape,
    on_one_device,
    promoted,
    read,
    result,
)


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


class System:
    """`a @ x == b`, with the same leading axes on both sides and at least one column in `b`."""

    def __init__(self, name: str, x1: Operand, x2: Operand) -> None:
        a, b = promoted(name, (x1, x2), at_least=dtypes.float64)
        device = solve_p.place([a, b], {})
        self.matrices = m = Matrices(name, result(transfer(a, device)), square=True)
        if not b.ndim or b.shape[-min(b.ndim, 2)] != m.rows:
            raise ValueError(located(f"{name} cannot solve the shapes {a.shape} and {b.shape}"))
        batch = common_shape(name, [m.batch, b.shape[:-2]])
        self._shape = (*batch, *b.shape[-2:])
        b = cast(transfer(b, m.value.device), m.dtype)
        b = repeated(reshape(b, (m.rows, 1)) if b.ndim == 1 else b, batch)
        # One matrix is factorised once, with all its right-hand sides as columns.
        self._order = range(b.ndim) if m.batch else (len(batch), *range(len(batch)), b.ndim - 1)
        self._sides = b = permute(b, self._order)
        self.a = repeated(m.value, batch) if m.batch else m.value
        self.b = b if m.batch else reshape(b, (m.rows, math.prod(b.shape[1:])))

    def result(self, x: Value) -> Array:
        if x.size:  # How far an infinity spreads in a column depends on the algorithm.
            bad = any_last(transposed(~is_finite(self.b)))
            x = undefined(by_column(bad, x.shape), x)
        return self.arranged(x)

    def arranged(self, x: Value) -> Array:
        """A solution in the shape and dtype that the caller expects."""
        x = permute(reshape(x, self._sides.shape), inverse(self._order))
        return self.matrices.result(reshape(x, self._shape))


def _solved(name: str, a: Value, b: Value) -> Value:
    if not a.size:
        return b
    a, bad = screened(a)
    x, singular = solve_and_judge(a, b)
    refuse(singular, f"{name} got a singular matrix")
    return undefined(bad, x)


def solve(x1: Operand, x2: Operand, /) -> Array:
    """The `x` with `x1 @ x == x2`, where `x2` is one vector or a stack of matrices.

    Raises `LinAlgError` if a matrix is singular.
    """
    system = System("solve", x1, x2)
    return system.result(_solved("solve", system.a, system.b))


def solve_triangular(
    a: Operand,
    b: Operand,
    /,
    *,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    """`solve`, from the upper or `lower` triangle of `a` alone, as SciPy has it.

    `trans` is 0 or "N" for `a` itself, 1 or "T" for its transpose, and 2 or "C" for its adjoint.
    Raises `LinAlgError` for a zero on the diagonal, which `unit_diagonal` takes to be ones.
    """
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(located(f"solve_triangular takes trans 'N', 'T' or 'C', got {trans!r}"))
    system = System("solve_triangular", a, b)
    matrix, lower = system.a, bool(lower)
    if not matrix.size:
        return system.result(system.b)
    if trans not in (0, "N"):
        matrix, lower = transposed(conj(matrix) if trans in (2, "C") else matrix), not lower
    depth = -height(matrix) if lower else height(matrix)
    matrix, bad = screened(select(depth >= int(bool(unit_diagonal)), matrix, identity_like(matrix)))
    refuse(any_last(diagonal(matrix.detach()).eq(0)), "solve_triangular got a singular matrix")
    x = system.b
    if x.size:
        x = undefined(bad, solve_triangular_p(matrix, x, lower=lower))
    return system.result(x)


def _inverse(name: str, x: Operand) -> Array:
    m = Matrices(name, x, square=True)
    return m.result(_solved(name, m.value, identity_like(m.value)))


def inv(x: Operand, /) -> Array:
    """The inverse. Raises `LinAlgError` if a matrix is singular."""
    return _inverse("inv", x)


def matrix_power(x: Operand, n: int, /) -> Array:
    """The product of `n` copies of `x`, or of `-n` copies of its inverse."""
    base, n = array(x), operator.index(n)
    require_matrices("matrix_power", base.shape, square=True)
    if not n:
        return Array(identity_like(base._read()))
    # Computed in double precision: each product magnifies the errors of the one before.
    own = base.dtype if n > 0 else dtypes.with_weak(base.dtype, dtypes.float64)
    base = Array(cast(base._read(), double_of(own) if dtypes.is_inexact(own) else own))
    if n < 0:
        base = _inverse("matrix_power", base)
    power = base
    for bit in f"{abs(n):b}"[1:]:
        power = matmul(power, power)
        if bit == "1":
            power = matmul(power, base)
    return Array(cast(power._read(), own))


def det(x: Operand, /) -> Array:
    """The determinant. Its derivatives hold at singular matrices too."""
    m = Matrices("det", x, square=True)
    if m.is_empty:
        return m.result(m.constant(1))
    # A cofactor may overflow single precision before it is multiplied by its cotangent.
    (found,) = det_p.results(cast(m.value, double_of(m.dtype)))
    return m.result(m.rounded(found))


def slogdet(x: Operand, /) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its modulus: 0 and -inf if singular."""
    m = Matrices("slogdet", x, square=True)
    if m.is_empty:
        return SlogdetResult(m.result(m.constant(1)), m.result(m.constant(0, dtype=m.real_dtype)))
    a, bad = screened(m.value)
    singular = is_singular(a)

    def unless_singular(x: Value, instead: float) -> Array:
        return m.result(undefined(bad, stand_in(singular, literal(instead, x.dtype), x)))

    sign, logarithm = slogdet_p.results(identity_where(singular, a))
    return SlogdetResult(unless_singular(sign, 0), unless_singular(logarithm, -math.inf))


def _cutoff(name: str, m: Matrices, rtol: Operand) -> Value:
    """For each matrix, the relative size up to which a singular value counts as zero."""
    if rtol is None:
        rtol = max(m.rows, m.columns) * float(np.finfo(m.dtype).eps)
    given = read(rtol).detach()
    if given.dtype.kind == "c":
        raise TypeError(located(f"{name} needs a real rtol, got {given.dtype}"))
    on_one_device(name, (), [m.value, given])
    return checked_broadcast(name, transfer(cast(given, m.real_dtype), m.value.device), m.batch)


def pinv(x: Operand, /, *, rtol: Operand = None) -> Array:
    """The pseudo-inverse, without the singular values up to `rtol` times the largest.

    The derivative is that at constant rank.
    """
    m = Matrices("pinv", x)
    cutoff = _cutoff("pinv", m, rtol)
    if m.is_empty:
        return m.result(transposed(m.value))
    a, bad = screened(m.tall(m.value))
    a, cutoff = (cast(x, double_of(x.dtype)) for x in (a, cutoff))
    # The derivative is made of squares of the result, which could leave the range.
    factor = cast(inverse_unit(max_last(magnitude(a.detach()), 2)), a.dtype)
    # In double precision, the default cutoff of single precision drops more than rounding noise.
    truncates = rtol is not None or a.dtype is not m.dtype
    (found,) = pinv_p.results(a * by_matrix(factor, a.shape), cutoff, truncates=truncates)
    found = m.rounded(found * by_matrix(factor, found.shape))
    return m.result(undefined(bad, m.tall(found)))


def matrix_rank(x: Operand, /, *, rtol: Operand = None) -> Array:
    """How many singular values exceed `rtol` times the largest.

    An integer cannot be NaN, so it raises `LinAlgError` for a matrix that is not finite.
    """
    m = Matrices("matrix_rank", Array(array(x)._read().detach()))
    cutoff = _cutoff("matrix_rank", m, rtol)
    if m.is_empty:
        return Array(m.constant(0, dtype=dtypes.int64))
    s = singular_values(m)
    largest = reshape(columns(s, range(1)), m.batch)
    refuse(largest.ne(largest), "matrix_rank got a matrix that is not finite")
    return Array(sum_last(cast(s > by_matrix(largest * cutoff, s.shape), dtypes.int64)))
