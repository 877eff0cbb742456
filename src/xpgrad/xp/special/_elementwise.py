"""The special functions that work element by element."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.dtypes import DType
from xpgrad.core.errors import located
from xpgrad.core.values import Value, literal
from xpgrad.ops.elementwise import sigmoid
from xpgrad.ops.movement import cast
from xpgrad.ops.special import (
    bessel,
    beta as complete_beta,
    entropy,
    erf as error,
    gamma as euler,
    incomplete_beta,
    incomplete_gamma,
    zeta,
)
from xpgrad.ops.special.primitive import within
from xpgrad.xp.operands import Operand, broadcast_all, is_weak, promoted, read, result


def real_operands(name: str, *operands: Operand) -> list[Value]:
    values = promoted(name, operands, dtypes.float64)
    if values[0].dtype.kind == "c":
        raise TypeError(located(f"special.{name} takes real numbers, not {values[0].dtype}"))
    return values


def _apply(
    name: str, compute: Callable[..., Value], *operands: Operand, least: DType = dtypes.float64
) -> Array:
    """Computes in `least` or wider. The derivatives do too, and many cancel in float32."""
    values = real_operands(name, *operands)
    dtype = values[0].dtype
    wide = dtypes.promote(dtype, least)
    # A Python number is not rounded to the narrow dtype on the way.
    values = [cast(read(x, wide) if is_weak(x) else v, wide) for x, v in zip(operands, values)]
    return result(cast(compute(*broadcast_all(name, values)), dtype))


def _of_order(op: Callable[..., Value], n: int) -> Callable[[Value], Value]:
    return lambda x: op(literal(n, x.dtype), x)


def erf(x: Operand, /) -> Array:
    """The error function."""
    return _apply("erf", error.erf, x, least=dtypes.float32)


def erfc(x: Operand, /) -> Array:
    """`1 - erf(x)`."""
    return _apply("erfc", error.erfc, x, least=dtypes.float32)


def erfcx(x: Operand, /) -> Array:
    """`exp(x**2) * erfc(x)`."""
    return _apply("erfcx", error.erfcx, x)


def erfinv(y: Operand, /) -> Array:
    """The inverse of `erf`."""
    return _apply("erfinv", error.erfinv, y)


def erfcinv(y: Operand, /) -> Array:
    """The inverse of `erfc`."""
    return _apply("erfcinv", error.erfcinv, y)


def ndtr(x: Operand, /) -> Array:
    """The standard normal distribution function."""
    return _apply("ndtr", error.ndtr, x)


def log_ndtr(x: Operand, /) -> Array:
    """The logarithm of `ndtr`."""
    return _apply("log_ndtr", error.log_ndtr, x)


def ndtri(p: Operand, /) -> Array:
    """The inverse of `ndtr`."""
    return _apply("ndtri", error.ndtri, p)


def gamma(x: Operand, /) -> Array:
    """The gamma function."""
    return _apply("gamma", euler.gamma, x)


def gammaln(x: Operand, /) -> Array:
    """`log(abs(gamma(x)))`."""
    return _apply("gammaln", euler.gammaln, x)


def gammasgn(x: Operand, /) -> Array:
    """The sign of `gamma`."""
    return _apply("gammasgn", euler.gammasgn, x)


def rgamma(x: Operand, /) -> Array:
    """`1 / gamma(x)`, which is zero at the poles."""
    return _apply("rgamma", euler.rgamma, x)


def digamma(x: Operand, /) -> Array:
    """The derivative of `gammaln`."""
    return _apply("digamma", zeta.digamma, x)


def polygamma(n: Operand, x: Operand, /) -> Array:
    """The `n`th derivative of `digamma`."""
    return _apply("polygamma", euler.polygamma, n, x)


def multigammaln(a: Operand, d: int) -> Array:
    """The logarithm of the gamma function in `d` dimensions. NaN unless `a > (d - 1) / 2`."""
    if operator.index(d) < 1:
        raise ValueError(located(f"multigammaln needs at least one dimension, got {d}"))

    def compute(a: Value) -> Value:
        a = within(a > (d - 1) / 2, a)
        others = (euler.gammaln(a - k / 2) for k in range(1, d))
        return sum(others, euler.gammaln(a)) + d * (d - 1) / 4 * math.log(math.pi)

    return _apply("multigammaln", compute, a)


def beta(a: Operand, b: Operand, /) -> Array:
    """`gamma(a) * gamma(b) / gamma(a + b)`."""
    return _apply("beta", complete_beta.beta, a, b)


def betaln(a: Operand, b: Operand, /) -> Array:
    """`log(abs(beta(a, b)))`."""
    return _apply("betaln", complete_beta.betaln, a, b)


def binom(n: Operand, k: Operand, /) -> Array:
    """The binomial coefficient, for real arguments."""
    return _apply("binom", complete_beta.binom, n, k)


def gammainc(a: Operand, x: Operand, /) -> Array:
    """The regularised lower incomplete gamma function."""
    return _apply("gammainc", incomplete_gamma.gammainc, a, x)


def gammaincc(a: Operand, x: Operand, /) -> Array:
    """`1 - gammainc(a, x)`."""
    return _apply("gammaincc", incomplete_gamma.gammaincc, a, x)


def gammaincinv(a: Operand, y: Operand, /) -> Array:
    """The `x` at which `gammainc(a, x)` is `y`."""
    return _apply("gammaincinv", incomplete_gamma.gammaincinv, a, y)


def gammainccinv(a: Operand, y: Operand, /) -> Array:
    """The `x` at which `gammaincc(a, x)` is `y`."""
    return _apply("gammainccinv", incomplete_gamma.gammainccinv, a, y)


def chdtr(df: Operand, x: Operand, /) -> Array:
    """The chi-squared distribution function."""
    return _apply("chdtr", lambda df, x: incomplete_gamma.gammainc(df / 2, x / 2), df, x)


def chdtrc(df: Operand, x: Operand, /) -> Array:
    """`1 - chdtr(df, x)`."""
    return _apply("chdtrc", lambda df, x: incomplete_gamma.gammaincc(df / 2, x / 2), df, x)


def chdtri(df: Operand, p: Operand, /) -> Array:
    """The `x` at which `chdtrc(df, x)` is `p`."""
    return _apply("chdtri", lambda df, p: 2 * incomplete_gamma.gammainccinv(df / 2, p), df, p)


def betainc(a: Operand, b: Operand, x: Operand, /) -> Array:
    """The regularised incomplete beta function."""
    return _apply("betainc", incomplete_beta.betainc, a, b, x)


def betaincc(a: Operand, b: Operand, x: Operand, /) -> Array:
    """`1 - betainc(a, b, x)`."""
    return _apply("betaincc", incomplete_beta.betaincc, a, b, x)


def betaincinv(a: Operand, b: Operand, y: Operand, /) -> Array:
    """The `x` at which `betainc(a, b, x)` is `y`."""
    return _apply("betaincinv", incomplete_beta.betaincinv, a, b, y)


def stdtr(df: Operand, t: Operand, /) -> Array:
    """Student's t distribution function."""
    return _apply("stdtr", incomplete_beta.stdtr, df, t)


