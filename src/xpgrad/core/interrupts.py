"""Cleaning up reliably after Ctrl-C, which can arrive between any two calls."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

#: `signal` looks each handler up in an enumeration, which takes far longer than setting it.
_signal = importlib.import_module("_signal")


class SafeContext:
    """A context manager whose cleanup always runs.

    An interrupt can arrive at the first instruction of `__exit__`, out of reach of any `try`, and
    would leave the thread inside a transform for good. But however a `with` statement ends, it
    drops its exit function, and a weak reference's callback notices that.
    """

    def _leave(self, error: BaseException | None) -> bool | None:
        """What `__exit__` would do."""
        raise NotImplementedError

    def _abandon(self) -> None:
        """Cleans up after an `__enter__` or a `_leave` that raised, at whatever point."""
        raise NotImplementedError

    @property
    def __exit__(self) -> Callable[[Any, Any, Any], None]:
        # Python would drop a bound method before calling it.
        function = functools.partial(self._exit)
        self._watcher: object = weakref.ref(function, self._on_exit_dropped)
        return function

    def _exit(self, kind: object, error: BaseException | None, traceback: object) -> Any:
        swallowed = self._leave(error)
        self._watcher = None
        return swallowed

    def _on_exit_dropped(self, _: object) -> None:
        self._watcher = None
        self._abandon()


class _GeneratorBlock(SafeContext, Generic[R]):
    def __init__(self, inner: contextlib._GeneratorContextManager[R]) -> None:
        self._inner = inner

    def __enter__(self) -> R:
        return self._inner.__enter__()

    def _leave(self, error: BaseException | None) -> bool | None:
        kind, traceback = (None, None) if error is None else (type(error), error.__traceback__)
        return self._inner.__exit__(kind, error, traceback)

    def _abandon(self) -> None:
        self._inner.gen.close()


def block(function: Callable[P, Iterator[R]]) -> Callable[P, _GeneratorBlock[R]]:
    """`contextlib.contextmanager`, for a generator whose `finally` must run, and at once."""
    managed = contextlib.contextmanager(function)

    @functools.wraps(function)
    def start(*args: P.args, **kwargs: P.kwargs) -> _GeneratorBlock[R]:
        return _GeneratorBlock(managed(*args, **kwargs))

    return start


class _Hold:
    """A SIGINT handler that holds the signal back, and passes it on when it is lifted."""

    def __init__(self, handler: Callable[..., object]) -> None:
        self._handler = handler
        self._received: tuple[Any, ...] = ()

    def __call__(self, *received: Any) -> None:
        self._received = received

    def lift(self) -> None:
        _signal.signal(_signal.SIGINT, self._handler)
        received, self._received = self._received, ()
        if received:
            self._handler(*received)


def _handler() -> Any:
    """What handles Ctrl-C in this thread. Only the main one is ever interrupted."""
    is_main = threading.get_ident() == threading.main_thread().ident
    return _signal.getsignal(_signal.SIGINT) if is_main else None


def uninterrupted(function: Callable[..., R], *args: Any) -> R:
    """Calls `function`, and has Ctrl-C wait until it is done."""
    if not callable(handler := _handler()) or isinstance(handler, _Hold):
        return function(*args)
    hold = _Hold(handler)
    try:
        _signal.signal(_signal.SIGINT, hold)
        return function(*args)
    finally:
        hold.lift()


def interruptible(function: Callable[..., R], *args: Any) -> R:
    """Calls `function`, which Ctrl-C may stop even inside `uninterrupted`."""
    if not isinstance(hold := _handler(), _Hold):
        return function(*args)
    try:
        hold.lift()
        return function(*args)
    finally:
        _signal.signal(_signal.SIGINT, hold)
