"""Keeping locks usable across `fork`, whose child has only the thread that forked."""

from __future__ import annotations

import _imp
import contextlib
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Generic, Self, TypeVar, overload

from xpgrad.core.errors import is_ours

T = TypeVar("T")

#: Seconds that a fork waits for an import, which might in turn be waiting for the forking thread.
_LONGEST_IMPORT = 30


class cached_property(Generic[T]):
    """`functools.cached_property`, without the lock that it shares among instances in Python 3.11.

    Threads that race may each compute a value. All of them get the one that was stored first.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> T: ...
    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self._name, self._compute(instance))


class ForkSafeLock:
    """A lock that is free in a forked process, which lacks the thread that would release it."""

    def __init__(self, make: Callable[[], Any] = threading.Lock) -> None:
        self._make, self.lock = make, make()
        _fork_safe_locks.add(self)


def after_fork(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def around_fork(before: Callable[[], object], after: Callable[[], object]) -> None:
    """Runs `before` ahead of each fork, and `after` in both processes.

    Unlike Python's own hooks, the first to be registered runs first. So what a module waits for
    may still need the locks of modules that were imported later.
    """
    _hooks.append((before, after))


def lock_that_forks_await() -> threading.RLock:
    """A lock that a fork waits for, to guard work that a child could not resume halfway."""
    lock = threading.RLock()  # If Ctrl-C ends the wait, a plain one would be taken from its holder.
    around_fork(lock.acquire, lock.release)
    return lock


def _is_importing(frame: FrameType) -> bool:
    """Whether a thread is in the middle of an import that xpgrad has called for."""
    outwards = (each for each, _ in traceback.walk_stack(frame))
    is_in_import = any(x.f_globals.get("__name__") == "importlib._bootstrap" for x in outwards)
    return is_in_import and any(map(is_ours, outwards))


def _before_fork() -> None:
    """Runs the hooks, and waits for imports, since a child could not finish another thread's.

    Libraries import lazily too, so no lock of ours would cover them all.
    """
    due = _due[threading.get_ident()] = []
    deadline = time.monotonic() + _LONGEST_IMPORT
    while True:
        for before, after in _hooks[len(due) :]:  # An import may have added some.
            due.append(after)
            before()
        _imp.acquire_lock()  # No import can start without it.
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        is_quiet = not any(map(_is_importing, frames.values())) and len(due) == len(_hooks)
        if is_quiet or time.monotonic() > deadline:
            due.append(_imp.release_lock)
            return
        _imp.release_lock()
        time.sleep(0.01)


def _after_fork() -> None:
    for after in reversed(_due.pop(threading.get_ident(), [])):
        with contextlib.suppress(RuntimeError):  # Ctrl-C may have ended the wait for a lock.
            after()


def _free_locks() -> None:
    for each in _fork_safe_locks:
        each.lock = each._make()


_fork_safe_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()
_hooks: list[tuple[Callable[[], object], Callable[[], object]]] = []
#: For each thread that is forking, what it has to undo.
_due: dict[int, list[Callable[[], object]]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
after_fork(_free_locks)
