"""Checks the reference gradient against finite differences, in random directions."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.backend import Native
from xpgrad.core.forks import cached_property
from xpgrad.debug.check.function import generator
from xpgrad.debug.check.recording import keeps_precision
from xpgrad.debug.check.reference import Reference
from xpgrad.debug.check.rounding import narrowest, rounding_noise

#: A disagreement counts if it is this many times the uncertainty of the differences.
_CLEARLY = 10
#: An agreement counts if it is this close, when the differences can do no better.
_ROUGHLY = 1e-3
#: Above this cost, a function is so large that a step of the usual size crosses kinks.
_LARGE = 2e7
#: The cost budgets for checking each variable alone, and for bisecting to the wrong ones.
_ONE_BY_ONE, _NARROWING = 3e8, 4e9
#: What the variables are multiplied by, in search of a point where the function is not flat.
_SHRINKING = (0.5, 0.1, 0.01, 0.001)


class _Scheme(NamedTuple):
    #: Relative steps, the likeliest to serve first. A smaller one may clear a kink nearby, and a
    #: larger one may rise above cancellation. Those after the third are a last resort.
    steps: tuple[float, ...]
    tolerance: float
    rounding: float


#: Central differences in float64 are good to about 1e-9 at the first step.
_USUAL = _Scheme((1e-6, 1e-8, 1e-4, 1e-10, 1e-2), 1e-6, 16 * math.ulp(1.0))
_AMONG_KINKS = _USUAL._replace(steps=(1e-8, 1e-6, 1e-4))
#: For opaque code that cannot be widened.
_IN_FLOAT32 = _Scheme((4e-3, 1e-3, 2e-2), 1e-3, 2.0**-23)


class _Secant(NamedTuple):
    step: float
    slope: float
    #: The slope ahead less the slope behind.
    turn: float
    #: How much of either may be rounding.
    noise: float

    @property
    def bend(self) -> float:
        return abs(self.turn)


class Judgement(NamedTuple):
    #: None if the differences cannot tell.
    ok: bool | None
    error: float = math.inf
    #: Whether the steps moved the value too little to show above rounding.
    faint: bool = False
    #: What could not be checked.
    caveat: str = ""
    #: What is wrong, where the error does not say it all.
    note: str = ""


def _step_scale(x: Native, least: float = 0) -> Native:
    """The size of each element, unless it is unusually small or below `least`."""
    size = np.abs(x if np.isfinite(x).all() else np.nan_to_num(x, nan=0, posinf=0, neginf=0))
    return np.maximum(size, max((size.mean() if x.size else 0) / 10 or 0.1, least))


def direction(rng: np.random.Generator, x: Native, least: float | None = 0) -> Native:
    """A random direction, scaled by `_step_scale`, or if `least` is None by each element's size."""
    weights = rng.uniform(-1, 1, x.shape)
    weights = weights + np.copysign(0.5, weights)
    if x.dtype.kind == "c":
        weights = weights * np.exp(1j * rng.uniform(0, np.pi, x.shape))
    scale = _step_scale(x, least or 0)
    return weights * (np.fmin(scale, np.abs(x)) if least is None else scale)


def norm(*arrays: Native) -> float:
    return math.hypot(*(float(np.linalg.norm(np.ravel(x))) for x in arrays))


def total(*arrays: Native) -> float:
    return sum(float(np.sum(x).real) for x in arrays)


