"""What all the compiled code on one device shares: a lock, streams, and loaded kernels."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import cupy

from xpgrad.compiler.kernel.buffers import ALIGNMENT
from xpgrad.core.backend import Native
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.forks import ForkSafeLock
from xpgrad.core.interrupts import uninterrupted
from xpgrad_cupy.codegen.render import Source
from xpgrad_cupy.codegen.target import THREADS
from xpgrad_cupy.device import driver
from xpgrad_cupy.device.cards import cards
from xpgrad_cupy.device.current import synchronize
from xpgrad_cupy.device.features import early_launch_problem
from xpgrad_cupy.device.nvrtc import compile_source
from xpgrad_cupy.device.streams import StreamOrder, stream_id

_NOT_READY = 600
_MOST_COMPILERS = 16
#: So many scalars fill the smallest block of the pool, so one that is kept holds no more than that.
_SCALARS = 32


def is_idle(stream: int) -> bool:
    """Whether all the work on a stream is done. Raises if any of it has failed."""
    status = cupy.cuda.runtime.streamQuery(stream)
    if status not in (0, _NOT_READY):
        raise cupy.cuda.runtime.CUDARuntimeError(status)
    return not status


class Queue:
    """Hold `mutex.lock` to use it."""

    def __init__(self, index: int, mutex: ForkSafeLock, order: StreamOrder) -> None:
        self.index, self.mutex, self.order = index, mutex, order
        self.context = driver.primary_context(index)
        self.capture_stream = cupy.cuda.Stream(non_blocking=True)
        self._capability = cupy.cuda.Device(index).compute_capability
        self.starts_early = early_launch_problem(cards()[index]) is None
        #: The `stream_id` of the stream of the latest call.
        self.last: int | None = None
        self._scalars: list[cupy.cuda.MemoryPointer] = []
        self._functions = weakref.WeakValueDictionary[tuple[str, int], driver.CudaFunction]()

    def current_stream(self) -> int:
        """The caller's stream, once earlier calls on any other have finished with shared memory."""
        pointer: int = cupy.cuda.get_current_stream().ptr
        if pointer != self.last and (stream := stream_id(pointer)) != self.last:
            synchronize()
            self.last, self._scalars = stream, []  # A block returns to the pool of its stream.
        return pointer

    def empty(self, shape: Shape, dtype: DType) -> Native:
        """A new array. Scalars are cut from one block, in half the time that the pool takes."""
        if shape:
            return cupy.ndarray(shape, dtype)
        if not self._scalars:
            block = cupy.cuda.alloc(_SCALARS * ALIGNMENT)
            self._scalars = [block + n * ALIGNMENT for n in range(_SCALARS)]
        return cupy.ndarray(shape, dtype, self._scalars.pop())

    def start_loading(self, sources: Sequence[Source]) -> Callable[[], list[driver.CudaFunction]]:
        """Compiles in background threads. The result waits, and gives the kernels."""
        loaded = dict(self._functions)
        missing = {x.text for x in sources if (x.text, x.blocks) not in loaded}
        pool = ThreadPoolExecutor(_MOST_COMPILERS)
        longest_first = sorted(missing, key=len, reverse=True)
        # Ctrl-C inside the pool or a future could leave a lock held, and a worker stuck on it.
        cubins = {
            text: uninterrupted(pool.submit, compile_source, text, self._capability)
            for text in longest_first
        }
        pool.shutdown(wait=False)

        def finish() -> list[driver.CudaFunction]:
            driver.make_current(self.context)  # A new thread has none.
            for name, text, blocks, shared_bytes, _ in sources:
                if (text, blocks) not in loaded:
                    cubin = uninterrupted(cubins[text].result)
                    function = driver.CudaFunction(cubin, name, blocks, THREADS, shared_bytes)
                    loaded[text, blocks] = self._functions[text, blocks] = function
            return [loaded[x.text, x.blocks] for x in sources]

        return finish
