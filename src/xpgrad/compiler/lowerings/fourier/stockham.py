"""Stockham's algorithm, which needs no reordering.

A step of radix r sees a signal as (r, rest, done). It transforms along the first axis, multiplies
by roots of unity, and writes (rest, r, done). The same step serves at two scales. A kernel is one
step through memory, with a lane for each point of the other axes. The transform in a lane is
several steps of a small radix, through arrays of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from xpgrad.compiler.kernel.butterflies import butterfly, scaled_add, times_i, twiddled
from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.compiler.lowerings.fourier.kernels import FourierKernel, GridBuilder, Roots, Signal
from xpgrad.compiler.lowerings.fourier.plans import LARGEST_UNROLLED, Limits, radices
from xpgrad.compiler.procedure.builder import Integer, Ref
from xpgrad.core.dtypes import DType, Shape

#: How many successive elements a lane copies at a time.
_RUN = 4


class Step(NamedTuple):
    """From (outer, radix, rest, done, inner) to (outer, rest, radix, done, inner)."""

    outer: int
    radix: int
    rest: int
    done: int
    inner: int
    sign: int
    dtype: DType
    #: The types of the operand and of the result, which are (outer, length, inner). A real one has
    #: the parts in turn along the length. A complex one may be longer than is used.
    source: tuple[Shape, DType]
    target: tuple[Shape, DType]


def _line(whole: Ref, shape: Shape, axis: int, point: list[Integer]) -> tuple[Ref, ...]:
    """The parts of one lane's signal. `shape` splits the length, and `axis` is the signal's."""
    is_real, (across, along, _) = whole.type.dtype.kind == "f", whole.strides
    done = shape[4] * (1 + is_real)
    strides = [across, shape[2] * shape[3] * done, shape[3] * done, done, 1]
    own, length = strides.pop(axis), shape[axis]
    first = whole.strided(shape[:axis] + shape[axis + 1 :], strides).at(*point)
    return tuple(first.strided((length,), (own,), along * n) for n in range(1 + is_real))


@functools.lru_cache(256)
def step_kernel(step: Step, limits: Limits) -> FourierKernel:
    outer, radix, rest, done, inner, sign, dtype = step[:7]
    if "f" not in (step.source[1].kind, step.target[1].kind):  # One longer axis fills more vectors.
        done, inner = 1, done * inner
    b = GridBuilder(f"fft_{radix}", (outer, rest, done, inner), limits.width(dtype))
    source = _line(b.operand(*step.source), (outer, radix, rest, done, inner), 1, b.point)
    target = _line(b.result(*step.target), (outer, rest, radix, done, inner), 2, b.point)
    weights = None
    if rest > 1:  # Neighbouring lanes read neighbouring roots, or else one lane does.
        shape, strides = ((radix, rest), (1, rest)) if b.axis == 1 else ((rest, radix), (radix, 1))
        table = b.table(Roots(shape, radix * rest, sign, dtype))
        weights = table.strided((rest, radix), strides).at(b.point[1])
    _Lane(b, radix, sign, dtype).transform(Signal(source), Signal(target, weights), limits)
    return b.kernel()


class _Lane:
    """Writes the transform of one signal of length `n`."""

    def __init__(self, b: GridBuilder, n: int, sign: int, dtype: DType) -> None:
        self._b, self._n, self._sign, self._dtype = b, n, sign, dtype
        self._spares: list[Signal] = []

    def transform(self, source: Signal, target: Signal, limits: Limits) -> None:
        steps, done = radices(self._n, limits), 1
        is_one_butterfly = len(steps) == 1 and self._n <= LARGEST_UNROLLED
        if self._is_crosswise(source) and not is_one_butterfly:
            self._copy(source, source := self._spare())
        is_copied = self._is_crosswise(target) and not is_one_butterfly
        for radix in steps:
            into = self._spare() if is_copied or done * radix < self._n else target
            self._step(source, into, radix, done)
            source, done = into, done * radix
        if is_copied:
            self._copy(source, target)

    def _is_crosswise(self, signal: Signal) -> bool:
        """Whether it is contiguous, so that vectors across the lanes take a transposition."""
        return self._b.width > 1 and signal.parts[0].strides[0] == len(signal.parts)

    def _spare(self) -> Signal:
        """One of two arrays, in turn."""
        if len(self._spares) < 2:
            self._spares.append(Signal((self._b.local((self._n,), self._dtype),)))
        else:
            self._spares.reverse()
        return self._spares[-1]

    def _copy(self, source: Signal, target: Signal) -> None:
        """In runs, whose accesses the renderer can combine."""
        count, left = divmod(self._n, _RUN)
        old, new = source.split(count, _RUN), target.split(count, _RUN)

        def run(i: Integer, length: int = _RUN) -> None:
            for n, z in enumerate([old(i, n) for n in range(length)]):
                new.store(z, i, n)

        self._b.each(count, run)
        run(count, left)

    def _step(self, source: Signal, target: Signal, radix: int, done: int) -> None:
        b, m, rest = self._b, self._b.math, self._n // radix // done
        old, new = source.split(radix, rest, done), target.split(rest, radix, done)
        roots = (
            b.table(Roots((rest, radix), rest * radix, self._sign, self._dtype))
            if rest > 1
            else None
        )

        def at(p: Integer, q: Integer) -> None:
            def store(k: Integer, z: Expr) -> None:
                is_first = isinstance(k, int) and not k
                new.store(z if roots is None or is_first else twiddled(m, z, roots[p, k]), p, k, q)

            if radix > LARGEST_UNROLLED and radix % 2:
                self._looped_butterfly(lambda j: old(j, p, q), store, radix)
            else:
                xs = [old(j, p, q) for j in range(radix)]
                for k, z in enumerate(butterfly(m, xs, self._sign)):
                    store(k, z)

        b.each(rest, lambda p: b.each(done, lambda q: at(p, q)))

    def _looped_butterfly(
        self, load: Callable[[Integer], Expr], store: Callable[[Integer, Expr], None], n: int
    ) -> None:
        """Of an odd length. Opposite frequencies share their products, as when it is unrolled."""
        b, m, half = self._b, self._b.math, n // 2
        roots = b.table(Roots((half + 1, half + 1), n, self._sign, self._dtype))
        folded, first = b.local((half, 2), self._dtype), load(0)

        def fold(j: Expr, total: Expr) -> list[Expr]:
            x, y = load(j + 1), load(n - 1 - j)
            folded[j, 0], folded[j, 1] = x + y, x - y
            return [total + (x + y)]

        def frequency(k: Expr) -> None:
            def term(j: Expr, *totals: Expr) -> list[Expr]:
                factors = roots[k + 1, j + 1].parts
                return [scaled_add(m, folded[j, i], factors[i], totals[i]) for i in range(2)]

            even, odd = b.count(half, term, first, m.constant(0, self._dtype))
            store(k + 1, even + times_i(m, odd))
            store(n - 1 - k, even - times_i(m, odd))

        store(0, *b.count(half, fold, first))
        b.count(half, frequency)
