"""`jit`, and the function that it returns."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from xpgrad.core.boundary import Call
from xpgrad.core.context import context
from xpgrad.core.scopes import parent_scopes, scopes
from xpgrad.core.transactions.transaction import Transaction
from xpgrad.jit.cache import TraceCache
from xpgrad.jit.writes import WriteDetector
from xpgrad.transforms.arguments import require_function


class Jitted:
    """A function that is traced once for each kind of call, and compiled."""

    # In slots, where a search for what the function holds does not look.
    __slots__ = ("__dict__", "__weakref__", "_cache", "_f", "_private")

    def __init__(self, f: Callable[..., Any]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._cache = f, TraceCache(f)
        self._private: weakref.WeakKeyDictionary[Transaction, TraceCache]
        self._private = weakref.WeakKeyDictionary()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...] | str:
        # As a decorator it has taken the function's name, by which pickle would look that up.
        name: str = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (jit, (self._f,))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if context.level or context.hook is not None or (scopes and parent_scopes()):
            return self._inline(args, kwargs)
        transaction = context.transaction
        if transaction is None or type(transaction) is Transaction:
            return self._cache.call(args, kwargs)
        # Any other kind may move or widen what the function closes over, as `check` does.
        # What is traced there must serve no call outside.
        if transaction not in self._private:
            self._private[transaction] = TraceCache(self._f)
        return self._private[transaction].call(*Call(args, kwargs).inputs())

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inside another transform, or under a debugging hook, it runs as a plain function."""
        with Call(args, kwargs) as call:
            args, kwargs = call.inputs()
            detector = WriteDetector((args, kwargs))
            result = self._f(*args, **kwargs)
            detector.refuse_lost(result)
            return call.result(result)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """What this call would run: kernels, library calls, float64 promotions, bytes planned.

        Nothing is run, and no cell changes. The text is provisional.
        """
        return self._cache.explain(args, kwargs)


def jit(f: Callable[..., Any]) -> Jitted:
    """`f`, compiled. It gives what `f` would, or raises `TraceError`.

    Arrays, Python floats and NumPy scalars are traced. Ints, bools, strings and a module's plain
    attributes are static: a new value, shape, dtype, device or structure traces again. So does
    a change to any other variable, attribute or item that `f` reads. Closed-over cells and arrays
    are inputs, like those that are passed.
    """
    require_function(f, "jit")
    return Jitted(f)
