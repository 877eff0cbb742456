"""Running a program on the GPU: as one CUDA graph, in which independent steps run side by side."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import TypeAlias

import cupy

from xpgrad.compiler.kernel.buffers import ALIGNMENT, FAILED, PENDING
from xpgrad.compiler.kernel.ir import Kernel
from xpgrad.compiler.lower import lower
from xpgrad.compiler.program.ir import HostFallback, LibraryCall, Repeat, Step, leaves
from xpgrad.compiler.program.memory import predecessors
from xpgrad.compiler.runtime import Runtime
from xpgrad.core.backend import Backend, Native
from xpgrad.core.interrupts import uninterrupted
from xpgrad.graph.task import Runner, Task
from xpgrad_cupy.codegen.render import render
from xpgrad_cupy.codegen.target import TARGET
from xpgrad_cupy.device import driver
from xpgrad_cupy.device.current import Current, capturing, is_spoilt_capture
from xpgrad_cupy.device.memory import is_shortage, with_room
from xpgrad_cupy.libraries.layouts import is_better_tiled
from xpgrad_cupy.libraries.planner import Libraries, without
from xpgrad_cupy.libraries.plans import Declined
from xpgrad_cupy.runtime import memsets, table
from xpgrad_cupy.runtime.queue import Queue, is_idle

#: Queues some work on a stream.
Enqueue: TypeAlias = Callable[[int], None]

#: How often to poll the error flag before asking the driver, and letting other threads run.
_SPINS = 4000
#: A graph takes memory and time to make for each launch, so a longer segment goes without.
_MOST_CAPTURED = 2**16


def _count(steps: Sequence[Step]) -> int:
    return sum(x.length * _count(x.steps) if isinstance(x, Repeat) else 1 for x in steps)


def _can_start_early(kernel: Kernel) -> bool:
    """Not with large tiled loops, whose blocks would pile up on the first idle processors."""
    return sum(launch.loop.points for launch in kernel.launches if launch.loop.tiled) <= 2**24


def _contiguous(x: Native) -> Native:
    return x if x._c_contiguous and x.data.ptr % ALIGNMENT == 0 else x.copy()


class GpuExecutable(Runtime):
    """A CUDA graph keeps raw addresses, so arguments and results are reached through a table."""

    def __init__(self, task: Task, backend: Backend, queue: Queue, libraries: Libraries) -> None:
        self._queue = queue
        target = replace(TARGET, layouts=libraries.layouts, avoids_library=is_better_tiled)
        while True:
            program = lower(task, target)
            kernels = [step for step in leaves(program.steps) if isinstance(step, Kernel)]
            calls = [step for step in leaves(program.steps) if isinstance(step, LibraryCall)]
            sources = [render(kernel) for kernel in kernels]
            loaded = queue.start_loading([*sources, table.source(), memsets.source()])
            routines = [call.routine for call in calls]
            try:
                plans = libraries.prepare(routines) if calls else []
                break
            except Declined as refusal:
                target = without(refusal.routines, target)
        for call, plan in zip(calls, plans):
            call.writes[-1].shape = (plan.workspace_bytes,)
        super().__init__(program, backend, queue.empty, _contiguous, attrgetter("data.ptr"))
        *functions, take, fill = loaded()
        self._edit = functools.partial(memsets.replace, fill) if calls else None
        self._plans = {id(call): plan for call, plan in zip(calls, plans)}
        self._kernels = {
            id(x): (f, s.buffers, queue.starts_early and _can_start_early(x))
            for x, f, s in zip(kernels, functions, sources)
        }
        self._table = table.Table(self.table, take)
        self._status = driver.SharedWords(len(program.status) + 1)
        self._status.words[0] = PENDING
        self._status_slots = [self._status.address + 8 * n for n in range(len(program.status))]

    def bind(self, cells: Sequence[Native]) -> Runner:
        segments = list(self.program.segments())
        if not segments or isinstance(segments[0], HostFallback):
            segments.insert(0, [])
        launches = [
            self._host(x, cells) if isinstance(x, HostFallback) else self._segment(x, cells, n == 0)
            for n, x in enumerate(segments)
        ]
        return functools.partial(self._run, launches, cells)

    def _host(self, step: HostFallback, cells: Sequence[Native]) -> Enqueue:
        call = self.call(step, cells)
        return lambda stream: call()

    def _segment(self, steps: Sequence[Step], cells: Sequence[Native], is_first: bool) -> Enqueue:
        """Steps that run one by one the first time, and as a graph from then on.

        So cells that are only used once cost no capture, and libraries are set up before one.
        """
        graph: driver.CudaGraph | None = None
        runs, replay = 0, cupy.cuda.runtime.graphLaunch

        def launch(stream: int) -> None:
            nonlocal graph, runs
            if graph is not None:
                replay(graph.handle, stream)
                return
            driver.make_current(self._queue.context)  # A new thread has none.
            # A capture that fails is tried ever more rarely: after 1, 2, 4, 8... runs.
            if runs.bit_count() == 1 and _count(steps) <= _MOST_CAPTURED:
                graph = uninterrupted(self._capture_and_replay, steps, cells, is_first, stream)
                if graph is not None:
                    return
            if is_first:
                with_room(self._table.take, stream)
            # Cells may be written by several kernels, and all of those must be launched or none.
            uninterrupted(self._launch, steps, cells, stream)
            runs += 1

        return launch

    def _capture_and_replay(
        self, steps: Sequence[Step], cells: Sequence[Native], is_first: bool, caller: int
    ) -> driver.CudaGraph | None:
        """Queues the steps on `caller` as a new graph. None if that cannot be done just now."""
        stream = self._queue.capture_stream.ptr
        take = functools.partial(self._table.take, stream) if is_first else lambda: None
        launches: list[tuple[Callable[[], object], list[int]]] = [(take, [])]
        for step, awaited in zip(steps, predecessors(steps)):
            early = all(isinstance(steps[n], Kernel) for n in awaited)
            launch = functools.partial(self._launch, [step], cells, stream, early=early)
            launches.append((launch, [n + 1 for n in awaited] or [0]))
        try:
            with capturing():
                graph = with_room(driver.CudaGraph, launches, stream, self._edit)
            # The first launch uploads the graph, which takes memory.
            with_room(cupy.cuda.runtime.graphLaunch, graph.handle, caller)
        except Exception as error:
            if is_spoilt_capture(error) or is_shortage(error):
                return None
            raise
        return graph

    def _launch(
        self,
        steps: Sequence[Step],
        cells: Sequence[Native],
        stream: int,
        counts: tuple[int, ...] = (),
        early: bool = False,
    ) -> bool:
        """Launches the steps. `early` and the result say if the last launch was of our kernels."""
        for step in steps:
            if isinstance(step, Repeat):
                for count in range(step.length):
                    early = self._launch(step.steps, cells, stream, (*counts, count), early)
            elif isinstance(step, Kernel):
                function, buffers, can = self._kernels[id(step)]
                words = [self._table.address, *(self.address(x, cells, counts) for x in buffers)]
                with_room(function.launch, words, stream, early and can)
                early = True
            else:
                addresses = [self.address(x, cells, counts) for x in (*step.reads, *step.writes)]
                with_room(self._plans[id(step)].launch, addresses, stream)
                early = False
        return early

    def _run(
        self, launches: list[Enqueue], cells: Sequence[Native], arguments: Sequence[Native]
    ) -> list[Native]:
        # `cells` and `_held` are here only to keep their memory alive.
        queue, order = self._queue, self._queue.order
        if cupy.cuda.runtime.getDevice() != queue.index:
            with Current(queue.index):
                return self._run(launches, cells, arguments)
        with queue.mutex.lock:
            try:
                stream = queue.current_stream()
                slots, results, _held = self.slots(arguments)
                self._table.offer(slots + self._status_slots, stream)
                for launch in launches:
                    if order.last != queue.last:
                        order.follow()
                    launch(stream)
                if order.last != queue.last:
                    order.follow()
                if self._status_slots:
                    self._await_error_flag(stream)
            except BaseException:
                with Current(queue.index):  # It explains running out of memory.
                    self.backend.synchronize()  # Or the next call could read this one's flag.
                    self._table.withdraw()
                    self._status.words[0] = PENDING
                    raise
        return results

    def _await_error_flag(self, stream: int) -> None:
        """The flag is written early in the step, and the rest of the step runs meanwhile."""
        status = self._status.words
        while not any(status[0] for _ in range(_SPINS)) and not is_idle(stream):
            time.sleep(0)
        if status[0] == FAILED:
            self.backend.synchronize()
            self.raise_failure(status[:])
        status[0] = PENDING
