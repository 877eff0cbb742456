"""Special functions through SciPy, which loads on first use."""

from __future__ import annotations

import importlib

import numpy as np

from xpgrad.core.backend import Backend, Implementation, Native
from xpgrad.ops.special import bessel, incomplete_beta

_GENERIC = Backend(np, "cpu")


def _scipy(name: str) -> Implementation:
    return lambda *operands: getattr(importlib.import_module("scipy.special"), name)(*operands)


def _ive(n: Native, x: Native) -> Native:
    # SciPy's function for any order is slow, and NaN beyond 1e9.
    if np.all(n == 0) or np.all(n == 1):
        return _scipy("i1e" if np.any(n) else "i0e")(np.broadcast_arrays(n, x)[1])
    return bessel.ive.standard(_GENERIC, n, x)


def _betaincc(a: Native, b: Native, x: Native) -> Native:
    # Near zero, SciPy's own loses digits if both shapes are one half. So does its `stdtr`.
    rest = 1 - _scipy("betainc")(a, b, x)
    return np.where(rest > 0.5, rest, _scipy("betaincc")(a, b, x))


def _betaincinv(a: Native, b: Native, y: Native) -> Native:
    x = _scipy("betaincinv")(a, b, y)
    lost = np.isnan(x) & (y > 0)  # SciPy gives up far out in the tail.
    if np.any(lost):
        operands = a, b, np.where(lost, y, np.nan)
        return np.where(lost, incomplete_beta.betaincinv_p.standard(_GENERIC, *operands), x)
    return x


def _stdtrit(df: Native, p: Native) -> Native:
    # Some releases of SciPy give plus infinity at zero, and a little off zero at the median.
    exact = [(p == 0) & (df > 0), (p == 0.5) & (df > 0)]
    return np.select(exact, [-np.inf, 0.0], _scipy("stdtrit")(df, p))


#: Not `betaln`: for one large argument, SciPy's loses digits that other devices keep.
_AS_THEY_ARE = (
    *("erf", "erfc", "erfcx", "erfinv", "erfcinv"),
    *("gamma", "gammaln", "digamma", "zeta"),
    *("gammainc", "gammaincc", "gammaincinv", "gammainccinv"),
    "betainc",
)

IMPLEMENTATIONS: dict[str, Implementation] = {
    **{name: _scipy(name) for name in _AS_THEY_ARE},
    "betaincc": _betaincc,
    "betaincinv": _betaincinv,
    "ive": _ive,
    "stdtrit": _stdtrit,
}
