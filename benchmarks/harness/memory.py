"""Peak memory, asked of the system, since each library's own statistics count other things."""

from __future__ import annotations

import ctypes
import sys
import time
from pathlib import Path

MEANING = {
    "cpu": "the most that the process had resident, libraries included",
    "gpu": "what the driver gave the process beyond a bare context, allocators' pools included",
}


def resident_bytes(field: str = "VmRSS") -> int | None:
    """What this process has resident now. Only Linux tells."""
    if sys.platform == "linux":
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith(f"{field}:"):
                return int(line.split()[1]) * 1024
    return None


def peak_resident_bytes() -> int | None:
    # On Linux, `ru_maxrss` starts from the parent's figure.
    if peak := resident_bytes("VmHWM"):
        return peak
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def used_gpu_bytes() -> int | None:
    """What all processes hold, with this one's context. Allocators keep their peak."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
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
    return None if failed else total.value - free.value


def settled_gpu_bytes() -> int | None:
    """The same once it stands still: the driver takes a moment over a process that has ended."""
    used = used_gpu_bytes()
    for _ in range(40):
        time.sleep(0.05)
        if used == (used := used_gpu_bytes()):
            break
    return used
