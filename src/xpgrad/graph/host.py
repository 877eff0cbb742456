"""Refusing host work that would happen once, while tracing, and not each time the graph runs."""

from __future__ import annotations

import contextlib
import math
import pickle
import random
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from xpgrad.core.array import Array
from xpgrad.core.devices import native_device
from xpgrad.core.errors import TraceError, located
from xpgrad.graph.references import references

#: Tells whether something is still as it was when the test was made.
Test: TypeAlias = Callable[[], bool]

#: Guarding an array takes a copy, and a function may well be within reach of a whole data set.
_LARGEST = 2**16


def numbers_test(array: Any) -> Test:
    """Tells whether an array still holds the numbers that it holds now."""
    if isinstance(array, Array):
        base, value = array._base(), array._base()._value
        return lambda: base._value is value
    device = native_device(array)
    assert device is not None
    backend = device.backend
    copy = backend.copy(array)
    # `same_bits` may fail to be sure, as of NaN.
    return lambda: (
        array.shape == copy.shape
        and (
            backend.same_bits(array, copy)
            or backend.download(array).tobytes() == backend.download(copy).tobytes()
        )
    )


class HostGuard:
    """Notices draws from random generators and writes to native arrays, which go round xpgrad."""

    def __init__(self, transform: str) -> None:
        self._transform = transform
        generators: list[Any] = [random, np.random]
        self._generators = {id(x): (x, _state(x)) for x in generators}
        self._arrays: dict[int, Test] = {}

    def search(self, roots: list[Any]) -> None:
        """Also guards those among `roots`, and those that they refer to."""
        for x in [*roots, *(reference.target for reference in references(roots))]:
            if isinstance(x, (random.Random, np.random.Generator, np.random.RandomState)):
                self._generators.setdefault(id(x), (x, _state(x)))
            elif id(x) not in self._arrays:
                # It may be of any library or dtype, and no concern of the function's at all.
                with contextlib.suppress(Exception):
                    if native_device(x) and math.prod(x.shape) <= _LARGEST:
                        self._arrays[id(x)] = numbers_test(x)

    def verify(self) -> None:
        if any(_state(generator) != state for generator, state in self._generators.values()):
            problem = (
                f"A random generator of NumPy's or Python's was used under {self._transform}, "
                "which would repeat its first draw"
            )
            raise TraceError(located(problem, "Use xg.random with xg.random.next_key()."))
        if not all(unchanged() for unchanged in self._arrays.values()):
            problem = f"Under {self._transform}, a write to an outside array would happen only once"
            raise TraceError(located(problem, "Keep what changes in an nn.State."))


def _state(generator: Any) -> object:
    if isinstance(generator, random.SystemRandom):
        return None
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.get_state(legacy=False))