def stdtrit(df: Operand, p: Operand, /) -> Array:
    """The `t` at which `stdtr(df, t)` is `p`."""
    return _apply("stdtrit", incomplete_beta.stdtrit, df, p)


def fdtr(dfn: Operand, dfd: Operand, x: Operand, /) -> Array:
    """The F distribution function."""
    return _apply("fdtr", incomplete_beta.fdtr, dfn, dfd, x)


def fdtrc(dfn: Operand, dfd: Operand, x: Operand, /) -> Array:
    """`1 - fdtr(dfn, dfd, x)`."""
    return _apply("fdtrc", incomplete_beta.fdtrc, dfn, dfd, x)


def i0(x: Operand, /) -> Array:
    """The modified Bessel function of the first kind and order zero."""
    return _apply("i0", _of_order(bessel.iv, 0), x)


def i1(x: Operand, /) -> Array:
    """The modified Bessel function of the first kind and order one."""
    return _apply("i1", _of_order(bessel.iv, 1), x)


def i0e(x: Operand, /) -> Array:
    """`exp(-abs(x)) * i0(x)`."""
    return _apply("i0e", _of_order(bessel.ive, 0), x)


def i1e(x: Operand, /) -> Array:
    """`exp(-abs(x)) * i1(x)`."""
    return _apply("i1e", _of_order(bessel.ive, 1), x)


def expit(x: Operand, /) -> Array:
    """`1 / (1 + exp(-x))`."""
    return _apply("expit", sigmoid, x, least=dtypes.float32)


def log_expit(x: Operand, /) -> Array:
    """The logarithm of `expit`."""
    return _apply("log_expit", entropy.log_expit, x, least=dtypes.float32)


def logit(p: Operand, /) -> Array:
    """The inverse of `expit`."""
    return _apply("logit", entropy.logit, p, least=dtypes.float32)


def xlogy(x: Operand, y: Operand, /) -> Array:
    """`x * log(y)`, and zero where `x` is."""
    return _apply("xlogy", entropy.xlogy, x, y, least=dtypes.float32)


def xlog1py(x: Operand, y: Operand, /) -> Array:
    """`x * log1p(y)`, and zero where `x` is."""
    return _apply("xlog1py", entropy.xlog1py, x, y, least=dtypes.float32)


def entr(x: Operand, /) -> Array:
    """`-x * log(x)`: zero at zero, and minus infinity below."""
    return _apply("entr", entropy.entr, x, least=dtypes.float32)


def rel_entr(x: Operand, y: Operand, /) -> Array:
    """`x * log(x / y)`: zero where `x` is, and infinite where either is negative."""
    return _apply("rel_entr", entropy.rel_entr, x, y)


def kl_div(x: Operand, y: Operand, /) -> Array:
    """`rel_entr(x, y) - x + y`."""
    return _apply("kl_div", entropy.kl_div, x, y)
