"""A case made ready to run: its inputs on the host, and the right answers by its oracle."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Sequence
from functools import cache, cached_property, reduce
from typing import Any

import numpy as np
from numpy.random import RandomState

from xpgrad.core import dtypes
from xpgrad_conformance.cases import Case, Function, Record
from xpgrad_conformance.inputs import Draw, Host, is_inexact, limits_of, widened

# Central differences balance rounding against curvature near the third root of float64's
# precision, and second differences near the fourth.
_STEP, _SECOND_STEP = 2.0**-18, 2.0**-13
#: Of a larger input, only so many elements are nudged one by one.
_MOST_NUDGED = 24


@cache
def _generator(purpose: str) -> RandomState:
    """To seed one takes a tenth of the time that it takes to make one.

    Unlike `Generator`, `RandomState` gives the same numbers in every release of NumPy.
    """
    return RandomState()


def _is_input(x: Any) -> bool:
    return isinstance(x, (np.ndarray, np.generic))


def _widened(x: Any) -> Any:
    if isinstance(x, np.generic):
        return x.item()  # To xpgrad a NumPy scalar is as weak as a Python one.
    return widened(x)


def listed(result: Any) -> list[Any]:
    """The arrays of a result, which may be a tuple or namedtuple of results."""
    return [y for part in result for y in listed(part)] if isinstance(result, tuple) else [result]


def dot(first: Sequence[Host], second: Sequence[Host]) -> float:
    """The real inner product, for which the transpose of a complex map is the conjugate one."""
    return sum(float(np.sum(widened(a).conj() * widened(b)).real) for a, b in zip(first, second))


class Trial:
    """Everything here is NumPy, and serves every device."""

    def __init__(self, record: Record, case: Case) -> None:
        self.record, self.case = record, case
        self.name = f"{record.name}[{case.label}]"
        self.args = self._drawn("inputs")
        #: The arguments that go to the device or are traced.
        self.inputs: list[Any] = [x for x in self.args if _is_input(x)]
        #: The positions among `inputs` of those that have a derivative.
        self.variables = [n for n, x in enumerate(self.inputs) if is_inexact(x)]
        #: Whether finite differences mean anything at these inputs.
        self.is_ordinary = all(
            isinstance(given, Draw) and given.ordinary
            for given, made in zip(case.args, self.args)
            if is_inexact(made)
        )

    def _rng(self, purpose: str) -> RandomState:
        rng = _generator(purpose)
        rng.seed(zlib.crc32(f"{self.name} {purpose}".encode()))
        return rng

    def _drawn(self, purpose: str) -> list[Any]:
        rng = self._rng(purpose)
        return [np.asarray(x.make(rng)) if isinstance(x, Draw) else x for x in self.case.args]

    @cached_property
    def other_inputs(self) -> list[Any]:
        """A second draw, for the other half of `vmap`'s batch. Chosen numbers stay as they are."""
        return [x for x in self._drawn("other inputs") if _is_input(x)]

    def apply(self, function: Function, inputs: Sequence[Any]) -> Any:
        """The result of the record's function or oracle, with `inputs` for the host's."""
        if self.case.is_strided:
            inputs = [x[::-1, ::2].T if getattr(x, "ndim", 0) == 2 else x for x in inputs]
        given = iter(inputs)
        args = [next(given) if _is_input(x) else x for x in self.args]
        return function(*args, **self.case.options)

    def call(self, function: Function, inputs: Sequence[Any]) -> list[Any]:
        return listed(self.apply(function, inputs))

    def _oracle(self, shifts: Sequence[Any] = ()) -> Any:
        assert self.record.oracle is not None, f"{self.name} has no oracle and states no result"
        inputs = [_widened(x) for x in self.inputs]
        for position, shift in zip(self.variables, shifts):
            inputs[position] += shift
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return self.apply(self.record.oracle, inputs)

    @cached_property
    def answer(self) -> Any:
        """The right result, as the case or its oracle gives it."""
        return self._oracle() if self.case.known_value is None else self.case.known_value

    @cached_property
    def expected(self) -> list[Host]:
        """The right results, in the right dtypes."""
        widths = [dtypes.canonical(self.inputs[n].dtype) for n in self.variables]
        widest = dtypes.real_of(reduce(dtypes.promote, widths or [dtypes.float64]))
        dtype = dtypes.canonical(self.case.known_dtype or widest)
        narrowed = {dtypes.float64: dtype, dtypes.complex128: dtypes.complex_of(dtype)}
        results = map(np.asarray, listed(self.answer))
        with np.errstate(all="ignore"):
            return [y.astype(narrowed.get(y.dtype, y.dtype), copy=False) for y in results]

    @cached_property
    def outputs(self) -> list[int]:
        """The positions of the results that have a derivative."""
        return [n for n, y in enumerate(self.expected) if is_inexact(y)]

    @property
    def is_differentiated(self) -> bool:
        wanted = self.case.is_differentiated and self.case.error is None
        return wanted and bool(self.variables) and bool(self.outputs)

    @cached_property
    def precision(self) -> Any:
        """The narrowest dtype that a derivative passes through."""
        arrays = [*self.inputs, *self.expected]
        floating = [x.dtype for x in arrays if is_inexact(x)]
        return max(floating, key=lambda dtype: float(limits_of(dtype).eps))

    def _like(self, arrays: Sequence[Host], purpose: str) -> list[Host]:
        rng = self._rng(purpose)

        def part(x: Host) -> Any:
            return rng.uniform(0.5, 1.5, x.shape) * rng.choice([-1, 1], x.shape)

        return [
            np.asarray(part(x) + 1j * part(x) if x.dtype.kind == "c" else part(x), x.dtype)
            for x in arrays
        ]

    def direction(self, purpose: str) -> list[Host]:
        """A random step for each variable, the same whenever `purpose` is."""
        return self._like([self.inputs[n] for n in self.variables], purpose)

    @cached_property
    def tangents(self) -> list[Host]:
        return self.direction("tangents")

    @cached_property
    def cotangents(self) -> list[Host]:
        """Random, since many a wrong rule gets the gradient of a plain sum right."""
        results = [self.expected[n] for n in self.outputs]
        if self.case.known_gradient is not None:
            return [np.ones_like(y) for y in results]
        return self._like(results, "cotangents")

    def _slope(self, along: Sequence[Host], step: float, start: Sequence[Any] = ()) -> list[Host]:
        shifts = [(step * _widened(t), s) for t, s in zip(along, start or [0.0] * len(along))]
        ahead = listed(self._oracle([s + t for t, s in shifts]))
        behind = listed(self._oracle([s - t for t, s in shifts]))
        return [np.asarray(np.subtract(ahead[n], behind[n]) / (2 * step)) for n in self.outputs]

    @cached_property
    def slope(self) -> list[Host]:
        """The derivative of the results along the tangents, by finite differences."""
        return self._slope(self.tangents, _STEP)

    def slope_by(self, variable: int) -> list[Host]:
        """The same, as one variable moves alone."""
        along = [t if n == variable else np.zeros(()) for n, t in enumerate(self.tangents)]
        return self._slope(along, _STEP)

    def _partial(self, variable: int, position: Any, unit: complex) -> float:
        """The slope of the weighted results as one element moves along `unit`, 1 or 1j."""
        nudge = [np.zeros_like(t) for t in self.tangents]
        nudge[variable].flat[position] = unit
        return dot(self.cotangents, self._slope(nudge, _STEP))

    @cached_property
    def gradient(self) -> list[tuple[Host, Host]]:
        """For each variable, some flat positions and the gradient there, by finite differences."""
        rng, found = self._rng("positions"), []
        for number, tangent in enumerate(self.tangents):
            positions = np.arange(tangent.size)
            if tangent.size > _MOST_NUDGED:  # Faults gather at the ends, so those are always in.
                positions = np.r_[0, rng.choice(positions, _MOST_NUDGED - 2), tangent.size - 1]
            units: tuple[Any, ...] = (1, 1j) if tangent.dtype.kind == "c" else (1,)
            slopes = [sum(u * self._partial(number, at, u) for u in units) for at in positions]
            found.append((positions, np.array(slopes)))
        return found

    @cached_property
    def curvature(self) -> float:
        """The second derivative along the tangents and the direction "across", by differences."""
        across = [_SECOND_STEP * _widened(u) for u in self.direction("across")]
        ahead, behind = (
            dot(self.cotangents, self._slope(self.tangents, _SECOND_STEP, start))
            for start in (across, [-u for u in across])
        )
        return (ahead - behind) / (2 * _SECOND_STEP)
