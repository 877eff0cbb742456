"""Locks in a process that forks. The child has only the thread that forked."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

T = TypeVar("T")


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


class Turns:
    """A lock that is free in a forked process, which lacks the thread that would release it."""

    def __init__(self, make: Callable[[], Any] = threading.Lock) -> None:
        self._make, self.lock = make, make()
        _all_turns.add(self)


def after_fork(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def lock_that_forks_await() -> threading.RLock:
    """For work that a child could not take up halfway."""
    lock = threading.RLock()  # If Ctrl-C ends the wait, a plain one would be taken from its holder.
    if hasattr(os, "register_at_fork"):
        free = lock.release
        os.register_at_fork(before=lock.acquire, after_in_parent=free, after_in_child=free)
    return lock


def _free_locks() -> None:
    for turns in _all_turns:
        turns.lock = turns._make()


_all_turns: weakref.WeakSet[Turns] = weakref.WeakSet()
after_fork(_free_locks)
