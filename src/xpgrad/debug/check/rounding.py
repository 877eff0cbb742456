"""Tells rounding from a fault: first by a tolerance, then by simulating rounding errors."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.core.backend import Native
from xpgrad.core.devices import CPU, NOWHERE
from xpgrad.core.dtypes import DType
from xpgrad.core.tuples import MultiPrimitive, TupleValue, tuple_item
from xpgrad.core.values import Concrete, Value
from xpgrad.debug.check.recording import decomposed, eval_float64, on_device
from xpgrad.graph.graph import Node, NodeRule
from xpgrad.ops.movement import cast

#: Relative to a result's largest element. Wide enough for rounding in long sums and deep models,
#: and for float32 still below the 3e-4 that TF32 would cost.
_RTOL = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 5e-5, "float64": 1e-10}
#: The greatest simulated error of each experiment, in units in the last place.
_ULPS = (4, 16, 32, 32)
#: They pick or copy numbers, and never round.
_EXACT = ("max", "min", "maximum", "minimum", "relu", "negative", "floor", "ceil", "round", "trunc")
#: Their results lie between -1 and 1.
_BOUNDED = ("sigmoid", "expit", "tanh", "sin", "cos", "erf", "ndtr", "normal_cdf")


class Tolerance(NamedTuple):
    """The user's tolerances. If either is given, simulated rounding excuses nothing."""

    rtol: float | None = None
    atol: float | None = None

    @property
    def is_given(self) -> bool:
        return self != (None, None)


class Finding(NamedTuple):
    ok: bool
    #: The largest difference, relative to the largest element.
    error: float = math.inf
    note: str = ""
    #: Whether it exceeds the tolerance, but simulated rounding explains it.
    explained: bool = False


def _eps(dtype: DType) -> float:
    return float(xp.finfo(dtype).eps)


def narrowest(nodes: Iterable[Node], stored: Iterable[Value] = ()) -> DType:
    """The floating dtype with the fewest digits that `nodes` round to, or that is `stored`."""
    found = {x.dtype for x in stored}
    for node in nodes:
        if node.name == "cast":
            found.add(node.dtype)
        elif isinstance(node.op, MultiPrimitive):
            found.update(dtype for _, dtype in node.op.abstract_results(*node.args, **node.params))
        if node.op is not None and (node.op.computes or node.op.multiple_results):
            found.update(x.dtype for x in (node, *node.args))
        if node.params.get("tf32"):
            found.add(dtypes.float16)  # TF32 has as many digits.
    reals = (dtypes.real_of(dtype) for dtype in found if dtypes.is_inexact(dtype))
    return max(reals, key=_eps, default=dtypes.float64)


def may_round(node: Node) -> bool:
    op = node.op
    if op is None or node.name in _EXACT:
        return False
    if not (op.multiple_results or dtypes.is_inexact(node.dtype)):
        return False
    if node.name == "cast":
        return dtypes.is_inexact(node.args[0].dtype)
    return op.computes or op.multiple_results or op is tuple_item


def _is_whole(x: Value) -> bool:
    """Whether it holds only integers, as masks and labels do, which may be tested for equality."""
    return x.dtype.kind != "c" and not np.any(np.nan_to_num(x.host("").astype(float)) % 1)


