"""Errors in units in the last place of the true result, and how many of those are allowed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import xpgrad as xg
from xpgrad.core import dtypes
from xpgrad.core.boundary import entry
from xpgrad.core.devices import resolve
from xpgrad_conformance.accuracy.computing import computed
from xpgrad_conformance.accuracy.oracle import By, Oracle
from xpgrad_conformance.accuracy.points import Format
from xpgrad_conformance.inputs import Host
from xpgrad_conformance.problems import Problem

#: Up to this condition number a point is well-conditioned: a change in the last place of the
#: operands moves the result by at most 16 ulps.
WELL_CONDITIONED = 8
#: By order. Half precision is computed in float32, so little more than its rounding is left.
_LIMITS = {2: (1, 2, 16), 4: (16, 16, 64)}


class Miss(NamedTuple):
    """An error in ulps, and the number of the point that has it."""

    ulps: float
    point: int


def errors(oracle: Oracle, by: By, got: Host) -> Host:
    """For each point. One beyond the range of the dtype has none if `got` is not finite."""
    form, want = oracle.form, oracle.rounded[by]
    with np.errstate(all="ignore"):
        ulps: Host = np.abs(got - want - oracle.rest[by]) / form.ulp(want)
    ulps[np.isnan(ulps) | ~np.isfinite(got)] = math.inf
    # Subnormals may be flushed to zero, or have lost their digits on the way.
    ulps[(np.abs(want) < form.least) & (np.abs(got) <= 2 * form.least)] = 0
    # A derivative is made from those of lower order, so their overflow may show in it.
    lower = [oracle.rounded[each] for each in oracle.orders if each == by or len(each) < len(by)]
    ulps[(np.max(np.abs(lower), axis=0) > form.max * (1 - form.eps)) & ~np.isfinite(got)] = 0
    # Beside a value this far out, the oracle has not resolved the derivatives.
    ulps[np.isinf(oracle.rounded[()]) & bool(by)] = 0
    return ulps


def _largest_first(ulps: Host, above: float) -> Iterator[Miss]:
    for index in np.argsort(-ulps, kind="stable")[: np.count_nonzero(ulps > above)]:
        yield Miss(float(ulps[index]), int(index))


def _is_at_the_ends(oracle: Oracle, by: By) -> Host:
    """Where a step on the way to a result may be subnormal, though the result is not."""
    margin = 1 if oracle.form.dtype is dtypes.float16 else 2**20
    low, high = oracle.form.least * margin, oracle.form.max / margin
    sizes = np.abs([oracle.rounded[by], *oracle.operands])
    return np.asarray(((sizes > 0) & (sizes < low)).any(axis=0) | (sizes[1:] > high).any(axis=0))


def _magnification(oracle: Oracle, by: By, point: int) -> float:
    """How many times the usual error a point may have, for being ill-conditioned."""
    return max(1, oracle.condition(point, by) / WELL_CONDITIONED)


def worst(oracle: Oracle, by: By, got: Host) -> float:
    """The largest error of a normal result, each over its magnification.

    The very ends of the range are left out, so that it is fair to libraries that flush subnormals.
    """
    size, found = np.abs(oracle.rounded[by]), 0.0
    is_normal = (oracle.form.tiny <= size) & (size <= oracle.form.max)
    counts = is_normal & ~_is_at_the_ends(oracle, by)
    for ulps, point in _largest_first(np.where(counts, errors(oracle, by, got), 0), 0):
        if ulps <= found:
            break
        if not oracle.is_kink(point, by):
            found = max(found, ulps / _magnification(oracle, by, point))
    return found


def _is_excused(oracle: Oracle, by: By, miss: Miss, limit: float) -> bool:
    is_forgiving = not oracle.sweep.is_unconditional
    if is_forgiving and miss.ulps <= limit * _magnification(oracle, by, miss.point):
        return True
    return oracle.is_kink(miss.point, by)


def _flushes(device: str, form: Format) -> bool:
    """Whether its eager operations flush subnormals to zero, as CuPy's do in float32."""
    least = xg.to_device(np.full(1, form.tiny, form.dtype), device)
    return not xg.to_numpy(entry(lambda x: x * 0.5)(least)).any()


def _passes(oracle: Oracle, is_compiled: bool) -> int:
    """Most of the time goes to compiling and to slow functions, so those are spared some modes."""
    is_slow = oracle.sweep.share < 1
    if is_compiled:
        return 1 if is_slow or dtypes.is_half(oracle.form.dtype) else 2
    return 2 if is_slow else 3


def problems(oracle: Oracle, device: str) -> Iterator[Problem]:
    """For each result that passes its limit, the point where it is furthest off."""
    dtype = oracle.form.dtype
    limits = oracle.sweep.limits if dtype is dtypes.float64 else _LIMITS[dtype.itemsize]
    # Without a compiler, `jit` only replays the eager operations.
    has_compiler = hasattr(resolve(device).backend, "compile")
    flushes = _flushes(device, oracle.form)
    for prefix in ("", "jit ")[: 1 + has_compiler]:
        for way, by, got in computed(oracle, device, bool(prefix), _passes(oracle, bool(prefix))):
            limit = limits[len(by)]
            is_unsure = _is_at_the_ends(oracle, by) & (flushes and not prefix)
            misses = _largest_first(np.where(is_unsure, 0, errors(oracle, by, got)), limit)
            if miss := next((x for x in misses if not _is_excused(oracle, by, x, limit)), None):
                ulps, n = miss
                at = ", ".join(repr(float(x[n])) for x in oracle.operands)
                which = f"by operands {list(by)} " if by and len(oracle.operands) > 1 else ""
                found = f"got {float(got[n])!r} for {float(oracle.rounded[by][n])!r}"
                message = f"{which}at {at}: {found}, off by {ulps:.3g} ulps where {limit} may be"
                yield Problem(prefix + way, message)
