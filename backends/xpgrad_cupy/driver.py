"""The CUDA driver's objects, each released when its wrapper is."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cuda

from xpgrad.core.errors import DeviceError


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call that has succeeded."""
    if result[0]:
        is_memory = result[0] == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise (MemoryError if is_memory else DeviceError)(f"CUDA failed: {result[0].name}")
    return result[-1]


def _release(owner: object, destroy: Callable[[Any], Any], handle: Any) -> None:
    weakref.finalize(owner, destroy, handle).atexit = False  # The driver may be gone by then.


class Module:
    """Loaded machine code."""

    def __init__(self, cubin: bytes) -> None:
        self._handle = checked(cuda.cuModuleLoadData(cubin))
        _release(self, cuda.cuModuleUnload, self._handle)

    def launcher(self, name: str, blocks: int, threads: int, arguments: Sequence[Any]) -> Launcher:
        function = checked(cuda.cuModuleGetFunction(self._handle, name.encode()))
        return Launcher(function, blocks, threads, arguments)


class Launcher:
    """Launches a kernel on a stream, with whatever its arguments, ctypes objects, hold by then."""

    def __init__(self, function: Any, blocks: int, threads: int, arguments: Sequence[Any]) -> None:
        self._head = function, blocks, 1, 1, threads, 1, 1, 0
        self._arguments = arguments
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))

    def __call__(self, stream: Any) -> None:
        checked(cuda.cuLaunchKernel(*self._head, stream, ctypes.addressof(self._pointers), 0))


class CudaGraph:
    """Launches that were captured once, and are replayed as one."""

    def __init__(self, launches: Sequence[Callable[[Any], None]], stream: Any) -> None:
        # Relaxed, since the garbage collector may free device memory at any moment.
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(cuda.cuStreamBeginCapture(stream, relaxed))
        try:
            for launch in launches:
                launch(stream)
        finally:
            ended = cuda.cuStreamEndCapture(stream)
        graph = checked(ended)
        try:
            self._handle = checked(cuda.cuGraphInstantiate(graph, 0))
        finally:
            cuda.cuGraphDestroy(graph)
        _release(self, cuda.cuGraphExecDestroy, self._handle)

    def launch(self, stream: Any) -> None:
        checked(cuda.cuGraphLaunch(self._handle, stream))


class SharedWords:
    """64-bit integers in host memory that kernels can write to, with no copy to wait for."""

    def __init__(self, count: int) -> None:
        host = checked(cuda.cuMemHostAlloc(8 * count, cuda.CU_MEMHOSTALLOC_DEVICEMAP))
        _release(self, cuda.cuMemFreeHost, host)
        first = int(checked(cuda.cuMemHostGetDevicePointer(host, 0)))
        self.words = (ctypes.c_int64 * count).from_address(int(host))
        self.addresses = [first + 8 * n for n in range(count)]


def is_idle(stream: Any) -> bool:
    """Whether all the work on a stream is done. Raises if any of it has failed."""
    result = cuda.cuStreamQuery(stream)
    return result[0] != cuda.CUresult.CUDA_ERROR_NOT_READY and checked(result) is not None


def primary_context(index: int) -> Any:
    """The context that CuPy uses on a device."""
    return checked(cuda.cuDevicePrimaryCtxRetain(checked(cuda.cuDeviceGet(index))))


make_current = cuda.cuCtxSetCurrent
stream_handle = cuda.CUstream
