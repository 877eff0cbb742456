"""What running a program involves on any device: its memory, its table, its status."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

from xpgrad.compiler.kernel.buffers import Buffer, Role
from xpgrad.compiler.program.explanation import explain
from xpgrad.compiler.program.ir import HostCall, Program
from xpgrad.compiler.program.memory import plan_memory
from xpgrad.compiler.stages import after_stage
from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.devices import NOWHERE
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.interrupts import interruptible
from xpgrad.core.transactions.claims import pausing
from xpgrad.core.values import QUIET

_SCALAR_FORMATS = {"f": "d", "i": "q", "b": "?7x"}


class Runtime:
    """The base of a backend's executable. Its arrays must have NumPy's views and reshaping.

    `empty(shape, dtype)` allocates an array, `contiguous` gives one in row-major order, copying
    if it must, and `address` gives where that starts.
    """

    def __init__(
        self,
        program: Program,
        backend: Backend,
        empty: Callable[[Shape, DType], Native],
        contiguous: Callable[[Native], Native],
        address: Callable[[Native], int],
    ) -> None:
        self.program, self.backend = program, backend
        self._empty, self._contiguous, self._address = empty, contiguous, address
        size = plan_memory(program.steps)
        after_stage("plan_memory", program, size)
        self.arena = empty((size,), dtypes.uint8)
        self.constants = [
            backend.upload(value.data) if value.device is NOWHERE else value.copy()
            for value in program.constants
        ]
        slots = program.arguments + program.results + program.status
        formats = [_SCALAR_FORMATS[b.dtype.kind] if b.role is Role.SCALAR else "Q" for b in slots]
        #: Packs a number for each scalar, and an address for each other slot.
        self.table = struct.Struct("=" + "".join(formats))
        self._arrays = [b.place for b in program.arguments if b.role is Role.ARGUMENT]
        self._results = [(buffer.shape, buffer.dtype) for buffer in program.results]

    def slots(self, arguments: Sequence[Native]) -> tuple[list[Any], list[Native], list[Native]]:
        """The table's slots, the new results, and the arrays to keep alive during the call."""
        slots, held = list(arguments), []
        for place in self._arrays:
            held.append(array := self._contiguous(slots[place]))
            slots[place] = self._address(array)
        results = list(starmap(self._empty, self._results))
        slots += map(self._address, results)
        return slots, results, held

    def address(self, buffer: Buffer, cells: Sequence[Native], counts: Sequence[int] = ()) -> int:
        """The address of a fixed buffer, given the iteration count of each enclosing repeat."""
        if buffer.slice:
            return self.address(buffer.slice.whole, cells, counts) + buffer.slice.at(counts)
        if buffer.role is Role.TEMPORARY:
            return self._address(self.arena) + buffer.place
        return self._address(self.array(buffer, cells))

    def array(self, buffer: Buffer, cells: Sequence[Native]) -> Native:
        """The memory of a buffer that stays at one address."""
        if buffer.role in (Role.CELL, Role.CONSTANT):
            return (cells if buffer.role is Role.CELL else self.constants)[buffer.place]
        start = self.address(buffer, cells) - self._address(self.arena)
        memory = self.arena[start : start + buffer.nbytes]
        return memory.view(buffer.dtype).reshape(buffer.shape)

    def call(self, step: HostCall, cells: Sequence[Native]) -> Callable[[], None]:
        """A function that runs one primitive eagerly, in the midst of generated code."""
        operands = [
            self.array(x, cells).reshape(y.shape) for x, y in zip(step.reads, step.node.args)
        ]
        outs = [self.array(buffer, cells) for buffer in step.writes]
        backend, op, params = self.backend, step.node.op, step.node.params
        assert op is not None

        def run() -> None:
            results = QUIET.copy().run(backend.run, op, operands, params)
            results = results if op.multiple_results else [results]
            for out, result in zip(outs, results, strict=True):
                backend.assign(out, result)

        # It may take long, or wait for another process, and no cell has been written yet.
        return lambda: interruptible(pausing, run)

    def raise_failure(self, status: Sequence[int]) -> None:
        """Raises what the first check that failed would have raised eagerly."""
        check, offender = self.program.checks[status[1] - 1], int(status[2])
        check.params["bounds"].enforce(offender, offender, check.line)

    def explain(self) -> str:
        return explain(self.program, self.arena.size)


def poll() -> None:
    """Lets Ctrl-C end a long program. No cell has been written yet."""
    interruptible(pausing, lambda: None)
