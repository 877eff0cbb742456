"""Which card a thread works on, and waiting for that card without disturbing a capture."""

from __future__ import annotations

import threading

import cupy

from xpgrad.core.forks import ForkSafeLock
from xpgrad_cupy.device.availability import explain_library_fault
from xpgrad_cupy.device.cards import is_in_use
from xpgrad_cupy.device.memory import explain_shortage

_capture_locks = [ForkSafeLock(threading.RLock) for _ in range(cupy.cuda.runtime.getDeviceCount())]


class Current:
    """Makes a card CuPy's current one for a while, and explains the failures of its libraries.

    To select a card creates a context on it, of some hundred megabytes. So the thread goes back to
    its former card only if that has one already. CuPy's own `with Device(...)` always goes back.
    """

    __slots__ = ("_index", "_outer")

    def __init__(self, index: int) -> None:
        self._index = index

    def __enter__(self) -> None:
        self._outer = cupy.cuda.runtime.getDevice()
        if self._outer != self._index:
            try:
                cupy.cuda.runtime.setDevice(self._index)
            except Exception as error:
                explain_shortage(error, self._index)
                raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None:
                explain_shortage(error, self._index)
                explain_library_fault(error)
        finally:
            if self._outer != self._index and is_in_use(self._outer):
                cupy.cuda.runtime.setDevice(self._outer)


def capturing() -> threading.RLock:
    """The lock to hold while capturing on the current card.

    To wait for a whole card while any of its streams is captured fails, and spoils that capture.
    """
    lock: threading.RLock = _capture_locks[cupy.cuda.runtime.getDevice()].lock
    return lock


def synchronize() -> None:
    """Waits for all the work on the current card."""
    with capturing():
        cupy.cuda.runtime.deviceSynchronize()


def is_spoilt_capture(error: BaseException) -> bool:
    """Whether a capture failed because code that knows nothing of the lock waited for the card."""
    return "captureinvalidated" in str(error).lower().replace("_", "")
