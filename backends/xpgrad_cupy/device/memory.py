"""Sharing the current card's memory between CuPy's pool and those who go straight to the driver.

The pool keeps what is freed. Kernels, graphs and the libraries' handles cannot draw on that.
"""

from __future__ import annotations

import gc
import re
from collections.abc import Callable
from typing import Any, TypeVar

import cupy

from xpgrad.core.errors import located
from xpgrad_cupy.device.availability import is_out_of_memory

R = TypeVar("R")

#: A library that starts, or loads its kernels, may take so many bytes.
_HEADROOM = 2**29


def _give_back() -> None:
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()


def _free_bytes() -> int:
    return int(cupy.cuda.runtime.memGetInfo()[0])


def make_room(size: int = _HEADROOM) -> bool:
    """Whether the driver has so many bytes, once the pool has given back what it must."""
    if _free_bytes() < size:
        cupy.get_default_memory_pool().free_all_blocks()
    return _free_bytes() >= size


def with_room(function: Callable[..., R], *args: Any) -> R:
    """Calls `function`, and again with an emptied pool if the driver was short of memory."""
    try:
        return function(*args)
    except Exception as error:
        # That is the host's error, or the pool's, which has tried this by itself.
        if isinstance(error, MemoryError) or not _may_be_shortage(error):
            raise
    _give_back()
    return function(*args)


def _may_be_shortage(error: Exception) -> bool:
    """cuBLAS and cuDNN do not always name the cause."""
    is_vague = re.search("NOT_INITIALIZED|INTERNAL_ERROR|EXECUTION_FAILED", str(error)) is not None
    return is_out_of_memory(error) or (is_vague and _free_bytes() < _HEADROOM)


def explain_shortage(error: BaseException) -> None:
    """Raises `MemoryError` in place of any library's own error for a full card."""
    is_of_pool = isinstance(error, cupy.cuda.memory.OutOfMemoryError)
    if is_of_pool or (is_out_of_memory(error) and not isinstance(error, MemoryError)):
        index = cupy.cuda.runtime.getDevice()
        problem = f"gpu:{index} has {_free_bytes():,} bytes free. {str(error).rstrip('.')}"
        raise MemoryError(located(problem, "Use a smaller batch or model.")) from None
