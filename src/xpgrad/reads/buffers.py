"""Reads of what keeps its state as bytes: arrays, buffers and random generators."""

from __future__ import annotations

import array
import ctypes
import math
import mmap
import pickle
import random
import sys
from typing import Any

import numpy as np

from xpgrad.core.array import Array
from xpgrad.core.devices import native_device
from xpgrad.core.references import instance_dict

#: To compare more bytes than this in each call would take longer than to trace again.
MOST_BYTES = 2**28

BUFFERS: Any = (bytearray, memoryview, array.array, mmap.mmap, np.void, ctypes.Array.__base__)
_PROTOCOLS = ("__dlpack__", "__array_namespace__")


def is_array(x: Any) -> bool:
    """Whether `x` is an `xg.Array` with numbers, or an array of some library."""
    cls = type(x)
    if issubclass(cls, Array):
        return x._value.trace is None
    if issubclass(cls, (np.ndarray, np.generic)):
        return issubclass(cls, np.ndarray)
    try:  # The class is asked first, since the instance may have a `__getattr__`.
        return any(hasattr(cls, name) for name in _PROTOCOLS) and native_device(x) is not None
    except (TypeError, RuntimeError):  # xpgrad would refuse it, but may never be given it.
        return False


def holds_only_numbers(x: Any) -> bool:
    """Whether `x` is an array, and has neither objects in it nor such things as a mask."""
    if issubclass(type(x), np.ndarray):
        return x.dtype != object and (type(x) is np.memmap or not instance_dict(x))
    return is_array(x)


def is_tracer(x: Any) -> bool:
    return issubclass(type(x), Array) and x._value.trace is not None


def layout(x: Any, *_: Any) -> tuple[Any, ...]:
    if isinstance(x, np.ndarray):
        return x.shape, x.dtype
    return x.shape, x.dtype, x._value.device if isinstance(x, Array) else native_device(x)


def _part(x: Any, index: Any) -> Any:
    x = np.asarray(x) if isinstance(x, np.ndarray) else x
    return x if index is None else x[index]


def size_in_bytes(x: Any, index: Any) -> int:
    """How much `contents` would have to compare."""
    if isinstance(x, Array):
        return 0
    if isinstance(x, BUFFERS):
        return memoryview(x).nbytes
    part = _part(x, index)
    return getattr(part, "nbytes", None) or 8 * math.prod(part.shape)


class _OnDevice:
    """Numbers that are compared where they lie."""

    def __init__(self, x: Any) -> None:
        device = native_device(x)
        assert device is not None
        self.array, self.backend = x, device.backend

    def __eq__(self, other: object) -> bool:
        assert isinstance(other, _OnDevice)
        backend, arrays = self.backend, (self.array, other.array)
        # `same_bits` may fail to be sure, as of NaN.
        return (
            backend.same_bits(*arrays) or len({backend.download(x).tobytes() for x in arrays}) == 1
        )


def contents(x: Any, index: Any, *_: Any) -> Any:
    """Something that equals that of another array, or part, if their numbers are the same bits."""
    if isinstance(x, Array):
        return x._base()._value, x._alias and x._alias[1]
    if isinstance(x, BUFFERS):
        return memoryview(x).tobytes()
    part = _part(x, index)
    return np.asarray(part).tobytes() if isinstance(x, np.ndarray) else _OnDevice(part)


def detached(found: Any) -> Any:
    """What `contents` gave, safe from later writes to the array."""
    if isinstance(found, _OnDevice):
        found.array = found.backend.copy(found.array)
    return found


def generator_state(x: Any, *_: Any) -> object:
    """The state of a random generator, or None for anything else."""
    cls = type(x)
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return random.Random.getstate(x)
    if cls.__module__.startswith("numpy.random") and not callable(x):
        return pickle.dumps(x)
    if cls is getattr(sys.modules.get("torch"), "Generator", None):
        return x.get_state().numpy().tobytes()
    return None
