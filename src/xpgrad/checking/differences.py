"""Judging the reference gradient against finite differences, in random directions."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from xpgrad.checking.reference import Reference
from xpgrad.checking.rounding import narrowest
from xpgrad.core import dtypes
from xpgrad.core.backend import Native
from xpgrad.graph import Node

#: A disagreement counts if it is this many times what the differences are unsure by.
_CLEARLY = 10
#: The work of a function so large that a step of the usual size crosses kinks.
_LARGE = 2e7
#: The work that may go into judging each variable alone, and into finding the wrong ones.
_ONE_BY_ONE, _NARROWING = 3e8, 4e9


class _Scheme(NamedTuple):
    #: Relative steps, the likeliest to serve first. A smaller one may clear a kink nearby, and a
    #: larger one may rise above cancellation.
    steps: tuple[float, ...]
    tolerance: float
    rounding: float


#: Central differences in float64 are good to about 1e-9 at the first step.
_USUAL = _Scheme((1e-6, 1e-8, 1e-4), 1e-6, 16 * math.ulp(1.0))
_AMONG_KINKS = _USUAL._replace(steps=(1e-8, 1e-6, 1e-4))
#: For opaque code that cannot be widened.
_IN_FLOAT32 = _Scheme((4e-3, 1e-3, 2e-2), 1e-3, 2.0**-23)


class Verdict(NamedTuple):
    #: None if the differences cannot tell.
    ok: bool | None
    error: float = math.inf
    #: Whether the steps moved the value too little to show above rounding.
    faint: bool = False
    #: What it leaves unjudged.
    caveat: str = ""


def _reach(x: Native, least: float = 0) -> Native:
    """The size of each element, unless it is unusually small or below `least`."""
    size = np.abs(x if np.isfinite(x).all() else np.nan_to_num(x, nan=0, posinf=0, neginf=0))
    return np.maximum(size, max((size.mean() if x.size else 0) / 10 or 0.1, least))


def _direction(rng: np.random.Generator, x: Native, least: float = 0) -> Native:
    weights = rng.uniform(-1, 1, x.shape)
    weights = weights + np.copysign(0.5, weights)
    if x.dtype.kind == "c":
        weights = weights * np.exp(1j * rng.uniform(0, np.pi, x.shape))
    return weights * _reach(x, least)


def _norm(x: Native) -> float:
    return float(np.linalg.norm(np.ravel(x)))


class _Point:
    """The function around one point, and the gradients that are claimed there."""

    def __init__(self, reference: Reference, point: Sequence[Native], outcome: Sequence[Native]):
        self._point, self._gradients = point, outcome[len(outcome) - len(point) :]
        self.middle, self._value = reference.near(point)
        self._is_large = reference.work > _LARGE
        opaque = [x for node in reference.graph.nodes for x in _opaque_parts(node)]
        self._scheme = _AMONG_KINKS if self._is_large else _USUAL
        if narrowest(opaque) is not dtypes.float64:
            self._scheme = _IN_FLOAT32
        self.evaluations = 0

    def weight(self, index: int) -> float:
        """How much one variable is claimed to move the value."""
        return _norm(self._gradients[index] * _reach(self._point[index]))

    def _at(self, step: float, direction: dict[int, Native]) -> float:
        self.evaluations += 1
        point = enumerate(self._point)
        try:
            return self._value([x + step * direction[n] if n in direction else x for n, x in point])
        except (IndexError, ValueError):  # The step left the function's domain.
            return math.nan

    def _along(self, direction: dict[int, Native]) -> Verdict:
        steps, tolerance, rounding = self._scheme
        pairs = [(self._gradients[n], d) for n, d in direction.items()]
        claimed = sum(float(np.vdot(g, d).real) for g, d in pairs)
        size = math.hypot(*(_norm(g * d) for g, d in pairs))
        least, slopes, bends = rounding * abs(self.middle), [], []
        verdict = Verdict(None)
        for step in steps:
            ahead, behind = self._at(step, direction), self._at(-step, direction)
            slope, bend = (
                (ahead - behind) / (2 * step),
                abs(ahead - 2 * self.middle + behind) / step,
            )
            if not math.isfinite(slope):
                continue
            scale, noise = max(size, abs(slope)), least / step
            # Zero, as far as can be seen. A gradient that is merely drowned by the value is not.
            is_flat = size <= least and step == steps[-1]
            # A kink within the step tilts the slope by no more than it bends the line.
            tilt = bend if self._is_large and bend <= scale / 1000 else 0
            is_close = abs(slope - claimed) <= tolerance * scale + noise + tilt
            if is_close and math.isfinite(scale) and (noise <= scale / 1000 or is_flat):
                return Verdict(True, 0 if is_flat else abs(slope - claimed) / (scale or 1), is_flat)
            slopes.append(slope)
            bends.append(bend + noise)
            if len(slopes) > 1:
                verdict = _disagreement(slopes, bends, claimed, size, 1000 * least / max(steps))
                if verdict.ok is False and self._is_large:
                    break
        return verdict

    def judge(self, group: Sequence[int], tries: int = 3) -> Verdict:
        """Kinks may cancel along one direction and pass for a wrong rule, but not along several."""
        rng, undecided = np.random.default_rng(group), 0

        def along(least: float) -> Verdict:
            return self._along({n: _direction(rng, self._point[n], least) for n in group})

        for _ in range(min(tries, 2) if self._is_large else tries):
            verdict = along(0)
            if verdict.faint:  # Steps in proportion to a tiny variable would pass any gradient.
                wider = along(1)
                verdict = verdict if wider.ok is None else wider
            undecided += verdict.ok is None
            if verdict.ok or (undecided and not self._is_large):
                break
        return verdict


def _opaque_parts(node: Node) -> Iterator[Node]:
    """The operands and results of callbacks that stay as narrow as they are."""
    if node.name == "item" and node.args[0].name == "callback":
        yield from (node, *node.args[0].args)


def _disagreement(
    slopes: Sequence[float], bends: Sequence[float], claimed: float, size: float, visible: float
) -> Verdict:
    """Whether slopes that differ from the one claimed agree well enough to refute it."""
    best = int(np.argmin(bends))
    unsure = bends[best] + min(abs(slopes[best] - s) for n, s in enumerate(slopes) if n != best)
    off = abs(slopes[best] - claimed) if math.isfinite(claimed) else math.inf
    scale = max(abs(slopes[best]), size if math.isfinite(claimed) else 0)
    is_clear = off > _CLEARLY * unsure and (math.isfinite(off) or _CLEARLY * unsure <= scale)
    return Verdict(
        False if is_clear else None, off / (scale or 1), scale < visible and not is_clear
    )


class Differences:
    """A large model's variables move together, so a few runs judge them all."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._here = _Point(reference, reference.point, reference.exact)

    @cached_property
    def _nearby(self) -> _Point:
        rng = np.random.default_rng(0)
        point = [np.asarray(x + 1e-3 * _direction(rng, x)) for x in self._reference.point]
        return _Point(self._reference, point, self._reference.outcome(point))

    def _groups(self, indices: Sequence[int]) -> list[list[int]]:
        """Each holds variables of like weight, so that none is drowned by the others."""
        if len(indices) * self._reference.work <= _ONE_BY_ONE:
            return [[n] for n in indices]
        weights = {n: self._here.weight(n) for n in indices}
        top = max((w for w in weights.values() if math.isfinite(w)), default=0)

        def rank(n: int) -> int:
            if not 0 < weights[n] < math.inf:
                return -1 if weights[n] else 6
            return min(int(math.log(top / weights[n], 100)), 6)

        return [list(group) for _, group in itertools.groupby(sorted(indices, key=rank), rank)]

    def _judge(self, group: Sequence[int], tries: int) -> Verdict:
        verdict = self._here.judge(group, tries)
        if verdict.ok is not None:
            return verdict
        with contextlib.suppress(IndexError, ValueError):  # Nearby may be out of the domain.
            if (verdict := self._nearby.judge(group, tries)).ok is not None:
                return verdict._replace(caveat="there is a kink here, so a point nearby was judged")
        return Verdict(None, caveat="the function is too rough here, or is lost in rounding")

    def verdicts(self) -> Iterator[tuple[Sequence[int], Verdict]]:
        """On each group of variables. One that does not pass is halved, while work allows."""
        indices = [n for n, x in enumerate(self._reference.point) if x.size]
        if not math.isfinite(self._here.middle):
            yield indices, Verdict(None, caveat="the value is not finite")
            return
        pending = deque((group, 3) for group in self._groups(indices))
        while pending:
            group, tries = pending.popleft()
            with np.errstate(all="ignore"):
                verdict = self._judge(group, tries)
            promised = self._here.evaluations + 4 * (len(pending) + 2)
            if verdict.ok or len(group) == 1 or promised * self._reference.work > _NARROWING:
                yield group, verdict
            else:  # A fault that is established needs only to be placed.
                half, tries = len(group) // 2, 1 if verdict.ok is False else tries
                pending += [(group[:half], tries), (group[half:], tries)]
