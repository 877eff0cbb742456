"""Ordering the uses of cells that are queued on different streams."""

from __future__ import annotations

import threading
from typing import Any

import cupy

from xpgrad_cupy.device.current import synchronize

#: The one handle that stands for a different stream in each thread.
_PER_THREAD_STREAM = 2


def stream_id(pointer: int) -> int:
    """A number that tells a stream of this thread from all others: usually its pointer."""
    return -threading.get_ident() if pointer == _PER_THREAD_STREAM else pointer


class StreamOrder:
    """Has each stream that uses cells wait for the one that used them last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stream: Any = None
        #: The `stream_id` of that stream. None during a change, so that nobody passes meanwhile.
        self.last: int | None = None

    def follow(self) -> None:
        """To be called before and after such work is queued, with the device current."""
        stream = cupy.cuda.get_current_stream()
        if (own := stream_id(stream.ptr)) == self.last:
            return
        with self._lock:
            self.last, before = None, self._stream
            if type(before) is cupy.cuda.Stream and before.ptr != _PER_THREAD_STREAM:
                stream.wait_event(before.record())
            elif before is not None:  # Another thread's own, or one that may have been destroyed.
                synchronize()
            self._stream, self.last = stream, own
