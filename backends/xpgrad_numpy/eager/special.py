"""Special functions through SciPy, which loads on first use."""

from __future__ import annotations

import importlib

import numpy as np

from xpgrad.core.backend import Backend, Implementation, Native
from xpgrad.ops.special import bessel, gamma, incomplete_beta
from xpgrad.ops.special.primitive import Special

_GENERIC = Backend(np, "cpu")
#: Up to here, the generic incomplete beta function is quick and keeps nine digits.
_MOST_SHAPE = 1e6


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


def _gammaln(x: Native) -> Native:
    # SciPy's overflows at a subnormal number.
    return _again(gamma.gammaln, (np.abs(x) < 1e-300) & (x != 0), _scipy("gammaln")(x), x)


def _betainc(a: Native, b: Native, x: Native) -> Native:
    y = _scipy("betainc")(a, b, x)
    lost = (y < 1e-250) & (x > 0) & (a + b < _MOST_SHAPE)  # A power underflows on the way.
    return _again(incomplete_beta.betainc, lost, y, a, b, x)


def _betaincc(a: Native, b: Native, x: Native) -> Native:
    # Near zero, SciPy's own loses digits if both shapes are one half. So does its `stdtr`.
    rest = 1 - _scipy("betainc")(a, b, x)
    return np.where(rest > 0.5, rest, _scipy("betaincc")(a, b, x))


def _betaincinv(a: Native, b: Native, y: Native) -> Native:
    x = _scipy("betaincinv")(a, b, y)
    # Far out in the tail SciPy gives up, or goes astray.
    lost = (np.isnan(x) | ((y < 1e-15) & (a + b < _MOST_SHAPE))) & (y > 0)
    return _again(incomplete_beta.betaincinv_p, lost, x, a, b, y)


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
    *("gammainc", "gammaincc", "gammaincinv", "gammainccinv"),
)

IMPLEMENTATIONS: dict[str, Implementation] = {
    **{name: _scipy(name) for name in _AS_THEY_ARE},
    "betainc": _betainc,
    "betaincc": _betaincc,
    "betaincinv": _betaincinv,
    "gammaln": _gammaln,
    "ive": _ive,
    "stdtrit": _stdtrit,
}
