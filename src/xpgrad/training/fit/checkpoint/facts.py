"""The facts that a checkpoint records about its run, as JSON data, and how they compare."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from xpgrad.core.backend import Native

#: Strings, numbers and `Fingerprint` values, by the names that errors use for them.
Facts: TypeAlias = dict[str, Any]

_BLOCK = 2**14
#: Larger numbers are compared exactly, since their rounding would hide changes to the small ones.
_LARGEST_ROUNDED = 2**12
_ROUNDING_ERRORS = 16


@functools.cache
def _weights() -> Native:
    generator = np.random.RandomState(0)  # Unlike a Generator, it is the same in every NumPy.
    return generator.uniform(0.5, 1.5, _BLOCK) * generator.choice([-1, 1], _BLOCK)


class Fingerprint:
    """A few numbers that change with the arrays that are added, but not with their rounding.

    Another machine may round the same preprocessing differently. So floats go into a sum with
    random weights, and all else into a checksum.
    """

    def __init__(self, *arrays: Native) -> None:
        self._crc, self._sum, self._variance, self._blocks = 0, 0.0, 0.0, 0
        #: Small arrays of one dtype, which are quicker to take together.
        self._waiting: list[Native] = []
        self._room = _BLOCK
        for array in arrays:
            self.add(array)

    def add(self, array: Native) -> None:
        if array.size > self._room or (self._waiting and array.dtype != self._waiting[0].dtype):
            self._flush()
        self._crc = zlib.crc32(str(array.shape).encode(), self._crc)
        if array.size > self._room:
            self._add_now(array)
        else:
            self._waiting.append(array.flatten())
            self._room -= array.size

    def _flush(self) -> None:
        if self._waiting:
            self._add_now(np.concatenate(self._waiting))
        self._waiting, self._room = [], _BLOCK

    def _add_now(self, array: Native) -> None:
        self._crc = zlib.crc32(array.dtype.name.encode(), self._crc)
        for start in range(0, array.size, _BLOCK):
            # `reshape` would copy a strided array whole.
            whole = array.reshape(-1) if array.flags.c_contiguous else array.flat
            block = whole[start : start + _BLOCK]
            if block.dtype.kind == "c":
                self._add_floats(block.real)
                self._add_floats(block.imag)
            elif block.dtype.kind == "f" and block.itemsize > 2:
                self._add_floats(block)
            else:
                self._crc = zlib.crc32(block.tobytes(), self._crc)

    def _add_floats(self, block: Native) -> None:
        x = block.astype(np.float64)
        if (exact := np.flatnonzero(~(np.abs(x) <= _LARGEST_ROUNDED))).size:
            # Machines differ in the sign that they give a NaN.
            numbers = np.where(np.isnan(x[exact]), np.nan, x[exact])
            self._crc = zlib.crc32(np.concatenate([exact, numbers]).tobytes(), self._crc)
            x[exact] = 0
        weights, self._blocks = _weights(), self._blocks + 1
        self._sum += float(weights[-self._blocks % _BLOCK] * (x @ weights[: len(x)]))
        # The sum has a rounding of its own.
        self._variance += max(float(np.finfo(block.dtype).eps), 1e-13) ** 2 * float(x @ x)

    @property
    def value(self) -> list[float]:
        """The checksum, the sum, and how far rounding could have moved that."""
        self._flush()
        return [self._crc, self._sum, _ROUNDING_ERRORS * math.sqrt(self._variance)]


def agree(then: Any, now: Any) -> bool:
    if isinstance(then, list) and isinstance(now, list):
        return bool(then[0] == now[0] and abs(then[1] - now[1]) <= max(then[2], now[2]))
    if isinstance(then, float) and isinstance(now, float):
        return math.isclose(then, now, rel_tol=1e-6) or (math.isnan(then) and math.isnan(now))
    return bool(then == now)


def in_common(first: Facts, second: Facts) -> Facts:
    return {name: fact for name, fact in first.items() if agree(fact, second.get(name))}


def differences(then: Facts, now: Facts) -> Iterator[str]:
    """A line for each fact that differs. Facts that either run lacks are skipped."""
    for name, fact in now.items():
        if name in then and not agree(then[name], fact):
            told = "other values" if isinstance(fact, list) else f"{then[name]} then, {fact} now"
            yield f"{name}: {told}"
