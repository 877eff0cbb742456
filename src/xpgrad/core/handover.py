"""Knowing which threads work for a transform that runs in another.

A thread does if the transformed function started it, or gave it its task through a pool of the
standard library, or if it has read an array that was made in the transform. All others are
independent, even if they use the same model. Python passes no context to a thread or a task, so
importing this module wraps the methods that hand work over.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING, Any, NamedTuple

from xpgrad.core.context import context
from xpgrad.core.errors import TraceError, located
from xpgrad.core.forks import after_fork

if TYPE_CHECKING:
    from xpgrad.core.transaction import Transaction
    from xpgrad.core.values import Trace


class Scope(NamedTuple):
    """A transform that is running, as other threads find it."""

    trace: Trace
    thread: int
    transaction: Transaction | None
    #: Whether each of several lanes has to draw its own keys.
    has_lanes: bool
    #: The transforms that its thread is working for in turn.
    employers: tuple[int, ...]


#: By level, for all threads.
scopes: dict[int, Scope] = {}


def employers() -> list[Scope]:
    """The transforms that this thread works for and that still run, the innermost first."""
    return [scope for scope in map(scopes.get, context.employers) if scope and scope.trace.running]


def _levels(thread: int, inherited: tuple[int, ...]) -> tuple[int, ...]:
    """The transforms that a thread is in or works for, the innermost first."""
    own = [level for level, scope in scopes.copy().items() if scope.thread == thread]
    return (*sorted(own, reverse=True), *inherited)


def join(level: int) -> None:
    """Notes that this thread has an array that was made in the transform at `level`."""
    scope = scopes.get(level)
    if scope is None or scope.thread == threading.get_ident():
        return
    if level not in context.employers:
        context.employers = _levels(scope.thread, scope.employers)
    for employer in employers():
        employer.trace.is_shared = True


def refusal(problem: str) -> TraceError:
    """The error for a worker. Its transform raises it too, as a thread's errors are easily lost."""
    repair = "Do this in the thread that called the transform, or transform each thread's own work."
    error = TraceError(located(problem, repair))
    for scope in employers():
        scope.trace.failure = scope.trace.failure or error
    return error


def _as_task(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, working for the transforms that this thread is in, whichever thread calls it."""
    levels = _levels(threading.get_ident(), context.employers)

    def task(*args: Any, **kwargs: Any) -> Any:
        outer, context.employers = context.employers, levels
        try:
            return function(*args, **kwargs)
        finally:
            context.employers = outer

    return task


def _handing_over(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def hand_over(pool: object, /, *args: Any, **kwargs: Any) -> Any:
        # An independent task is marked too, as its thread may have been started in a transform.
        if scopes and args:
            args = (_as_task(args[0]), *args[1:])
        elif scopes and "func" in kwargs:
            kwargs["func"] = _as_task(kwargs["func"])
        return method(pool, *args, **kwargs)

    return hand_over


def _starting(method: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    @functools.wraps(method)
    def start(thread: threading.Thread) -> None:
        if context.level or employers():
            task = _as_task(thread.run)

            def run() -> None:
                del vars(thread)["run"]  # Or the thread would refer to itself.
                task()

            vars(thread)["run"] = run
        method(thread)

    return start


def _forget_other_threads() -> None:
    """A forked process lacks them, and may give their numbers to new ones."""
    for level in scopes.keys() - _levels(threading.get_ident(), ()):
        del scopes[level]


def _wrap(owner: type, wrapper: Callable[[Any], Any], *names: str) -> None:
    for name in names:
        setattr(owner, name, wrapper(getattr(owner, name)))


after_fork(_forget_other_threads)
_wrap(threading.Thread, _starting, "start")
_wrap(ThreadPoolExecutor, _handing_over, "submit")
_wrap(ThreadPool, _handing_over, "apply_async", "imap", "imap_unordered")
_wrap(ThreadPool, _handing_over, "map", "map_async", "starmap", "starmap_async")
