"""Choosing among a library's plans by timing them on scratch memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import cupy

from xpgrad.compiler.program.ir import Routine
from xpgrad_cupy.device.availability import is_out_of_memory
from xpgrad_cupy.device.current import capturing, is_spoilt_capture
from xpgrad_cupy.device.memory import make_room
from xpgrad_cupy.libraries.plans import Declined, Plan, extent_bytes

#: Launches are timed so many at once, in a graph, so that the host's speed does not count.
_LAUNCHES = 4
_ROUNDS = 2
#: How much faster a plan must be to make up for results that vary from run to run.
_PRICE_OF_VARYING = 1.1
#: How much faster than those that the library ranks higher, so that noise does not decide.
_MARGIN = 1.02
#: Repeated, this byte is an ordinary number in every floating type.
_FILLING = 0x3C
_ALIGNMENT = 256


class Stopwatch:
    """Its memory is no part of CuPy's pool, and goes back to the device when it dies."""

    def __init__(self) -> None:
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._memory: Any = None
        #: Whether a capture of the last timing was spoilt, which need not be the plan's fault.
        self.is_disturbed = False

    def _scratch(self, sizes: Sequence[int]) -> list[int]:
        padded = (size + -size % _ALIGNMENT for size in sizes)
        *starts, total = itertools.accumulate(padded, initial=0)
        if self._memory is None or self._memory.size < total:
            self._memory = None
            if not make_room(2 * total):
                raise MemoryError(f"Timing would take {total:,} bytes")
            self._memory = cupy.cuda.Memory(total)
        cupy.cuda.runtime.memsetAsync(self._memory.ptr, _FILLING, total, self._stream.ptr)
        return [self._memory.ptr + start for start in starts]

    def _time(self, plan: Plan, addresses: Sequence[int]) -> float:
        stream = self._stream
        plan.launch(addresses, stream.ptr)  # This loads its kernels.
        with capturing():
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
            try:
                for _ in range(_LAUNCHES):
                    plan.launch(addresses, stream.ptr)
            finally:
                graph = stream.end_capture()
        marks = [cupy.cuda.Event() for _ in range(_ROUNDS + 1)]
        for mark in marks:
            graph.launch(stream)
            mark.record(stream)
        stream.synchronize()
        laps = itertools.starmap(cupy.cuda.get_elapsed_time, itertools.pairwise(marks))
        return float(min(laps)) / 1000 / _LAUNCHES

    def seconds(self, routine: Routine, plans: Sequence[Plan]) -> list[float]:
        """The time of each plan: infinite if it fails. Raises `MemoryError` if memory is short."""
        sizes = [extent_bytes(x) for x in routine.operands + routine.results]
        addresses = self._scratch([*sizes, max(plan.workspace_bytes for plan in plans)])
        cupy.cuda.get_current_stream().synchronize()  # Other work would slow the first plans.
        times, self.is_disturbed = [], False
        for plan in plans:
            try:
                times.append(self._time(plan, addresses))
            except Exception as error:  # Each library has its own for what it won't launch.
                self._stream.synchronize()  # This raises if the device itself has failed.
                if is_out_of_memory(error):
                    raise MemoryError(str(error)) from error
                self.is_disturbed |= is_spoilt_capture(error)
                times.append(math.inf)
        return times

    def fastest(self, routine: Routine, plans: Sequence[Plan]) -> Plan:
        best, least = None, math.inf
        for plan, seconds in zip(plans, self.seconds(routine, plans)):
            cost = seconds if plan.is_deterministic else seconds * _PRICE_OF_VARYING
            if cost * _MARGIN < least:
                best, least = plan, cost
        if best is None and self.is_disturbed:
            return plans[0]
        if best is None:
            raise Declined(f"No plan for {routine} can be launched and captured")
        return best
