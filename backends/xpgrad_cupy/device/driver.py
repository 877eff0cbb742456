"""The CUDA driver's objects, each released when its wrapper is."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cuda

from xpgrad.core.errors import DeviceError, located
from xpgrad_cupy.device.cards import driver_version
from xpgrad_cupy.device.features import EDGE_DATA


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call that has succeeded."""
    if result[0]:
        raise DeviceError(f"CUDA failed: {result[0].name}")
    return result[-1]


#: Whether calls about the edges of a graph take and give data. If edges have some, others fail.
_HAS_EDGE_DATA = driver_version() >= EDGE_DATA
#: What such a call gets in the place of that data.
NO_EDGE_DATA = (None,) * _HAS_EDGE_DATA


def about_edges(name: str, suffix: str = "_v2") -> Any:
    """The form of a call that suits the driver. In CUDA 12 the one with data has a longer name."""
    return getattr(cuda, name + suffix if _HAS_EDGE_DATA and cuda.CUDA_VERSION < 13000 else name)


def _packed(words: Sequence[int]) -> Any:
    """The list of a kernel's arguments: a pointer to its one structure."""
    return ctypes.pointer((ctypes.c_uint64 * (len(words) + 1))(*words))


def _release(owner: object, destroy: Callable[[Any], Any], handle: Any) -> None:
    weakref.finalize(owner, destroy, handle).atexit = False  # The driver may be gone by then.


class CudaFunction:
    """The kernel of a module of machine code. Its one argument is a structure of 64-bit words."""

    def __init__(
        self, cubin: bytes, name: str, blocks: int, threads: int, shared_bytes: int
    ) -> None:
        self._blocks = blocks
        module = checked(cuda.cuModuleLoadData(cubin))
        _release(self, cuda.cuModuleUnload, module)
        self._handle = checked(cuda.cuModuleGetFunction(module, name.encode()))
        self._config = config = cuda.CUlaunchConfig()
        config.gridDimX, config.blockDimX = blocks % 2**31, threads
        config.sharedMemBytes = shared_bytes
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        early = cuda.CUlaunchAttribute()
        early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.attrs = [early]

    def launch(self, words: Sequence[int], stream: int, early: bool = False) -> None:
        """If `early`, it may start before the previous kernel ends, and waits for that itself."""
        if self._blocks >= 2**31:  # Only now, so that a result too large is reported as such.
            problem = f"One operation needs {self._blocks:,} blocks of threads, which no GPU has"
            raise MemoryError(located(problem, "Use a smaller batch or model."))
        arguments = _packed(words)
        self._config.hStream, self._config.numAttrs = cuda.CUstream(stream), early
        checked(cuda.cuLaunchKernelEx(self._config, self._handle, ctypes.addressof(arguments), 0))

    def add_to(self, graph: Any, words: Sequence[int], blocks: int, awaited: list[Any]) -> Any:
        """A new node of `graph`, which runs it on so many blocks."""
        arguments, node = _packed(words), cuda.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = self._handle, ctypes.addressof(arguments)
        node.gridDimX, node.blockDimX = blocks, self._config.blockDimX
        node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
        node.sharedMemBytes = self._config.sharedMemBytes
        return checked(cuda.cuGraphAddKernelNode(graph, awaited or None, len(awaited), node))


class CudaGraph:
    """Launches that are captured once, and replayed as one. Each waits for those it names.

    `edit` is given the driver's graph before it is made ready to run.
    """

    def __init__(
        self,
        launches: Sequence[tuple[Callable[[], object], list[int]]],
        stream: int,
        edit: Callable[[Any], None] | None = None,
    ) -> None:
        # Relaxed, since the garbage collector may free device memory at any moment.
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(cuda.cuStreamBeginCapture(stream, relaxed))
        try:
            ends: list[list[Any]] = []
            for launch, awaited in launches:
                _capture_after(stream, [node for n in awaited for node in ends[n]])
                launch()
                ends.append(_last_captured(stream))
            unawaited = set(range(len(ends))).difference(*(awaited for _, awaited in launches))
            _capture_after(stream, [node for n in sorted(unawaited) for node in ends[n]])
        finally:
            ended = cuda.cuStreamEndCapture(stream)
            if ended[0] == cuda.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
                checked(ended)  # This is the cause, whatever a library has made of it.
        graph = checked(ended)
        try:
            if edit:
                edit(graph)
            handle = checked(cuda.cuGraphInstantiate(graph, 0))
        finally:
            cuda.cuGraphDestroy(graph)
        _release(self, cuda.cuGraphExecDestroy, handle)
        self.handle = int(handle)


_capture_info = about_edges("cuStreamGetCaptureInfo", "_v3")
_set_awaited = about_edges("cuStreamUpdateCaptureDependencies")


def _last_captured(stream: int) -> list[Any]:
    result = _capture_info(stream)
    checked(result)
    return list(result[4])


def _capture_after(stream: int, nodes: list[Any]) -> None:
    replace = cuda.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    nodes = list({int(node): node for node in nodes}.values())
    checked(_set_awaited(stream, nodes, *NO_EDGE_DATA, len(nodes), int(replace)))


class SharedWords:
    """64-bit integers in host memory that kernels can reach, with no copy to wait for."""

    def __init__(self, count: int) -> None:
        host = checked(cuda.cuMemHostAlloc(8 * count, cuda.CU_MEMHOSTALLOC_DEVICEMAP))
        _release(self, cuda.cuMemFreeHost, host)
        #: Where the device sees the first.
        self.address = int(checked(cuda.cuMemHostGetDevicePointer(host, 0)))
        self.words = (ctypes.c_int64 * count).from_address(int(host))


def primary_context(index: int) -> Any:
    """The context that CuPy uses on a device."""
    return checked(cuda.cuDevicePrimaryCtxRetain(checked(cuda.cuDeviceGet(index))))


make_current = cuda.cuCtxSetCurrent
