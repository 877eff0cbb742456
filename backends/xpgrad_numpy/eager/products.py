"""`prod` and its kin by plain multiplication, unless the processor reports a range error."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from xpgrad.core.backend import Backend, Implementation, Native
from xpgrad.core.values import PRIMITIVES

#: Beyond this exponent every number has overflowed or underflowed.
_FARTHEST = 2**12


# Each of these gets its first operand in a wide dtype.


def _others(x: Native) -> Native:
    zeros = x == 0
    if not zeros.any():
        return np.prod(x, -1, keepdims=True) / x
    return _others(np.where(zeros, 1, x)) * (np.sum(zeros, -1, keepdims=True) == zeros)


def _running_slope(x: Native, direction: Native) -> Native:
    zeros = x == 0
    if not zeros.any():
        return np.cumprod(x, -1) * np.cumsum(direction / x, -1)
    # From the first zero to the second, only the direction of the first counts.
    seen, x = np.cumsum(zeros, -1), np.where(zeros, 1, x)
    before, between = _running_slope(x, direction), _running_slope(x, direction * zeros)
    return before * (seen == 0) + between * (seen == 1)


def _running_gradient(x: Native, weights: Native) -> Native:
    zeros = x == 0
    if not zeros.any():
        return np.cumsum((np.cumprod(x, -1) * weights)[..., ::-1], -1)[..., ::-1] / x
    seen, x = np.cumsum(zeros, -1), np.where(zeros, 1, x)
    before, between = (_running_gradient(x, weights * (seen == count)) for count in (0, 1))
    return np.where(zeros, between, before)


def _tried_first(
    lib: Backend, name: str, plain: Callable[..., Native], count: int
) -> Implementation:
    """`plain` takes `count` operands. Out of range, this falls back on the generic path."""
    careful = partial(PRIMITIVES[name].impl, lib)

    def run(x: Native, *others: Native) -> Native:
        if len(others) >= count or x.dtype.kind not in "fc":
            return careful(x, *others)
        # On most processors a long double has sixteen times the range of exponents.
        for wide in (np.float64, np.longdouble):
            with suppress(FloatingPointError), np.errstate(all="raise"):
                found = plain(x.astype(np.promote_types(x.dtype, wide), copy=False), *others)
                break
        else:
            return careful(x, *others)
        is_finite = np.isfinite(found).all()
        return found.astype(x.dtype, copy=False) if is_finite else careful(x, *others)

    return run


def _ldexp(x: Native, exponent: Native) -> Native:
    return np.ldexp(x, np.minimum(np.maximum(exponent, -_FARTHEST), _FARTHEST).astype(np.int32))


def implementations(lib: Backend) -> dict[str, Implementation]:
    plain: dict[str, tuple[Callable[..., Native], int]] = {
        "product": (partial(np.prod, axis=-1), 1),
        "product_slope": (lambda x, direction: np.sum(_others(x) * direction, -1), 2),
        "product_gradient": (lambda x, weights: _others(x) * weights[..., None], 2),
        "cumulative_prod": (partial(np.cumprod, axis=-1), 1),
        "cumulative_prod_slope": (_running_slope, 2),
        "cumulative_prod_gradient": (_running_gradient, 2),
    }
    return {name: _tried_first(lib, name, *each) for name, each in plain.items()} | {
        "exponent": lambda x: np.where(np.isfinite(x), np.frexp(x)[1], 0).astype(x.dtype),
        "mantissa": lambda x: np.frexp(x)[0],
        "ldexp": _ldexp,
    }