class _Point:
    """The function around one point, and the gradients that autodiff gives there."""

    def __init__(self, reference: Reference, point: Sequence[Native], outcome: Sequence[Native]):
        self._point, self._gradients = point, outcome[len(outcome) - len(point) :]
        self._reference = reference
        self.middle, self._value = reference.near(point)
        self._is_finite = all(np.isfinite(x).all() for x in point)
        self._is_large = reference.cost > _LARGE
        self._scheme = _AMONG_KINKS if self._is_large else _USUAL
        if narrowest(list(filter(keeps_precision, reference.graph.nodes))) is not dtypes.float64:
            self._scheme = _IN_FLOAT32
        #: How much each variable is claimed to move the value.
        self.weights = [norm(g * _step_scale(x)) for g, x in zip(self._gradients, point)]
        self.heaviest = max(filter(math.isfinite, self.weights), default=0)
        self.evaluations = 0

    def _at(self, step: float, shift: dict[int, Native]) -> float:
        self.evaluations += 1
        point = enumerate(self._point)
        try:
            return self._value([x + step * shift[n] if n in shift else x for n, x in point])
        except (IndexError, ValueError):  # The step left the function's domain.
            return math.nan

    @cached_property
    def _value_noise(self) -> float:
        """How far rounding can move the value, which internal cancellation quantises."""
        moves = rounding_noise(lambda p: [np.array(self._value(self._point, p.in_float64))], 2)
        return float(max(moves, default=0))

    @cached_property
    def _noise(self) -> list[Native]:
        return self._reference.rounding_noise(self._point)

    def _along(self, shift: dict[int, Native], heaviest: float) -> Judgement:
        steps, tolerance, rounding = self._scheme
        pairs = [(self._gradients[n], d) for n, d in shift.items()]
        pairs = [(g if d.all() else np.where(d == 0, 0, g), d) for g, d in pairs]
        claimed = sum(float(np.vdot(g, d).real) for g, d in pairs)
        size = norm(*(g * d for g, d in pairs))
        # Rounding acts as a small change to every variable would.
        least = rounding * (abs(self.middle) + heaviest)
        secants: list[_Secant] = []
        closest = math.inf
        for count, step in enumerate(steps, 1):
            ahead, behind = self._at(step, shift), self._at(-step, shift)
            slope, noise = (ahead - behind) / (2 * step), least / step
            turn = (ahead - 2 * self.middle + behind) / step
            if not math.isfinite(slope):
                continue
            scale, off = max(size, abs(slope)), abs(slope - claimed)
            if math.isfinite(off) and noise <= scale * _ROUGHLY:
                closest = min(closest, off / (scale or 1))
                # A kink within the step tilts the slope by no more than it bends the line.
                tilt = abs(turn) if self._is_large and abs(turn) <= scale * _ROUGHLY else 0
                # A noisy step cannot overrule a more precise one whose slope it fits just as well.
                is_vague = any(x.noise < noise >= abs(x.slope - slope) for x in secants)
                if off <= tolerance * scale + noise + tilt and not is_vague:
                    return Judgement(True, off / (scale or 1), faint=not scale)
            # The gradient is indistinguishable from zero, not merely small beside the value.
            if count == 3 and size <= least and off <= noise:
                return Judgement(True, 0, faint=True)
            secants.append(_Secant(step, slope, turn, noise))
            if not math.isfinite(claimed):
                if count >= 3 and _is_bounded(secants) and self._is_finite:
                    return Judgement(False, note="it is not finite, though the function's slope is")
                continue
            has_enough = count >= 3 - self._is_large
            is_smooth = has_enough and _is_smooth(secants, rounding * abs(self.middle))
            if is_smooth and _refuted(secants, claimed, size):
                rule_noise = norm(*(self._noise[n] * d for n, d in shift.items()))
                floors = (max(x.noise, self._value_noise / x.step, rule_noise) for x in secants)
                noisy = [x._replace(noise=floor) for x, floor in zip(secants, floors)]
                if error := _refuted(noisy, claimed, size):
                    return Judgement(False, error)
        if closest <= _ROUGHLY:
            return Judgement(True, closest)
        return Judgement(None, faint=size * _ROUGHLY < max(least, self._value_noise) / steps[2])

    def judge(self, group: Sequence[int], tries: int = 3, least: float | None = 0) -> Judgement:
        """Tries several directions: along one, kinks may cancel and look like a wrong rule."""
        rng, undecided = generator(1, *group), 0
        heaviest = self.heaviest
        if least is None:
            weights = (norm(g * x) for g, x in zip(self._gradients, self._point))
            heaviest = max(filter(math.isfinite, weights), default=0)

        def along(least: float | None) -> Judgement:
            return self._along({n: direction(rng, self._point[n], least) for n in group}, heaviest)

        for _ in range(min(tries, 2) if self._is_large else tries):
            judged = along(least)
            if judged.faint and least is None:
                return Judgement(None)
            if judged.faint:  # Steps in proportion to a tiny variable would pass any gradient.
                wider = along(1)
                judged = judged if wider.ok is None else wider
            undecided += judged.ok is None
            if judged.ok or (undecided and not self._is_large):
                break
        return judged


def _is_smooth(secants: Sequence[_Secant], rounding: float) -> bool:
    """Whether the bend vanishes as the step shrinks. On a kink, or in chaos, it never does."""
    if len(secants) < 2:
        return False
    first, second, *_ = sorted(secants)
    straighter = second.bend * math.sqrt(first.step / second.step)
    return first.bend <= max(straighter, abs(first.slope) * _ROUGHLY, 100 * rounding / first.step)


def _is_bounded(secants: Sequence[_Secant]) -> bool:
    """Whether the slopes on both sides stop growing as the step shrinks, even on a kink."""
    if len(secants) < 2:
        return False
    first, second, *_ = sorted(secants)
    return abs(first.slope) + first.bend <= 2 * (abs(second.slope) + second.bend + first.noise)


