"""What the normalisations share: a composite whose backward pass keeps one array and sums twice."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from xpgrad.core.composite import Composite
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.values import Derivatives, Flags, Value, Values, literal
from xpgrad.ops.elementwise import absolute, mul_no_nan, select, sqrt
from xpgrad.ops.linear import zeros_like
from xpgrad.ops.movement import part_of
from xpgrad.ops.reduction import Axes, count_over, full_reduced, max_p, spread, sum_p


class Standardized(NamedTuple):
    """An array with a variance of 1, and the statistics that it had."""

    values: Value
    mean: Value
    variance: Value


def _abstract_results(x: Value, *gain: Value, axes: Axes, **_: object) -> list[tuple[Shape, DType]]:
    whole = x.shape, x.dtype
    return [whole, *[sum_p.abstract_eval(x, axes=axes)] * 3, *(whole for _ in gain)]


def _sample(x: Value, axes: Axes) -> Value:
    """A 32nd of many terms, whose mean lies within 6 standard deviations of the mean of all."""
    long = [axis for axis in axes if x.shape[axis] >= 32]
    if count_over(x, axes) < 2**14 or not long:
        return x
    return part_of(x, long[0], range(-(-x.shape[long[0]] // 32)))


def _zoom(x: Value, axes: Axes, eps: Value | float, centered: bool) -> Value | None:
    """A power of two that keeps the squares of `x` in range, or None if it is not looked for.

    It is 1 for ordinary numbers, and for tiny ones that `eps` outweighs. Looking for it would slow
    every layer norm and batch norm, so huge numbers are left to give NaN there.
    """
    step = 2.0 ** (np.finfo(x.dtype).maxexp // 32)
    if centered and not isinstance(eps, Value) and eps >= step**-18:
        return None
    size = max_p(absolute(x.detach()), axes=axes)
    is_tiny = size * size + (eps.detach() if isinstance(eps, Value) else eps) < step**-18
    zoom = select(is_tiny, step**18, literal(1, x.dtype))
    return zoom if centered else select(size > step**12, step**-18, zoom)


def _moments(x: Value, axes: Axes, centered: bool) -> tuple[Value, Value, Value]:
    """The deviations, the mean and the variance."""
    count = count_over(x, axes)
    if not centered:
        variance = sum_p(x * x, axes=axes) * (1 / count)
        return x, zeros_like(variance), variance
    # About a rough mean, both moments keep their digits. That shift cancels out.
    sample = _sample(x.detach(), axes)
    shift = sum_p(sample, axes=axes) * (1 / count_over(sample, axes))
    # Apart from `x - shift` below, so that each has few uses and `jit` materialises neither.
    gaps = spread(shift, x.shape, axes) - x
    first, second = sum_p(gaps, axes=axes), sum_p(gaps * gaps, axes=axes)
    excess = first / count
    variance = (second - first * excess) * (1 / count)
    deviations = (x - spread(shift, x.shape, axes)) + spread(excess, x.shape, axes)
    return deviations, shift - excess, select(variance < 0, 0, variance)


def _standardize(
    x: Value, *gain: Value, axes: Axes, eps: Value | float, centered: bool
) -> list[Value]:
    """The values, the factor that made them so, the mean, the variance, and values times gain."""
    if (zoom := _zoom(x, axes, eps, centered)) is not None:
        x, eps = x * spread(zoom, x.shape, axes), eps * zoom * zoom
    x, mean, variance = _moments(x, axes, centered)
    root = sqrt(select(variance < math.inf, variance + eps, math.nan))  # Or it would give zeros.
    factor = 1 / root
    if x.carries_derivative:  # That of `factor` underflows long before that of the quotient.
        y = x / spread(root, x.shape, axes)
    else:
        y = x * spread(factor, x.shape, axes)
    if zoom is not None:
        factor, mean, variance = factor * zoom, mean / zoom, variance / zoom / zoom
    return [y, factor, mean, variance, *(y * spread(each, y.shape, axes) for each in gain)]


def _standardize_vjp(
    cotangents: Derivatives,
    outs: Values,
    wanted: Flags,
    x: Value,
    *gain: Value,
    axes: Axes,
    eps: float,
    centered: bool,
) -> Derivatives:
    y, factor = outs[:2]
    g, (of_factor, of_mean, of_variance) = cotangents[0] or zeros_like(y), cotangents[1:4]
    of_gain = [each and sum_p(mul_no_nan(each, y), axes=axes) for each in cotangents[4:]]
    last = factor
    if gain and (of_gained := cotangents[4]) is not None:
        if any(cotangents[:4]):
            g = g + mul_no_nan(of_gained, spread(gain[0], y.shape, axes))
        else:  # The gain comes out of both sums, which `jit` then shares with those above.
            g, last = of_gained, mul_no_nan(gain[0], factor)

    def averaged(total: Value) -> Value:
        return spread(total * (1 / count_over(y, axes)), y.shape, axes)

    along = sum_p(mul_no_nan(g, y), axes=axes)
    if of_factor is not None:  # The backward pass is itself being differentiated.
        along = along + mul_no_nan(of_factor, factor)
    if of_variance is not None:
        along = along - 2 * of_variance / (factor * factor)
    across = g - mul_no_nan(y, averaged(along))
    if centered:
        total = sum_p(g, axes=axes)
        across = across - averaged(total if of_mean is None else total - of_mean / factor)
    return [mul_no_nan(across, spread(last, y.shape, axes)), *of_gain]


standardize_p = Composite("standardize", _abstract_results, _standardize, _standardize_vjp)


def standardize(
    x: Value, axes: Axes, eps: Value | float, centered: bool, *gain: Value
) -> Standardized:
    """Over `axes`, `x` less its mean if `centered`, over the root of `eps` plus its mean square.

    The result is multiplied by a `gain`, which has the shape and dtype of the mean.
    """
    if not x.size:
        nothing = full_reduced(x, axes, 0)
        return Standardized(x, nothing, nothing)
    # A traced `eps` cannot be an option of the composite.
    run = _standardize if isinstance(eps, Value) else standardize_p.results
    values, _, mean, variance, *gained = run(x, *gain, axes=axes, eps=eps, centered=centered)
    return Standardized(gained[0] if gain else values, mean, variance)
