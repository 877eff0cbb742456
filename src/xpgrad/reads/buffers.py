"""Reads of what keeps its state as bytes: arrays, buffers and random generators."""

from __future__ import annotations

import array
import ctypes
import inspect
import math
import mmap
import pickle
import random
import sys
import weakref
from typing import Any

import numpy as np

from xpgrad.core.array import Array
from xpgrad.core.backend import Backend
from xpgrad.core.devices import native_device
from xpgrad.core.tree.references import instance_dict

#: To compare more bytes than this in each call would take longer than to trace again.
MOST_BYTES = 2**28

BUFFERS: Any = (bytearray, memoryview, array.array, mmap.mmap, np.void, ctypes.Array.__base__)
#: What a tensor of PyTorch's has besides its numbers.
TENSOR_STATE = ("grad", "requires_grad")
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


def address(x: Any) -> object:
    """Where and how the numbers of a plain array lie in memory, if its library tells."""
    if type(x) is np.ndarray:
        return x.__array_interface__ if x.dtype != object else None
    is_cupy = type(x) is getattr(sys.modules.get("cupy"), "ndarray", None)
    return (x.data.ptr, x.shape, x.strides, x.dtype) if is_cupy else None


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


class _Numbers:
    """The numbers of an array or a buffer, which are compared where they lie."""

    def __init__(self, x: Any) -> None:
        self._array = x
        self.kind = type(x), *(getattr(x, name, None) for name in ("shape", "dtype", "device"))

    def detach(self) -> None:
        """Makes it safe from later writes to the array."""
        raise NotImplementedError


class _OnHost(_Numbers):
    def _bytes(self) -> Any:
        x = self._array
        if isinstance(x, np.ndarray):
            return x.ravel().view(np.uint8).data if x.dtype != object else x.tobytes()
        return x if isinstance(x, bytes) else memoryview(x).tobytes()

    def detach(self) -> None:
        self._array = bytes(self._bytes())

    def __eq__(self, other: Any) -> bool:
        copy, now = bytes(other._bytes()), self._bytes()
        return len(copy) == len(now) and copy.startswith(now)  # Unlike `==`, it takes any buffer.


class _OnDevice(_Numbers):
    def _backend(self) -> Backend:
        device = native_device(self._array)
        assert device is not None
        return device.backend

    def detach(self) -> None:
        self._array = self._backend().copy(self._array)

    def __eq__(self, other: Any) -> bool:
        backend, arrays = self._backend(), (self._array, other._array)
        if backend.same_bits(*arrays):
            return True
        # `same_bits` may fail to be sure, as of NaN.
        return len({backend.download(x).tobytes() for x in arrays}) == 1


#: The latest copy of each array by its id, which all traces share while the numbers stay.
_copies: weakref.WeakValueDictionary[int, _Numbers] = weakref.WeakValueDictionary()


def contents(x: Any, index: Any, *_: Any) -> Any:
    """Something that equals that of a like array, or part, if their numbers are the same bits."""
    if isinstance(x, Array):
        return x._base()._value, x._alias and x._alias[1]
    if isinstance(x, BUFFERS):
        return _OnHost(x)
    part = _part(x, index)
    return _OnHost(np.asarray(part)) if isinstance(x, np.ndarray) else _OnDevice(part)


def detached(found: Any, holder: Any) -> Any:
    """What `contents` gave for `holder`, safe from later writes to it."""
    if not isinstance(found, _Numbers):
        return found
    copy = _copies.get(id(holder))
    if copy is not None and copy.kind == found.kind and found == copy:
        return copy
    found.detach()
    _copies[id(holder)] = found
    return found


def progress(x: Any, *_: Any) -> str:
    return inspect.getgeneratorstate(x)


def random_state(x: Any, *_: Any) -> object:
    """The state of a random generator, or None for anything else."""
    cls = type(x)
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return random.Random.getstate(x)
    if cls.__module__.startswith("numpy.random") and not callable(x):
        return pickle.dumps(x)
    if cls is getattr(sys.modules.get("torch"), "Generator", None):
        return x.get_state().numpy().tobytes()
    return None
