"""Pausing Python's cycle collector."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import TypeVar

from xpgrad.core.forks import after_fork

R = TypeVar("R")

_is_paused = False


def uncollected(function: Callable[..., R], *args: object) -> R:
    """Calls `function` with the collector off, and leaves that as it was."""
    global _is_paused
    if not gc.isenabled():
        return function(*args)
    try:
        _is_paused = True
        gc.disable()
        return function(*args)
    finally:
        _is_paused = False
        gc.enable()


# The thread that would resume the collector does not exist in a forked process.
after_fork(lambda: gc.enable() if _is_paused else None)
