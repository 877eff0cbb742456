"""Getting what changes from call to call to a CUDA graph, which keeps its arguments for good.

The host writes each call's slots into a ring in mapped memory. The first kernel of the graph
copies the next row to the device, so a call takes one launch.
"""

from __future__ import annotations

import struct
import time
from typing import Any

import cupy

from xpgrad_cupy.codegen.render import Source, header
from xpgrad_cupy.device import driver
from xpgrad_cupy.runtime.queue import is_idle

#: By how many calls the host can be ahead of the device.
_RING = 64
#: The rings of tables that have died, each with the count of calls at which it can be freed.
_retired: dict[driver.SharedWords, int] = {}


def source() -> Source:
    return Source("take_table", header("device.cuh") + header("table.cuh"), 1, 0, [])


class Table:
    def __init__(self, layout: struct.Struct, function: driver.CudaFunction) -> None:
        for ring, calls in _retired.copy().items():
            if ring.words[0] >= calls:
                _retired.pop(ring, None)
        size = layout.size // 8
        self._layout, self._function, self._calls = layout, function, 0
        self._ring = driver.SharedWords(1 + _RING * size)
        self._ring.words[0] = 0
        self._memory = cupy.zeros(size + 1, cupy.uint64)
        cupy.cuda.get_current_stream().synchronize()
        self.address = self._memory.data.ptr
        self._given = self.address, self.address + layout.size, self._ring.address, size, _RING

    def offer(self, slots: list[Any], stream: int) -> None:
        """Writes `slots` to the ring, for the next `take` that runs to copy to the table."""
        words, calls = self._ring.words, self._calls
        while calls - words[0] >= _RING and not is_idle(stream):
            time.sleep(0)
        self._layout.pack_into(words, 8 + calls % _RING * self._layout.size, *slots)
        self._calls = calls + 1

    def take(self, stream: int) -> None:
        self._function.launch(self._given, stream)

    def withdraw(self) -> None:
        """Forgets a row that was offered and never taken. The device has to be idle."""
        self._calls = self._ring.words[0]

    def __del__(self) -> None:
        # The ring is freed without regard to streams, so no kernel may still be reading it. To wait
        # here could spoil a capture, since the collector runs at any moment.
        if self._calls and self._calls > self._ring.words[0]:
            _retired[self._ring] = self._calls