class Perturbation(NamedTuple):
    """Simulated rounding errors. Equal numbers get equal ones, so that a tie stays a tie."""

    #: The largest error in units in the last place, with a sign.
    ulps: float
    seed: int
    #: Whether only the variables are perturbed, and the rules run in float64. In a narrower dtype,
    #: a rule may treat a number near a kink, such as a tiny singular value, as on it.
    of_variables: bool = False

    def __call__(self, x: Value, dtype: DType) -> Value:
        """`x` with a rounding error of `dtype`."""
        if not self.ulps or not dtypes.is_inexact(x.dtype) or x.device is NOWHERE:
            return x
        # Half precision is computed in float32 and rounded once, so it has no errors to pile up.
        ulps = math.copysign(1, self.ulps) if dtypes.is_half(dtype) else self.ulps
        data = np.asarray(x.concrete("Checking").data)
        data = data.astype(np.float32) if dtypes.is_half(x.dtype) else data
        width = data.real.dtype.itemsize
        odd = (0x9E3779B97F4A7C15 * (2 * self.seed + 1) >> 64 - 8 * width | 1) % 2 ** (8 * width)
        with np.errstate(all="ignore"):
            bits = data.real.view(f"u{width}")
            hashed = np.asarray((bits ^ (bits >> 4 * width)) * bits.dtype.type(odd))
            factor = hashed.view(f"i{width}").astype(data.real.dtype)
            factor *= ulps * _eps(dtype) / 2 ** (8 * width - 1)
            factor += 1
            return Concrete(np.asarray(data * factor, x.dtype), x.shape, x.dtype, CPU)

    def _of(self, node: Node, x: Value, dtype: DType) -> Value:
        """Perturbs the result of a node. A bounded one, such as a sigmoid, stays in range."""
        wrong = self(x, dtype)
        if node.name not in _BOUNDED or wrong is x or x.dtype.kind == "c":
            return wrong
        data = np.clip(wrong.concrete("Checking").data, -1, 1)
        return Concrete(np.asarray(data, x.dtype), x.shape, x.dtype, CPU)

    def in_float64(self, node: Node, args: list[Value]) -> Value:
        """Computes a node with such errors, as if all its numbers were float64."""
        if (results := decomposed(node, args, self.in_float64)) is not None:
            return results
        value = eval_float64(node, args)
        rounds = may_round(node) and node.name != "cast"
        return self._of(node, value, dtypes.float64) if rounds else value

    def rule(self, wide: bool) -> NodeRule:
        """Computes nodes with such errors. If `wide`, nothing runs in their own dtypes."""

        def perturbed(x: Value, node: Node) -> Value:
            if may_round(node) or (node.op is None and not _is_whole(x)):
                x = self._of(node, x, node.dtype)
            return cast(cast(x, node.dtype), x.dtype)

        def rule(node: Node, args: list[Value]) -> Value:
            if (results := decomposed(node, args, rule)) is not None:
                return results
            if node.params.get("tf32"):
                args = [self(x, dtypes.float16) for x in args]
            value = eval_float64(node, args) if wide else on_device(CPU, node, args)
            return value if isinstance(value, TupleValue) else perturbed(value, node)

        return rule


def simulations(
    simulate: Callable[[Perturbation], Sequence[Native]], perturbations: Iterable[Perturbation]
) -> Iterator[Sequence[Native]]:
    """The simulations that do not raise. A perturbation may push an operand out of its domain."""
    for perturbation in perturbations:
        with contextlib.suppress(IndexError, ValueError):
            yield simulate(perturbation)


def rounding_noise(
    simulate: Callable[[Perturbation], Sequence[Native]], ulps: float
) -> list[Native]:
    """How far errors of `ulps` move each element of each result. Empty if they only raise."""
    found: list[Native] = []
    for seed in range(3):
        pair = [*simulations(simulate, (Perturbation(ulps, seed), Perturbation(-ulps, seed)))]
        if len(pair) == 2:
            moves = [np.nan_to_num(_gaps(a, b) / 2, posinf=0) for a, b in zip(*pair)]
            found = [*map(np.maximum, found or moves, moves)]
    return found


def _gaps(a: Native, b: Native) -> Native:
    """How far apart each pair of elements is: not at all if they are the same infinity or NaN."""
    if a.dtype.kind in "biu" and b.dtype.kind in "biu":  # Floats would lose the last digits.
        return np.where(a == b, 0, np.maximum(np.abs(a.astype(float) - b.astype(float)), 1))
    wide = complex if "c" in (a.dtype.kind, b.dtype.kind) else float
    a, b = a.astype(wide, copy=False), b.astype(wide, copy=False)
    with np.errstate(all="ignore"):
        gaps = np.abs(a - b)
    if math.isfinite(gaps.max(initial=0)):
        return gaps
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))


