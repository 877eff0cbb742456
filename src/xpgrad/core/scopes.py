"""The running transforms of all threads, and which threads work for them.

A thread works for a transform if the transformed function started it, or gave it a task through a
pool or a `queue.Queue`, or if it has read an array that was made in the transform. All other
threads are independent, even if they use the same model. Python passes no context to a thread or a
task, so importing this module wraps the methods that hand work over.
"""

from __future__ import annotations

import functools
import operator
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from typing import TYPE_CHECKING, Any, NamedTuple

from xpgrad.core.context import become_worker, context, scoped
from xpgrad.core.errors import TraceError, located
from xpgrad.core.forks import after_fork

if TYPE_CHECKING:
    from xpgrad.core.transactions.transaction import Transaction
    from xpgrad.core.values import Trace


class Scope(NamedTuple):
    """What other threads need to know of a running transform."""

    trace: Trace
    thread: int
    transaction: Transaction | None
    #: If so, each batch element has to draw its own keys.
    is_under_vmap: bool
    #: The transforms that its thread is working for in turn.
    parent_levels: tuple[int, ...]
    #: What it has put in queues, by the ids of the queue and the item.
    queued: dict[tuple[int, int], object]


#: By level, for all threads.
scopes: dict[int, Scope] = {}


def parent_scopes() -> list[Scope]:
    """The transforms that this thread works for and that still run, the innermost first."""
    return [x for x in map(scopes.get, context.parent_levels) if x and x.trace.running]


def _levels(thread: int, inherited: tuple[int, ...]) -> tuple[int, ...]:
    """The transforms that a thread is in or works for, the innermost first."""
    own = [level for level, scope in scopes.copy().items() if scope.thread == thread]
    return (*sorted(own, reverse=True), *inherited)


def enclosing() -> list[Scope]:
    """The transforms that this thread is in or works for, the innermost first."""
    levels = _levels(threading.get_ident(), context.parent_levels)
    return list(filter(None, map(scopes.get, levels)))


def _work_for(scope: Scope) -> None:
    if scope.trace.level not in context.parent_levels:
        become_worker(_levels(scope.thread, scope.parent_levels))


def join(level: int) -> None:
    """Notes that this thread has an array that was made in the transform at `level`."""
    scope = scopes.get(level)
    if scope is not None and scope.thread != threading.get_ident():
        _work_for(scope)
        for parent in parent_scopes():
            parent.trace.is_shared = True


def refusal(problem: str) -> TraceError:
    """Makes a worker's error. Its transforms raise it too, as a thread's errors are easily lost."""
    repair = "Do this in the thread that called the transform, or transform each thread's own work."
    error = TraceError(located(problem, repair))
    for scope in parent_scopes():
        scope.trace.failure = scope.trace.failure or error
    return error


class _Task:
    """A function that works for this thread's transforms, whichever thread calls it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._parent_levels = _levels(threading.get_ident(), context.parent_levels)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with scoped(parent_levels=self._parent_levels):
            return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A process pool has a thread pickle each function and then its arguments. As a worker,
        # that thread refuses a model whose derivatives would stay behind.
        become_worker(self._parent_levels)
        return operator.getitem, ([self._function], 0)


def _handing_over(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def hand_over(pool: object, /, *args: Any, **kwargs: Any) -> Any:
        # An independent task is marked too, as its thread may have been started in a transform.
        if scopes and args:
            args = (_Task(args[0]), *args[1:])
        elif scopes and "func" in kwargs:
            kwargs["func"] = _Task(kwargs["func"])
        return method(pool, *args, **kwargs)

    return hand_over


def _starting(method: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    @functools.wraps(method)
    def start(thread: threading.Thread) -> None:
        _wrap_imported_pools()  # A pool starts its threads before it is of any use.
        if context.level or parent_scopes():
            task = _Task(thread.run)

            def run() -> None:
                del vars(thread)["run"]  # Or the thread would refer to itself.
                task()

            vars(thread)["run"] = run
        method(thread)

    return start


def _putting(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def put(queue: Queue[Any], /, item: object, *args: Any, **kwargs: Any) -> None:
        for scope in enclosing() if scopes else ():
            scope.queued[id(queue), id(item)] = item
        method(queue, item, *args, **kwargs)

    return put


def _getting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def get(queue: Queue[Any], /, *args: Any, **kwargs: Any) -> Any:
        item = method(queue, *args, **kwargs)
        for scope in scopes.copy().values():
            if (id(queue), id(item)) in scope.queued and scope.thread != threading.get_ident():
                _work_for(scope)
        return item

    return get


def _forget_other_threads() -> None:
    """A forked process lacks them, and may give their numbers to new ones."""
    for level in scopes.keys() - _levels(threading.get_ident(), ()):
        del scopes[level]


def _wrap(owner: type, wrapper: Callable[[Any], Any], *names: str) -> None:
    for name in names:
        setattr(owner, name, wrapper(getattr(owner, name)))


#: The pools that are not yet wrapped. To import them here would slow `import xpgrad` by a sixth.
_pools = {
    ("concurrent.futures.process", "ProcessPoolExecutor"): ("submit",),
    ("multiprocessing.pool", "Pool"): (  # `ThreadPool` inherits from it.
        *("apply_async", "imap", "imap_unordered"),
        *("map", "map_async", "starmap", "starmap_async"),
    ),
}


def _wrap_imported_pools() -> None:
    for module, name in list(_pools):
        if (pool := getattr(sys.modules.get(module), name, None)) is not None:
            _wrap(pool, _handing_over, *_pools.pop((module, name), ()))


after_fork(_forget_other_threads)
_wrap(threading.Thread, _starting, "start")
_wrap(ThreadPoolExecutor, _handing_over, "submit")
_wrap(Queue, _putting, "put")
_wrap(Queue, _getting, "get")
_wrap_imported_pools()
