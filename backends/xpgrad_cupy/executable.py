"""Running a program on the GPU: one small launch fills its table, and one graph does the rest."""

from __future__ import annotations

import ctypes
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import cupy

from xpgrad.compiler.lower import lower
from xpgrad.compiler.program import FAILED, PENDING, Call, Kernel, Product
from xpgrad.compiler.runtime import Runtime
from xpgrad.core.backend import Native
from xpgrad.graph.task import Runner, Task
from xpgrad_cupy import driver
from xpgrad_cupy.cublas import Cublas
from xpgrad_cupy.nvrtc import compile_source
from xpgrad_cupy.render import TARGET, THREADS, chunk_slots, render

if TYPE_CHECKING:
    from xpgrad_cupy.backend import CuPyBackend

Launch: TypeAlias = Callable[[Any], None]

#: How often to look at the verdict before asking the driver, and letting other threads run.
_SPINS = 4000
#: The one handle that stands for a different stream in each thread.
_PER_THREAD_STREAM = 2


class Queue:
    """What all compiled code on one device shares. Hold `lock` to use it."""

    def __init__(self, index: int) -> None:
        self.lock = threading.RLock()
        self.context = driver.primary_context(index)
        self._capture_stream = cupy.cuda.Stream(non_blocking=True)
        self._last: tuple[int, int] | None = None
        self._handle = None

    @functools.cached_property
    def cublas(self) -> Cublas:
        return Cublas()

    def current_stream(self) -> Any:
        """The caller's stream, once earlier calls on any other have finished with shared memory."""
        driver.make_current(self.context)  # A new thread has none.
        pointer = cupy.cuda.get_current_stream().ptr
        stream = pointer, threading.get_ident() if pointer == _PER_THREAD_STREAM else 0
        if stream != self._last:
            cupy.cuda.runtime.deviceSynchronize()
            self._last, self._handle = stream, driver.stream_handle(pointer)
        return self._handle

    def capture(self, launches: Sequence[Launch]) -> driver.CudaGraph:
        return driver.CudaGraph(launches, driver.stream_handle(self._capture_stream.ptr))


class _Stretch:
    """Launches that run one by one the first time, and as a graph from then on.

    So cells that are only used once cost no capture, and cuBLAS has set itself up before one.
    """

    def __init__(self, launches: list[Launch], queue: Queue) -> None:
        self._launches, self._queue = launches, queue
        self._has_run = False
        self._graph: driver.CudaGraph | None = None

    def __call__(self, stream: Any) -> None:
        if self._graph is None and self._has_run and len(self._launches) > 1:
            self._graph = self._queue.capture(self._launches)
        if self._graph is not None:
            return self._graph.launch(stream)
        for launch in self._launches:
            launch(stream)
        self._has_run = True
        return None


def _contiguous(x: Native) -> Native:
    return x if x.flags.c_contiguous else x.copy()


def _address(x: Native) -> int:
    address: int = x.data.ptr
    return address


class GpuExecutable(Runtime):
    """A graph keeps raw addresses. What changes from call to call is reached through the table."""

    def __init__(self, task: Task, backend: CuPyBackend) -> None:
        super().__init__(lower(task, TARGET), backend, cupy.ndarray, _contiguous, _address)
        self._current, self._queue = backend.current, backend.queue
        source, self._entries = render(self.program)
        driver.make_current(self._queue.context)
        self._module = driver.Module(
            compile_source(source, backend.native_device.compute_capability)
        )
        self._status = driver.SharedWords(len(self.program.status)) if self.program.status else None

        chunk = 8 * chunk_slots(self.program)
        starts = range(0, self.table.size, chunk)
        self._slots = ctypes.create_string_buffer(len(starts) * chunk)
        self._table = cupy.empty(len(starts) * chunk, cupy.uint8)
        self._fills = []
        for start in starts:
            target = ctypes.c_uint64(self._table.data.ptr + start)
            slots = (ctypes.c_char * chunk).from_buffer(self._slots, start)
            self._fills.append(self._module.launcher("fill_table", 1, chunk // 8, [target, slots]))

    def bind(self, cells: Sequence[Native]) -> Runner:
        with self._current(), self._queue.lock:
            driver.make_current(self._queue.context)
            segments = [
                _ignoring_stream(self.call(segment, cells))
                if isinstance(segment, Call)
                else _Stretch([self._launcher(step, cells) for step in segment], self._queue)
                for segment in self.program.segments()
            ]
        return functools.partial(self._run, [*self._fills, *segments], cells)

    def _launcher(self, step: Kernel | Product, cells: Sequence[Native]) -> Launch:
        if isinstance(step, Product):
            return self._queue.cublas.launcher(step, [self.address(b, cells) for b in step.buffers])
        name, blocks, buffers = self._entries[id(step)]
        addresses = [self._table.data.ptr, *(self.address(buffer, cells) for buffer in buffers)]
        return self._module.launcher(name, blocks, THREADS, list(map(ctypes.c_uint64, addresses)))

    def _run(
        self, launches: list[Launch], cells: Sequence[Native], arguments: Sequence[Native]
    ) -> list[Native]:
        # `cells` and `_held` are here only to keep their memory alive.
        status = self._status
        with self._current(), self._queue.lock:
            stream = self._queue.current_stream()
            slots, results, _held = self.slots(arguments)
            self.table.pack_into(self._slots, 0, *slots, *(status.addresses if status else ()))
            if status:
                self._run_checked(launches, stream, status.words)
            else:
                for launch in launches:
                    launch(stream)
        return results

    def _run_checked(self, launches: list[Launch], stream: Any, status: Any) -> None:
        """Waits for the verdict alone, which comes early, while the rest of the step goes on."""
        status[0] = PENDING
        try:
            for launch in launches:
                launch(stream)
            while not any(status[0] for _ in range(_SPINS)) and not driver.is_idle(stream):
                time.sleep(0)
        except BaseException:
            self.backend.synchronize()  # Or a late verdict would be taken for the next call's.
            raise
        if status[0] == FAILED:
            self.backend.synchronize()
            self.raise_failure(status[:])


def _ignoring_stream(call: Callable[[], None]) -> Launch:
    return lambda stream: call()