def _refuted(secants: Sequence[_Secant], claimed: float, size: float) -> float:
    """The relative error of the `claimed` slope, or 0 if the secants are too uncertain."""

    def doubt(own: _Secant, other: _Secant) -> float:
        # Curvature bends in proportion to the step, and does not bias a central difference.
        kink = abs(own.turn - other.turn * own.step / other.step)
        return min(own.bend, _CLEARLY * kink) + own.noise + abs(own.slope - other.slope)

    unsure, best = min((doubt(a, b), a) for a, b in itertools.permutations(secants, 2))
    off = abs(best.slope - claimed)
    return off / max(abs(best.slope), size) if off > _CLEARLY * unsure else 0


class FiniteDifferences:
    """A large model's variables move together, so a few runs judge them all."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        with np.errstate(all="ignore"):
            self._here = _Point(reference, reference.point, reference.exact)

    @cached_property
    def _nearby(self) -> _Point:
        rng = generator(2)
        point = [np.asarray(x + 1e-3 * direction(rng, x)) for x in self._reference.point]
        return _Point(self._reference, point, self._reference.outcome(point))

    def _groups(self, indices: Sequence[int]) -> list[list[int]]:
        """Groups variables of similar gradient size, so that none is hidden by the others."""
        if len(indices) * self._reference.cost <= _ONE_BY_ONE:
            return [[n] for n in indices]
        weights, top = self._here.weights, self._here.heaviest

        def rank(n: int) -> int:
            if not 0 < weights[n] < math.inf:
                return -1 if weights[n] else 6
            return min(int(math.log(top / weights[n], 100)), 6)

        return [list(group) for _, group in itertools.groupby(sorted(indices, key=rank), rank)]

    def _judge(self, group: Sequence[int], tries: int) -> Judgement:
        judged = first = self._here.judge(group, tries)
        weights = [self._here.weights[n] for n in group]
        if judged.ok is False or (judged.ok and any(weights)):
            return judged
        nearby = Judgement(None)
        with contextlib.suppress(IndexError, ValueError):  # Nearby may be out of the domain.
            nearby = self._nearby.judge(group, tries)
        if judged.ok:  # Behind a layer of zeros, every rule gives the right gradient.
            note = f"it is zero here, and off by {nearby.error:.1e} nearby"
            return nearby._replace(note=note) if nearby.ok is False else judged
        is_finite = math.isfinite(sum(weights))
        if nearby.ok is not None:
            why = "there is a kink" if is_finite else "it is not finite"
            return nearby._replace(caveat=f"{why} here, so a point nearby was judged")
        if (judged := self._here.judge(group, tries, least=None)).ok is not None:
            why = "" if is_finite else "it is not finite here, and "
            return judged._replace(caveat=f"{why}its smallest elements could hardly be moved")
        caveat = "the function is too rough here, or is lost in rounding"
        return Judgement(None, faint=first.faint, caveat=caveat)

    def _unsaturated(self, group: Sequence[int]) -> Judgement:
        """Checks at scaled-down variables, where a saturated model is no longer flat."""
        for factor in _SHRINKING:
            point = [np.asarray(x * factor) for x in self._reference.point]
            with contextlib.suppress(IndexError, ValueError), np.errstate(all="ignore"):
                there = _Point(self._reference, point, self._reference.outcome(point))
                judged = there.judge(group)
                if judged.ok is not None and not judged.faint:
                    why = f"it is lost in rounding here, so it was judged at {factor} times this"
                    return judged._replace(caveat=f"{why} point")
        return Judgement(None)

    def judgements(self) -> list[tuple[Sequence[int], Judgement]]:
        indices = [n for n, x in enumerate(self._reference.point) if x.size]
        if not math.isfinite(self._here.middle):
            return [(indices, Judgement(None, caveat="the value is not finite"))]
        found = list(self._narrowed(indices))
        is_saturated = bool(found) and all(x.ok is None and x.faint for _, x in found)
        if is_saturated and (judged := self._unsaturated(indices)).ok is not None:
            return [(indices, judged)]
        return found

    def _narrowed(self, indices: Sequence[int]) -> Iterator[tuple[Sequence[int], Judgement]]:
        """Bisects each group that does not pass, within the cost budget."""
        pending = deque((group, 3) for group in self._groups(indices))
        while pending:
            group, tries = pending.popleft()
            with np.errstate(all="ignore"):
                judged = self._judge(group, tries)
            promised = self._here.evaluations + 4 * (len(pending) + 2)
            if judged.ok or len(group) == 1 or promised * self._reference.cost > _NARROWING:
                yield group, judged
            else:  # A known fault only needs locating, so one direction is enough.
                half, tries = len(group) // 2, 1 if judged.ok is False else tries
                pending += [(group[:half], tries), (group[half:], tries)]


def has_wrong_gradient(reference: Reference) -> bool:
    return any(judged.ok is False for _, judged in FiniteDifferences(reference).judgements())
