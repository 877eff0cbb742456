"""Running a program on the GPU: as one CUDA graph, in which independent steps run side by side."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter

import cupy

from xpgrad.compiler.kernel.buffers import ALIGNMENT, FAILED, PENDING, Buffer
from xpgrad.compiler.kernel.ir import Kernel
from xpgrad.compiler.lower import lower
from xpgrad.compiler.program.ir import HostCall, LibraryCall, ProcedureCall, Repeat, Step, leaves
from xpgrad.compiler.program.memory import predecessors
from xpgrad.compiler.runtime import Runtime, poll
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
from xpgrad_cupy.runtime.control import MOST_CAPTURED, Enqueue, is_steered, launches_in, steer
from xpgrad_cupy.runtime.queue import Queue, is_idle

#: How often to poll the error flag before asking the driver, and letting other threads run.
_SPINS = 4000


def _can_start_early(kernel: Kernel | ProcedureCall) -> bool:
    """Not with large tiled loops, whose blocks would pile up on the first idle processors."""
    launches = kernel.launches if isinstance(kernel, Kernel) else ()
    return sum(launch.loop.points for launch in launches if launch.loop.tiled) <= 2**24


def _contiguous(x: Native) -> Native:
    return x if x._c_contiguous and x.data.ptr % ALIGNMENT == 0 else x.copy()


class GpuExecutable(Runtime):
    """A CUDA graph keeps raw addresses, so arguments and results are reached through a table."""

    def __init__(self, task: Task, backend: Backend, queue: Queue, libraries: Libraries) -> None:
        self._queue = queue
        target = replace(TARGET, layouts=libraries.layouts, avoids_library=is_better_tiled)
        while True:
            program = lower(task, target)
            kernels = [
                step for step in leaves(program.steps) if isinstance(step, (Kernel, ProcedureCall))
            ]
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
        self._status = driver.SharedWords(len(program.status) + 2)
        #: The last word, which stops the procedures that are watched.
        self._stop = len(program.status) + 1
        self._status.words[0], self._status.words[self._stop] = PENDING, 0
        self._status_slots = [self._status.address + 8 * n for n in range(len(program.status))]

    def bind(self, cells: Sequence[Native]) -> Runner:
        steps = self.program.steps
        # The first segment also fills the table.
        count = next((n for n, step in enumerate(steps) if is_steered(step)), len(steps))
        first = self._segment(steps[:count], cells, is_first=True)
        launches = [first, *steer(steps[count:], _Bound(self, cells))]
        return functools.partial(self._run, launches, cells)

    def _segment(self, steps: Sequence[Step], cells: Sequence[Native], is_first: bool) -> Enqueue:
        """Steps that run one by one the first time, and as a graph from then on.

        So cells that are only used once cost no capture, and libraries are set up before one.
        """
        graph: driver.CudaGraph | None = None
        runs, replay = 0, cupy.cuda.runtime.graphLaunch

        def launch(stream: int, counts: tuple[int, ...]) -> None:
            nonlocal graph, runs
            if graph is not None:
                replay(graph.handle, stream)
                return
            driver.make_current(self._queue.context)  # A new thread has none.
            # A capture that fails is tried ever more rarely: after 1, 2, 4, 8... runs.
            if runs.bit_count() == 1 and launches_in(steps) <= MOST_CAPTURED:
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
            early = all(isinstance(steps[n], (Kernel, ProcedureCall)) for n in awaited)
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
            elif isinstance(step, (Kernel, ProcedureCall)):
                function, buffers, can = self._kernels[id(step)]
                words = [self._table.address, *(self.address(x, cells, counts) for x in buffers)]
                words += [self._status.address + 8 * self._stop] * isinstance(step, ProcedureCall)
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
                    launch(stream, ())
                if order.last != queue.last:
                    order.follow()
                if self._status_slots:
                    self._await_error_flag(stream)
            except BaseException:
                with Current(queue.index):  # It explains running out of memory.
                    self._status.words[self._stop] = 1
                    self.backend.synchronize()  # Or the next call could read this one's flag.
                    self._table.withdraw()
                    self._status.words[0], self._status.words[self._stop] = PENDING, 0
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


class _Bound:
    """An executable with its cells, as the device that `steer` drives."""

    def __init__(self, executable: GpuExecutable, cells: Sequence[Native]) -> None:
        self._executable, self._cells = executable, cells

    def segment(self, steps: Sequence[Step], moves: bool) -> Enqueue:
        executable, cells = self._executable, self._cells
        if not moves:
            return executable._segment(steps, cells, is_first=False)

        def launch(stream: int, counts: tuple[int, ...]) -> None:
            driver.make_current(executable._queue.context)  # A new thread has none.
            executable._launch(steps, cells, stream, counts)

        return launch

    def host_call(self, step: HostCall) -> Enqueue:
        call, queue = self._executable.call(step, self._cells), self._executable._queue

        def run(stream: int, counts: tuple[int, ...]) -> None:
            call()
            if queue.order.last != queue.last:
                queue.order.follow()

        return run

    def watched(self, step: ProcedureCall) -> Enqueue:
        launch = self.segment([step], moves=True)

        def run(stream: int, counts: tuple[int, ...]) -> None:
            launch(stream, counts)
            while not any(is_idle(stream) for _ in range(_SPINS)):
                poll()  # If this raises, `_run` stops the procedure.
                time.sleep(0)

        return run

    def read(self, buffer: Buffer) -> int:
        return int(self._executable.array(buffer, self._cells).get().item())
