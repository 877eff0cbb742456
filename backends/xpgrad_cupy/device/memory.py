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
from xpgrad_cupy.device.cards import is_in_use

R = TypeVar("R")

#: A library that starts, or loads its kernels, may take so many bytes.
_HEADROOM = 2**29


def _free_bytes() -> int:
    try:
        return int(cupy.cuda.runtime.memGetInfo()[0])
    except Exception as error:
        if is_out_of_memory(error):  # To ask takes a context, and there is no room for one.
            return 0
        raise


def make_room(size: int = _HEADROOM) -> bool:
    """Whether the driver has so many bytes, once the pool has given back what it must."""
    if _free_bytes() >= size:
        return True
    cupy.get_default_memory_pool().free_all_blocks()
    return _free_bytes() >= size


def is_shortage(error: BaseException) -> bool:
    """Whether a full card is to blame. cuBLAS and cuDNN do not always say so."""
    is_vague = re.search("NOT_INITIALIZED|INTERNAL_ERROR|EXECUTION_FAILED", str(error)) is not None
    return is_out_of_memory(error) or (is_vague and _free_bytes() < _HEADROOM)


def with_room(function: Callable[..., R], *args: Any) -> R:
    """Calls `function`, and again with an emptied pool if the driver was short of memory."""
    try:
        return function(*args)
    except Exception as error:
        # That is the host's error, or the pool's, which has tried this by itself.
        if isinstance(error, MemoryError) or not is_shortage(error):
            raise
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    return function(*args)


def explain_shortage(error: BaseException, index: int) -> None:
    """Raises `MemoryError` in place of any library's own error for a full card."""
    is_of_pool = isinstance(error, cupy.cuda.memory.OutOfMemoryError)
    if is_of_pool or (not isinstance(error, MemoryError) and is_shortage(error)):
        free = _free_bytes() if is_in_use(index) else 0
        problem = f"gpu:{index} has {free:,} bytes free. {str(error).rstrip('.')}"
        repair = "Use a smaller batch or model, and see what else uses the card: nvidia-smi"
        raise MemoryError(located(problem, repair)) from None
