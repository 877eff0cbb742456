"""Running a program on the CPU: one native call for a whole step."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Hashable, Sequence

import numpy as np

from xpgrad.compiler.kernel.buffers import FAILED
from xpgrad.compiler.lower import lower
from xpgrad.compiler.runtime import Runtime, poll
from xpgrad.compiler.stages import after_stage
from xpgrad.core.backend import Backend, Native
from xpgrad.core.forks import ForkSafeLock
from xpgrad.graph.task import Runner, Task
from xpgrad_numpy.codegen.host_calls import Control, link_python
from xpgrad_numpy.codegen.render import LlvmModule
from xpgrad_numpy.codegen.target import TARGET
from xpgrad_numpy.device.caches import CACHE_LINE
from xpgrad_numpy.device.machine_code import MachineCode
from xpgrad_numpy.device.processor import host
from xpgrad_numpy.device.threads import open_pool
from xpgrad_numpy.runtime.layouts import expensive_to_reorder, orders_of, reordered

#: It lets go of the GIL itself, and may leave an exception set.
_Entry = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


def _contiguous(x: Native) -> Native:
    is_plain = type(x) is np.ndarray and x.dtype.isnative
    if is_plain and (flags := x.flags).c_contiguous and flags.aligned:
        return x
    return np.array(x, dtype=x.dtype.newbyteorder("="), order="C")


def _no_convergence() -> None:
    raise np.linalg.LinAlgError("The eigenvalues or singular values did not converge")


_CALLED = {Control.POLL: poll, Control.NO_CONVERGENCE: _no_convergence}


def _address(x: Native) -> int:
    return int(x.ctypes.data)


class CpuExecutable(Runtime):
    def __init__(self, task: Task, backend: Backend, mutex: ForkSafeLock | None = None) -> None:
        super().__init__(lower(task, TARGET), backend, np.empty, _contiguous, _address)
        # A vector that straddles two cache lines costs as much as two.
        spare = np.empty(self.arena.size + CACHE_LINE, np.uint8)
        self.arena = spare[-_address(spare) % CACHE_LINE :][: self.arena.size]
        module = LlvmModule(self.program, host())
        if module.uses_threads:
            open_pool()
        link_python()
        after_stage("llvm", module.source)
        self._code = MachineCode(module.source, host(), hastily=module.is_brief)
        self._enter, self._host_calls = _Entry(self._code.address("enter")), module.host_calls
        self._status = (ctypes.c_int64 * len(self.program.status))()
        first = ctypes.addressof(self._status)
        self._status_slots = [first + 8 * n for n in range(len(self._status))]
        self._slots = ctypes.create_string_buffer(self.table.size + 8)
        #: Every call uses the same arena and table.
        self._mutex = mutex or ForkSafeLock()
        self._task, self._expensive = task, expensive_to_reorder(task, module.work)
        #: The same code for other layouts of the `_expensive` arguments.
        self._variants: dict[Hashable, CpuExecutable] = {}

    def bind(self, cells: Sequence[Native]) -> Runner:
        run = self._bind(cells)
        return functools.partial(self._by_layout, {(): run}, cells) if self._expensive else run

    def _by_layout(
        self, runners: dict[Hashable, Runner], cells: Sequence[Native], arguments: Sequence[Native]
    ) -> list[Native]:
        """Reads large transposed arguments where they lie."""
        orders = orders_of(arguments, self._expensive)
        if (key := tuple(orders.items())) not in runners:
            if key not in self._variants:
                task = reordered(self._task, orders)
                self._variants[key] = CpuExecutable(task, self.backend, self._mutex)
            runners[key] = self._variants[key]._bind(cells)
        turned = list(arguments)
        for place, order in orders.items():
            turned[place] = turned[place].transpose(order)
        return runners[key](turned)

    def _bind(self, cells: Sequence[Native]) -> Runner:
        calls = [self.call(step, cells) for step in self._host_calls]
        words = [id(_CALLED[word]) if word in _CALLED else 0 for word in Control]
        words += [_address(self.arena), *map(id, calls), *map(_address, [*self.constants, *cells])]
        return functools.partial(self._run, (ctypes.c_uint64 * len(words))(*words), (calls, cells))

    def _run(self, control: object, pointees: object, arguments: Sequence[Native]) -> list[Native]:
        # `pointees` and `_held` are here only to keep their memory alive.
        slots, results, _held = self.slots(arguments)
        with self._mutex.lock:
            self.table.pack_into(self._slots, 0, *slots, *self._status_slots)
            self._enter(self._slots, control)
            if self._status and self._status[0] == FAILED:
                self.raise_failure(self._status[:])
        return results