def _largest(x: Native) -> float:
    """The greatest finite magnitude."""
    sizes = np.abs(x.astype(float) if x.dtype.kind != "c" and x.dtype != float else x)
    top = float(sizes.max(initial=0))
    return top if math.isfinite(top) else float(sizes.max(initial=0, where=np.isfinite(sizes)))


def outliers(got: Native, exact: Native, least: float) -> Native:
    """How far each element is off, where that is far beyond rounding for its own size. Else zero.

    A relative error of `least` is always allowed.
    """
    real, gaps = dtypes.real_of(dtypes.canonical(got.dtype)), _gaps(got, exact)
    allowed = max(20 * _RTOL[real.name], least) * np.abs(exact) + underflow(real)
    return np.where((gaps > allowed) & np.isfinite(gaps), gaps, 0)


def underflow(dtype: DType) -> float:
    """The size below which a number may have lost its digits, also to a device that flushes."""
    wide = xp.finfo(dtypes.widened(dtype))
    return max(float(xp.finfo(dtype).smallest_normal), float(wide.smallest_normal / wide.eps))


class Comparator:
    """Judges results against those in float64.

    Cancellation, kinks and depth magnify rounding past any fixed tolerance. So a larger difference
    is compared with how far the results move when every operation is perturbed.
    """

    def __init__(
        self,
        exact: Sequence[Native],
        dtype: DType,
        simulate: Callable[[Perturbation], Sequence[Native]],
        tolerance: Tolerance = Tolerance(),  # noqa: B008
    ) -> None:
        self._exact, self._simulate, self._tolerance = exact, simulate, tolerance
        self._rtol = _RTOL[dtype.name] if tolerance.rtol is None else tolerance.rtol
        # A device may flush subnormal numbers to zero, also on the way to a result.
        tiny = float(xp.finfo(dtypes.widened(dtype)).smallest_normal)
        self._spreads = [1000 * tiny] * len(exact)
        #: For each result, the elements that rounding can send out of range, or back into it.
        self._overflows: list[Native] = [np.False_] * len(exact)
        self._pending = self._experiments()
        self._scales = [_largest(x) for x in exact]

    def _experiments(self) -> Iterator[bool]:
        """Runs the simulations lazily, each with both signs so that any nearby kink is crossed."""
        pairs = [(Perturbation(u, n), Perturbation(-u, n)) for n, u in enumerate(_ULPS)]
        pairs.append((Perturbation(_ULPS[-1], 0, True), Perturbation(-_ULPS[-1], 0, True)))
        for pair in [*pairs, (Perturbation(0, 0),)]:
            first, second, *_ = [*simulations(self._simulate, pair), self._exact, self._exact]
            for n, (a, b) in enumerate(zip(first, second)):
                self._spreads[n] = max(self._spreads[n], _largest(_gaps(a, b)))
                for x in (a, b):
                    if x.dtype.kind not in "biu" and not np.isfinite(x).all():
                        self._overflows[n] = self._overflows[n] | np.isinf(_gaps(x, self._exact[n]))
            yield True

    def judge(self, index: int, got: Native) -> Finding:
        exact = self._exact[index]
        if got.shape != exact.shape:
            return Finding(False, note=f"its shape is {got.shape}, not {exact.shape}")
        gaps, scale = _gaps(got, exact), self._scales[index]
        off = float(gaps.max(initial=0))
        error, is_count = off / (scale or 1), exact.dtype.kind in "biu"
        if off <= (0 if is_count else (self._tolerance.atol or 0) + scale * self._rtol):
            return Finding(True, error)
        while not self._tolerance.is_given:
            tame = gaps.max(initial=0, where=~(self._overflows[index] & np.isinf(gaps)))
            if tame <= max(2 * self._spreads[index], 0 if is_count else scale * self._rtol):
                # A result that is zero up to rounding, as the gradient of a bias before a
                # normalisation is, has no scale of its own.
                top = max(self._scales)
                error = off / top if scale < 1e-12 * top else error
                return Finding(True, error, explained=True)
            if not next(self._pending, False):
                break
        note = "it has NaNs or infinities where float64 has other values" * math.isinf(off)
        return Finding(False, error, note)
