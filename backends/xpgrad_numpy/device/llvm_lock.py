"""The lock round every call of llvmlite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from xpgrad.core.forks import lock_that_forks_await
from xpgrad.core.interrupts import uninterrupted

R = TypeVar("R")

#: LLVM's global context is not made for two threads at once.
_lock = lock_that_forks_await()


def exclusively(action: Callable[..., R], *args: Any) -> R:
    """Forks and Ctrl-C have to wait for llvmlite, or they might leave its lock held for good."""

    def locked() -> R:
        with _lock:
            return action(*args)

    return uninterrupted(locked)
