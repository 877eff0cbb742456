"""Special functions through CuPy.

The rest take the generic path, which builds on these: CuPy lacks `betaincc`, `stdtr` and
`stdtrit`, and its `i0e` and `i1e` overflow.
"""

from __future__ import annotations

import importlib
import math

import cupy

from xpgrad.core.backend import Implementation, Native


def _cupyx(name: str) -> Implementation:
    def run(*operands: Native) -> Native:
        result = getattr(importlib.import_module("cupyx.scipy.special"), name)(*operands)
        if len(operands) > 1:  # Some test one operand for an edge before they look at the other.
            for x in operands:
                result = cupy.where(cupy.isnan(x), math.nan, result)
        return result

    return run


IMPLEMENTATIONS: dict[str, Implementation] = {
    name: _cupyx(name)
    for name in (
        *("erf", "erfc", "erfcx", "erfinv", "erfcinv"),
        *("gammaln", "digamma", "zeta"),
        *("gammainc", "gammaincc", "gammaincinv", "gammainccinv"),
        *("betainc", "betaincinv"),
    )
}
