"""Judging the reference gradient against finite differences, in random directions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xpgrad.checking.reference import Reference
from xpgrad.core.backend import Native

#: Relative steps, the likeliest to serve first. A smaller one may clear a kink nearby, and a
#: larger one may rise above cancellation.
_STEPS = (1e-6, 1e-8, 1e-4)
#: Central differences in float64 are good to about 1e-9 at the first step.
_TOLERANCE = 1e-6
_ROUNDING = 16 * math.ulp(1.0)
#: A disagreement counts if it is this many times what the differences are unsure by.
_CLEARLY = 10


class Verdict(NamedTuple):
    #: None if the differences cannot tell.
    ok: bool | None
    error: float = math.inf
    #: Whether the steps moved the value too little to show above rounding.
    faint: bool = False


def _direction(rng: np.random.Generator, x: Native, least: float = 0) -> Native:
    """Random, in proportion to each element unless it is unusually small or below `least`."""
    size = np.abs(np.nan_to_num(x, nan=0, posinf=0, neginf=0))
    typical = size.mean() or 1.0
    weights = rng.uniform(0.5, 1.5, x.shape) * rng.choice([-1, 1], x.shape)
    if x.dtype.kind == "c":
        weights = weights * np.exp(1j * rng.uniform(0, np.pi, x.shape))
    return weights * np.maximum(size, max(typical / 10, least))


def _along(
    reference: Reference, point: Sequence[Native], index: int, direction: Native, gradient: Native
) -> Verdict:
    def at(step: float) -> float:
        return reference.value(
            [*point[:index], point[index] + step * direction, *point[index + 1 :]]
        )

    claimed, size = (
        float(np.vdot(gradient, direction).real),
        float(np.linalg.norm((gradient * direction).ravel())),
    )
    middle, slopes, bends = at(0), [], []
    for step in _STEPS:
        ahead, behind = at(step), at(-step)
        slope = (ahead - behind) / (2 * step)
        if not math.isfinite(slope):
            continue
        scale, noise = max(size, abs(slope)), _ROUNDING * abs(middle) / step
        # Zero, as far as can be seen. A gradient that is merely drowned by the value is not.
        is_flat = size <= _ROUNDING * abs(middle) and step == _STEPS[-1]
        if abs(slope - claimed) <= _TOLERANCE * scale + noise and (
            noise <= scale / 1000 or is_flat
        ):
            return Verdict(True, 0.0 if is_flat else abs(slope - claimed) / (scale or 1), is_flat)
        slopes.append(slope)
        bends.append(abs(ahead - 2 * middle + behind) / step + noise)
    if len(slopes) < 2:
        return Verdict(None)
    best = int(np.argmin(bends))
    unsure = bends[best] + min(abs(slopes[best] - s) for n, s in enumerate(slopes) if n != best)
    off = abs(slopes[best] - claimed) if math.isfinite(claimed) else math.inf
    scale = max(abs(slopes[best]), size if math.isfinite(claimed) else 0)
    is_clear = off > _CLEARLY * unsure and (math.isfinite(off) or _CLEARLY * unsure <= scale)
    is_faint = scale < 1000 * _ROUNDING * abs(middle) / max(_STEPS)
    return Verdict(False if is_clear else None, off / (scale or 1), is_faint and not is_clear)


def _at(reference: Reference, point: Sequence[Native], index: int, gradient: Native) -> Verdict:
    """Kinks may cancel out along one direction and pass for a wrong rule, but not along three."""
    rng, x = np.random.default_rng(index), point[index]
    for _ in range(3):
        verdict = _along(reference, point, index, _direction(rng, x), gradient)
        if verdict.faint:  # Steps in proportion to a tiny variable would pass any gradient.
            wider = _along(reference, point, index, _direction(rng, x, least=1), gradient)
            verdict = verdict if wider.ok is None else wider
        if verdict.ok is not False:
            break
    return verdict


def judge(reference: Reference, index: int) -> tuple[Verdict, str]:
    """The verdict on the gradient by one variable, and what it leaves unjudged, if anything."""
    name, point = reference.names[index], reference.point
    with np.errstate(all="ignore"):
        if not math.isfinite(reference.value(point)):
            return Verdict(None), "the value is not finite"
        verdict = _at(reference, point, index, reference.exact[name])
        if verdict.ok is not None:
            return verdict, ""
        rng = np.random.default_rng(0)
        nearby = [x + 1e-3 * _direction(rng, x) for x in point]
        verdict = _at(reference, nearby, index, reference.outcome(nearby)[name])
    if verdict.ok is None:
        return verdict, "the function is not smooth enough here, or is lost in rounding"
    return verdict, "there is a kink at this very point, so a point nearby was judged instead"
