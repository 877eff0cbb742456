"""Peak memory, asked of the system, since each library's own statistics count other things."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable

MEANING = {
    "cpu": "the most that the process had resident, libraries included",
    "gpu": "what the driver gave the process beyond a bare context, allocators' pools included",
}


def _peak_resident_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _free_gpu_bytes() -> int | None:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    # Every contender works in the primary context of device 0.
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    if (
        driver.cuInit(0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or driver.cuCtxPushCurrent_v2(context)
    ):
        return None
    failed = driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    return None if failed else free.value


def memory_gauge(device: str) -> Callable[[], int | None]:
    """A function that gives the peak so far. Make it before anything is put on the device."""
    if device == "cpu":
        return _peak_resident_bytes
    before = _free_gpu_bytes()

    def taken() -> int | None:
        # The allocators keep what a step frees, so what they hold is the peak of the steps.
        after = _free_gpu_bytes()
        return None if before is None or after is None else before - after

    return taken
