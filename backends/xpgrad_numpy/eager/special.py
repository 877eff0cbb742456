"""Special functions through SciPy, which loads on first use."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial

import numpy as np

from xpgrad.core.backend import Backend, Implementation, Native
from xpgrad.ops.special import bessel, gamma, incomplete_beta, incomplete_gamma
from xpgrad.ops.special.primitive import Special

_GENERIC = Backend(np, "cpu")
#: Up to here, the generic incomplete beta function is quick and keeps nine digits.
_MOST_SHAPE = 1e6
#: For a larger shape, SciPy cuts short its series for the lower tail of the gamma distribution.
_LONG_SERIES = 1e5


def _scipy(name: str) -> Implementation:
    return lambda *operands: getattr(importlib.import_module("scipy.special"), name)(*operands)


def _ive(n: Native, x: Native) -> Native:
    # SciPy's function for any order is slow, and NaN beyond 1e9.
    if np.all(n == 0) or np.all(n == 1):
        return _scipy("i1e" if np.any(n) else "i0e")(np.broadcast_arrays(n, x)[1])
    return bessel.ive.impl(_GENERIC, n, x)


def _again(op: Special, lost: Native, found: Native, *operands: Native) -> Native:
    """`found`, recomputed by the generic algorithm where `lost` says that SciPy is inaccurate."""
    if not np.any(lost):
        return found
    redone = np.array(found)
    redone[lost] = op.impl(_GENERIC, *(x[lost] for x in np.broadcast_arrays(*operands)))
    return redone


def _bisected(
    is_beyond: Callable[..., Native], end: float, lost: Native, found: Native, *operands: Native
) -> Native:
    """`found`, with the least x up to `end` that `is_beyond(x, *operands)` where it is `lost`."""
    if not np.any(lost):
        return found
    operands = tuple(x[lost] for x in np.broadcast_arrays(*operands))
    # Positive floats are in the order of their bits.
    low, high = (np.full(len(operands[0]), x).view(np.int64) for x in (0.0, end))
    while np.any(high - low > 1):
        middle = low + (high - low) // 2
        beyond = is_beyond(middle.view(np.float64), *operands)
        low, high = np.where(beyond, low, middle), np.where(beyond, middle, high)
    redone = np.array(found)
    redone[lost] = high.view(np.float64)
    return redone


def _gammaln(x: Native) -> Native:
    # SciPy's overflows at a subnormal number.
    return _again(gamma.gammaln, (np.abs(x) < 1e-300) & (x != 0), _scipy("gammaln")(x), x)


def _gamma_tail(op: Special, a: Native, x: Native) -> Native:
    lost = (a > _LONG_SERIES) & (x < a - 4 * np.sqrt(a))
    return _again(op, lost, _scipy(op.name)(a, x), a, x)


def _gamma_root(name: str, upper: bool, a: Native, p: Native) -> Native:
    def is_beyond(x: Native, a: Native, chance: Native) -> Native:
        return _gamma_tail(incomplete_gamma.gammainc, a, x) >= chance

    lower = 1 - p if upper else p
    lost = (a > _LONG_SERIES) & (lower > 0) & (lower < 1e-4)
    return _bisected(is_beyond, np.inf, lost, _scipy(name)(a, p), a, lower)


def _betainc(a: Native, b: Native, x: Native) -> Native:
    y = _scipy("betainc")(a, b, x)
    lost = (y < 1e-250) & (x > 0) & (a + b < _MOST_SHAPE)  # A power underflows on the way.
    return _again(incomplete_beta.betainc, lost, y, a, b, x)


def _betaincc(a: Native, b: Native, x: Native) -> Native:
    # Near zero, SciPy's own loses digits if both shapes are one half. So does its `stdtr`.
    rest = 1 - _scipy("betainc")(a, b, x)
    return np.where(rest > 0.5, rest, _scipy("betaincc")(a, b, x))


def _is_beyond_quantile(x: Native, a: Native, b: Native, y: Native) -> Native:
    beyond, upper = _betainc(a, b, x) >= y, y > 0.99
    beyond[upper] = _betaincc(a[upper], b[upper], x[upper]) <= 1 - y[upper]
    return beyond


def _betaincinv(a: Native, b: Native, y: Native) -> Native:
    x = _scipy("betaincinv")(a, b, y)
    # Far out in the tail SciPy gives up, or goes astray.
    lost = (np.isnan(x) | ((y < 1e-15) & (a + b < _MOST_SHAPE))) & (y > 0)
    x = _again(incomplete_beta.betaincinv_p, lost, x, a, b, y)
    # With a large shape it may be off by any factor, so there it is checked.
    lost = np.array((a + b > 1e3) & (x > 1e-300) & (y < 1))
    if np.any(lost):
        root, *given = (each[lost] for each in np.broadcast_arrays(x, a, b, y))
        below, above = root * (1 - 1e-12), np.minimum(root * (1 + 1e-12), 1)
        lost[lost] = _is_beyond_quantile(below, *given) | ~_is_beyond_quantile(above, *given)
    return _bisected(_is_beyond_quantile, 1.0, lost, x, a, b, y)


def _stdtrit(df: Native, p: Native) -> Native:
    # Some releases of SciPy give plus infinity at zero, and a little off zero at the median.
    exact = [(p == 0) & (df > 0), (p == 0.5) & (df > 0)]
    t = np.select(exact, [-np.inf, 0.0], _scipy("stdtrit")(df, p))
    # Far out in a tail, SciPy's is off by any factor, or has the wrong sign.
    lost = (p > 0) & (p < 1) & (df > 0) & (((p < 1e-100) & (df < 1e3)) | ~(np.abs(t) < 1e10))
    return _again(incomplete_beta.stdtrit, lost, t, df, p)


#: Not `betaln`: for one large argument, SciPy's loses digits that other devices keep.
_AS_THEY_ARE = (
    *("erf", "erfc", "erfcx", "erfinv", "erfcinv"),
    *("gamma", "digamma", "zeta"),
)

IMPLEMENTATIONS: dict[str, Implementation] = {
    **{name: _scipy(name) for name in _AS_THEY_ARE},
    "betainc": _betainc,
    "betaincc": _betaincc,
    "betaincinv": _betaincinv,
    "gammainc": partial(_gamma_tail, incomplete_gamma.gammainc),
    "gammaincc": partial(_gamma_tail, incomplete_gamma.gammaincc),
    "gammaincinv": partial(_gamma_root, "gammaincinv", False),
    "gammainccinv": partial(_gamma_root, "gammainccinv", True),
    "gammaln": _gammaln,
    "ive": _ive,
    "stdtrit": _stdtrit,
}
