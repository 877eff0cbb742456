"""Copies to the GPU that run beside its computations: from pinned memory, on a side stream."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from xpgrad.core.backend import Native
from xpgrad_cupy.device.current import Current

#: A smaller copy takes less time than the events that would let it overlap.
WORTH_OVERLAPPING = 2**18
#: How far the host may run ahead of the card.
_MOST_PINNED_BYTES = 2**28


@dataclass
class _Copy:
    """Memory that must not go back to its pool before `done`."""

    done: Any
    source: Native
    target: Native


def _mark(stream: Any) -> Any:
    return stream.record(cupy.cuda.Event(disable_timing=True))


class Uploads:
    """The copies under way to one device, which must be the current one."""

    def __init__(self) -> None:
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._copies: deque[_Copy] = deque()
        self._lock = threading.Lock()

    def start(self, host: Native) -> Callable[[], Native]:
        """Starts a copy. The function has the current stream wait for it, and gives the array."""
        with self._lock:
            self._retire()
            pinned = cupy.cuda.alloc_pinned_memory(host.nbytes)
            source = np.frombuffer(pinned, np.uint8, host.nbytes)
            source.view(host.dtype).reshape(host.shape)[...] = host
            target = cupy.ndarray(host.shape, host.dtype)
            # The pool hands out memory that work queued on the current stream may still be using.
            self._stream.wait_event(_mark(cupy.cuda.get_current_stream()))
            target.data.copy_from_host_async(pinned.ptr, host.nbytes, self._stream)
            self._copies.append(copy := _Copy(_mark(self._stream), source, target))
        device = target.device.id

        def arrive() -> Native:
            with Current(device):
                cupy.cuda.get_current_stream().wait_event(copy.done)
            copy.target = None  # From here on, the order of that stream protects it.
            return target

        return arrive

    def _retire(self) -> None:
        copies = self._copies
        while copies and (
            copies[0].done.done or sum(copy.source.nbytes for copy in copies) > _MOST_PINNED_BYTES
        ):
            copies[0].done.synchronize()
            copies.popleft()
