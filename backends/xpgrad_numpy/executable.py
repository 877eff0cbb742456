"""Running a program on the CPU: one native call for a whole step."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence

import numpy as np

from xpgrad.compiler.lower import lower
from xpgrad.compiler.program import FAILED, Call, Library, leaves
from xpgrad.compiler.runtime import Runtime
from xpgrad.compiler.target import Sizes, Target, Way
from xpgrad.core.backend import Backend, Native
from xpgrad.core.dtypes import DType
from xpgrad.graph.task import Runner, Task
from xpgrad_numpy.approximations import EXPANSIONS
from xpgrad_numpy.machine_code import MachineCode, blas_address
from xpgrad_numpy.render import render


def _way(sizes: Sizes, dtype: DType, tf32: bool) -> Way:
    return Way.SUM if sizes.inner == 1 or sizes.work <= 256 * sizes.batch else Way.LIBRARY


TARGET = Target(product=_way, expansions=EXPANSIONS)


def _contiguous(x: Native) -> Native:
    if (
        type(x) is np.ndarray
        and (flags := x.flags).c_contiguous
        and flags.aligned
        and x.dtype.isnative
    ):
        return x
    return np.array(x, dtype=x.dtype.newbyteorder("="), order="C")


def _address(x: Native) -> int:
    return int(x.ctypes.data)


class CpuExecutable(Runtime):
    def __init__(self, task: Task, backend: Backend, target: Target = TARGET) -> None:
        super().__init__(lower(task, target), backend, np.empty, _contiguous, _address)
        self._code = MachineCode(render(self.program))
        self._status = (ctypes.c_int64 * len(self.program.status))()
        self._status_slots = [
            ctypes.addressof(self._status) + 8 * n for n in range(len(self._status))
        ]
        self._slots = ctypes.create_string_buffer(self.table.size + 8)
        #: Every call uses the same arena and table.
        self._lock = threading.Lock()

    def bind(self, cells: Sequence[Native]) -> Runner:
        multiplies = any(isinstance(step, Library) for step in leaves(self.program.steps))
        blas = [blas_address(name) if multiplies else 0 for name in ("sgemm", "dgemm")]
        addresses = [_address(self.arena), *blas, *map(_address, [*self.constants, *cells])]
        fixed = (ctypes.c_uint64 * len(addresses))(*addresses)
        segments: list[Callable[[], None]] = [
            self.call(segment, cells)
            if isinstance(segment, Call)
            else functools.partial(self._code.function(f"segment{number}"), self._slots, fixed)
            for number, segment in enumerate(self.program.segments())
        ]
        return functools.partial(self._run, segments, cells)

    def _run(
        self,
        segments: list[Callable[[], None]],
        cells: Sequence[Native],
        arguments: Sequence[Native],
    ) -> list[Native]:
        # `cells` and `_held` are here only to keep their memory alive.
        slots, results, _held = self.slots(arguments)
        with self._lock:
            self.table.pack_into(self._slots, 0, *slots, *self._status_slots)
            for segment in segments:
                segment()
            if self._status and self._status[0] == FAILED:
                self.raise_failure(self._status[:])
        return results
