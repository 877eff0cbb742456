"""Judging derivatives where they are small, as in the tail of an activation.

Finite differences of a sum see its largest terms. Here each element of an operation's result is
differenced alone, and gets a cotangent under which it counts as much as any other.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xpgrad.core.backend import Native
from xpgrad.core.values import Value
from xpgrad.debug.check.finite_differences import direction, has_wrong_gradient, norm, total
from xpgrad.debug.check.function import generator
from xpgrad.debug.check.recording import cost, eval_float64, widest
from xpgrad.debug.check.reference import Reference, evaluated, on_cpu, recorded, replayed, to_host
from xpgrad.debug.check.rounding import rounding_noise
from xpgrad.debug.check.rules import checked_results, differentiated, single_op
from xpgrad.graph import Node
from xpgrad.ops.elementwise import Elementwise
from xpgrad.ops.linear import LinearOp, zeros_like
from xpgrad.transforms.ad.tape import vjp_flat
from xpgrad.transforms.custom.primitives import Custom

#: Their derivatives are just their operands, or they have no rule to check.
_PASSED_OVER = ("multiply", "mul_no_nan", "where", "callback", "stop_gradient")
#: Relative steps, in irrational ratios so that rounding cannot give the same slope at two.
_STEPS = (1e-2, 6.180e-4, 3.819e-5, 2.360e-6)
#: A slope with the first uncertainty counts in full, and less up to the second.
_SURE, _VAGUE = 1e-4, 3e-2
#: A derivative is wrong if it is this far from a sure slope, in proportion.
_WRONG = 5e-3
#: Each round moves only the elements whose gradient is at most this fraction of the largest.
_FRACTIONS = (1e-3, 1e-6)
#: The most elements of an elementwise operation that are judged, and the most work of another.
_ELEMENTS, _WORK = 4096, 3e6


class _Slopes(NamedTuple):
    """The slope of each element of a result, along one direction."""

    #: Zero where finite differences cannot resolve it.
    values: Native
    #: The relative uncertainty of each.
    doubts: Native

    @property
    def weights(self) -> Native:
        return (self.values != 0) * _SURE / np.maximum(self.doubts, _SURE)


def _slopes(middle: Native, aheads: Sequence[Native], behinds: Sequence[Native]) -> _Slopes:
    """Takes each slope at the step where it agrees best with that of the next smaller step."""
    found = [
        (step, (ahead - behind) / (2 * step), (ahead - 2 * middle + behind) / step)
        for step, ahead, behind in zip(_STEPS, aheads, behinds)
    ]
    best = _Slopes(np.zeros_like(middle), np.full(middle.shape, _VAGUE))
    for (step, slope, turn), (smaller, other, other_turn) in itertools.pairwise(found):
        # Curvature bends in proportion to the step, but a kink bends the same at both steps.
        kink = np.abs(other_turn - turn * smaller / step)
        rounding = 16 * np.spacing(np.abs(middle)) / step
        doubt = (np.abs(slope - other) + kink + rounding) / np.abs(slope)
        is_better = (doubt < best.doubts) & (np.abs(slope) > 1e-100)
        best = _Slopes(*(np.where(is_better, *pair) for pair in zip((slope, doubt), best)))
    return best


class _Operation:
    """One node in float64, as a function of its operands that have a derivative."""

    def __init__(self, node: Node, varying: set[Value]) -> None:
        self._node, self._wanted = node, [x in varying for x in node.args]
        operands = _sampled(node, to_host(node.args))
        self.operands = [x.astype(widest(arg.dtype)) for x, arg in zip(operands, node.args)]
        self._rng = generator(4)

    def _function(self, operands: Sequence[Value]) -> list[Value]:
        return checked_results(self._node, operands, eval_float64)

    def _at(self, point: Sequence[Native]) -> list[Native]:
        return evaluated(self._function, point)

    def _pullback(self, operands: Sequence[Value], cotangents: Sequence[Native]) -> list[Value]:
        found = vjp_flat(self._function, operands, self._wanted, on_cpu(cotangents))
        return [g or zeros_like(x) for g, x in zip(found, operands)]

    def _gradients(self, point: Sequence[Native], cotangents: Sequence[Native]) -> list[Native]:
        return evaluated(lambda xs: self._pullback(xs, cotangents), point)

    def _noise(self, point: Sequence[Native], cotangents: Sequence[Native]) -> list[Native]:
        """How far rounding can move the gradients: `1 - y * y` cancels, but is no wrong rule."""
        graph = recorded(lambda xs: self._pullback(xs, cotangents), on_cpu(point))
        return rounding_noise(lambda p: replayed(graph, point, p.in_float64), 2)

    def _direction(self, point: Sequence[Native]) -> list[Native | None]:
        pairs = zip(point, self._wanted)
        return [direction(self._rng, x, None) if is_wanted else None for x, is_wanted in pairs]

    def _differenced(self, point: Sequence[Native], shift: Sequence[Native]) -> list[_Slopes]:
        aheads, behinds = (
            zip(*(self._at(_moved(point, shift, sign * step)) for step in _STEPS))
            for sign in (1, -1)
        )
        return [*map(_slopes, self._at(point), aheads, behinds)]

    def _is_refuted(self, point: Sequence[Native], shift: Sequence[Native]) -> bool:
        slopes = self._differenced(point, shift)
        # Cotangents are scaled up and not down, since a rule might take tiny ones for noise.
        top = max((float(np.abs(x.values).max(initial=0)) for x in slopes), default=0)
        weights = [top * direction(self._rng, np.ones(x.values.shape)) * x.weights for x in slopes]
        cotangents = [
            np.asarray(np.where(w == 0, 0, w / np.conj(x.values))) for w, x in zip(weights, slopes)
        ]

        def along(gradients: Sequence[Native]) -> list[Native]:
            return [np.conj(g) * d for g, d in zip(gradients, shift) if d is not None]

        claimed = total(*along(self._gradients(point, cotangents)))
        off = abs(claimed - total(*weights))
        if not off > top * (_WRONG + 10 * norm(*(x.doubts * x.weights for x in slopes))):
            return False
        # A rule that clips such cotangents is not wrong for those that the function gives it.
        halved = self._gradients(point, [np.asarray(x / 2) for x in cotangents])
        bend = abs(2 * total(*along(halved)) - claimed)
        noise = norm(*along(self._noise(point, cotangents)))
        return math.isfinite(off) and off > 10 * (bend + noise)

    def _shifts(self, point: Sequence[Native]) -> Iterator[list[Native]]:
        """Directions that move all elements, and then only those with small gradients."""
        shift = self._direction(point)
        yield shift
        if isinstance(self._node.op, Elementwise):
            return
        cotangents = [np.asarray(self._rng.normal(size=x.shape), x.dtype) for x in self._at(point)]
        pairs = list(zip(self._gradients(point, cotangents), shift))
        sizes = [np.zeros(()) if d is None else np.abs(g * d) for g, d in pairs]
        top = max(x.max(initial=0) for x in sizes)
        for fraction in _FRACTIONS:
            small = [d if d is None else d * (x <= fraction * top) for d, x in zip(shift, sizes)]
            if any(np.any(d) for d in small):
                yield small

    def is_wrong(self) -> bool:
        """Whether it is wrong here and nearby: on a kink, as at a tied median, slopes mislead."""
        points = self.operands, _moved(self.operands, self._direction(self.operands), 1e-3)
        return all(any(self._is_refuted(x, d) for d in self._shifts(x)) for x in points)

    def is_elementwise(self) -> bool:
        """Whether each element of its results depends on the same one of its operands alone."""
        shape = np.broadcast_shapes(*(x.shape for x in self.operands))
        is_moved = self._rng.random(shape) < 0.5
        shift = [d if d is None else d * is_moved for d in self._direction(self.operands)]
        pairs = zip(self._at(self.operands), self._at(_moved(self.operands, shift, 1e-3)))
        return all(a.shape == shape and np.all(is_moved | (a == b)) for a, b in pairs)


def _moved(point: Sequence[Native], shift: Sequence[Native], step: float) -> list[Native]:
    return [x if d is None else np.asarray(x + step * d) for x, d in zip(point, shift)]


def _keys(x: Native) -> list[Native]:
    """Sort keys that put first the greatest, the least and the nearest to zero."""
    real = np.ravel(x.real).astype(float)
    return [-real, real, np.where(real == 0, np.inf, np.abs(real))]


def _sampled(node: Node, operands: list[Native]) -> list[Native]:
    """Samples a large elementwise operation's operands: their extremes and an even spread."""
    if not isinstance(node.op, Elementwise) or node.size <= _ELEMENTS:
        return operands
    ends = [np.argpartition(key, 64)[:64] for x in operands if x.shape for key in _keys(x)]
    kept = np.concatenate([np.arange(0, node.size, node.size // _ELEMENTS | 1), *ends])
    return [x.flat[kept] if x.shape else x for x in operands]


def _is_judged(node: Node) -> bool:
    """Whether the node is nonlinear, and is small enough or can be sampled."""
    if isinstance(node.op, LinearOp) or node.name in _PASSED_OVER:
        return False
    if isinstance(node.op, Elementwise):
        return any(map(callable, node.op.partials))
    return cost(node) + sum(x.size for x in node.args) <= _WORK


def _extremes(reference: Reference) -> list[Node]:
    """Of each nonlinear operation, the uses whose operands reach furthest into its tails."""
    uses: dict[object, list[tuple[Node, Native]]] = defaultdict(list)
    for node in differentiated(reference):
        if _is_judged(node):
            operands = to_host([x for x in node.args if x in reference.varying])
            ends = [[np.fmin.reduce(key, initial=np.inf) for key in _keys(x)] for x in operands]
            uses[node.op, node.params.get("name")].append((node, np.min(ends, axis=0)))
    chosen = {min(found, key=lambda use: use[1][n])[0] for found in uses.values() for n in range(3)}
    return sorted(chosen, key=lambda node: node.number)


def wrong_tail(reference: Reference) -> Node | None:
    """The first operation whose derivative is wrong for some element, however small it is there."""
    for node in _extremes(reference):
        # A step may leave the operation's domain.
        with np.errstate(all="ignore"), contextlib.suppress(IndexError, ValueError):
            operation = _Operation(node, reference.varying)
            if operation.is_wrong() and not _is_special_purpose(node, operation, reference):
                return node
    return None


def _is_special_purpose(node: Node, operation: _Operation, reference: Reference) -> bool:
    """Whether a custom rule may rely on a constraint on its operands, such as a unit norm.

    Such a rule is wrong alone in its largest elements too, which the whole would have shown.
    """
    if not isinstance(node.op, Custom) or operation.is_elementwise():
        return False
    return has_wrong_gradient(single_op(node, reference.varying))
